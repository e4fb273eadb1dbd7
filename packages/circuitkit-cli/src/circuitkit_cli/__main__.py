from circuitkit_cli.main import main

main(prog_name="circuitkit")
