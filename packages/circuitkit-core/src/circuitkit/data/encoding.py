"""Text to tokens: chat templates, the one BOS, and answers tokenised after their prompts."""

from collections.abc import Sequence
from typing import Any

import attrs

from circuitkit.data.example import Example, Target, Tokens, common_length
from circuitkit.data.task import Row, Task
from circuitkit.errors import InputError, first_line

ANSWER_CONTEXT = 64
"""The characters of a prompt's end that can bear on how its answer is tokenised."""


class Unusable(Exception):
    """A row that cannot be used. The message completes "3 rows with ..."."""


@attrs.frozen
class Prompt:
    text: str
    """As the model reads it, with no trailing space."""
    spaced: bool
    """Whether a trailing space was taken off, to go on the answer."""
    bos: Tokens
    body: Tokens

    @property
    def tokens(self) -> Tokens:
        return self.bos + self.body


@attrs.frozen
class Encoder:
    tokenizer: Any
    chat: bool
    reply_prefix: str
    prepend_bos: bool
    context: int
    space_answers: bool = False
    """Whether an answer typed with no leading space gets one."""
    _answers: dict[tuple[str, str], Tokens] = attrs.field(init=False, factory=dict, eq=False)

    @classmethod
    def of(cls, task: Task, tokenizer: Any, context: int) -> "Encoder":
        has_template = bool(tokenizer.chat_template)
        if task.chat_template_mode == "on" and not has_template:
            raise InputError(
                "chat_template_mode is on, but this model's tokenizer has no chat template; "
                "set it to auto or off"
            )
        chat = has_template and task.chat_template_mode != "off"
        return cls(tokenizer, chat, task.reply_prefix, task.prepend_bos, context)

    def _encode(self, text: str) -> Tokens:
        # No tokenizer averages this many characters a token, and such a text is slow to encode.
        if len(text) > 64 * self.context + 1000:
            raise self._too_long()
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _too_long(self) -> Unusable:
        return Unusable(f"more tokens than the model's context of {self.context:,}")

    def _render(self, text: str) -> str:
        # A cue such as "Answer:" moves from the end of the prompt to the start of the reply.
        content, cue = text.rstrip(" "), self.reply_prefix.strip()
        message = {"role": "user", "content": content.removesuffix(f"\n{cue}") if cue else content}
        try:
            chat = self.tokenizer.apply_chat_template(
                [message], add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # the template is a program of the model's authors
            raise InputError(
                f"The model's chat template failed: {first_line(error)}. Set chat_template_mode: "
                "off"
            ) from error
        return chat + self.reply_prefix

    def prompt(self, typed: str) -> Prompt:
        full = self._render(typed) if self.chat else typed
        text, bos = full.rstrip(" "), self.tokenizer.bos_token_id
        body = self._encode(text)
        adds_bos = self.prepend_bos and not self.chat and bos is not None and body[:1] != (bos,)
        if not body:
            raise Unusable("a prompt that has no tokens")
        if len(body) + adds_bos > self.context:
            raise self._too_long()
        return Prompt(text, text != full, (bos,) * adds_bos, body)

    def answer(self, prompt: Prompt, typed: str) -> Tokens:
        """The tokens that continue `prompt` with this answer."""
        text = typed.rstrip(" ")
        if (prompt.spaced or self.space_answers) and not text[:1].isspace():
            text = " " + text
        key = prompt.text[-ANSWER_CONTEXT:], text
        if key not in self._answers:
            self._answers[key] = self._after(*key)
        return self._answers[key]

    def _after(self, ending: str, text: str) -> Tokens:
        # Where the answer would merge with the prompt's last token, as 13 + 00 can, it follows a
        # line break instead: encoded alone, some tokenizers would give it a leading space.
        for before in (ending, "\n"):
            known, joined = self._encode(before), self._encode(before + text)
            if len(joined) > len(known) and joined[: len(known)] == known:
                return joined[len(known) :]
        if tokens := self._encode(text):
            return tokens
        raise Unusable("an answer that has no tokens")

    def example(self, row: Row, reads: str) -> Example:
        """`reads` is the metric's: see `Metric.reads`."""
        clean = self.prompt(row.prompt)
        corrupted = None if row.corrupted_prompt is None else self.prompt(row.corrupted_prompt)
        if corrupted and corrupted.tokens == clean.tokens:
            raise Unusable("identical prompts")
        answers = [self.answer(clean, text) for text in (row.answer, *row.more_answers)]
        foils = [
            self.answer(clean, text) for text in (row.corrupted_answer, *row.more_foils) if text
        ]
        given, targets = _targets(answers, foils, reads)
        example = Example(
            clean.tokens + given, corrupted.tokens + given if corrupted else None, targets
        )
        if example.length > self.context:
            raise self._too_long()
        return example


def _targets(
    answers: Sequence[Tokens], foils: Sequence[Tokens], reads: str
) -> tuple[Tokens, tuple[Target, ...]]:
    """The answer's tokens that go on the end of both prompts, and what is scored."""
    start = common_length(*answers, *foils) if foils else 0
    right, wrong = (
        tuple(dict.fromkeys(tokens[start] for tokens in group if len(tokens) > start))
        for group in (answers, foils)
    )
    distinct = min(map(len, (*answers, *foils))) > start and not set(right) & set(wrong)
    if reads == "answer" and len(answers) == 1:
        return answers[0][:-1], tuple(
            Target((token,), wrong if distinct and place == start else ())
            for place, token in enumerate(answers[0])
        )
    if not distinct:
        raise Unusable("an answer that begins with its foil's tokens, or the reverse")
    return answers[0][:start], (Target(right, wrong),)
