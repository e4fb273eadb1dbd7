"""Continue a prompt a token at a time, plainly and with a walk alongside."""

import attrs
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from circuitkit import Experiment, InputError
from circuitkit.engine.constants import Constants
from circuitkit.engine.decoding import Decoding, WalkOf, cache_fault
from circuitkit_algos.options import Sampling


@attrs.frozen(kw_only=True)
class Continuation:
    """What a model wrote after a prompt."""

    text: str
    tokens: list[int]
    first_choices: dict[str, float]
    """The five likeliest first tokens, and their probabilities."""


def _choose(logits: Tensor, sampling: Sampling, draws: torch.Generator) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    scaled = (logits.cpu().double()[None] - float(logits.max())) / sampling.temperature
    likely = TopPLogitsWarper(sampling.top_p)(None, scaled)
    return int(torch.multinomial(likely.softmax(-1), 1, generator=draws))


def continued(decoding: Decoding, sampling: Sampling) -> Continuation:
    """Write until a stop token, the wanted length, or the end of the model's context."""
    model, draws = decoding.experiment.model, torch.Generator().manual_seed(sampling.seed)
    stops = model.stock.generation_config.eos_token_id
    stops = {model.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
    tokens: list[int] = []
    first_choices: dict[str, float] = {}
    for _ in range(min(sampling.max_new_tokens, model.context + 1 - decoding.example.length)):
        if not (logits := decoding.logits()).isfinite().all():
            raise InputError("The logits are not finite under this change; make it smaller")
        if not tokens:
            chances, likeliest = (part.tolist() for part in logits.softmax(-1).topk(5))
            for token, chance in zip(likeliest, chances, strict=True):
                first_choices.setdefault(model.tokenizer.decode([token]), chance)
        if (token := _choose(logits, sampling, draws)) in stops:
            break
        tokens.append(token)
        decoding.append(token)
    # Alone, a first token may lose its leading space.
    before = list(decoding.experiment.examples[0].clean[-4:])
    start, whole = (model.tokenizer.decode(each) for each in (before, before + tokens))
    text = whole[len(start) :] if whole.startswith(start) else model.tokenizer.decode(tokens)
    return Continuation(text=text, tokens=tokens, first_choices=first_choices)


def side_by_side(
    experiment: Experiment, walk_of: WalkOf, sampling: Sampling, constants: Constants | None = None
) -> tuple[Continuation, Continuation]:
    """Continue an experiment's prompt plainly and with a walk, on the same random draws."""
    with experiment.model.unpacked():
        if fault := cache_fault(experiment):
            experiment.monitor.note(f"Each step runs the whole text, since {fault}.")
        plain = continued(Decoding(experiment, caches=not fault), sampling)
        return plain, continued(Decoding(experiment, walk_of, not fault, constants), sampling)
