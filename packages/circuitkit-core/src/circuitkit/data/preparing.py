"""Choose a task's rows and turn them into examples, saying each choice that is made."""

import contextlib
import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from circuitkit.data.corrupting import Corrupter
from circuitkit.data.encoding import Encoder, Unusable
from circuitkit.data.example import Example, Tokens, common_length
from circuitkit.data.likelihood import (
    foils_from_answers,
    foils_from_vocabulary,
    prefers_leading_space,
)
from circuitkit.data.sampling import Pool, row_keys, text_fault
from circuitkit.data.source_rows import SourceRows
from circuitkit.data.task import Context, Row, Task
from circuitkit.engine.model import Model
from circuitkit.errors import InputError
from circuitkit.hookspecs import Metric
from circuitkit.monitor import Monitor
from circuitkit.plugins import registry

ROWS_TO_CONDEMN = 200
SPARE_ROWS = 2000
"""Candidates held beyond those asked for: replacements for unusable rows, and possible foils."""


class AllRowsSeen(InputError):
    """Every usable row was excluded."""


@attrs.frozen
class Sample:
    """The rows in use, in the data's own order, and their tokens."""

    rows: list[Row]
    examples: list[Example]
    encoder: Encoder

    @property
    def keys(self) -> list[str]:
        return [key for row in self.rows for key in row_keys(row)]

    def shown(self, count: int = 5) -> list[dict[str, Any]]:
        """The first rows as the model sees them: token by token, with the span that differs."""

        def spell(tokens: Tokens) -> list[str]:
            return [self.encoder.tokenizer.decode([token]) for token in tokens]

        shown = []
        for row, example in zip(self.rows[:count], self.examples, strict=False):
            clean, corrupted = example.clean, example.corrupted or example.clean
            start = common_length(clean, corrupted)
            shown.append(
                {
                    "line": row.line,
                    "clean": spell(clean),
                    "corrupted": spell(example.corrupted or ()),
                    "same_start": start,
                    "same_end": common_length(clean[start:][::-1], corrupted[start:][::-1]),
                    "scored": len(example.targets),
                    "answer": [
                        token for target in example.targets for token in spell(target.right)
                    ],
                    "foil": [token for target in example.targets for token in spell(target.wrong)],
                }
            )
        return shown

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.examples).encode()).hexdigest()[:16]


