"""One JSON object on each line."""

from collections.abc import Iterator
from typing import Any

from circuitkit import InputError, Record, Request
from circuitkit_tasks.sources.files import FileOptions, read_lines
from circuitkit_tasks.sources.json_objects import decode, records


def _fault(text: str, is_first: bool, error: Exception) -> str:
    start = text.strip()
    if is_first and (start.startswith("[") or start == "{"):
        kind = "a JSON array" if start.startswith("[") else "one JSON document"
        return f"this is {kind}; set source.type to json"
    if is_first and not start.startswith("{") and any(mark in start for mark in ",;\t"):
        return "this looks like a table; set source.type to csv"
    return (
        f"{getattr(error, 'msg', error)}. Each line must hold one whole JSON object, such as "
        '{"prompt": "...", "answer": "..."}'
    )


def _objects(options: FileOptions, request: Request) -> Iterator[tuple[int, dict[str, Any]]]:
    is_first = True
    for line, text in enumerate(read_lines(options, request), 1):
        if text.isspace():
            continue
        try:
            if not isinstance(values := decode(text), dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            fault = _fault(text, is_first, error)
            raise InputError(f"{options.path}, line {line}: {fault}") from None
        is_first = False
        yield line, values


def read(options: FileOptions, request: Request) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    return records(_objects(options, request), request, f"{options.path}, line")
