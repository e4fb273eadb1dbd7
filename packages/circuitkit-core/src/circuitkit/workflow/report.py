"""The results of evaluating a circuit."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError
from circuitkit.processes import processes
from circuitkit.storage.files import json_bytes, read_json, write_files
from circuitkit.storage.keys import content_key
from circuitkit.storage.naming import holding, own_name, set_aside
from circuitkit.workflow.circuit import Circuit, task_for
from circuitkit.workflow.rendering import inline_page, write_page
from circuitkit.workflow.results import Results

ALWAYS_THERE = {"circuit", "examples", "findings", "notes", "performance", "settings", "size"}


def default_report_path(circuit: Circuit) -> Path:
    """Return a place beside a circuit of our own, or under results/ for another tool's."""
    path = circuit.artifact_path or Path("results/circuit.pt")
    stem = Path(path.name.removesuffix(".gz")).stem
    if circuit.provenance.config:
        return path.with_name(f"{stem}_report.json")
    return Path(f"results/{stem}_{circuit.fingerprint[:8]}_report.json")  # MIB's share one name


def describe_performance(result: Mapping[str, Any]) -> str:
    """Put a stored `Performance` into one line."""
    parts = [f"{result['metric']} {result['clean']:.3f}"]
    if result["corrupted"] is not None:
        parts[0] += f" (corrupted {result['corrupted']:.3f})"
    if result["accuracy"] is not None:
        parts.append(f"answer beats foil {result['accuracy']:.0%}")
    parts.append(f"answer on top {result['top_1']:.0%}")
    parts.append(f"answer probability {result['answer_probability']:.3g}")
    return f"Model: {', '.join(parts)}" + ("; no signal" if result["problem"] else "")


class Report(Results):
    """The results of an evaluation. Printing it shows the findings.

    It is a mapping with the JSON report's keys, which are also attributes, as in `report.cpr`.
    """

    _required = ALWAYS_THERE
    _if_another_kind = "is not an evaluation report"
    _if_another_circuit = "is not an evaluation of this circuit at this sparsity"

    def save(self, path: str | os.PathLike[str], **extras: Any) -> None:
        """Write the JSON report or, by the suffix, the page or a figure; see `Circuit.plot`."""
        if Path(path).suffix == ".json":
            write_files({Path(path): json_bytes(self._results)})
        else:
            write_page(Path(path), self.circuit, self, **extras)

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

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("_results", ()):
            raise AttributeError(f"the report has no '{key}'")
        return self._results[key]

    def __repr__(self) -> str:
        return "\n".join(f"{label}: {text}" for label, text in self["findings"].items())

    def _repr_html_(self) -> str:
        return inline_page(self.circuit, self)


def is_outdated(report: Report) -> bool:
    """Say whether the circuit's task, with today's data and plugins, differs from that judged."""
    try:
        task = task_for(report.circuit, None)
    except InputError:
        spec = report.circuit.provenance.found_with.task
        if isinstance(spec, Mapping) or (spec and Path(spec).is_file()):
            return True  # it is here, but its data no longer fits it
        # The task is not on this machine, so only its name can be compared.
        return report.circuit.task not in ("", report["task"])
    key = content_key([task, list(report["settings"]["pillars"])])
    return key is None or key != report.get("inputs")


def stored_report(circuit: Circuit) -> Report | None:
    """Return the fullest current evaluation beside a circuit, on its own model and task."""

    def is_current(path: Path) -> bool:
        report = Report.load(path, circuit)
        return not report["model_difference"] and not is_outdated(report)

    reports = [
        Report.load(path, circuit) for path in holding(default_report_path(circuit), is_current)
    ]
    return max(
        reports, key=lambda r: (len(r["settings"]["pillars"]), r["num_examples"]), default=None
    )
