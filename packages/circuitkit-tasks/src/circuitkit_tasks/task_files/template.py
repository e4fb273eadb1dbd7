"""A part of a row as a task file gives it: a column's name, or text with {columns} in braces."""

import re
from collections.abc import Mapping
from typing import Any

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    """A column's name, or text with columns' names in braces."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fields = [name for name in _FIELD.findall(text) if name]
        self.columns = self._fields or [text]

    def fill(self, cells: Mapping[str, Any]) -> Any:
        """Fill it in. An empty cell makes the whole empty, so that the row is reported."""
        if not self._fields:
            return cells[self.text]
        for name in self._fields:
            if not isinstance(cells[name], str):
                return cells[name]  # a row refuses it by name
            if not cells[name].strip(" "):
                return ""
        return _FIELD.sub(lambda match: cells[match[1]] if match[1] else match[0][0], self.text)
