"""Tables, as people type them and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from circuitkit import InputError, Record, Request
from circuitkit.data.records import column_key
from circuitkit_tasks.sources.text_file import FileOptions, read_lines

SEPARATORS = ",;\t|"
TITLE_LINES = 50
"""How far down the header may be."""


def _find_header(lines: list[str], request: Request) -> tuple[int, dict[str, Any]]:
    """The line and dialect that name the most of the columns wanted."""
    wanted = set(map(column_key, request.required))

    def fit(candidate: tuple[int, str]) -> tuple[int, bool]:
        cells = next(
            csv.reader(
                [lines[candidate[0]][:100_000]], delimiter=candidate[1], skipinitialspace=True
            )
        )
        return len(wanted & set(map(column_key, cells))), len(cells) > 1

    line, separator = max(itertools.product(range(len(lines)), SEPARATORS), key=fit)
    # A header typed as `a, b` shows that a space after the separator is not part of a cell.
    padded = lines[line].count(separator + " ") == lines[line].count(separator) > 0
    return line, {"delimiter": separator, "skipinitialspace": padded}


class _Shifts:
    """Finds a row that an unquoted separator has shifted, even if only an empty cell fell off.

    That looks like a row with a separator at its end, so it passes only if all the rows have one.
    """

    def __init__(self, header: list[str], last_in_use: int, origin: str, separator: str) -> None:
        self.header, self.origin, self.separator = header, origin, separator
        self.named = max(i for i, name in enumerate(header, 1) if name.strip())
        self.ends_in_use = last_in_use == self.named - 1
        self.first: tuple[int, int] | None = None
        """The first row's line, and how many cells it has beyond the header's."""
        self.short_rows, self.padded_columns = 0, set[int]()
        """How many rows have left their last cells out, and where theirs began with a space."""

    def check(self, line: int, cells: list[str]) -> None:
        extra = max(0, len(cells) - len(self.header))
        self.first = self.first or (line, extra)
        # Prose and numbers are what hold commas. Were every row shifted, the last column would be
        # empty throughout, which one in use is not.
        continues = extra and any(cell[:1].isspace() or cell[:1].isdigit() for cell in cells[1:])
        if "".join(cells[self.named :]).strip() or (continues and not self.ends_in_use):
            self._refuse(line, len(cells))
        if len(cells) < self.named or self.short_rows:
            self._check_against_short_rows(line, cells)
        if extra != self.first[1]:
            line, extra = max(self.first, (line, extra), key=lambda row: row[1])
            self._refuse(line, len(self.header) + extra)

    def _check_against_short_rows(self, line: int, cells: list[str]) -> None:
        """Among rows that leave the last column out, a shifted one just fills it."""
        padded = {i for i, cell in enumerate(cells[: self.named - 1]) if cell[:1] == " "}
        if len(cells) < self.named:
            self.short_rows += 1
            self.padded_columns |= padded
        elif padded - self.padded_columns:
            raise InputError(
                f"{self.origin}, line {line}: more cells than earlier rows have, one of them "
                f"after a space; put a cell that holds {self.separator!r} in double quotes"
            )

    def _refuse(self, line: int, count: int) -> None:
        raise InputError(
            f"{self.origin}, line {line}: {count} cells under {self.named} columns; put a cell "
            f"that holds {self.separator!r} in double quotes, or remove a last one that is spare"
        )


def read(options: FileOptions, request: Request) -> Iterator[Record]:
    """Yield a table's records, whatever its separator and wherever its header is."""
    lines = read_lines(options, request)
    first = list(itertools.islice(lines, TITLE_LINES))
    if not any(line.strip() for line in first):
        return
    skipped, dialect = _find_header(first, request)
    table = csv.reader(itertools.chain(first[skipped:], lines), strict=True, **dialect)
    line = skipped + 1
    try:
        header = next(table)
        columns = {
            name: header.index(found) for name, found in request.match(header, options.path).items()
        }
        shifts = _Shifts(header, max(columns.values()), options.path, dialect["delimiter"])
        line = skipped + table.line_num + 1
        for cells in table:
            if "".join(cells).strip() and cells != header:
                shifts.check(line, cells)
                cells += [""] * (len(header) - len(cells))
                yield Record(line, {name: cells[index] for name, index in columns.items()})
            line = skipped + table.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{options.path}, line {line}: {error}. Close each quoted cell, and double any quote "
            "inside one"
        ) from None
