"""Cells that hold more than text: lists and objects, and the fields inside them."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from circuitkit import InputError, Record
from circuitkit.data.records import column_key
from circuitkit.errors import suggest
from circuitkit_tasks.sources.files import as_text

FIRST_ROWS = 1000
"""How many rows are looked at to tell what kind of file this is."""
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(r"""[\[{]\s*(?:np\.str_\()?['"]""")


def _from_python(text: str) -> Any:
    """A list as Python prints it, or as NumPy does, with no commas."""
    # Each pattern takes a whole string at a time, so that nothing inside one is rewritten.
    text = re.sub(rf"np\.str_\(({_STRING})\)|({_STRING})", lambda at: at[1] or at[2], text)
    text = re.sub(rf"""({_STRING})(\s+(?=['"]))?""", lambda at: at[1] + ", " * bool(at[2]), text)

    class NumbersAsTyped(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_number = isinstance(getattr(node, "value", None), int | float)
            if is_number or isinstance(node, ast.UnaryOp):
                return ast.Constant(ast.get_source_segment(text, node))
            return self.generic_visit(node)

    return ast.literal_eval(NumbersAsTyped().visit(ast.parse(text, mode="eval")))


def parse_cell(text: str) -> Any:
    """Return the list or object that a cell spells in JSON or Python, or else None.

    Numbers stay as they were typed: 1.50 is not 1.5 to a tokenizer.
    """
    for parse in (partial(json.loads, parse_int=str, parse_float=str), _from_python):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
            return parse(text.strip())
    return None


def as_list(cell: Any) -> Any:
    """Return a cell that spells a list of quoted words as that list, and any other as it is.

    `[1, 2]` stays text, since it may be the very answer.
    """
    if not (isinstance(cell, str) and _QUOTED_LIST.match(cell)):
        return cell
    items = parse_cell(cell)
    if isinstance(items, set):
        items = sorted(items, key=str)
    return [item for item in items if item is not None] if isinstance(items, list) else cell


class NestedFields:
    """Reaches fields such as `metadata.receiver`, unless a column has that very name."""

    def __init__(self, required: Sequence[str], optional: Sequence[str], origin: str) -> None:
        self.origin = origin
        self.paths = {name: name.split(".") for name in (*required, *optional) if "." in name}
        self.required = tuple(name for name in required if name not in self.paths)
        """The columns to ask a source for."""
        roots = (path[0] for path in self.paths.values())
        self.optional = tuple(dict.fromkeys((*optional, *self.paths, *roots)))
        self._needed = set(required)

    def _reach(self, cells: Mapping[str, Any], name: str) -> Any:
        """Raises `InputError` if the field is not there."""
        value: Any = cells
        for depth, key in enumerate(self.paths[name]):
            value = parse_cell(value) if isinstance(value, str) else value
            fields = dict(enumerate(value)) if isinstance(value, list) else value
            found = int(key) if isinstance(value, list) and key.isdecimal() else key
            if isinstance(value, Mapping) and key not in value:
                found = next((k for k in value if column_key(str(k)) == column_key(key)), key)
            if not isinstance(fields, Mapping) or found not in fields:
                known = map(str, list(fields)[:30]) if isinstance(fields, Mapping) else ()
                hint = f"; {suggest(key, known)}" if depth else f", nor a column '{key}'"
                raise InputError(f"{self.origin} has no field '{name}'{hint}")
            value = fields[found]
        return value

    def filled(self, records: Iterable[Record]) -> Iterator[Record]:
        """Add the fields to each record. One that a row lacks is empty, unless most lack it."""
        records = iter(records)
        first = list(itertools.islice(records, FIRST_ROWS))
        for name in self._needed & self.paths.keys():
            self._check(name, first)
        for record in itertools.chain(first, records):
            cells = dict(record.cells)
            for name in self.paths.keys() - cells.keys():
                try:
                    cells[name] = as_text(self._reach(record.cells, name))
                except InputError:
                    cells[name] = ""
            yield Record(record.line, cells)

    def _check(self, name: str, records: Sequence[Record]) -> None:
        faults = []
        for record in (record for record in records if name not in record.cells):
            try:
                self._reach(record.cells, name)
            except InputError as fault:
                faults.append(fault)
        if 2 * len(faults) > len(records):
            raise faults[0]
