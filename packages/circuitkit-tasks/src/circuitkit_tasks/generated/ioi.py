"""Indirect object identification (Wang et al., 2022): who is left to be given something."""

import random
from collections.abc import Iterator

from circuitkit import Context, Row, Task
from circuitkit_tasks.generated.words import alike

ROWS = 4000

NAMES = """Aaron Adam Alan Alex Alice Amy Andrew Anna Anthony Arthur Barbara Ben Bill Bob Brian Carl
Carol Charles Chris Claire Daniel David Edward Elizabeth Emily Emma Eric Frank Fred Gary George
Hannah Harry Helen Henry Jack Jacob James Jane Jason Jennifer Jessica Jim Joe John Jonathan Joseph
Julia Karen Kate Kevin Laura Linda Lisa Lucy Luke Maria Mark Martin Mary Matthew Michael Michelle
Mike Nancy Nick Oliver Patrick Paul Peter Rachel Rebecca Richard Robert Ruth Ryan Sam Sarah Scott
Simon Sophie Stephen Steve Susan Thomas Tim Tom Victoria Walter William""".split()
PLACES = """airport bakery beach bridge castle church farm garden harbor hospital hotel kitchen
library market museum office park restaurant school station store theater""".split()
THINGS = """bag ball basket blanket book bottle camera candle coat drink flower gift hat key letter
map necklace pencil ring snack ticket towel""".split()
TEMPLATES = (
    "When {first} and {second} went to the {place}, {giver} gave a {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} handed a {thing} to",
    "After {first} and {second} arrived at the {place}, {giver} passed the {thing} to",
    "Then, {first} and {second} had a long talk at the {place}. {giver} offered a {thing} to",
    "Last week {first} and {second} visited the {place}, and {giver} gave the {thing} to",
    "Once {first} and {second} had found the {place}, {giver} decided to lend a {thing} to",
    "This morning {first} and {second} stopped by the {place}. {giver} brought a {thing} to",
    "Because {first} and {second} were early at the {place}, {giver} showed a {thing} to",
)


def rows(context: Context) -> Iterator[Row]:
    """The corrupted prompt names the other person as the giver, which flips the answer."""
    names = alike(context.tokenizer, NAMES, least=12)
    draws = random.Random("ioi")  # the rows are fixed; a run's seed only samples them
    seen: set[str] = set()
    while len(seen) < ROWS:
        subject, receiver = pair = draws.sample(names, 2)
        first, second = draws.sample(pair, 2)
        template = draws.choice(TEMPLATES)
        words = {
            "first": first,
            "second": second,
            "place": draws.choice(PLACES),
            "thing": draws.choice(THINGS),
        }
        prompt, flipped = (template.format(giver=giver, **words) for giver in pair)
        if prompt not in seen and flipped not in seen:
            seen.add(prompt)
            yield Row(prompt, f" {receiver}", flipped, f" {subject}")


IOI = Task(name="ioi", rows=rows, chat_template_mode="off")
