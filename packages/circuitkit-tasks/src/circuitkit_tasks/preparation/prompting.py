"""Ask the model what only it can tell about how prompts are posed to it."""

from collections.abc import Sequence

import torch

from circuitkit import Example, Experiment, InputError, Model, Readout, Target, Task
from circuitkit_tasks.preparation.encoding import Encoder


def encoder_for(task: Task, model: Model) -> Encoder:
    """Return what poses the task's prompts to this model."""
    tokenizer = model.tokenizer

    @torch.no_grad()
    def next_token(text: str, token: int) -> float:
        tokens = tuple(tokenizer.encode(text, add_special_tokens=False))[-model.context :]
        if max(token, *tokens) >= model.unembedding.vocabulary:
            return 0.0
        example = Example(tokens, None, (Target((token,), ()),))
        batch = Experiment(model, [example], Readout.right).batch([0])
        return float(batch.readout(batch.clean.hidden).log_probability().exp())

    stops: set[int] = set()
    for settings in (tokenizer, getattr(model.stock, "generation_config", None)):
        ids = getattr(settings, "eos_token_id", None)
        stops.update(ids if isinstance(ids, list) else () if ids is None else [ids])
    return Encoder.of(task, tokenizer, model.context, next_token, frozenset(stops))


def check_tokens(model: Model, examples: Sequence[Example]) -> None:
    """Refuse tokens that the model has no embedding for."""
    vocabulary = model.unembedding.vocabulary
    for example in examples:
        scored = [token for target in example.targets for token in target.right + target.wrong]
        if max(*example.clean, *(example.corrupted or ()), *scored) >= vocabulary:
            raise InputError(
                f"The tokenizer of '{model.name}' gives ids beyond the model's {vocabulary:,} "
                "tokens; save the model's own tokenizer beside it"
            )
