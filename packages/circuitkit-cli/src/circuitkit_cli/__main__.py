"""Lets `python -m circuitkit_cli` and torchrun start the command line."""

from circuitkit_cli.main import main

main(prog_name="circuitkit")
