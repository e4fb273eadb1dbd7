"""Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from circuitkit import InputError, Record, Request
from circuitkit.errors import first_line
from circuitkit_tasks.sources.files import PARQUET, PathOptions, as_text, checked_path

BATCH_ROWS = 4096
BUFFER_BYTES = 2**20
"""Without a buffer, a whole row group's column is read at once."""


def _cells(column: Any) -> list[Any]:
    """Arrow writes a float in its fewest digits, so a whole number that pandas made 3.0 is 3."""
    if pa.types.is_nested(column.type):
        return as_text(column.to_pylist())
    if pa.types.is_floating(column.type):
        column = compute.if_else(compute.is_nan(column), None, column)
    return column.cast(pa.large_string()).fill_null("").to_pylist()


def read(options: PathOptions, request: Request) -> Iterator[Record]:
    """Yield a record for each row. Its number stands for its line."""
    path, number = checked_path(options, request, PARQUET), 0
    try:
        with parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            columns = request.match(file.schema_arrow.names, options.path)
            names = list(dict.fromkeys(columns.values()))
            for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                cells = (_cells(batch[column]) for column in columns.values())
                for values in zip(*cells, strict=True):
                    number += 1
                    yield Record(number, dict(zip(columns, values, strict=True)))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {options.path} as Parquet: {first_line(error)}") from None
