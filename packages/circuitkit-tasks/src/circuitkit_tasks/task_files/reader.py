"""The task file: where a task's rows come from and how they are posed."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import attrs

from circuitkit import AnswerFormat, Corruption, InputError, Metric, Source, Strategy, Task
from circuitkit.config.conversion import is_offered, to_plain
from circuitkit.config.document import Document
from circuitkit.config.sections import ChatMode
from circuitkit.data.records import source_by_suffix
from circuitkit.data.spans import as_spans
from circuitkit.errors import suggest
from circuitkit.plugins.registry import name_of, registry
from circuitkit_tasks.task_files.answers import AnswerMap
from circuitkit_tasks.task_files.cells import FIRST_ROWS
from circuitkit_tasks.task_files.choices import ChoiceFormat
from circuitkit_tasks.task_files.source_rows import Schema, SourceRows

SCHEMA_ALIASES = {"corrupted": "corrupted_prompt", "corrupt_answer": "corrupted_answer"}


@attrs.frozen(kw_only=True)
class CorruptionSection:
    """A task file's `corruption` section."""

    strategy: str = attrs.field(validator=is_offered(Corruption))
    config: dict[str, Any] = attrs.Factory(dict)


def _names_spans(_: Any, __: Any, spans: dict[str, str]) -> None:
    as_spans(spans)


@attrs.frozen(kw_only=True)
class TaskFile:
    """The keys of a task file."""

    name: str
    description: str = ""
    source: dict[str, Any]
    test_source: dict[str, Any] | None = None
    schema: Schema
    prompt_template: str | None = None
    answer_format: str | None = None
    answer_map: dict[str, Any] | None = None
    spans: dict[str, str] = attrs.field(factory=dict, validator=_names_spans)
    corruption: CorruptionSection | None = None
    metric: str = attrs.field(default="logit_diff", validator=is_offered(Metric))
    chat_template_mode: ChatMode = "auto"
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)
    prepend_bos: bool = True
    eos_as_bos: bool = False
    reply_prefix: str = ""
    unequal_lengths: Literal["align", "drop", "error"] = "align"


def _check_answers(document: Document, file: TaskFile) -> None:
    """The formats of a choice need choices, and the others exclude them."""
    form, has_choices = file.answer_format, bool(file.schema.choices)
    with document.at("answer_format"):
        if form and form not in get_args(ChoiceFormat):
            if not registry().named(AnswerFormat, form):
                known = [*get_args(ChoiceFormat), *registry().names(AnswerFormat)]
                raise InputError(f"there is no '{form}'; {suggest(form, known)}")
            if has_choices:
                raise InputError(f"'{form}' does not go with schema.choices")
    with document.at("answer_map"):
        if file.answer_map and (form not in (None, "label") or has_choices):
            raise InputError("does not go with answer_format or schema.choices")
        if file.answer_map:
            AnswerMap(file.answer_map)


def _read_source(document: Document, key: str) -> tuple[Source, Any] | None:
    values = document.values.get(key)
    if not isinstance(values, Mapping):
        return None  # reported with the file's other keys
    options = dict(values)
    with document.at(key, "type"):
        if kind := options.pop("type", None):
            source = registry().find(Source, str(kind).lower())
        else:
            source = source_by_suffix(options.get("path") or options.get("path_or_id"))
        if "path_or_id" in options:
            own_key = "path" if "path" in attrs.fields_dict(source.options) else "dataset_id"
            options.setdefault(own_key, options.pop("path_or_id"))
        return source, document.read(source.options, options, key)
    return None


def _read_strategy(document: Document) -> Strategy | None:
    values = document.values.get("corruption")
    if not isinstance(values, Mapping) or values.get("strategy") not in registry().names(
        Corruption
    ):
        return None  # absent, or reported with the file's other keys
    offer = registry().find(Corruption, values["strategy"])
    options = document.read(offer.options, values.get("config") or {}, "corruption", "config")
    return Strategy(offer.name, options)


def _typed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A template has no schema to type its keywords by, and the text `false` is true to it."""
    return {
        key: json.loads(value.lower())
        if isinstance(value, str) and re.fullmatch(r"(?i)true|false|0|-?[1-9]\d*", value)
        else value
        for key, value in keywords.items()
    }


def read_task(path: str | os.PathLike[str] | Mapping[str, Any]) -> Task:
    """Check a task file and the first rows of its data."""
    document = Document(path, "The task")
    document.values["metric"] = name_of(Metric, document.values.get("metric"))
    if isinstance(schema := document.values.get("schema"), dict):
        for alias, key in SCHEMA_ALIASES.items():
            if alias in schema and key not in schema:
                schema[key] = schema.pop(alias)
        if "prompt" not in schema and document.values.get("prompt_template"):
            schema["prompt"] = document.values.pop("prompt_template")  # it names plain columns
    if isinstance(form := document.values.get("answer_format"), str):
        document.values["answer_format"] = form.lower()
    file, earlier_faults = document.read(TaskFile, document.values), len(document.faults)
    if file:
        _check_answers(document, file)
    answers = file if len(document.faults) == earlier_faults else None
    sources = {key: _read_source(document, key) for key in ("source", "test_source")}
    strategy = _read_strategy(document)
    # The data is tried even when other keys are wrong, so that its faults are reported with them.
    columns = file.schema if file else Document({}, "").read(Schema, schema)
    rows = {}
    for key, source in sources.items():
        if source and source[1] is not None and columns:
            rows[key] = SourceRows(
                *source,
                schema=columns,
                folder=document.folder.absolute(),
                prompt_template=file.prompt_template if file else None,
                answer_format=answers.answer_format if answers else None,
                answer_map=answers.answer_map if answers else None,
                exchanges_options=not strategy,
                spans=file.spans if file else {},
            )
    paired = {}
    for key, read in rows.items():
        with document.at(key):
            if not (first := list(itertools.islice(read(), FIRST_ROWS))):
                raise InputError(f"{read.origin} has no rows")
            paired[key] = any(row.corrupted_prompt is not None for row in first)
    if len(set(paired.values())) > 1:
        document.fault(("test_source",), "must have the same columns as source")
    document.finish()
    assert file
    return Task(
        name=file.name,
        rows=rows["source"],
        test_rows=rows.get("test_source"),
        paired=paired["source"],
        corruption=strategy,
        metric=file.metric,
        chat_template_mode=file.chat_template_mode,
        chat_template_kwargs=_typed(file.chat_template_kwargs),
        prepend_bos=file.prepend_bos,
        eos_as_bos=file.eos_as_bos,
        reply_prefix=file.reply_prefix,
        unequal_lengths=file.unequal_lengths,
        spec=to_plain({**path, "metric": file.metric})
        if isinstance(path, Mapping)
        else str(Path(path).resolve()),
    )
