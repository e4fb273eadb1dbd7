"""Replace a named entity, at every mention, with another of its type."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from circuitkit import Context, InputError, Row
from circuitkit_tasks.corruptions.base import (
    ROWS_MINED,
    ChoosingStrategy,
    corrupted_by,
    load_pipeline,
    mentions,
    pattern_of,
    varied_by,
)
from circuitkit_tasks.corruptions.substitutes import (
    MaskedModel,
    is_modifier,
    listed_names,
    listed_with,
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


FIRST_NAMES = """Alice Anna Ben Clara David Emma Frank Grace Henry Jack Kate Laura Mark Nora Paul
Peter Ruth Sarah Simon Tom""".split()


def _type(name: str) -> str:
    return TYPE_ALIASES.get(name.upper(), name.upper())


def _whole_names(found: dict[str, str], prompt: str) -> dict[str, str]:
    """Without those that occur only as part of a longer one."""
    whole = set(pattern_of(found).findall(prompt)) if found else set()
    return {name: kind for name, kind in found.items() if name in whole}


class EntitySwapCorruption(ChoosingStrategy[EntitySwap]):
    """The `entity_swap` strategy."""

    def __init__(self, options: EntitySwap, context: Context) -> None:
        super().__init__(options, context)
        self.pool = {_type(kind): names for kind, names in options.entity_pool.items()}
        self.types = {_type(kind) for kind in options.entity_types} or set(self.pool)
        self.answers = {row.prompt: row.answer.strip() for row in context.rows}
        self.masked_model = MaskedModel(options.fill_model)
        self._found: dict[str, dict[str, str]] = {}
        self._ner = load_pipeline(
            "ner", options.ner_model, "ner_model", aggregation_strategy="first", stride=32
        )
        known = {label.rpartition("-")[2] for label in self._ner.model.config.label2id} - {"O"}
        if unknown := self.types - known - {"DATE", *self.pool}:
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
            # The recogniser misses some well-known names, and cuts others short.
            found = _whole_names(listed_names(prompt) | found, prompt)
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

    def _fresh(self, row: Row, names: Iterable[str]) -> list[str]:
        """In the row's own order, and without those that it mentions already."""
        texts = (row.prompt, row.answer, row.corrupted_prompt)
        shuffled = self.shuffled(row, names)
        return [name for name in shuffled if not any(mentions(text, name) for text in texts)]

    def _in_data(self, row: Row, kind: str) -> list[str]:
        """The user's pool for this type, or else the data's other entities of it."""
        mined = (other for other, its in self._mined.items() if its == kind)
        return self._fresh(row, self.pool.get(kind) or mined)

    def _of_its_kind(self, row: Row, name: str, kind: str) -> list[str]:
        if kind in self.pool:
            return self._in_data(row, kind)
        others = listed_with(row.prompt, name)
        if not others and kind == "PER" and " " not in name and name == row.answer.strip():
            others = list(FIRST_NAMES)  # the prompt introduces this person, so any name will do
        others = others or self.masked_model.names_like(row, name, kind)
        # "The Louvre Museum" must not become "The British Museum Museum".
        fitting = (other for other in others if f"{name} {other.split()[-1]}" not in row.prompt)
        return self._fresh(row, fitting)

    def _in_order(self, row: Row) -> list[tuple[str, str]]:
        """The answer first, if it is an entity, and then from the end of the prompt back."""
        answer = row.answer.strip()
        entities = self._entities(row).items()
        return sorted(entities, key=lambda e: (e[0] != answer, -row.prompt.rfind(e[0])))

    def known_change(self, row: Row) -> Row | None:
        """Rename the answer itself, or turn the prompt into that of a row with another answer."""
        answer = row.answer.strip()
        for name, kind in self._in_order(row):
            others = self._in_data(row, kind)
            if name == answer:
                others = others or self._of_its_kind(row, name, kind)
            changed = (corrupted_by(row, {name: other}) for other in others)
            known = (
                other
                for other in changed
                if name == answer
                or self.answers.get(other.corrupted_prompt or "", answer) != answer
            )
            if best := self.closest_in_length(row, known):
                return best
        return None

    def changes(self, row: Row) -> Iterator[list[Row]]:
        """Replace each entity by others of its kind."""
        for name, kind in self._in_order(row):
            if kind in self.pool or not is_modifier(row.prompt, name):
                others = self._of_its_kind(row, name, kind)
                yield [corrupted_by(row, {name: other}) for other in others]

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
                for o in self._in_data(row, entities[name])
                or self._of_its_kind(row, name, entities[name])
                if o not in changes.values()
            )
            if other := next(others, None):
                changes[name] = other
        return varied_by(row, changes) if changes else None
