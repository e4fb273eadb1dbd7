"""Build rows from a source's records, as a task file's schema says."""

import itertools
from collections.abc import Iterator, Sequence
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
from circuitkit.data.task import Context, Record, Request, Row, column_key, resolve
from circuitkit.data.template import Template
from circuitkit.errors import InputError
from circuitkit.hookspecs import Source

UNMAPPED = {
    "corrupted_prompt": ("corrupted_prompt", "corrupt_prompt"),
    "corrupted_answer": (
        "corrupted_answer",
        "corrupt_answer",
        "foil",
        "foil_answer",
        "wrong_answer",
    ),
}
"""Columns with these names are these parts, and need no mapping."""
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

    @property
    def file(self) -> Path | None:
        """The one local file that holds the rows, if there is one."""
        name = getattr(self.options, "path", None)
        path = resolve(self.folder, name) if isinstance(name, str) else None
        return path if path and path.is_file() else None

    def __call__(self, context: Context | None = None) -> Iterator[Row]:
        parts = {part: Template(text) for part, text in self.schema.parts.items()}
        template = Template(self.prompt_template) if self.prompt_template else None
        if template:
            self._check(template)
        own = {
            "prompt",
            *(["context"] if self.schema.context else []),
            *(["choices"] if self.schema.choices else []),
        }
        columns = [name for part in parts.values() for name in part.columns]
        columns += [
            *self.schema.choices,
            *(n for n in (template.columns if template else ()) if n not in own),
        ]
        mapped = set(map(column_key, columns))
        unmapped = {
            part: [name for name in names if column_key(name) not in mapped]
            for part, names in UNMAPPED.items()
            if part not in parts
        }
        optional = tuple(name for names in unmapped.values() for name in names)
        request = Request(self.folder, tuple(dict.fromkeys(columns)), optional)
        records = iter(self.source.load()(self.options, request))
        form = self.answer_format
        if self.schema.choices and form is None:
            first = list(itertools.islice(records, FIRST_ROWS))
            form = infer_format(
                (self._choices(r), str(parts["answer"].fill(r.cells))) for r in first
            )
            records = itertools.chain(first, records)
        for record in records:
            cells: dict[str, Any] = dict.fromkeys(unmapped)
            for part, names in unmapped.items():
                for name in names:
                    if name in record.cells:
                        cells[part] = record.cells[name]
                        break
            for part, text in parts.items():
                cells[part] = text.fill(record.cells)
            for part, more in (("answer", "more_answers"), ("corrupted_answer", "more_foils")):
                if isinstance(listed := cells[part], list) and all(
                    isinstance(x, str) for x in listed
                ):
                    cells[part], cells[more] = next(iter(listed), ""), tuple(listed[1:])
            passage = cells.pop("context", "")
            if isinstance(passage, list):
                passage = "\n".join(map(str, passage))
            row = Row(**cells, line=record.line)
            if template or passage or self.schema.choices:
                row = self._posed(row, record, str(passage), template, form)
            yield row

    def _choices(self, record: Record) -> Choices:
        cells = [record.cells[name] for name in self.schema.choices]
        return Choices.read(cells[0] if len(cells) == 1 else cells)

    def _check(self, template: Template) -> None:
        """A template that leaves a part out would drop it silently."""
        schema, named = self.schema, set(template.columns)
        spelled_out = len(schema.choices) > 1 and named >= set(schema.choices)
        needed = {"prompt": schema.prompt, "context": schema.context}
        needed["choices"] = "choices" if schema.choices and not spelled_out else None
        for part, column in needed.items():
            if column and not {part, column} & named:
                raise InputError(f"prompt_template must hold {{{part}}}, since the schema has it")

    def _posed(
        self,
        row: Row,
        record: Record,
        context: str,
        template: Template | None,
        form: AnswerFormat | None,
    ) -> Row:
        def render(question: str, options: Sequence[str]) -> str:
            if not question.strip(" "):
                return ""
            if not template:
                question = f"{context}\n{question}" if context else question
                return pose(question, options) if options else question
            fields = {**record.cells, "context": context}
            if options:
                fields |= dict(zip(self.schema.choices, options, strict=False))
                fields["choices"] = lettered(options)
            return template.fill(fields | {"prompt": question, self.schema.prompt: question})

        options: Sequence[str] = ()
        if self.schema.choices and form:
            choices = self._choices(record)
            options = choices.options

            def places(*texts: str | None) -> list[int]:
                return [
                    place
                    for text in texts
                    if text and (place := choices.find(text, form)) is not None
                ]

            right, wrong = places(row.answer, *row.more_answers), places(row.corrupted_answer)
            if not right or (row.corrupted_answer and not wrong):
                return attrs.evolve(row, answer="")  # reported with the rows left out
            answer, *more = (f" {LETTERS[place]}" for place in right)
            if row.corrupted_prompt is None and self.exchanges_options:
                foils = wrong or [place for place in range(len(options)) if place not in right]
                posed = multiple_choice(row.prompt, options, right[0], render, foils)
                return attrs.evolve(posed, line=row.line, more_answers=tuple(more))
            foil = f" {LETTERS[wrong[0]]}" if wrong else row.corrupted_answer
            row = attrs.evolve(
                row, answer=answer, more_answers=tuple(more), corrupted_answer=foil, more_foils=()
            )
        corrupted = row.corrupted_prompt and render(row.corrupted_prompt, options)
        return attrs.evolve(row, prompt=render(row.prompt, options), corrupted_prompt=corrupted)
