"""`discover` and `discover-yaml`, which are one command under two names."""

from collections.abc import Callable
from typing import Any

import rich_click as click

from circuitkit import InputError, read_discovery
from circuitkit.plugins import defaults
from circuitkit.storage.files import check_writable
from circuitkit.workflow.plans.evaluation import plan_evaluation
from circuitkit_cli.display import monitored, say, show_circuit, show_report
from circuitkit_cli.flags import parse_settings

# Values are checked with the config's own keys, so that each rule is written once.
FLAGS = {
    "model.name": ("-m --model", "NAME", "Hub id or local folder."),
    "discovery.task": ("-t --task --task-yaml", "TASK", "Registered task, or task file."),
    "discovery.algorithm": ("-a --algorithm", "NAME", "See `circuitkit plugins`. Default: eap-ig."),
    "discovery.level": (
        "-l --level",
        "LEVEL",
        "node (default), neuron, edge, feature or a plugin's.",
    ),
    "discovery.positions": (
        "--positions",
        "BY",
        "Give each component a position: spans or tokens.",
    ),
    "pruning.faithfulness": (
        "--faithfulness",
        "F",
        "Keep the smallest circuit that is this faithful. Default: 0.9.",
    ),
    "pruning.top": ("--top", "N", "Or keep the N strongest components."),
    "pruning.target_sparsity": (
        "-s --sparsity",
        "FRACTION",
        "Or remove this fraction of each kind.",
    ),
    "pruning.scope": ("--scope", "SCOPE", "What may be removed: heads, mlp or both (default)."),
    "discovery.intervention": (
        "--intervention",
        "NAME",
        "patching (default), zero, mean or mean-positional.",
    ),
    "discovery.data_params.num_examples": ("-n --num-examples", "N", "Rows to use. Default: 128."),
    "discovery.batch_size": ("-b --batch-size", "N", "Most rows in one pass. Changes no result."),
    "discovery.ig_steps": ("--ig-steps", "N", "Gradient points for each row. Default: 5."),
    "discovery.ig_rule": (
        "--ig-rule",
        "RULE",
        "midpoint (default), left, right, or spread for fewer points.",
    ),
    "discovery.mlp_hook": (
        "--mlp-hook",
        "HOOK",
        "Neurons are hidden units (post_act, default) or residual coordinates (mlp_out).",
    ),
    "discovery.chat_template_mode": (
        "--chat-template-mode",
        "MODE",
        "auto, on or off. Default: the task's.",
    ),
    "discovery.seed": ("--seed", "N", "Default: 0."),
    "model.revision": ("--revision", "NAME", "A branch, tag or commit of the model on the hub."),
    "model.adapter": ("--adapter", "NAME", "A PEFT adapter's folder or hub id."),
    "model.precision": ("--precision", "DTYPE", "bfloat16 (default), float16 or float32."),
    "model.device": ("--device", "DEVICE", "auto (default), cpu, cuda, cuda:N or mps."),
    "model.device_map": ("--device-map", "PLAN", "Spread the weights over several devices: auto."),
    "output_path": ("-o --output", "FILE.pt", "Default: under results/."),
}


def _config_flags(command: Callable[..., None]) -> Callable[..., None]:
    for key, (names, metavar, text) in reversed(FLAGS.items()):
        command = click.option(*names.split(), key.replace(".", "__"), metavar=metavar, help=text)(
            command
        )
    return command


@click.command()
@click.argument("config", required=False)
@_config_flags
@click.option(
    "--evaluate",
    "--random",
    "evaluate",
    is_flag=True,
    help="Also evaluate the circuit, against random ones too.",
)
@click.option(
    "--keep", multiple=True, metavar="NAMES", help='Keep these regardless, such as "all MLPs".'
)
@click.option("--drop", multiple=True, metavar="NAMES", help="Leave these out regardless.")
@click.option("--mlp1", is_flag=True, help="The same as --mlp-hook post_act.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model's repository run its code.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set any config key or algorithm option.",
)
def discover(
    config: str | None,
    evaluate: bool,
    keep: tuple[str, ...],
    drop: tuple[str, ...],
    mlp1: bool,
    trust_remote_code: bool,
    settings: tuple[str, ...],
    **flags: str | None,
) -> None:
    """Find a circuit, from a CONFIG file, flags, or both. Flags win."""
    overrides: dict[str, Any] = {
        name.replace("__", "."): value for name, value in flags.items() if value is not None
    }
    if batch_size := overrides.get("discovery.batch_size"):
        overrides["discovery.data_params.batch_size"] = batch_size
    overrides |= {
        key: names for key, names in (("pruning.keep", keep), ("pruning.drop", drop)) if names
    }
    if mlp1:
        overrides["discovery.mlp_hook"] = "post_act"
    if trust_remote_code:
        overrides["model.trust_remote_code"] = True
    overrides |= parse_settings(
        settings, ("model", "discovery", "pruning", "output_path"), "discovery."
    )
    if config is None and not {"model.name", "discovery.task"} <= overrides.keys():
        raise InputError("Give a config file, or both --model and --task (or --task-yaml)")
    request = read_discovery(config or {"discovery": {"algorithm": defaults.ALGORITHM}}, overrides)
    check_writable(request.output_path)
    with monitored() as monitor:
        from circuitkit import Workbench
        from circuitkit.storage.native import files_of

        bench = Workbench(request.model, monitor)
        circuit = bench.discover(request, write=True)
        plan = plan_evaluation(batch_size=request.settings.largest_batch)
        report = bench.evaluate(circuit, plan) if evaluate else None
    show_circuit(circuit)
    say(f"\nWrote {' and '.join(map(str, files_of(circuit)))}")
    if report:
        path = report.save_beside_circuit()
        say()
        show_report(report)
        say(f"\nWrote {path}")
