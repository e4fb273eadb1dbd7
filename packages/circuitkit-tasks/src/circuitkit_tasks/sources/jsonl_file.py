"""One JSON object on each line."""

import json
from collections.abc import Iterator

import attrs

from circuitkit import InputError, Record, Request
from circuitkit_tasks.sources.text_file import FileOptions, as_text, read_lines

# Numbers stay as they were typed: 1.50 is not 1.5 to a tokenizer.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode


def read(options: FileOptions, request: Request) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    # After the first row, a missing key is an empty cell rather than a missing column.
    lenient = attrs.evolve(request, required=(), optional=request.required + request.optional)
    keys: tuple[str, ...] | None = None
    for line, text in enumerate(read_lines(options, request), 1):
        if not text.strip():
            continue
        try:
            if text.lstrip().startswith("["):
                raise ValueError("this is a JSON array")
            values = _decode(text)
            if not isinstance(values, dict):
                raise ValueError("not an object")
            if "\\ud" in text.lower():
                json.dumps(
                    values, ensure_ascii=False
                ).encode()  # half of a surrogate pair is not text
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{options.path}, line {line}: {getattr(error, 'msg', error)}. Each line must hold "
                'one whole JSON object, such as {"prompt": "...", "answer": "..."}'
            ) from None
        if tuple(values) != keys:
            columns = (lenient if keys else request).match(values, f"{options.path}, line {line},")
            keys = tuple(values)
        cells = {name: as_text(values[key]) for name, key in columns.items()}
        yield Record(line, dict.fromkeys(request.required, "") | cells)
