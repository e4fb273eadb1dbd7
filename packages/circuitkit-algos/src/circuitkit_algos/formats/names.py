"""A circuit as a list of names: a text file, or YAML that may also say the model and the task."""

from pathlib import Path
from typing import Any

import attrs
import yaml

from circuitkit import Circuit, InputError, StoredFile, write_files
from circuitkit.config.document import Document
from circuitkit.config.names import split_names
from circuitkit.config.yaml_file import parse_yaml, read_text
from circuitkit.workflow.plans.discovery import find_model
from circuitkit.workflow.plans.tasks import find_task


@attrs.frozen(kw_only=True)
class NamesFile:
    """The keys of a YAML file of names."""

    components: Any
    drop: Any = ()
    model: str | None = None
    task: Any = None
    level: str | None = None


def _read(path: Path) -> NamesFile:
    text = read_text(path)
    if path.suffix.lower() == ".txt":
        return NamesFile(components=tuple(line.partition("#")[0] for line in text.splitlines()))
    values, _ = parse_yaml(text, str(path))
    if isinstance(values, dict) and "discovery" in values:
        raise InputError(f"{path} is a config and not a circuit; give the .pt file that it writes")
    document = Document(path if isinstance(values, dict) else {"components": values}, str(path))
    file = document.read(NamesFile, document.values)
    task = file and file.task and find_task(document, file.task, "task")
    document.finish()
    assert file
    return attrs.evolve(file, task=task, model=file.model and find_model(document, file.model))


def lacks_model(path: Path) -> bool:
    """Say whether a file is a list of names that does not say its model."""
    return path.suffix.lower() in (".txt", ".yaml", ".yml") and _read(path).model is None


def read(stored: StoredFile) -> Circuit:
    """Make the circuit of a file's names. A model or a task that is given wins over the file's."""
    file, settings = _read(stored.path), dict(stored.settings)
    model = file.model if stored.model is None else stored.model
    if model is None:
        raise InputError(f"{stored.path} is a list of names, so give its model with `model=`")
    task, names = settings.pop("task", None) or file.task, split_names(file.components)
    try:
        return Circuit.from_components(
            model, names, task, drop=file.drop, level=file.level, **settings
        )
    except InputError as error:
        raise InputError(f"{stored.path}: {error}") from None


def write(circuit: Circuit, path: Path) -> None:
    """Write the kept components, strongest first, to be edited and read again."""
    if circuit.level == "feature":
        raise InputError(
            "Features' names mean nothing without their dictionaries, so they make no list. Edit "
            "the circuit with `select --keep` and `--drop`."
        )
    lacks_input = circuit.graph.names(~circuit.graph.in_scope("both") & ~circuit.mask)
    if path.suffix == ".txt" and not lacks_input:
        text = "".join(f"{name}\n" for name in circuit.kept)
    elif path.suffix in (".yaml", ".yml"):
        task = circuit.provenance.found_with.task
        keys = {"model": circuit.model_name, "task": task, "level": circuit.level}
        keys |= {"components": circuit.kept, "drop": lacks_input}
        text = yaml.safe_dump({key: value for key, value in keys.items() if value}, sort_keys=False)
    else:
        raise InputError(
            f"A list of names ends in .yaml or, if it keeps `input`, in .txt; got '{path}'"
        )
    write_files({path: text.encode()})
