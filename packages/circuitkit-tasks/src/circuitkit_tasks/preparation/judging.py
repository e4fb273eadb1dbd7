"""Let the model under study choose each row's corrupted prompt from a strategy's candidates.

1. Read the clean prompt. A row whose answer the model does not give is left out.
2. Read a few candidates. One is sound if it is fluent, and if the likeliest answer of the same
   kind as the row's own is now another one, by a clear margin.
3. Take the sound candidate whose answer the model is surest of, or else read a few more.
4. That answer's first token, continued to the end of its word or name, becomes the foil.

An answer's kind is its spelling (a capital, a small letter or a digit), its neighbours in the
model's own unembedding and, for a well-known name, the list that it is in.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from circuitkit import Batch, Example, Experiment, Model, Readout, Row, Target
from circuitkit.data.example import Tokens, common_end, common_length
from circuitkit.errors import Unusable
from circuitkit_tasks.corruptions.base import mentions
from circuitkit_tasks.corruptions.substitutes import are_of_other_sorts
from circuitkit_tasks.preparation.encoding import Encoder

AT_ONCE = 8
"""The candidates of one row that are read together."""
MOST_CANDIDATES = 48
LEAST_ANSWER, LEAST_FOIL = 0.005, 0.01
"""Probabilities: of the answer on the clean prompt, and of the foil on the corrupted one."""
MARGIN = 1.0
"""In nats, by which each prompt must prefer its own answer to the other's."""
SURE_FOIL = 0.1
"""With a less likely foil than this, the model is guessing, and more candidates are read."""
LEAST_FOIL_SHARE = 0.3
"""A guess must have this share of the probability that the clean prompt gives its own answer."""
MOST_SURPRISE, MOST_MISFIT = 10.0, 4.0
"""In nats, by which a candidate may be less likely than the clean prompt: as a whole, and in the
words after the change. The second shows whether the rest of the sentence suits the new subject."""
MISFIT_WEIGHT = 0.5
FLUENCY_TOKENS = 32
KIND_SHARE = 0.02
"""The share of the vocabulary, nearest to an answer, that counts as being of its kind."""
TOKENS_CONSIDERED = 30
LONGEST_FOIL = 5
SURE_NAME = 0.3
"""The probability above which a further capitalised word counts as part of the foil."""
FUNCTION_WORDS = frozenset(
    """a about all also an and any as at be been but by for from had has have he her his how i if in
    is it its just many more most my no not of on one only or our several she so some that the their
    then there these they this to very was we well what when where which who why with yes you
    your""".split()
)

NO_ANSWER = "an answer that the model does not give"
NOT_THE_FOIL = "no change on which the model clearly prefers the given foil"
NO_CANDIDATE = "no change on which the model clearly prefers another answer"


@attrs.frozen
class _Reading:
    """What the model makes of one prompt."""

    tokens: Tokens
    surprises: list[float]
    """In nats, at each of the prompt's last tokens."""
    next_token: Tensor
    """[vocabulary] Log-probabilities."""

    def surprise_from(self, place: int) -> float:
        return self.surprise_at_end(len(self.tokens) - place)

    def surprise_at_end(self, count: int) -> float:
        return sum(self.surprises[::-1][:count])


def _read(model: Model, prompts: Sequence[tuple[Tokens, int]]) -> Iterator[tuple[int, _Reading]]:
    """Yield (index, reading) for each (tokens, place from which their surprise is wanted)."""
    examples = []
    for tokens, place in prompts:
        scored = tokens[max(1, place, len(tokens) - FLUENCY_TOKENS) :]
        examples.append(Example(tokens, None, tuple(Target((t,), ()) for t in (*scored, 0))))

    def readings(batch: Batch) -> list[_Reading]:
        predicted = batch.readout(batch.clean.hidden).logits()[0].log_softmax(-1)
        surprises = -predicted.gather(1, batch.targets.right)[:, 0]
        reads = [len(example.targets) for example in batch.examples]
        parts = zip(batch.examples, surprises.split(reads), predicted.split(reads), strict=True)
        return [_Reading(e.clean, s[:-1].tolist(), p[-1].cpu().clone()) for e, s, p in parts]

    if examples:
        for indices, results in Experiment(model, examples, Readout.right).every(readings):
            yield from zip(indices, results, strict=True)


