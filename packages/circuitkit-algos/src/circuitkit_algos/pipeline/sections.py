"""The sections that only a pipeline file has."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs

from circuitkit import Exporter
from circuitkit.config.conversion import is_offered
from circuitkit.config.document import resolve


@attrs.frozen(kw_only=True)
class CustomData:
    """A data file, and a template over its columns for each part of a row."""

    path: str
    clean_prompt: str
    clean_answer: str
    corrupt_prompt: str | None = None
    corrupt_answer: str | None = None
    task_name: str | None = None
    records: str | None = None
    sheet: str | None = None


@attrs.frozen(kw_only=True)
class ExportSection:
    """Where a checkpoint is written, and in which format."""

    unsupported: ClassVar = ("push_to_hub", "hub_repo", "hub_private", "overwrite")

    path: str
    intervention: Literal["pruning", "quantization"] | None = None
    """Accepted from the other CircuitKit's files. The export is of whatever was applied."""
    format: str = attrs.field(default="huggingface", validator=is_offered(Exporter))

    @property
    def folder(self) -> Path:
        """The checkpoint's folder."""
        return resolve(Path(), self.path)


@attrs.frozen(kw_only=True)
class VisualizeSection:
    """Whether the report page is written, and where."""

    unsupported: ClassVar = ("max_nodes", "max_edges", "edge_threshold")

    enabled: bool = True
    mode: Literal["graph"] = "graph"
    output: str | None = None


def custom_task(custom: CustomData, path: Path) -> dict[str, Any]:
    """Return the task file that a `custom_data` section stands for. `path` is its data."""
    schema = {
        "prompt": custom.clean_prompt,
        "answer": custom.clean_answer,
        "corrupted_prompt": custom.corrupt_prompt,
        "corrupted_answer": custom.corrupt_answer,
    }
    source = {"path": str(path.absolute()), "records": custom.records, "sheet": custom.sheet}
    source = {key: value for key, value in source.items() if value}
    return {
        "name": custom.task_name or Path(path.name.removesuffix(".gz")).stem,
        "source": source,
        "schema": schema,
    }
