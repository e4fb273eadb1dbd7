"""The results of evaluating a circuit."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from circuitkit.circuit import Circuit
from circuitkit.errors import InputError
from circuitkit.files import json_bytes, read_json, write_files
from circuitkit.naming import own_name, set_aside
from circuitkit.processes import processes
from circuitkit.rendering import inline_page, write_page

ALWAYS_THERE = {"circuit", "examples", "findings", "notes", "performance", "settings", "size"}


def default_report_path(circuit: Circuit) -> Path:
    """Beside a circuit of our own, and under results/ for another tool's."""
    path = circuit.artifact_path or Path("results/circuit.pt")
    stem = Path(path.name.removesuffix(".gz")).stem
    if circuit.provenance.config:
        return path.with_name(f"{stem}_report.json")
    return Path(f"results/{stem}_{circuit.fingerprint[:8]}_report.json")  # MIB's share one name


class Report(Mapping[str, Any]):
    """The JSON report's keys, which can also be read as attributes: `report.cpr`."""

    def __init__(self, circuit: Circuit, results: dict[str, Any]) -> None:
        self.circuit, self._results = circuit, results

    @classmethod
    def load(cls, path: str | os.PathLike[str], circuit: Circuit) -> "Report":
        results = read_json(Path(path))
        if not isinstance(results, dict) or not results.keys() >= ALWAYS_THERE:
            raise InputError(f"{path} is not an evaluation report")
        if results["circuit"] != circuit.fingerprint:
            raise InputError(f"{path} is not an evaluation of this circuit at this sparsity")
        return cls(circuit, results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON report or, for a name such as report.html, the page."""
        if Path(path).suffix == ".json":
            write_files({Path(path): json_bytes(self._results)})
        else:
            write_page(Path(path), self.circuit, self)

    def save_over_earlier(self, path: Path) -> None:
        """Write the JSON report. One that is there with other findings is set aside first."""
        is_other = False
        with contextlib.suppress(InputError, AttributeError):  # there is none, or it is damaged
            earlier = read_json(path)
            is_other = any(earlier.get(key) != self[key] for key in ("request", "findings"))
        set_aside(path.with_suffix(""), [path] if is_other else [])
        self.save(path)

    def save_beside_circuit(self) -> Path:
        """Write the JSON report under a default name that no other evaluation has."""
        path = own_name(
            default_report_path(self.circuit),
            lambda file: read_json(file)["request"] == self["request"],
        )
        processes().all(True)  # each has chosen before the first one writes
        self.save_over_earlier(path)
        return path

    def __getitem__(self, key: str) -> Any:
        return self._results[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("_results", ()):
            raise AttributeError(f"the report has no '{key}'")
        return self._results[key]

    def __repr__(self) -> str:
        return "\n".join(f"{label}: {text}" for label, text in self["findings"].items())

    def _repr_html_(self) -> str:
        return inline_page(self.circuit, self)
