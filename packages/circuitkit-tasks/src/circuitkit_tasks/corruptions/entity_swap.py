"""Replace a named entity, at every mention, with another of its type."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from circuitkit import Context, InputError, Row
from circuitkit_tasks.corruptions.base import (
    ROWS_MINED,
    BaseStrategy,
    corrupted_by,
    load_pipeline,
    mentions,
    replaced,
    varied_by,
)
from circuitkit_tasks.options import EntitySwap

# spaCy's names for the types, which task files of the other CircuitKit use.
TYPE_ALIASES = {
    "PERSON": "PER",
    "GPE": "LOC",
    "FAC": "LOC",
    "NORP": "MISC",
    "LANGUAGE": "MISC",
    "PRODUCT": "MISC",
    "EVENT": "MISC",
}


def _type(name: str) -> str:
    return TYPE_ALIASES.get(name.upper(), name.upper())


class EntitySwapCorruption(BaseStrategy[EntitySwap]):
    """The `entity_swap` strategy."""

    def __init__(self, options: EntitySwap, context: Context) -> None:
        super().__init__(options, context)
        self.pool = {_type(kind): names for kind, names in options.entity_pool.items()}
        self.types = {_type(kind) for kind in options.entity_types} or set(self.pool)
        self.answers = {row.prompt: row.answer.strip() for row in context.rows}
        self._found: dict[str, dict[str, str]] = {}
        self._ner = load_pipeline(
            "ner", options.ner_model, "ner_model", aggregation_strategy="first", stride=32
        )
        known = {label.rpartition("-")[2] for label in self._ner.model.config.label2id} - {"O"}
        if unknown := self.types - known - set(self.pool):
            raise InputError(
                f"{options.ner_model} has no entity type '{min(unknown)}'; choose from: "
                f"{', '.join(sorted(known))}"
            )

    def read_ahead(self, rows: Sequence[Row]) -> None:
        """Find the entities of many prompts at once."""
        prompts = sorted(
            {row.prompt for row in rows} - self._found.keys(), key=lambda p: (len(p), p)
        )
        for prompt, spans in zip(
            prompts, self._ner(prompts, batch_size=16) if prompts else [], strict=True
        ):
            found = {prompt[span["start"] : span["end"]]: span["entity_group"] for span in spans}
            # What the user listed is an entity, whatever the model thinks.
            found |= {name: kind for kind, names in self.pool.items() for name in names}
            self._found[prompt] = {
                name: kind
                for name, kind in found.items()
                if len(name) > 1
                and mentions(prompt, name)
                and (not self.types or kind in self.types)
            }

    def _entities(self, row: Row) -> dict[str, str]:
        self.read_ahead([row])
        return self._found[row.prompt]

    @cached_property
    def _mined(self) -> dict[str, str]:
        self.read_ahead(rows := self.context.rows[:ROWS_MINED])
        return dict(sorted(entity for row in rows for entity in self._found[row.prompt].items()))

    @cached_property
    def _fill(self) -> Any:
        return load_pipeline("fill-mask", self.options.fill_model, "fill_model", top_k=30)

    def _proposed(self, row: Row, name: str, kind: str) -> Iterator[str]:
        """What a masked language model would put in the entity's place."""
        before, _, after = row.prompt.partition(name)
        text = before[-300:] + self._fill.tokenizer.mask_token + f" and {name}" + after[:300]
        for guess in self._fill(text):
            word = guess["token_str"].strip()
            trial = Row(replaced(row.prompt, {name: word}), row.answer)
            if word.isalpha() and self._entities(trial).get(word) == kind:
                yield word

    def _replacements(self, row: Row, name: str, kind: str) -> Iterator[str]:
        def fresh(names: Iterable[str]) -> Iterator[str]:
            texts = (row.prompt, row.answer, row.corrupted_prompt)
            return (other for other in names if not any(mentions(text, other) for text in texts))

        listed = self.pool.get(kind) or [other for other, its in self._mined.items() if its == kind]
        known = list(fresh(self.shuffled(row, listed)))
        return iter(known) if known or kind in self.pool else fresh(self._proposed(row, name, kind))

    def corrupt(self, row: Row) -> Row | None:
        """Replace an entity, by a change whose answer can be known if there is one."""
        answer = row.answer.strip()
        entities = sorted(
            self._entities(row).items(), key=lambda e: (e[0] != answer, -row.prompt.rfind(e[0]))
        )
        fallback = None
        for name, kind in entities:
            candidates = [
                corrupted_by(row, {name: other}) for other in self._replacements(row, name, kind)
            ]
            knowable = [
                c
                for c in candidates
                if c.corrupted_answer
                or self.answers.get(c.corrupted_prompt or "", answer) != answer
            ]
            if knowable:
                return self.closest_in_length(row, knowable)
            fallback = fallback or self.closest_in_length(row, candidates)
        return fallback

    def vary(self, row: Row) -> Row | None:
        """Rename the answer and foil if the prompt names them, or else a person in both."""
        entities = self._entities(row)
        changes: dict[str, str] = {}
        named = [
            a
            for text in (row.answer, row.corrupted_answer or "")
            if (a := text.strip()) in entities
        ]
        people = [
            n for n, kind in entities.items() if kind == "PER" and mentions(row.corrupted_prompt, n)
        ]
        for name in named or people[:1]:
            others = (
                o
                for o in self._replacements(row, name, entities[name])
                if o not in changes.values()
            )
            if other := next(others, None):
                changes[name] = other
        return varied_by(row, changes) if changes else None
