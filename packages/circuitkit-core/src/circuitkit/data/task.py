"""Tasks, their rows, and what sources and corruption strategies are handed."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from circuitkit.errors import InputError, suggest

ChatMode = Literal["auto", "on", "off"]


def _is_text(row: "Row", field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, str) and value is not field.default:
        place = f"Line {row.line}" if row.line else "A row"
        raise InputError(f"{place} has {str(value)[:60]} as its {field.name}, which must be text")


def _as_tuple(texts: Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def column_key(name: str) -> str:
    """The same for all spellings of a column's name: `Corrupted Answer` is `corrupted_answer`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def resolve(folder: Path, name: str) -> Path:
    """A path as typed in a file that is in `folder`."""
    return folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on `~name`)


@attrs.frozen
class Row:
    """One prompt and its answer, as text."""

    prompt: str = attrs.field(validator=_is_text)
    answer: str = attrs.field(validator=_is_text)
    corrupted_prompt: str | None = attrs.field(default=None, validator=_is_text)
    corrupted_answer: str | None = attrs.field(default=None, validator=_is_text)
    """The foil. Without one, the model's own preference chooses it."""
    more_answers: tuple[str, ...] = attrs.field(default=(), converter=_as_tuple, kw_only=True)
    """Other answers that count as right, as in greater-than."""
    more_foils: tuple[str, ...] = attrs.field(default=(), converter=_as_tuple, kw_only=True)
    line: int = attrs.field(default=0, kw_only=True)
    """Its line in a file. Other rows are numbered from 1 as they come."""


@attrs.frozen
class Context:
    """What a task's generator or a corruption strategy may depend on."""

    tokenizer: Any
    seed: int
    rows: Sequence[Row] = ()
    """For a strategy: a sample of the task's rows."""


@attrs.frozen
class Strategy:
    """A corruption strategy by name, with its options."""

    name: str
    options: Any = None
    """None for its defaults."""


@attrs.frozen(kw_only=True)
class Task:
    name: str
    rows: Callable[[Context], Iterable[Row]] = attrs.field(validator=attrs.validators.is_callable())
    test_rows: Callable[[Context], Iterable[Row]] | None = None
    """Rows set aside for evaluation, which otherwise takes those that discovery did not."""
    paired: bool = True
    """Whether the rows come with corrupted prompts."""
    corruption: Strategy | None = None
    """Fills in the corrupted prompts of rows that have none."""
    metric: str = "logit_diff"
    chat_template_mode: ChatMode = "auto"
    chat_template_kwargs: Mapping[str, Any] = attrs.field(factory=dict, hash=False)
    prepend_bos: bool = True
    eos_as_bos: bool = False
    """Whether EOS goes first where the tokenizer has no BOS, as it does in MIB."""
    reply_prefix: str = ""
    unequal_lengths: Literal["align", "drop", "error"] = "align"
    spec: str | dict[str, Any] | None = None
    """The path of its task file, or the dict that stood in for one."""

    @property
    def origin(self) -> str:
        """The data's name in messages."""
        return getattr(self.rows, "origin", self.name)


@attrs.frozen
class Record:
    """One row of a source: its line, and its cells under the names asked for."""

    line: int
    cells: Mapping[str, Any]
    """Text, or lists and dicts of text."""


@attrs.frozen
class Request:
    """What a task file asks of its source."""

    folder: Path
    """Where relative paths start."""
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def locate(self, name: str) -> Path:
        return resolve(self.folder, name)

    def match(self, header: Iterable[str], origin: object) -> dict[str, str]:
        """Each name asked for -> the column that has it, however its words are cased or joined."""
        columns, found = list(header), {}
        for name in (*self.required, *self.optional):
            same = [column for column in columns if column == name] or [
                column for column in columns if column_key(column) == column_key(name)
            ]
            if len(same) > 1:
                raise InputError(f"{origin} has {len(same)} columns named '{name}'; keep one")
            if same:
                found[name] = same[0]
            elif name in self.required:
                raise InputError(f"{origin} has no column '{name}'; {suggest(name, columns[:30])}")
        return found
