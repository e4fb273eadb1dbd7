"""One JSON document that holds the rows, in any of the layouts that people and pandas write."""

import json
from collections.abc import Iterator
from typing import Any

from circuitkit import InputError, Record, Request
from circuitkit.data.records import column_key
from circuitkit.errors import suggest
from circuitkit_tasks.sources import jsonl_file
from circuitkit_tasks.sources.files import JsonOptions, not_text, open_text
from circuitkit_tasks.sources.json_objects import decode, records

MAX_CHARACTERS = 2**28
"""A document is held whole, in several times this much memory."""
DEEPEST = 4
"""How many objects down a list of rows is looked for."""


def _lists_of_objects(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield ".".join(path), value
    elif isinstance(value, dict) and len(path) < DEEPEST:
        for key, item in value.items():
            yield from _lists_of_objects(item, (*path, key))


def _from_columns(columns: dict[str, Any], origin: str) -> list[dict[str, Any]]:
    """Each column is a list, or an object with a value for each row's index."""
    indexed = {
        name: column if isinstance(column, dict) else dict(enumerate(column))
        for name, column in columns.items()
    }
    first, *others = indexed.values()
    if any(column.keys() != first.keys() for column in others):
        raise InputError(f"The columns of {origin} differ in length")
    return [{name: column[index] for name, column in indexed.items()} for index in first]


def _rows(document: Any, request: Request, origin: str) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError(f"{origin} holds a single value, and no list of rows")
    wanted = set(map(column_key, request.required + request.optional))
    named = {key: value for key, value in document.items() if column_key(key) in wanted}
    data = document.get("data") if isinstance(document.get("columns"), list) else None
    if isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in data]
    if len(named) > 1 and all(isinstance(value, list | dict) for value in named.values()):
        return _from_columns(named, origin)
    values = list(document.values())
    is_by_id = values and all(isinstance(value, dict) for value in values)
    if is_by_id and wanted & set(map(column_key, values[0])):
        return values
    lists = dict(_lists_of_objects(document))
    fitting = {key: rows for key, rows in lists.items() if wanted & set(map(column_key, rows[0]))}
    lists = fitting if fitting or len(named) > 1 else lists  # else it may be a single row
    if len(lists) > 1:
        raise InputError(
            f"{origin} has several lists of rows; set source.records to one of: "
            f"{', '.join(list(lists)[:20])}"
        )
    return next(iter(lists.values()), [document])


def _under(document: Any, options: JsonOptions) -> Any:
    for key in str(options.records).split("."):
        if not isinstance(document, dict) or key not in document:
            hint = suggest(key, list(document)[:30] if isinstance(document, dict) else ())
            raise InputError(f"source.records: {options.path} has no key '{key}' there; {hint}")
        document = document[key]
    return document


def _objects(rows: list[Any], origin: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(
                f"{origin}, row {number}: each row must be an object, such as "
                '{"prompt": "...", "answer": "..."}'
            )
        yield number, row


def _is_one_object_a_line(start: str) -> bool:
    """pandas and datasets write JSON lines under the name .json."""
    first, _, rest = start.lstrip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[:1] == "{"


def read(options: JsonOptions, request: Request) -> Iterator[Record]:
    """Yield a record for each row. Its number in the list stands for its line."""
    with open_text(options, request) as file:
        text = file.read(2**20)
        if _is_one_object_a_line(text):
            return jsonl_file.read(options, request)
        text += file.read(MAX_CHARACTERS)
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{options.path} is over the 256 MiB limit for a JSON document; save it as JSON lines"
        )
    if "\0" in text:
        raise not_text(options)
    try:
        document = decode(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise InputError(f"{options.path} is empty") from None
        is_json = text.lstrip()[0] in "[{"
        raise InputError(
            f"{options.path}, line {error.lineno}, column {error.colno}: not valid JSON: "
            f"{error.msg}" + ("" if is_json else ". If it is a table, set source.type to csv")
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{options.path} cannot be read: {error}") from None
    rows = _rows(_under(document, options) if options.records else document, request, options.path)
    return records(_objects(rows, options.path), request, f"{options.path}, row")
