"""Exchange the two participants of a sentence: who does it, and to whom."""

import itertools
from collections.abc import Iterator

import attrs

from circuitkit import Row
from circuitkit_tasks.corruptions.base import ChoosingStrategy, corrupted_by, mentions, varied_by
from circuitkit_tasks.corruptions.tagging import Word, tagged
from circuitkit_tasks.options import RoleSwap


def _participants(prompt: str, words: list[Word]) -> list[Word]:
    """Runs of names or of nouns, each as one word. A common noun brings its determiner."""
    found = []
    for kind, run in itertools.groupby(range(len(words)), key=lambda i: words[i].kind):
        first, *_ = places = list(run)
        if kind in ("PROPN", "NOUN"):
            while kind == "NOUN" and first and words[first - 1].tag in ("DT", "JJ", "PRP$"):
                first -= 1
            start, last = words[first].start, words[places[-1]]
            found.append(Word(prompt[start : last.end], start, last.tag))
    return found


def _bare(participant: Word) -> str:
    return participant.text if participant.kind == "PROPN" else participant.text.split()[-1]


def _can_trade_places(subject: Word, other: Word) -> bool:
    """Two names can, and so can two nouns of one number that both have a determiner, or neither."""
    if subject.kind == "PROPN" or other.kind == "PROPN":
        return subject.kind == other.kind
    determined = (
        tagged(participant.text)[0].tag in ("DT", "PRP$") for participant in (subject, other)
    )
    return subject.tag == other.tag and len(set(determined)) == 1


def _pairs(words: list[Word], participants: list[Word]) -> list[tuple[Word, Word]]:
    """Subjects and their objects: whole phrases, with nothing between them but one verb."""
    found = []
    for subject, other in itertools.pairwise(participants):
        before = [word for word in words if word.end <= subject.start][-1:]
        between = [word for word in words if subject.end <= word.start < other.start]
        after = [word for word in words if word.start >= other.end][:1]
        verbs = [word for word in between if word.kind == "VERB"]
        is_clause = len(verbs) == 1 and all(
            word.kind in ("VERB", "AUX", "ADV") or word.text in ("to", "with", "by")
            for word in between
        )
        is_part = any(word.text in ("of", "'s", "’s") for word in (*before, *after))
        is_whole = not is_part and not any(word.kind == "NUM" for word in (*before, *after))
        if is_clause and is_whole and _bare(subject) != _bare(other):
            found += [(subject, other)] * _can_trade_places(subject, other)
    return found


class RoleSwapCorruption(ChoosingStrategy[RoleSwap]):
    """The `role_swap` strategy."""

    def _around_the_answer(self, row: Row, words: list[Word]) -> dict[str, str]:
        """If the answer is a participant, it changes places with its counterpart."""
        participants, answer = _participants(row.prompt, words), row.answer.strip()
        if (own := next((p for p in participants if _bare(p) == answer), None)) is None:
            return {}
        opposite = [b if a is own else a for a, b in _pairs(words, participants) if own in (a, b)]
        repeated = [
            p for p in participants if p.kind == "PROPN" and mentions(row.prompt, p.text) > 1
        ]
        others = [p for p in (*repeated, *opposite) if p.kind == own.kind and _bare(p) != answer]
        return {answer: _bare(others[0]), _bare(others[0]): answer} if others else {}

    def known_change(self, row: Row) -> Row | None:
        """Exchange the answer with its counterpart, which then becomes the foil."""
        changes = self._around_the_answer(row, tagged(row.prompt))
        return corrupted_by(row, changes) if changes else None

    def changes(self, row: Row) -> Iterator[list[Row]]:
        """Exchange the subject and the object of each clause, from the last one back."""
        words = tagged(row.prompt)
        pairs = _pairs(words, _participants(row.prompt, words))
        yield [self._exchanged(row, *pair) for pair in reversed(pairs)]

    def _exchanged(self, row: Row, subject: Word, other: Word) -> Row:
        moved, fronted = subject.text, other.text
        if subject.text[0].isupper():
            moved = moved if subject.kind == "PROPN" else moved[0].lower() + moved[1:]
            opens = (
                not row.prompt[: subject.start].strip()
                or row.prompt[: subject.start].rstrip()[-1] in ".?!:"
            )
            fronted = fronted[0].upper() + fronted[1:] if opens else fronted
        text = row.prompt
        swapped = (
            text[: subject.start]
            + fronted
            + text[subject.end : other.start]
            + moved
            + text[other.end :]
        )
        return attrs.evolve(row, corrupted_prompt=swapped, corrupted_answer=None)

    def vary(self, row: Row) -> Row | None:
        """Exchange them in both prompts, but only if the answer is one and so stays known."""
        changes = self._around_the_answer(row, tagged(row.prompt))
        return varied_by(row, changes) if changes else None
