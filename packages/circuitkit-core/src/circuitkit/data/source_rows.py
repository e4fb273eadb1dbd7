"""Build rows from a source's records, as a task file's schema says."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from circuitkit.data.choices import (
    LETTERS,
    AnswerFormat,
    Choices,
    infer_format,
    lettered,
    multiple_choice,
    pose,
)
from circuitkit.data.task import Context, Record, Request, Row
from circuitkit.data.template import Template
from circuitkit.errors import InputError
from circuitkit.hookspecs import Source

UNMAPPED = ("corrupted_prompt", "corrupted_answer")
"""Columns that are simply named after these parts need no mapping."""
FIRST_ROWS = 1000


@attrs.frozen(kw_only=True)
class Schema:
    """For each part of a row, its column or a template over columns."""

    prompt: str
    answer: str
    corrupted_prompt: str | None = None
    corrupted_answer: str | None = None
    context: str | None = None
    choices: tuple[str, ...] = ()
    """One column that holds a list, or a column for each option."""

    def __attrs_post_init__(self) -> None:
        columns = [*self.parts.values(), *self.choices]
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise ValueError(f"the column '{twice[0]}' is given twice; each part needs its own")

    @property
    def parts(self) -> dict[str, str]:
        return {part: text for part, text in attrs.asdict(self).items() if isinstance(text, str)}


@attrs.frozen
class SourceRows:
    """Reads a source afresh each time that it is called."""

    source: Source
    options: Any
    schema: Schema
    folder: Path
    prompt_template: str | None = None
    answer_format: AnswerFormat | None = None
    exchanges_options: bool = True
    """Whether a multiple-choice row with no corrupted prompt gets one by moving its answer."""

    @property
    def origin(self) -> str:
        return getattr(self.options, "path", None) or getattr(
            self.options, "dataset_id", self.source.name
        )

    def __call__(self, context: Context | None = None) -> Iterator[Row]:
        parts = {part: Template(text) for part, text in self.schema.parts.items()}
        template = Template(self.prompt_template) if self.prompt_template else None
        if template and not {"prompt", self.schema.prompt} & set(template.columns):
            raise InputError("prompt_template must hold {prompt}, or the name of its column")
        own = {*parts, *(["choices"] if self.schema.choices else [])}
        columns = [name for part in parts.values() for name in part.columns]
        columns += [
            *self.schema.choices,
            *(n for n in (template.columns if template else ()) if n not in own),
        ]
        unmapped = tuple(part for part in UNMAPPED if part not in parts)
        records = iter(
            self.source.load()(
                self.options, Request(self.folder, tuple(dict.fromkeys(columns)), unmapped)
            )
        )
        form = self.answer_format
        if self.schema.choices and form is None:
            first = list(itertools.islice(records, FIRST_ROWS))
            form = infer_format(
                (self._choices(r), str(parts["answer"].fill(r.cells))) for r in first
            )
            records = itertools.chain(first, records)
        for record in records:
            cells: dict[str, Any] = {part: record.cells.get(part) for part in unmapped}
            for part, text in parts.items():
                cells[part] = text.fill(record.cells)
            for part, more in (("answer", "more_answers"), ("corrupted_answer", "more_foils")):
                if isinstance(listed := cells[part], list) and all(
                    isinstance(x, str) for x in listed
                ):
                    cells[part], cells[more] = next(iter(listed), ""), tuple(listed[1:])
            passage = cells.pop("context", None)
            row = Row(**cells, line=record.line)
            if template or passage or self.schema.choices:
                row = self._posed(
                    row, record, {**record.cells, **cells, "context": passage or ""}, template, form
                )
            yield row

    def _choices(self, record: Record) -> Choices:
        cells = [record.cells[name] for name in self.schema.choices]
        return Choices.read(
            cells[0] if len(cells) == 1 else [cell for cell in cells if cell], record.line
        )

    def _posed(
        self,
        row: Row,
        record: Record,
        fields: Mapping[str, Any],
        template: Template | None,
        form: AnswerFormat | None,
    ) -> Row:
        def render(question: str, options: Sequence[str]) -> str:
            if not question.strip(" "):
                return ""
            if template:
                given = {
                    "prompt": question,
                    self.schema.prompt: question,
                    "choices": lettered(options),
                }
                return str(
                    template.fill(
                        {
                            **fields,
                            **(given if options else given | {"choices": fields.get("choices")}),
                        }
                    )
                )
            question = f"{fields['context']}\n{question}" if fields["context"] else question
            return pose(question, options) if options else question

        options: Sequence[str] = ()
        if self.schema.choices and form:
            choices = self._choices(record)
            options, correct = choices.options, choices.find(row.answer, form)
            if correct is not None and row.corrupted_prompt is None and self.exchanges_options:
                return attrs.evolve(
                    multiple_choice(row.prompt, options, correct, render), line=row.line
                )

            def letter(text: str) -> str:
                """Empty, and so reported, if it names no option."""
                return "" if (place := choices.find(text, form)) is None else f" {LETTERS[place]}"

            foil = row.corrupted_answer and letter(row.corrupted_answer)
            row = attrs.evolve(row, answer=letter(row.answer), corrupted_answer=foil)
        corrupted = row.corrupted_prompt and render(row.corrupted_prompt, options)
        return attrs.evolve(row, prompt=render(row.prompt, options), corrupted_prompt=corrupted)
