"""Find the header of a table that may have a title above it."""

from collections.abc import Iterable

from circuitkit import Request
from circuitkit.data.records import column_key

TITLE_LINES = 50
"""How far down the header may be."""


def header_fit(cells: Iterable[str], request: Request) -> tuple[int, int]:
    """Count the required columns that these cells name, and then the optional ones."""
    keys = set(map(column_key, cells))
    required, optional = (set(map(column_key, n)) for n in (request.required, request.optional))
    return len(keys & required), len(keys & optional)
