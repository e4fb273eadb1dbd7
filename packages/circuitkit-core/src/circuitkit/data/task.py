"""Tasks, their rows, and what sources and corruption strategies are handed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from circuitkit.errors import InputError, suggest

ChatMode = Literal["auto", "on", "off"]


@attrs.frozen
class Row:
    """One prompt and its answer, as text."""

    prompt: str
    answer: str
    corrupted_prompt: str | None = None
    corrupted_answer: str | None = None
    """The foil. Without one, the model's own preference chooses it."""
    more_answers: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """Other answers that count as right, as in greater-than."""
    more_foils: tuple[str, ...] = attrs.field(default=(), kw_only=True)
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
    options: Any


@attrs.frozen(kw_only=True)
class Task:
    name: str
    rows: Callable[[Context], Iterable[Row]]
    paired: bool = True
    """Whether the rows come with corrupted prompts."""
    corruption: Strategy | None = None
    """Fills in the corrupted prompts of rows that have none."""
    metric: str = "logit_diff"
    chat_template_mode: ChatMode = "auto"
    prepend_bos: bool = True
    reply_prefix: str = ""
    unequal_lengths: Literal["align", "drop", "error"] = "align"
    origin: str = ""
    """The data's name in messages, where it is not the task's."""
    file: Path | None = None
    """The task file that it was read from."""


@attrs.frozen
class Record:
    """One row of a source: its line, and its cells as text under the names asked for."""

    line: int
    cells: Mapping[str, str]


@attrs.frozen
class Request:
    """What a task file asks of its source."""

    folder: Path
    """Where relative paths start."""
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def match(self, header: Iterable[str], origin: object) -> dict[str, str]:
        """Each name asked for -> the column that has it, ignoring letter case and padding."""
        columns, found = list(header), {}
        for name in (*self.required, *self.optional):
            same = [column for column in columns if column == name] or [
                column for column in columns if column.strip().casefold() == name.strip().casefold()
            ]
            if len(same) > 1:
                raise InputError(f"{origin} has {len(same)} columns named '{name}'; keep one")
            if same:
                found[name] = same[0]
            elif name in self.required:
                raise InputError(f"{origin} has no column '{name}'; {suggest(name, columns[:30])}")
        return found
