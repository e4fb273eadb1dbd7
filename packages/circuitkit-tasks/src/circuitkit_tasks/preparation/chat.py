"""Pose a prompt as a chat, so that the next token is the start of the model's answer.

A chat template is a program by the model's authors, and left alone it can defeat that: it may
open a block of reasoning, print today's date, or come with a model that was never trained on it.
"""

import datetime
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import attrs

from circuitkit import InputError
from circuitkit.errors import first_line

FIXED_DATE = datetime.datetime(2024, 7, 26)
"""What a template is told that today is. Llama 3.1's own template has this date."""
NO_THINKING = {"enable_thinking": False, "thinking": False}
OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
LEAST_END_PROBABILITY = 0.01
"""A model that gives the end of a finished turn less than this has not been trained to chat."""

_QUESTION, _REPLY = "What is the capital of France?", "The capital of France is Paris."

NextToken = Callable[[str, int], float]
"""(text, token) -> the model's probability that the token comes next."""


def _at_fixed_date(template: str) -> str:
    """Shadow the template's clock with a macro, since transformers passes it no functions."""
    if "strftime_now" not in template:
        return template
    codes = (f"%{code}" for code in (*"aAbBdFHIjmMpSTyY", "-d", "-m"))
    fixed = {code: FIXED_DATE.strftime(code.replace("-", "")) for code in codes}
    filters = "".join(
        f"|replace('{code}', '{text.lstrip('0') if '-' in code else text}')"
        for code, text in fixed.items()
    )
    return "{% macro strftime_now(f) %}{{ f" + filters + " }}{% endmacro %}{{ '' }}" + template


@attrs.frozen
class ChatFormat:
    """A tokenizer's chat template, with thinking off and the date fixed unless told otherwise."""

    tokenizer: Any
    keywords: Mapping[str, Any]
    """The task's `chat_template_kwargs`."""
    next_token: NextToken | None = None
    """Without it, nothing is asked of the model."""

    def _render(self, *turns: str) -> str:
        """The user's and the assistant's turns, ready for a reply if the user spoke last."""
        roles = ("user", "assistant")
        messages = [{"role": roles[i], "content": text} for i, text in enumerate(turns)]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_at_fixed_date(self.tokenizer.get_chat_template()),
                add_generation_prompt=len(turns) == 1,
                tokenize=False,
                **({} if self._thinks else NO_THINKING) | dict(self.keywords),
            )
        except Exception as error:  # the template can raise anything
            raise InputError(
                f"The model's chat template failed: {first_line(error)}. Set chat_template_mode: "
                "off"
            ) from error

    @property
    def _thinks(self) -> bool:
        return any(self.keywords.get(key) for key in NO_THINKING)

    @cached_property
    def _sample(self) -> str:
        return self._render(_QUESTION)

    @cached_property
    def _after_question(self) -> str:
        return self._sample.rpartition(_QUESTION)[2]

    @cached_property
    def _skipped_thought(self) -> str:
        """What takes a reasoning model past its thinking, where the template has not."""
        ending, empty = self._after_question, f"\n{CLOSE_THOUGHT}\n\n"
        if self._thinks or CLOSE_THOUGHT in ending:
            return ""
        if OPEN_THOUGHT in ending:
            return empty
        opener = self.tokenizer.get_added_vocab().get(OPEN_THOUGHT)
        if opener is None or self.next_token is None:
            return ""
        return f"{OPEN_THOUGHT}\n{empty}" if self.next_token(self._sample, opener) > 0.5 else ""

    @property
    def starts_with_bos(self) -> bool:
        """Whether the template puts a BOS token first."""
        bos = self.tokenizer.bos_token
        return bool(bos) and self._sample.startswith(bos)

    def wrap(self, text: str) -> str:
        """Return `text` as the user's turn, up to where the reply begins."""
        return self._render(text) + self._skipped_thought

    def is_rendered(self, text: str) -> bool:
        """Say whether `text` already has the mark with which this template ends a user's turn."""
        mark = self._after_question.partition(OPEN_THOUGHT)[0].strip().partition("\n")[0]
        return bool(mark) and mark in text

    def is_known_to_model(self, stop_tokens: frozenset[int]) -> bool:
        """False for a base model that merely ships a template, as Qwen's do.

        Such a model neither stops at the template's end of turn, nor ever predicts it.
        """
        try:
            start, reply, ending = self._render(_QUESTION, _REPLY).rpartition(_REPLY)
        except InputError:  # a template that renders no replies is no evidence against it
            return True
        added = set(self.tokenizer.get_added_vocab().values())
        marks = [t for t in self.tokenizer.encode(ending, add_special_tokens=False) if t in added]
        if not reply or not marks or stop_tokens & set(marks) or self.next_token is None:
            return True
        # Some chat models leave a blank or a line break before they end a turn.
        return any(
            self.next_token(start + reply + blank, marks[0]) > LEAST_END_PROBABILITY
            for blank in ("", "\n", " \n")
        )
