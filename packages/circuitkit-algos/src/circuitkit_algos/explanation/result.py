"""An explanation, and its file."""

import os
from pathlib import Path
from typing import Any

from circuitkit import Circuit, write_files
from circuitkit.storage.files import json_bytes, read_json
from circuitkit.storage.keys import content_key
from circuitkit.storage.naming import holding, own_name
from circuitkit.workflow.circuit import task_for
from circuitkit.workflow.rendering import inline_page, write_page
from circuitkit.workflow.report import default_report_path
from circuitkit.workflow.results import Results

ALWAYS_THERE = {"circuit", "examples", "logit_lens", "nodes", "notes", "roles"}


def default_path(circuit: Circuit) -> Path:
    """Return where a circuit's explanation goes, which is beside its evaluation."""
    path = default_report_path(circuit)
    return path.with_name(path.name.removesuffix("_report.json") + "_explanation.json")


class Explanation(Results):
    """What a circuit's nodes do, as a mapping with the JSON file's keys."""

    _required = ALWAYS_THERE
    _if_another_kind = "is not an explanation"
    _if_another_circuit = "explains another circuit, or another selection from it"

    @classmethod
    def stored(cls, circuit: Circuit) -> "Explanation | None":
        """Return the fullest one beside a circuit that is of its own model and present task."""

        def is_current(path: Path) -> bool:
            found = cls.load(path, circuit)
            key = content_key([task_for(circuit, None), list(found["roles"])])
            return not found["model_difference"] and key is not None and key == found["inputs"]

        found = [cls.load(path, circuit) for path in holding(default_path(circuit), is_current)]
        return max(found, key=lambda each: len(each.nodes), default=None)

    @property
    def nodes(self) -> dict[str, dict[str, Any]]:
        """Each node's entry, strongest first, and then those of any neurons."""
        return self["nodes"]

    def with_role(self, role: str) -> list[str]:
        """Return the names of the nodes that passed a role's test."""
        return [name for name, entry in self.nodes.items() if role in entry["roles"]]

    def role_here(self, name: str) -> str | None:
        """Return a node's first role, if it plays any on this task."""
        entry = self.nodes.get(name, {"roles": []})
        return next((r for r in entry["roles"] if entry["evidence"][r]["on_this_task"]), None)

    def save(self, path: str | os.PathLike[str], **extras: Any) -> None:
        """Write the JSON file or, by the suffix, the page or a figure; see `Circuit.plot`."""
        if Path(path).suffix == ".json":
            write_files({Path(path): json_bytes(self._results)})
        else:
            write_page(Path(path), self.circuit, None, explanation=self, **extras)

    def save_beside_circuit(self) -> Path:
        """Write the JSON file under a default name that no other explanation has."""
        path = own_name(
            default_path(self.circuit), lambda file: read_json(file)["request"] == self["request"]
        )
        self.save(path)
        return path

    def __repr__(self) -> str:
        return "\n".join(entry["sentence"] for entry in self.nodes.values())

    def _repr_html_(self) -> str:
        return inline_page(self.circuit, None, explanation=self)