def _spelling(text: str) -> tuple[bool, bool, bool, bool]:
    first = text.lstrip()[:1]
    return text[:1].isspace(), first.isupper(), first.isdigit(), first.isalpha()


@attrs.frozen
class _Sound:
    """A candidate that has passed."""

    row: Row
    tokens: Tokens
    foil: int
    probability: float
    merit: tuple[bool, bool, float]
    """Whether the foil is sure, whether the length is kept, and how sure and fluent it is."""


@attrs.define
class _Case:
    """One row while it is being judged."""

    row: Row
    clean: _Reading
    answers: list[int]
    """The first token of each right answer."""
    candidates: Iterator[Row]
    tried: int = 0
    best: _Sound | None = None

    def repeats(self, candidate: Row, text: str) -> bool:
        """To repeat a word of the prompt is no answer, unless the row's own answer does so too."""
        if self.row.corrupted_answer or self.row.answer.strip() in self.row.prompt:
            return False
        return mentions((candidate.corrupted_prompt or "").lower(), text.strip().lower()) > 0

    @property
    def is_settled(self) -> bool:
        return bool(self.best and (self.best.probability > SURE_FOIL or self.tried > 2 * AT_ONCE))


class Judge:
    """Chooses corrupted prompts for one task and model."""

    def __init__(self, model: Model, encoder: Encoder) -> None:
        self.model, self.encoder = model, encoder
        self.weights = model.unembedding.projection.source
        size = min(len(self.weights), len(model.tokenizer))
        spread = self.weights[torch.linspace(0, size - 1, 2048).long()].float()
        self._centre = spread.mean(0)
        self._spread = torch.nn.functional.normalize(spread - self._centre, dim=-1)

    def _text(self, token: int) -> str:
        return self.encoder.continuation([token])

    def _of_its_kind(self, answer: int, tokens: list[int]) -> list[int]:
        directions = self.weights[[answer, *tokens]].float() - self._centre
        own, *others = torch.nn.functional.normalize(directions, dim=-1)
        least = (self._spread @ own).quantile(1 - KIND_SHARE)
        text = self._text(answer)
        is_content = text.strip().lower() not in FUNCTION_WORDS
        return [
            token
            for token, direction in zip(tokens, others, strict=True)
            if direction @ own >= least
            and _spelling(self._text(token)) == _spelling(text)
            and not (is_content and self._text(token).strip().lower() in FUNCTION_WORDS)
        ]

    def _foil(self, case: _Case, candidate: Row, reading: _Reading) -> int | None:
        """The first token of what the model answers to a candidate, if that is another answer."""
        if case.row.corrupted_answer:
            prompt = self.encoder.prompt(case.row.prompt)
            return (case.row.foil_ids or self.encoder.answer(prompt, case.row.corrupted_answer))[0]
        considered = min(TOKENS_CONSIDERED, len(reading.next_token))
        likeliest = reading.next_token.topk(considered).indices.tolist()
        for token in self._of_its_kind(case.answers[0], likeliest):
            text = self._text(token)
            if not case.repeats(candidate, text) and not are_of_other_sorts(case.row.answer, text):
                return token if reading.next_token[token] > math.log(LEAST_FOIL) else None
        return None

    def _consider(self, case: _Case, candidate: Row, reading: _Reading) -> None:
        place = common_length(case.clean.tokens, reading.tokens)
        surprise = reading.surprise_from(place) - case.clean.surprise_from(place)
        ending = common_end(case.clean.tokens, reading.tokens, place)
        misfit = reading.surprise_at_end(ending) - case.clean.surprise_at_end(ending)
        if surprise > MOST_SURPRISE or misfit > MOST_MISFIT:
            return
        if (foil := self._foil(case, candidate, reading)) is None:
            return
        clean, corrupted = (
            float(each.next_token[case.answers].logsumexp(0) - each.next_token[foil])
            for each in (case.clean, reading)
        )
        sureness = float(reading.next_token[foil])
        is_sure = sureness > math.log(SURE_FOIL)
        share = math.exp(sureness - case.clean.next_token[case.answers].logsumexp(0))
        if clean > MARGIN and corrupted < -MARGIN and (is_sure or share > LEAST_FOIL_SHARE):
            is_equal = len(reading.tokens) == len(case.clean.tokens)
            merit = is_sure, is_equal, sureness - MISFIT_WEIGHT * max(misfit, 0)
            if case.best is None or merit > case.best.merit:
                case.best = _Sound(candidate, reading.tokens, foil, math.exp(sureness), merit)

    def _next_candidates(self, case: _Case) -> Iterator[tuple[Row, Tokens]]:
        for candidate in itertools.islice(case.candidates, AT_ONCE):
            case.tried += 1
            try:
                yield candidate, self.encoder.tokens(candidate.corrupted_prompt or "")
            except Unusable:
                continue

    def _whole_foils(self, cases: Sequence[_Case]) -> list[str]:
        """Follow each foil's first token for as long as the model is sure that its name goes on."""
        starts = [(case.best.tokens, case.best.foil) for case in cases if case.best]
        foils, going = [[first] for _, first in starts], list(range(len(cases)))
        for _ in range(LONGEST_FOIL - 1):
            going = [i for i in going if len(starts[i][0]) + len(foils[i]) < self.model.context]
            prompts = [(*starts[i][0], *foils[i]) for i in going]
            finished = set()
            for index, reading in _read(self.model, [(p, len(p)) for p in prompts]):
                sureness, token = reading.next_token.max(0)
                text, own = self._text(int(token)), cases[going[index]].row.answer.strip()
                continues_word = text[:1].isalnum()
                continues_name = text[1:2].isupper() and text[:1] == " " and own[:1].isupper()
                if continues_word or (continues_name and sureness > math.log(SURE_NAME)):
                    foils[going[index]].append(int(token))
                else:
                    finished.add(going[index])
            going = [i for i in going if i not in finished]
        return [self.encoder.continuation(foil) for foil in foils]

    @torch.no_grad()
    def choose(self, rows: Sequence[Row], candidates: Sequence[Iterable[Row]]) -> list[Row | str]:
        """Return each row with its corrupted prompt and foil, or else why it has none."""
        prompts = [self.encoder.prompt(row.prompt) for row in rows]
        cases: dict[int, _Case] = {}
        for index, clean in _read(self.model, [(prompt.tokens, 0) for prompt in prompts]):
            firsts = (tokens[0] for tokens in self.encoder.answers(prompts[index], rows[index]))
            answers = list(dict.fromkeys(firsts))
            if clean.next_token[answers].logsumexp(0) > math.log(LEAST_ANSWER):
                offered = itertools.islice(candidates[index], MOST_CANDIDATES)
                cases[index] = _Case(rows[index], clean, answers, offered)
        while trials := [
            (case, *trial)
            for case in cases.values()
            if not case.is_settled
            for trial in self._next_candidates(case)
        ]:
            asked = [
                (tokens, common_length(tokens, case.clean.tokens)) for case, _, tokens in trials
            ]
            for index, reading in _read(self.model, asked):
                self._consider(*trials[index][:2], reading)
        results: list[Row | str] = [
            NO_CANDIDATE if i in cases else NO_ANSWER for i in range(len(rows))
        ]
        for index in (index for index in cases if rows[index].corrupted_answer):
            results[index] = NOT_THE_FOIL
        chosen = {index: case for index, case in cases.items() if case.best}
        for (index, case), foil in zip(
            chosen.items(), self._whole_foils([*chosen.values()]), strict=True
        ):
            assert case.best
            if case.repeats(case.best.row, foil):  # only now is the whole word known
                continue
            results[index] = attrs.evolve(
                case.row,
                corrupted_prompt=case.best.row.corrupted_prompt,
                corrupted_answer=case.row.corrupted_answer or foil,
            )
        return results
