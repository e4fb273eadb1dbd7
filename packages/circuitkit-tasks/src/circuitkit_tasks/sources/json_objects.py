"""Rows that are JSON objects, whether a file has one on each line or a list of them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from circuitkit import Record, Request
from circuitkit_tasks.sources.files import as_text

# Numbers stay as they were typed: 1.50 is not 1.5 to a tokenizer.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def decode(text: str) -> Any:
    """Parse JSON, with its numbers as text. Raise `ValueError` for what is not valid."""
    values = _DECODER.decode(text)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(values, ensure_ascii=False).encode()
        except UnicodeError:
            raise ValueError("it has half of a surrogate pair, which is not text") from None
    return values


def records(
    objects: Iterable[tuple[int, dict[str, Any]]], request: Request, place: str
) -> Iterator[Record]:
    """Yield a record for each (number, object). `place` is as in "data.json, row"."""
    # After the first row, a missing key is an empty cell rather than a missing column.
    lenient = attrs.evolve(request, required=(), optional=request.required + request.optional)
    empty = dict.fromkeys(request.required, "")
    keys: tuple[str, ...] | None = None
    for number, values in objects:
        if tuple(values) != keys:
            columns = (lenient if keys else request).match(values, f"{place} {number},")
            keys = tuple(values)
        yield Record(number, empty | {name: as_text(values[key]) for name, key in columns.items()})