class _Preparation:
    def __init__(self, task: Task, model: Model, pool: Pool, seed: int, monitor: Monitor) -> None:
        self.task, self.model, self.pool, self.monitor = task, model, pool, monitor
        self.origin = task.origin
        self.reads = registry().find(Metric, task.metric).reads
        self.encoder = Encoder.of(task, model.tokenizer, model.context)
        self.strategy: Corrupter | None = None
        if task.corruption and not task.paired:
            self.strategy = Corrupter(task.corruption, Context(model.tokenizer, seed, pool.rows))
            if self.strategy.offer.keeps_answer:
                monitor.note(
                    f"'{task.corruption.name}' keeps the answer, so the circuit explains the "
                    "model's "
                    "sensitivity to that change, not how it finds the answer."
                )
        elif task.corruption:
            monitor.note(
                f"The corrupted prompts in {self.origin} are used, not the task's strategy."
            )
        self._describe_prompts()
        spaced = prefers_leading_space(model, self.encoder, pool.rows)
        if spaced is not None:
            self.encoder = attrs.evolve(self.encoder, space_answers=spaced)
            choice = "with" if spaced else "without"
            monitor.note(
                f"Answers typed with no leading space are scored {choice} one, which the model "
                "finds likelier."
            )

    def _describe_prompts(self) -> None:
        if self.encoder.chat:
            self.monitor.note("Prompts are wrapped in the model's chat template.")
            return
        if self.task.prepend_bos and self.model.tokenizer.bos_token:
            self.monitor.note(
                f"Prompts start with one BOS token, {self.model.tokenizer.bos_token}."
            )
        if self.task.reply_prefix and isinstance(self.task.rows, SourceRows):
            self.monitor.note("reply_prefix is ignored, because no chat template is in use.")

    def _corrupted(self, row: Row) -> Row:
        if self.strategy is not None:
            if (changed := self.strategy.corrupt(row)) is None:
                raise Unusable("a prompt that the strategy could not change")
            row = changed
            if fault := text_fault(row, self.reads == "contrast"):
                raise Unusable(fault)
        elif self.task.paired and row.corrupted_prompt is None:
            raise Unusable("an empty cell")
        return (
            row if self.task.paired or self.strategy else attrs.evolve(row, corrupted_prompt=None)
        )

    def _example(self, row: Row) -> Example:
        example = self.encoder.example(row, self.reads)
        vocabulary = self.model.unembedding.vocabulary
        scored = [token for target in example.targets for token in target.right + target.wrong]
        if max(*example.clean, *(example.corrupted or ()), *scored) >= vocabulary:
            raise InputError(
                f"The tokenizer of '{self.model.name}' gives ids beyond the model's {vocabulary:,} "
                "tokens; save the model's own tokenizer beside it"
            )
        if example.is_unequal and self.task.unequal_lengths == "drop":
            raise Unusable("prompts of unequal token length")
        if example.is_unequal and self.task.unequal_lengths == "error":
            raise InputError(
                f"{self.origin}, line {row.line}: the prompts have {len(example.clean)} and "
                f"{len(example.tokens(True))} tokens; make them equal, or set unequal_lengths to "
                "align or drop"
            )
        return example

    def convert(self, rows: Sequence[Row]) -> list[tuple[Row, Example]]:
        """The usable ones among `rows`, with their examples."""
        usable = []
        if self.strategy:
            self.strategy.read_ahead(rows)
        for row in rows:
            try:
                paired = self._corrupted(row)
                usable.append((paired, self._example(paired)))
            except Unusable as fault:
                self.pool.left_out.add(row, str(fault))
        lacking = [
            pair for pair in usable if self.reads == "contrast" and not pair[1].targets[0].wrong
        ]
        if not lacking:
            return usable
        return [pair for pair in usable if pair[1].targets[0].wrong] + self._with_foils(lacking)

    def _with_foils(self, pairs: list[tuple[Row, Example]]) -> list[tuple[Row, Example]]:
        rows, examples = [row for row, _ in pairs], [example for _, example in pairs]
        prompt = self.encoder.prompt(rows[0].prompt)
        tokens: dict[str, Tokens] = {}
        texts = (
            text for row in (*self.pool.rows, *rows) for text in (row.answer, *row.more_answers)
        )
        for text in dict.fromkeys(texts):
            with contextlib.suppress(Unusable):
                tokens[text] = self.encoder.answer(prompt, text)
        text_of = {answer: text for text, answer in tokens.items()}
        among = "the data's other answers" if len(text_of) > 1 else "the whole vocabulary"
        rule = (
            "gains most probability on the corrupted prompt"
            if examples[0].corrupted
            else "is likeliest"
        )
        self.monitor.note(f"No foil was given, so each row's is the one of {among} that {rule}.")
        if len(text_of) == 1:
            return list(zip(rows, foils_from_vocabulary(self.model, examples), strict=True))
        own = [[tokens[text] for text in (row.answer, *row.more_answers)] for row in rows]
        filled = []
        for row, foil in zip(
            rows, foils_from_answers(self.model, examples, own, list(text_of)), strict=True
        ):
            try:
                if foil is None:
                    raise Unusable("no other answer that can serve as its foil")
                row = attrs.evolve(row, corrupted_answer=text_of[foil])
                filled.append((row, self._example(row)))
            except Unusable as fault:
                self.pool.left_out.add(row, str(fault))
        return filled


def prepare(
    task: Task,
    model: Model,
    count: int,
    monitor: Monitor,
    *,
    seed: int = 0,
    shuffle: bool = True,
    exclude: Collection[str] = (),
) -> Sample:
    """Up to `count` usable rows, none of whose `row_keys` is in `exclude`."""
    needs_foil = registry().find(Metric, task.metric).reads == "contrast"
    rows = task.rows(Context(model.tokenizer, seed))
    pool = Pool.draw(rows, 2 * count + SPARE_ROWS, seed if shuffle else None, needs_foil, exclude)
    origin, left_out = task.origin, pool.left_out
    if pool.seen and not pool.rows:
        raise AllRowsSeen(f"Discovery saw every usable row of {origin}")
    found_in_text = left_out.counts.total()
    preparation = _Preparation(task, model, pool, seed, monitor)
    chosen: list[tuple[Row, Example]] = []
    tried = 0
    while len(chosen) < count and tried < len(pool.rows):
        more = pool.rows[tried : tried + count - len(chosen)]
        chosen += preparation.convert(more)
        tried += len(more)
    # Only the rows tried are tokenised, so their share stands for the rest, once there are enough.
    usable, readable = len(chosen), 1 - found_in_text / max(pool.total, 1)
    if readable * usable < tried / 2:
        more = pool.rows[tried:ROWS_TO_CONDEMN]
        usable, tried = usable + len(preparation.convert(more)), tried + len(more)
    if not chosen or readable * usable < tried / 2:
        raise InputError(f"Most rows of {origin} cannot be used: {left_out or 'it has none'}")
    if left_out.counts:
        monitor.note(f"Rows of {origin} left out: {left_out}.")
    if len(chosen) < count:
        unseen = " that discovery did not see" if pool.seen else ""
        monitor.note(
            f"Using all {len(chosen):,} usable rows{unseen}, fewer than the {count:,} asked for."
        )
    if aligned := sum(example.is_unequal for _, example in chosen):
        monitor.note(
            f"{aligned:,} of {len(chosen):,} rows have prompts of unequal token length and were "
            "aligned."
        )
    chosen.sort(key=lambda pair: pair[0].line)
    return Sample(
        [row for row, _ in chosen], [example for _, example in chosen], preparation.encoder
    )
