"""A model's next-token distributions on some texts, and how far two models' are apart."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Example, Model
from circuitkit_algos.applying.general_text import Passage

TASK_WEIGHT = 0.25
"""How much the divergence at the task's answers counts, beside that on general text."""

Change = contextlib.AbstractContextManager[None]
Text = tuple[Passage, int]
"""Some tokens, and after how many of the last ones the next is predicted."""


def at_every_token(passages: Sequence[Passage]) -> list[Text]:
    """Return passages as texts whose every prediction counts."""
    return [(passage, len(passage)) for passage in passages]


def at_answers(examples: Sequence[Example]) -> list[Text]:
    """Return the clean and corrupted prompts, with the predictions that the task scores."""
    return [(own, len(e.targets)) for e in examples for own in (e.clean, e.corrupted) if own]


def log_probabilities(model: Model, texts: Sequence[Text]) -> Tensor:
    """Return [prediction, vocabulary]. Rows are padded at the end, which no earlier token sees."""
    tokens = pad_sequence([torch.tensor(own) for own, _ in texts], batch_first=True)
    counted = [torch.arange(len(own)) >= len(own) - count for own, count in texts]
    is_counted = pad_sequence(counted, batch_first=True).to(model.device)
    head = model.unembedding.projection
    only_counted = head.register_forward_pre_hook(lambda _, inputs: inputs[0][is_counted][None])
    with only_counted, model.unpacked() as twin:
        return twin(input_ids=tokens.to(model.device), use_cache=False).logits[0].log_softmax(-1)


def pooled(log_probabilities: Tensor, tokens: Tensor) -> Tensor:
    """Return the [prediction] log-probability of [prediction, k] sets of tokens, padded with -1."""
    own = log_probabilities.gather(1, tokens.clamp(min=0))
    return own.masked_fill(tokens < 0, -torch.inf).logsumexp(1)


def mean_kl(wanted: Tensor, found: Tensor) -> Tensor:
    """Return the mean KL divergence between two sets of [prediction, class] log-probabilities."""
    return torch.linalg.vecdot(wanted.exp(), wanted - found).mean()


def both_predictions(
    teacher: Model, model: Model, texts: Sequence[Text], changing: Change | None = None
) -> tuple[Tensor, Tensor]:
    """Return both models' `log_probabilities`. The second runs within `changing`."""
    with torch.no_grad():
        wanted = log_probabilities(teacher, texts)
    with changing or contextlib.nullcontext():
        return wanted, log_probabilities(model, texts)


def divergence(
    teacher: Model, model: Model, texts: Sequence[Text], changing: Change | None = None
) -> Tensor:
    """Return the mean KL divergence from the teacher to the model."""
    return mean_kl(*both_predictions(teacher, model, texts, changing))
