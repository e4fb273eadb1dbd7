"""`discover` and `discover-yaml`, which are one command under two names."""

from collections.abc import Callable
from typing import Any

import rich_click as click

from circuitkit import InputError
from circuitkit.config.discovery import read_discovery
from circuitkit.config.evaluation import plan_evaluation
from circuitkit.config.yaml_file import parse_yaml
from circuitkit.files import check_writable
from circuitkit_cli.display import monitored, say, show_circuit, show_report

# Values are checked with the config's own keys, so that each rule is written once.
FLAGS = {
    "model.name": ("-m --model", "NAME", "Hub id or local folder."),
    "discovery.task": ("-t --task --task-yaml", "TASK", "Registered task, or task file."),
    "discovery.algorithm": ("-a --algorithm", "NAME", "See `circuitkit plugins`. Default: eap-ig."),
    "discovery.level": ("-l --level", "LEVEL", "node (default), neuron or edge."),
    "pruning.target_sparsity": ("-s --sparsity", "FRACTION", "Fraction removed. Default: 0.3."),
    "pruning.scope": ("--scope", "SCOPE", "What may be removed: heads, mlp or both (default)."),
    "discovery.intervention": (
        "--intervention",
        "NAME",
        "patching (default), zero, mean or mean-positional.",
    ),
    "discovery.data_params.num_examples": ("-n --num-examples", "N", "Rows to use. Default: 128."),
    "discovery.batch_size": ("-b --batch-size", "N", "Most rows in one pass. Changes no result."),
    "discovery.ig_steps": ("--ig-steps", "N", "Gradient points. Default: 5."),
    "discovery.ig_rule": ("--ig-rule", "RULE", "midpoint (default), left or right."),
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


def parse_settings(
    settings: tuple[str, ...], sections: tuple[str, ...] = (), default: str = ""
) -> dict[str, Any]:
    """`--set KEY=VALUE` as dotted keys. A key that starts with no known section is `default`'s."""
    values = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key:
            raise InputError(f"--set takes KEY=VALUE, as in --set ig_steps=10; got '{setting}'")
        key = key if key.partition(".")[0] in sections else default + key
        values[key] = parse_yaml(text, f"--set {key}")[0]
    return values


def parse_keywords(settings: tuple[str, ...], reserved: set[str]) -> dict[str, Any]:
    """`--set` as the keywords of a call whose `reserved` arguments the command fills itself."""
    keywords = parse_settings(settings)
    if clash := keywords.keys() & reserved:
        raise InputError(f"--set has no key '{min(clash)}'")
    return keywords


@click.argument("config", required=False)
@_config_flags
@click.option(
    "--evaluate",
    "--random",
    "evaluate",
    is_flag=True,
    help="Also evaluate the circuit, against random ones too.",
)
@click.option("--mlp1", is_flag=True, help="The same as --mlp-hook post_act.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model's repository run its code.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set any config key or algorithm option.",
)
def _discover(
    config: str | None,
    evaluate: bool,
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
    if mlp1:
        overrides["discovery.mlp_hook"] = "post_act"
    if trust_remote_code:
        overrides["model.trust_remote_code"] = True
    overrides |= parse_settings(
        settings, ("model", "discovery", "pruning", "output_path"), "discovery."
    )
    if config is None and not {"model.name", "discovery.task"} <= overrides.keys():
        raise InputError("Give a config file, or both --model and --task (or --task-yaml)")
    request = read_discovery(config or {"discovery": {"algorithm": "eap-ig"}}, overrides)
    check_writable(request.output_path)
    with monitored() as monitor:
        from circuitkit.discovery import find_circuit
        from circuitkit.evaluating import judge
        from circuitkit.loading import load_model
        from circuitkit.storage import files_of, save_result

        model = load_model(request.model, monitor)
        circuit = save_result(request, find_circuit(request, model, monitor))
        plan = plan_evaluation(batch_size=request.settings.largest_batch)
        report = judge(circuit, plan, model, monitor, request) if evaluate else None
    show_circuit(circuit)
    say(f"\nWrote {' and '.join(map(str, files_of(circuit)))}")
    if report:
        path = report.save_beside_circuit()
        say()
        show_report(report)
        say(f"\nWrote {path}")


def _named(name: str) -> click.Command:
    parameters = list(reversed(_discover.__click_params__))  # type: ignore[attr-defined]
    return click.RichCommand(
        name=name, callback=_discover, params=parameters, help=_discover.__doc__
    )


COMMANDS = [_named("discover"), _named("discover-yaml")]
