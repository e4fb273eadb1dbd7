"""The `circuitkit` command. Its subcommands are offered through the same hook as anyone else's."""

from circuitkit import Command, hookimpl


@hookimpl
def circuitkit_commands() -> list[Command]:
    """Offer the built-in commands. Each imports torch only once its input has been checked."""
    home = "circuitkit_cli.commands"
    return [
        Command(
            "discover",
            f"{home}.discover:discover",
            summary="Find a circuit, from a config file, flags, or both",
            shares_rows=True,
        ),
        Command(
            "discover-yaml",
            f"{home}.discover:discover",
            summary="The same as discover",
            shares_rows=True,
        ),
        Command(
            "evaluate",
            f"{home}.evaluate:evaluate",
            summary="Say how faithful a circuit is, on unseen rows",
            shares_rows=True,
        ),
        Command(
            "report",
            f"{home}.report:report",
            summary="Draw a circuit as a page to explore, or as a figure",
        ),
        Command("explain", f"{home}.explain:explain", summary="Say what a circuit's nodes do"),
        Command("graph", f"{home}.graph:graph", summary="Find the attribution graph of one prompt"),
        Command("patch", f"{home}.explain:patch", summary="Patch activations, as grids or paths"),
        Command(
            "generate",
            f"{home}.explain:generate",
            summary="Write text under a circuit, an ablation or a steering vector",
        ),
        Command(
            "select",
            f"{home}.select:select",
            summary="Select another circuit from stored scores, or edit one",
        ),
        Command("diff", f"{home}.select:diff", summary="Compare two circuits"),
        Command("convert", f"{home}.evaluate:convert", summary="Write a circuit in another format"),
        Command(
            "run",
            f"{home}.run:run",
            summary="Run a pipeline: discover, evaluate, prune and export",
            shares_rows=True,
        ),
        Command(
            "prune",
            f"{home}.run:prune",
            summary="Remove a circuit's weakest components, and write a checkpoint",
        ),
        Command("heal", f"{home}.run:heal", summary="Distil a model into its pruned checkpoint"),
        Command(
            "quantize", f"{home}.run:quantize", summary="Write a checkpoint of rounded weights"
        ),
        Command(
            "steer", f"{home}.run:steer", summary="Build a steering vector at a circuit's heads"
        ),
        Command(
            "compare", f"{home}.compare:compare", summary="Tabulate algorithms on tasks and models"
        ),
        Command(
            "transfer",
            f"{home}.transfer:transfer",
            summary="Learn to predict one model's circuits from another's",
        ),
        Command(
            "apply-alignment",
            f"{home}.transfer:apply_alignment",
            summary="Predict a circuit with a stored alignment",
        ),
        Command(
            "mib-submission",
            f"{home}.mib:mib_submission",
            summary="Write a whole submission to MIB's leaderboard",
        ),
        Command(
            "check-model",
            f"{home}.check_model:check_model",
            summary="Say which levels and methods work on a model",
        ),
        Command("data", f"{home}.data:data", summary="Look at a task's data"),
        Command("inspect", f"{home}.inspect:inspect", summary="Show a stored circuit"),
        Command(
            "validate-config",
            f"{home}.inspect:validate_config",
            summary="Check a YAML file without loading a model",
        ),
        Command("plugins", f"{home}.inspect:plugins", summary="List what is installed"),
    ]
