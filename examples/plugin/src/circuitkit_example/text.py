"""A source, a corruption strategy and a task."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import attrs

from circuitkit import Context, Record, Request, Row, Task
from circuitkit_example import LinesOptions, SwapOptions

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def read_lines(options: LinesOptions, request: Request) -> Iterator[Record]:
    """Read a sentence from each line, as the columns `start` and `last_word`."""
    columns = request.match(["start", "last_word"], options.path)
    with request.locate(options.path).open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            start, _, last_word = line.strip().rpartition(" ")
            cells = {"start": start, "last_word": f" {last_word}"}
            yield Record(number, {name: cells[column] for name, column in columns.items()})


class SwapWord:
    """Replaces one of the listed words by another."""

    def __init__(self, options: SwapOptions, context: Context) -> None:
        self.words, self.seed = options.words, context.seed

    def corrupt(self, row: Row) -> Row | None:
        """Return the row with a corrupted prompt, or None if it has none of the words."""
        found = next((word for word in self.words if word in row.prompt), None)
        if found is None:
            return None
        draws = random.Random(f"{self.seed} {row.prompt}")
        other = draws.choice([word for word in self.words if word != found])
        return attrs.evolve(row, corrupted_prompt=row.prompt.replace(found, other))


def _next_days(context: Context) -> Iterator[Row]:
    following = dict(zip(DAYS, (*DAYS[1:], DAYS[0]), strict=True))
    template = "If today is {}, then tomorrow is"
    for day, other in itertools.permutations(DAYS, 2):
        yield Row(
            template.format(day),
            f" {following[day]}",
            template.format(other),
            f" {following[other]}",
        )


NEXT_DAY = Task(name="example_task", rows=_next_days, chat_template_mode="off")
OPPOSITES = Path(__file__).with_name("opposites.yaml")
