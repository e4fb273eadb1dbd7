"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import rich_click as click

from circuitkit import InputError, Monitor
from circuitkit.config.yaml_file import parse_yaml
from circuitkit.storage.files import check_same_kind, check_writable

if TYPE_CHECKING:
    from circuitkit import Circuit


def parse_settings(
    settings: tuple[str, ...], sections: tuple[str, ...] = (), default: str = ""
) -> dict[str, Any]:
    """Read `--set KEY=VALUE` as dotted keys. One in no known section is put under `default`."""
    values = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key:
            raise InputError(f"--set takes KEY=VALUE, as in --set ig_steps=10; got '{setting}'")
        key = key if key.partition(".")[0] in sections else default + key
        values[key] = parse_yaml(text, f"--set {key}")[0]
    return values


def parse_pairs(flag: str, texts: tuple[str, ...], example: str) -> dict[str, str]:
    """Read a flag that is given as NAME=VALUE."""
    if wrong := [text for text in texts if "=" not in text]:
        raise InputError(f"{flag} takes pairs such as {example}; got '{wrong[0]}'")
    return dict(text.split("=", 1) for text in texts)


def check_output(path: Path, starts: dict[str, str], others: tuple[str, ...] = ()) -> None:
    """Refuse a path now. `starts` says by suffix how the command's own files begin."""
    check_writable(path, suffixes=(*starts, *others))
    check_same_kind(path, starts.get(path.suffix, ""))


def parse_keywords(settings: tuple[str, ...], reserved: set[str]) -> dict[str, Any]:
    """Read `--set` as the keywords of a call whose `reserved` arguments the command fills."""
    keywords = parse_settings(settings)
    if clash := keywords.keys() & reserved:
        raise InputError(f"--set has no key '{min(clash)}'")
    return keywords


def model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of every command that runs a stored circuit's model."""
    flags = (
        click.option("-m", "--model", metavar="NAME", help="Default: the circuit's own."),
        click.option(
            "-t", "--task", metavar="TASK", help="Name or task file. Default: the circuit's own."
        ),
        click.option("--revision", metavar="NAME", help="Default: as in discovery."),
        click.option("--adapter", metavar="NAME", help="Default: as in discovery."),
        click.option("--precision", metavar="DTYPE", help="Default: as in discovery."),
        click.option(
            "--device", metavar="DEVICE", help="auto (default), cpu, cuda, cuda:N or mps."
        ),
        click.option("--device-map", metavar="PLAN", help="Spread the weights over devices: auto."),
        click.option(
            "--allow-other-weights",
            is_flag=True,
            help="Accept a model of the same shape, such as a fine-tuned one.",
        ),
        click.option(
            "--trust-remote-code", is_flag=True, help="Let the model's repository run its code."
        ),
    )
    for flag in reversed(flags):
        command = flag(command)
    return command


SELECTION_KEYS = ("faithfulness", "top", "sparsity", "keep", "drop")


def selection_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that select anew from a stored circuit's scores."""
    flags = (
        click.option(
            "--faithfulness", metavar="F", help="Keep the smallest circuit that is this faithful."
        ),
        click.option("--top", metavar="N", help="Keep the N strongest components."),
        click.option(
            "-s", "--sparsity", metavar="FRACTION", help="Remove this fraction of each kind."
        ),
        click.option(
            "--keep",
            multiple=True,
            metavar="NAMES",
            help='Also keep these, such as "A9.9, all MLPs".',
        ),
        click.option("--drop", multiple=True, metavar="NAMES", help="Leave these out."),
    )
    for flag in reversed(flags):
        command = flag(command)
    return command


def take_selection(flags: dict[str, Any]) -> dict[str, Any]:
    """Move the `selection_flags` that were given out of a command's arguments."""
    return {key: value for key in SELECTION_KEYS if (value := flags.pop(key))}


def open_circuit(
    path: str, selection: dict[str, Any], flags: dict[str, Any], monitor: Monitor
) -> "Circuit":
    """Open a circuit under its `model_flags`, and select anew if there is a `selection`."""
    from circuitkit import load_circuit

    of_model = {key: value for key, value in flags.items() if key != "allow_other_weights"}
    circuit = load_circuit(path, monitor=monitor, **of_model)
    if not selection:
        return circuit
    selected = circuit.select(monitor=monitor, **selection, **flags)
    return attrs.evolve(selected, artifact_path=circuit.artifact_path)
