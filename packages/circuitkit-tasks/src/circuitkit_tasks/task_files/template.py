"""A part of a row as a task file gives it: a column's name, or a template over columns.

A template names a column as `{column}` or, in Jinja's way, as `{{ column }}`. Anything more that
Jinja has, such as filters and loops, runs in its sandbox. A cell is only ever put in as text, so
braces in the data mean nothing.
"""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any

from circuitkit import InputError

_JINJA_NAME = re.compile(r"(?<!\{)\{\{\s*([^\W\d][\w.]*)\s*\}\}")
_MAYBE_JINJA = re.compile(r"\{\{.*?\}\}", re.S)
_CONDITIONAL = re.compile(r"\{%|\b(?:if|or|default)\b")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_JINJA_OR_FIELD = re.compile(
    r"\{%\s*raw.*?endraw\s*%\}|\{%.*?%\}|\{\{.*?\}\}|\{#.*?#\}|\{([^{}]+)\}", re.S
)


class _Truth(str):
    """A cell such as `false`, which prints as it was typed and counts as what it says."""

    def __bool__(self) -> bool:
        return self.lower() == "true"

    def __eq__(self, other: object) -> bool:
        return bool(self) == other if isinstance(other, bool) else str(self) == other

    __hash__ = str.__hash__


def _for_jinja(cell: Any) -> Any:
    """Conditions and indices need numbers and truths, where those print as they were typed."""
    if isinstance(cell, dict):
        return {key: _for_jinja(item) for key, item in cell.items()}
    if not isinstance(cell, str):
        return cell
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell):
        return int(cell)
    return _Truth(cell) if cell.lower() in ("true", "false") else cell


def _needs_jinja(text: str) -> bool:
    """Whether it has more of Jinja than names. `{{"key": 1}}` is only braces around text."""
    for block in _MAYBE_JINJA.findall(_JINJA_NAME.sub("", text)):
        from jinja2 import TemplateSyntaxError, meta

        with contextlib.suppress(TemplateSyntaxError):
            if meta.find_undeclared_variables(_sandbox().parse(block)):
                return True
    return "{%" in text


def _only_text(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise TypeError("a list or an object is not text; name one of its parts, or join it")
    return value


@functools.cache
def _sandbox() -> Any:
    from jinja2 import StrictUndefined, sandbox

    return sandbox.ImmutableSandboxedEnvironment(
        undefined=StrictUndefined, keep_trailing_newline=True, finalize=_only_text
    )


class Template:
    """A column's name, or text with columns' names in it."""

    def __init__(self, text: str) -> None:
        self.text, self._jinja = text, None
        if _needs_jinja(text):
            self._fields = self._compile()
        else:
            self._plain = _JINJA_NAME.sub(r"{\1}", text)
            self._fields = [name for name in _FIELD.findall(self._plain) if name]
        self.is_column = not (self._fields or self._jinja)
        self.columns = [text] if self.is_column else self._fields

    def _compile(self) -> list[str]:
        """Return the columns that it names."""
        from jinja2 import TemplateSyntaxError, meta

        in_braces = [name for name in _JINJA_OR_FIELD.findall(self.text) if name]
        source = _JINJA_OR_FIELD.sub(
            lambda match: f"{{{{ _cells[{match[1]!r}] }}}}" if match[1] else match[0], self.text
        )
        try:
            self._jinja = _sandbox().from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"The template {self.text!r} is not valid: {error}") from None
        variables = meta.find_undeclared_variables(_sandbox().parse(source)) - {"_cells"}
        return [*in_braces, *sorted(variables)]

    def fill(self, cells: Mapping[str, Any]) -> Any:
        """Fill it in. An empty cell makes the whole empty, so that the row is reported."""
        if self.is_column:
            return cells[self.text]
        if self._jinja:
            has_gap = any(
                isinstance(cells[n], str) and not cells[n].strip(" ") for n in self._fields
            )
            if has_gap and not _CONDITIONAL.search(self.text):
                return ""
            try:
                return self._jinja.render(_for_jinja(dict(cells)), _cells=cells)
            except Exception as error:  # a template can raise whatever its operations do
                raise InputError(f"Cannot fill the template {self.text!r}: {error}") from None
        for name in self._fields:
            if isinstance(cells[name], list | dict):
                return cells[name]  # a row refuses it by name
            if not str(cells[name]).strip(" "):
                return ""
        return _FIELD.sub(lambda at: str(cells[at[1]]) if at[1] else at[0][0], self._plain)
