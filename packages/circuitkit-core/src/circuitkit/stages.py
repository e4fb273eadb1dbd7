"""Remember which inputs made which files, so that a rerun can reuse them."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from circuitkit.circuit import Circuit
from circuitkit.config.discovery import Discovery
from circuitkit.discovery import find_circuit
from circuitkit.engine.model import Model
from circuitkit.errors import InputError
from circuitkit.files import json_bytes, read_json, write_files
from circuitkit.folders import file_digest
from circuitkit.inputs import inputs_key
from circuitkit.monitor import Monitor
from circuitkit.naming import existing
from circuitkit.processes import first_process_only, processes
from circuitkit.storage import load_circuit, save_result

REUSING = "Reusing the earlier {}, whose inputs have not changed."


class Ledger:
    """`stages.json` in the output folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "stages.json"
        self.entries: dict[str, Any] = {}
        with contextlib.suppress(InputError, TypeError, ValueError):  # then every stage runs
            self.entries = dict(read_json(self.path))

    @staticmethod
    def _entry(key: str, files: Iterable[Path]) -> dict[str, Any]:
        return {"inputs": key, "files": {path.name: file_digest(path) for path in files}}

    def made(self, stage: str, key: str, files: Iterable[Path]) -> bool:
        """Whether these inputs made these files, and the files are as they were made."""
        return self.entries.get(stage) == self._entry(key, files)

    def is_current(self, stage: str, key: str, files: Iterable[Path]) -> bool:
        """The same, in every process."""
        return processes().all(self.made(stage, key, files))

    @first_process_only
    def record(self, stage: str, key: str, files: Iterable[Path]) -> None:
        self.entries[stage] = self._entry(key, files)
        write_files({self.path: json_bytes(self.entries)})


def find_or_reuse(request: Discovery, model: Model, monitor: Monitor, stage: str) -> Circuit:
    """Write the request's circuit. Stored scores are reused if their inputs are the same."""
    folder = request.output_path.parent
    settings = attrs.evolve(request.settings, task=None, batch_size=None)
    inputs = (request.model, request.algorithm, request.options, settings, request.task)
    key, ledger = inputs_key(model, settings.seed, *inputs), Ledger(folder)
    stored = [path for path in existing(request.output_path) if ledger.made(path.name, key, [path])]
    if processes().all(bool(stored)):
        monitor.show(REUSING.format(stage))
        # The selection is no input of the scores.
        circuit = load_circuit(stored[0]).pruned_as(request.pruning)
        provenance = attrs.evolve(circuit.provenance, config=request.resolved())
        circuit = attrs.evolve(circuit, provenance=provenance)
    else:
        model.reset()
        circuit = find_circuit(request, model, monitor)
    circuit = save_result(request, circuit)
    assert circuit.artifact_path
    Ledger(folder).record(circuit.artifact_path.name, key, [circuit.artifact_path])
    return circuit
