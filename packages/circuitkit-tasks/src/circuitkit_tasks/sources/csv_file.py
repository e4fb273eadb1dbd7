"""Tables, as people type them and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from circuitkit import InputError, Record, Request
from circuitkit.data.pairs import GUARDED
from circuitkit.storage.files import FORMULA_STARTS
from circuitkit_tasks.sources.files import FileOptions, read_lines
from circuitkit_tasks.sources.header import TITLE_LINES, header_fit

SEPARATORS = ",;\t|"
QUOTED_LINES = 1000
"""How many lines, from the first with a quotation mark, show whether a file quotes its cells."""
_CELL = r'(?:"(?:[^"]|"")*+"|(?!")[^\t\n]*+)'
WELL_QUOTED = re.compile(rf'(?:{_CELL}[\t\n])*+(?P<open>"(?:[^"]|"")*+)?')


def _find_header(lines: list[str], request: Request, separators: str) -> tuple[int, dict[str, Any]]:
    """The line and dialect that name the most of the columns wanted."""

    def fit(candidate: tuple[int, str]) -> tuple[tuple[int, int], bool]:
        line, separator = candidate
        text = lines[line][:100_000]
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        return header_fit(cells, request), len(cells) > 1

    line, separator = max(itertools.product(range(len(lines)), separators), key=fit)
    # A header typed as `a, b` shows that a space after the separator is not part of a cell.
    padded = lines[line].count(separator + " ") == lines[line].count(separator) > 0
    return line, {"delimiter": separator, "skipinitialspace": padded}


def _quotes_cells(lines: Iterator[str]) -> bool:
    """Spreadsheets quote the cells of a tab-separated file, but most programs just join them.

    In a file of the second kind, a cell that starts with a quotation mark need not end with one.
    """
    quoted = itertools.dropwhile(lambda line: '"' not in line, lines)
    window = list(itertools.islice(quoted, QUOTED_LINES))
    match = WELL_QUOTED.fullmatch("".join(window).removesuffix("\n") + "\n")
    # The window may end inside a cell, but the file may not.
    return match is not None and not (match["open"] and len(window) < QUOTED_LINES)


def _refuse_json(first: list[str], origin: str) -> None:
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(first)):
        raise InputError(f"{origin} is JSON; set source.type to json")


def _unguarded(cell: str) -> str:
    """`data export` puts an apostrophe before what a spreadsheet would run as a formula."""
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell


class _Shifts:
    """Finds a row that an unquoted separator has shifted, even if only an empty cell fell off.

    That looks like a row with a separator at its end, so it passes only if all the rows have one.
    """

    def __init__(self, header: list[str], last_in_use: int, origin: str, separator: str) -> None:
        self.header, self.origin, self.separator = header, origin, separator
        self.named = max((i for i, name in enumerate(header, 1) if name.strip()), default=1)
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


def read_tabbed(options: FileOptions, request: Request) -> Iterator[Record]:
    """Yield the records of a table that is most likely separated by tabs."""
    return read(options, request, "\t" + SEPARATORS)


def read(options: FileOptions, request: Request, separators: str = SEPARATORS) -> Iterator[Record]:
    """Yield a table's records, whatever its separator and wherever its header is."""
    lines = read_lines(options, request)
    first = list(itertools.islice(lines, TITLE_LINES))
    if not any(line.strip() for line in first):
        return
    _refuse_json(first, options.path)
    skipped, dialect = _find_header(first, request, separators)
    again = itertools.islice(read_lines(options, request), skipped, None)
    if dialect["delimiter"] == "\t" and not _quotes_cells(again):
        dialect["quoting"] = csv.QUOTE_NONE
    table = csv.reader(itertools.chain(first[skipped:], lines), strict=True, **dialect)
    line = skipped + 1
    try:
        header = next(table)
        columns = {
            name: header.index(found) for name, found in request.match(header, options.path).items()
        }
        shifts = _Shifts(
            header, max(columns.values(), default=0), options.path, dialect["delimiter"]
        )
        line, is_export = skipped + table.line_num + 1, GUARDED in first[0]
        for cells in table:
            if "".join(cells).strip() and cells != header:
                shifts.check(line, cells)
                cells += [""] * (len(header) - len(cells))
                if is_export:
                    cells = list(map(_unguarded, cells))
                yield Record(line, {name: cells[index] for name, index in columns.items()})
            line = skipped + table.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{options.path}, line {line}: a cell is over the limit of "
                f"{csv.field_size_limit():,} characters. Is a closing quote missing?"
            ) from None
        raise InputError(
            f"{options.path}, line {line}: {error}. Close each quoted cell, and double any quote "
            "inside one"
        ) from None
