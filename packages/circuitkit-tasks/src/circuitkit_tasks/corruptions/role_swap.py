"""Exchange the two participants of a sentence: who does it, and to whom."""

import itertools

import attrs

from circuitkit import Row
from circuitkit_tasks.corruptions.base import BaseStrategy, corrupted_by, mentions, varied_by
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


def _pairs(words: list[Word], participants: list[Word]) -> list[tuple[Word, Word]]:
    """Subjects and their objects or, with no verb yet, heads and their modifiers."""
    with_verb, without = [], []
    for first, second in itertools.pairwise(participants):
        between = [word for word in words if first.end <= word.start < second.start]
        if _bare(first) == _bare(second) or any(word.text in ".?!;:," for word in between):
            continue
        if not any(word.kind in ("VERB", "AUX") for word in between):
            without += [(first, second)] * (first.kind == second.kind)
        elif between[-1].text not in ("in", "at", "on", "of", "from"):  # a place is no object
            with_verb.append((first, second))
    return with_verb or without


class RoleSwapCorruption(BaseStrategy[RoleSwap]):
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

    def corrupt(self, row: Row) -> Row | None:
        """Exchange two participants."""
        words = tagged(row.prompt)
        if changes := self._around_the_answer(row, words):
            return corrupted_by(row, changes)
        if not (found := _pairs(words, _participants(row.prompt, words))):
            return None
        subject, other = max(found, key=lambda pair: (pair[0].kind == pair[1].kind, pair[0].start))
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
