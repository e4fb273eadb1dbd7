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


class RoleSwapCorruption(BaseStrategy[RoleSwap]):
    def _around_the_answer(self, row: Row, participants: list[Word]) -> dict[str, str]:
        """If the answer is a participant, it changes places with its likeliest counterpart."""
        own = next((p for p in participants if _bare(p) == row.answer.strip()), None)
        if own is None:
            return {}
        others = [p for p in participants if p.kind == own.kind and _bare(p) != _bare(own)]
        if not others:
            return {}
        other = min(
            others, key=lambda p: (-mentions(row.prompt, _bare(p)), abs(p.start - own.start))
        )
        return {_bare(own): _bare(other), _bare(other): _bare(own)}

    def corrupt(self, row: Row) -> Row | None:
        words = tagged(row.prompt)
        participants = _participants(row.prompt, words)
        if changes := self._around_the_answer(row, participants):
            return corrupted_by(row, changes)
        pairs = [(a, b) for a, b in itertools.pairwise(participants) if _bare(a) != _bare(b)]

        def between(a: Word, b: Word) -> list[Word]:
            return [word for word in words if a.end <= word.start < b.start]

        clauses = [
            pair for pair in pairs if all(word.text not in ".?!;" for word in between(*pair))
        ]
        with_verb = [
            pair for pair in clauses if any(w.kind in ("VERB", "AUX") for w in between(*pair))
        ]
        # With no verb yet, as in "The keys to the cabinet", head and modifier change places.
        if not (found := with_verb or [(a, b) for a, b in clauses if a.kind == b.kind]):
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
        """Only where the answer is a participant, since otherwise the new answer is unknown."""
        changes = self._around_the_answer(row, _participants(row.prompt, tagged(row.prompt)))
        return varied_by(row, changes) if changes else None
