"""Tables, as people type them and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from circuitkit import InputError, Record, Request
from circuitkit_tasks.sources.text_file import FileOptions, read_lines

SEPARATORS = ",;\t|"
TITLE_LINES = 50
"""How far down the header may be."""


def _find_header(lines: list[str], request: Request) -> tuple[int, dict[str, Any]]:
    """The line and dialect that name the most of the columns wanted."""
    wanted = {name.strip().casefold() for name in request.required}

    def fit(candidate: tuple[int, str]) -> tuple[int, bool]:
        cells = next(
            csv.reader(
                [lines[candidate[0]][:100_000]], delimiter=candidate[1], skipinitialspace=True
            )
        )
        return len(wanted & {cell.strip().casefold() for cell in cells}), len(cells) > 1

    line, separator = max(itertools.product(range(len(lines)), SEPARATORS), key=fit)
    # A header typed as `a, b` shows that a space after the separator is not part of a cell.
    padded = lines[line].count(separator + " ") == lines[line].count(separator) > 0
    return line, {"delimiter": separator, "skipinitialspace": padded}


def read(options: FileOptions, request: Request) -> Iterator[Record]:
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
        width = max(i for i, name in enumerate(header, 1) if name.strip())
        line = skipped + table.line_num + 1
        for cells in table:
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{options.path}, line {line}: {len(cells)} cells under {width} columns; "
                    f"put a cell that holds {dialect['delimiter']!r} in double quotes"
                )
            if "".join(cells).strip() and cells != header:
                cells += [""] * (len(header) - len(cells))
                yield Record(line, {name: cells[index] for name, index in columns.items()})
            line = skipped + table.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{options.path}, line {line}: {error}. Close each quoted cell, and double any quote "
            "inside one"
        ) from None
