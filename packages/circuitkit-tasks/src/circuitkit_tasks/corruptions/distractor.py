"""Add a sentence that has no bearing on the answer."""

import re

import attrs

from circuitkit import Row
from circuitkit_tasks.corruptions.base import BaseStrategy, carried_over, mentions
from circuitkit_tasks.corruptions.tagging import TITLES
from circuitkit_tasks.options import Distractor

QUESTION = re.compile(
    r"\?|\b(?:Name|Give|State|Tell|Say|Complete|Translate|List|Write|Identify|Choose|Find) "
)
ANSWER_CUE = re.compile(r"(?!Q:|Question:)[A-Z]\w*:|(?:The|My) (?:\w+ )?answer\b|It is\s*$")
NEUTRAL = (
    "It rained for most of the afternoon.",
    "The train was a few minutes late.",
    "Somebody had left a window open.",
    "Bread is baked in an oven.",
    "The meeting was moved to another room.",
    "A clock was ticking in the hall.",
    "The road had recently been repaired.",
    "Leaves change colour in autumn.",
)


class DistractorInjectionCorruption(BaseStrategy[Distractor]):
    """The `distractor` strategy."""

    def _sentence(self, row: Row) -> str:
        answers = [text.strip() for text in (row.answer, row.corrupted_answer) if text]
        if self.options.distractor_source == "task" and not self.options.corpus:
            for other in self.shuffled(row, self.context.rows[:200]):
                # Digits continue a number; any other answer is the next word.
                joined = other.prompt[-1].isdigit() and other.answer[0].isdigit()
                text = (
                    other.prompt.strip()
                    + ("" if joined else " ")
                    + other.answer.strip().rstrip(".")
                    + "."
                )
                if (
                    len(text) < 200
                    and "\n" not in text
                    and not any(mentions(text, a) for a in answers)
                ):
                    return text
        return self.draws(row).choice(self.options.corpus or NEUTRAL)

    def _distracted(self, row: Row) -> str:
        """The last sentence leads into the answer, so `after` puts it just before that one."""
        sentence = " ".join(
            filter(None, (self.options.connection_phrase.strip(), self._sentence(row)))
        )
        first_line = row.prompt.partition("\n")[0]
        ends = re.finditer(r"(\w{2,})[.?!] +(?=[A-Z])", first_line)
        # Nothing goes after the start of the last question, nor before a cue for its answer.
        asked = [match.start() for match in QUESTION.finditer(first_line)]
        question = asked[-1] if asked else len(first_line)
        breaks = [
            end.end()
            for end in ends
            if end.end() <= question
            and not re.fullmatch(TITLES, end[1])
            and not ANSWER_CUE.match(first_line, end.end())
        ]
        place = breaks[-1] if breaks and self.options.position == "after" else 0
        return f"{row.prompt[:place]}{sentence} {row.prompt[place:]}"

    def corrupt(self, row: Row) -> Row | None:
        """Add a sentence to make the corrupted prompt."""
        return attrs.evolve(row, corrupted_prompt=self._distracted(row))

    def vary(self, row: Row) -> Row | None:
        """Add the same sentence to both prompts."""
        return carried_over(row, self._distracted(row))
