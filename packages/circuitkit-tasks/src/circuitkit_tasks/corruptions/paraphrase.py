"""Say the same in other words, ending as the prompt ends."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs

from circuitkit import Context, InputError, Row
from circuitkit_tasks.corruptions.base import (
    BaseStrategy,
    carried_over,
    load_pipeline,
    mentions,
    replaced,
)
from circuitkit_tasks.corruptions.tagging import tagged
from circuitkit_tasks.options import Paraphrase

LONGEST_REWRITTEN = 250
"""Characters. A small model loses track of a longer prompt."""
INSTRUCTION = "Rewrite with different words: "
# A small model mostly copies, so it gets a second try in which it may not copy four tokens running.
DECODINGS: tuple[dict[str, int], ...] = ({}, {"encoder_no_repeat_ngram_size": 4})
SHOWN = (
    (
        "When Lisa and Tom got to the shop, Tom bought a hat for",
        "After Lisa and Tom arrived at the store, Tom purchased a hat for",
    ),
    ("The tallest mountain in Japan is", "The highest peak in Japan is"),
    ("The teacher was annoyed because", "The teacher felt irritated because"),
)
ALIKE = dict(
    pair.split("/")
    for pair in re.split(
        r",\s*",
        """went to/headed to, arrived at/got to, reached/got to,
    gave/handed, handed/passed, passed/handed, bought/purchased, said/remarked, began/started,
    started/began, big/large, large/big, small/little, quickly/rapidly, often/frequently,
    decided to/chose to, near/close to, lasted/ran, is called/is known as, a kind of/a sort of,
    a type of/a kind of, capital of/capital city of, does not/doesn't, do not/don't,
    did not/didn't, perhaps/maybe, asked/inquired, wanted to/wished to, finished/completed,
    showed/displayed, walked/strolled, is located in/is situated in""",
    )
)
OPENERS = ("As it happens, ", "In other words, ", "To put it simply, ", "As we know, ")


def _facts(text: str) -> list[str]:
    return [word.text for word in tagged(text) if word.kind in ("PROPN", "NUM")]


def is_faithful(row: Row, text: str) -> bool:
    """Say whether a rewriting keeps the names, numbers and ending, and gives no answer away."""
    answer, old, new = row.answer.strip(), row.prompt.split(), text.split()
    return (
        old != new
        and old[-1:] == new[-1:]
        and 0.7 <= len(new) / len(old) <= 1.6
        and _facts(text) == _facts(row.prompt)
        and mentions(text, answer) == mentions(row.prompt, answer)
    )


def _usable(row: Row, reply: str) -> str | None:
    """The reply up to the prompt's last word, since the model often goes on to the answer."""
    words, last = reply.split(), "".join(row.prompt.split()[-1:])
    for end in (i for i, word in enumerate(words, 1) if word == last):
        if is_faithful(row, text := " ".join(words[:end])):
            return text + row.prompt[len(row.prompt.rstrip()) :]
    return None


class ParaphraseCorruption(BaseStrategy[Paraphrase]):
    """An instruction model rewrites the prompt. Where it fails the checks, rules reword it."""

    def __init__(self, options: Paraphrase, context: Context) -> None:
        super().__init__(options, context)
        self._rewritten: dict[str, str | None] = {}

    @cached_property
    def _writer(self) -> Any:
        options = self.options
        writer = load_pipeline(
            "text-generation",
            options.model_name,
            "model_name",
            device=options.device,
            model_kwargs={"cache_dir": options.cache_dir},
        )
        if not writer.tokenizer.chat_template:
            raise InputError(f"paraphrase needs a chat model, and '{options.model_name}' is none")
        writer.tokenizer.padding_side = "left"
        writer.tokenizer.pad_token = writer.tokenizer.pad_token or writer.tokenizer.eos_token
        return writer

    def read_ahead(self, rows: Sequence[Row]) -> None:
        """Have the model rewrite many prompts at once."""
        if self.options.mode == "surface":
            return
        shown = [
            {"role": role, "content": text}
            for old, new in SHOWN
            for role, text in (("user", INSTRUCTION + old), ("assistant", new))
        ]
        waiting = sorted(
            (
                row
                for row in rows
                if row.prompt not in self._rewritten
                and len(row.prompt) <= LONGEST_REWRITTEN
                and "\n" not in row.prompt
            ),
            key=lambda row: (len(row.prompt), row.prompt),
        )
        for decoding in DECODINGS:
            if not (waiting := [row for row in waiting if not self._rewritten.get(row.prompt)]):
                break
            replies = self._writer(
                [
                    [*shown, {"role": "user", "content": INSTRUCTION + row.prompt}]
                    for row in waiting
                ],
                batch_size=32,
                do_sample=False,
                max_new_tokens=min(self.options.max_length, len(waiting[-1].prompt) // 3 + 4),
                **decoding,
            )
            for row, (reply,) in zip(waiting, replies, strict=True):
                self._rewritten[row.prompt] = _usable(row, reply["generated_text"][-1]["content"])

    def _by_model(self, row: Row) -> str | None:
        self.read_ahead([row])
        return self._rewritten.get(row.prompt)

    def _by_rules(self, row: Row) -> str:
        start, last = re.split(r"(?=\s\S+\s*\Z)|\Z", row.prompt, maxsplit=1)
        phrasal = re.search(
            r"\b(up|out|in|off|away|over|down|back)\b", row.prompt
        )  # gave up, passed out
        reworded = replaced(start, {a: b for a, b in ALIKE.items() if " " in a or not phrasal})
        if reworded != start and is_faithful(row, reworded + last):
            return reworded + last
        text = row.prompt.lstrip()
        if not text or (first := tagged(text)[0]).tag == "LS":
            return row.prompt
        keeps_capital = first.kind == "PROPN" or text.startswith(("I ", "I'"))
        return self.draws(row).choice(OPENERS) + (
            text if keeps_capital else text[0].lower() + text[1:]
        )

    def corrupt(self, row: Row) -> Row | None:
        """Reword the prompt by the model or, failing that, by rules."""
        return attrs.evolve(row, corrupted_prompt=self._by_model(row) or self._by_rules(row))

    def vary(self, row: Row) -> Row | None:
        """Reword both prompts alike."""
        rewritten = self._by_model(row)
        return (carried_over(row, rewritten) if rewritten else None) or carried_over(
            row, self._by_rules(row)
        )
