"""Excel workbooks. A cell is the text that the sheet shows."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from circuitkit import InputError, Record, Request
from circuitkit.errors import first_line, suggest
from circuitkit_tasks.sources.files import WORKBOOK, WorkbookOptions, checked_path
from circuitkit_tasks.sources.header import TITLE_LINES, header_fit

MAX_UNPACKED_BYTES = 2**30
NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<part>0+))?(?P<percent>%?)")


def _number(value: float, pattern: str) -> str | None:
    """None for a format whose look depends on the computer's language."""
    if value >= 0:  # later sections are for negative numbers, and `_x` only leaves room
        pattern = re.sub(r";.*|_.", "", pattern)
    if pattern.lower() in ("general", "@"):
        return f"{value:.15g}"
    if not (match := NUMBER_FORMAT.fullmatch(pattern)):
        return None
    places = len(match["part"] or "")
    exact = Decimal(f"{value:.15g}").scaleb(2 if match["percent"] else 0)
    rounded = exact.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)
    width = len(match["whole"]) + (places and places + 1) + (rounded < 0)
    return f"{rounded:0{width}{',' if match['grouped'] else ''}f}{match['percent']}"


def _shown(cell: Any, origin: str) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A, is an empty cell
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and (text := _number(value, cell.number_format)):
        return text
    kind = "a date or a time" if cell.is_date else f"a number shown as {cell.number_format}"
    raise InputError(
        f"{origin}, cell {cell.coordinate}: this is {kind}, so the text that was typed is not "
        "known. Format the column as Text, and type it again"
    )


def _header(sheet: Any, request: Request) -> tuple[int, list[str]]:
    """The number of the row that names the most of the columns wanted, and its names."""
    sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
    first = itertools.islice(sheet.iter_rows(values_only=True), TITLE_LINES)
    rows = [["" if value is None else str(value) for value in row] for row in first] or [[]]
    return max(enumerate(rows, 1), key=lambda row: (header_fit(row[1], request), any(row[1])))


def _sheet(book: Any, options: WorkbookOptions, request: Request) -> Any:
    if options.sheet:
        if options.sheet not in book.sheetnames:
            hint = suggest(options.sheet, book.sheetnames)
            raise InputError(f"{options.path} has no sheet '{options.sheet}'; {hint}")
        return book[options.sheet]
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    fits = [header_fit(_header(sheet, request)[1], request)[0] for sheet in sheets]
    best = [sheet for sheet, fit in zip(sheets, fits, strict=True) if fit == max(fits)]
    if len(best) > 1 and max(fits):
        raise InputError(
            f"Several sheets of {options.path} have these columns; set source.sheet to one of: "
            f"{', '.join(sheet.title for sheet in best)}"
        )
    return best[0]


def _records(sheet: Any, request: Request, origin: str) -> Iterator[Record]:
    first, header = _header(sheet, request)
    places = {name: header.index(found) for name, found in request.match(header, origin).items()}
    names = {name: header[place] for name, place in places.items()}
    for line, row in enumerate(sheet.iter_rows(min_row=first + 1), first + 1):
        cells = {
            name: _shown(row[place], origin) if place < len(row) else ""
            for name, place in places.items()
        }
        if "".join(cells.values()).strip() and cells != names:
            yield Record(line, cells)


def read(options: WorkbookOptions, request: Request) -> Iterator[Record]:
    """Yield the records of the sheet that has the columns. A formula gives its stored result."""
    path = checked_path(options, request, WORKBOOK)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{options.path} is over the 1 GiB limit for an unpacked workbook; save the "
                    "sheet as CSV"
                )
            if "xl/workbook.xml" not in archive.namelist():
                raise InputError(
                    f"{options.path} is a zip archive, such as an OpenDocument file, but no Excel "
                    "workbook; save the sheet as .xlsx or CSV"
                )
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(book):
                yield from _records(_sheet(book, options, request), request, options.path)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        raise InputError(f"{options.path} is damaged: {first_line(error)}") from None
