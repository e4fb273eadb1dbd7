"""What `patch` returns, and its files."""

import os
from pathlib import Path
from typing import Any

import attrs

from circuitkit import InputError, write_files
from circuitkit.config.conversion import to_plain
from circuitkit.storage.files import csv_bytes, json_bytes
from circuitkit_algos.patching.tables import COLUMNS, PatchTable

SUFFIXES = (".csv", ".json", ".svg", ".pdf", ".png")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Patching:
    """What `patch` found. Index it by a table's number, its site, or its (site, direction)."""

    tables: list[PatchTable]
    num_examples: int
    performance: dict[str, Any]
    """How the whole model does on these rows, as in an evaluation's report."""

    def __getitem__(self, key: int | str | tuple[str, str]) -> PatchTable:
        if isinstance(key, int):
            return self.tables[key]
        for table in self.tables:
            if key in (table.site, (table.site, table.direction)):
                return table
        raise KeyError(key)

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each cell of each table, as `pandas.DataFrame` takes them."""
        return [record for table in self.tables for record in table.records()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cells as .csv or .json, or draw them as .svg, .pdf or .png."""
        path = Path(path)
        if path.suffix not in SUFFIXES:
            raise InputError(f"Cannot write {path}: its name must end in {' or '.join(SUFFIXES)}")
        if path.suffix == ".csv":
            contents = csv_bytes([COLUMNS, *(list(cell.values()) for cell in self.records())])
        elif path.suffix == ".json":
            about = {"num_examples": self.num_examples, "performance": self.performance}
            contents = json_bytes(to_plain(about | {"cells": self.records()}))
        else:
            from circuitkit_algos.patching.figure import patching_figure

            contents = patching_figure(self.tables, path.suffix)
        write_files({path: contents})

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.tables))
