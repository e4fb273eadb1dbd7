"""Which heads of two models do the same thing, judged by their outputs on general text."""

import attrs
import torch
from torch import Tensor

from circuitkit import (
    Example,
    Experiment,
    InputError,
    Model,
    Nodes,
    Readout,
    Shape,
    Target,
    Workbench,
)
from circuitkit.models.kernels.products import product
from circuitkit_algos.applying.general_text import sample_passages, start_of
from circuitkit_algos.transfer.controls import depth_weights

PASSAGES, PASSAGE_TOKENS = 32, 96
SHARPNESS = 8
"""The power of its likeness by which a source head counts towards a target head."""


@attrs.frozen(eq=False)
class Responses:
    """A model's heads on some passages."""

    passages: list[str]
    shape: Shape
    places: dict[tuple[int, int], int]
    """(passage, the character at which a token ends) -> that token's row in `outputs`."""
    outputs: Tensor
    """[token, layer, head, d_head] on the CPU, before W_O."""

    @classmethod
    @torch.no_grad()
    def on(cls, model: Model, passages: list[str]) -> "Responses":
        """Record a model's heads on these passages."""
        encoded = model.tokenizer(passages, add_special_tokens=False, return_offsets_mapping=True)
        start, shape = start_of(model), model.shape
        examples = [
            Example((*start, *tokens)[: model.context], None, (Target((0,), ()),))
            for tokens in encoded["input_ids"]
        ]
        places, outputs, rows = {}, [], 0
        experiment = Experiment(model, examples, Readout.right, everywhere=True)
        for indices, heads in experiment.every(lambda b: torch.stack(b.clean.activations[1::2], 1)):
            outputs.append(heads.cpu())
            for index in indices:
                own = range(rows + len(start), rows + len(examples[index].clean))
                rows = own.stop
                for row, (_, end) in zip(own, encoded["offset_mapping"][index], strict=False):
                    places[index, end] = row
        return cls(passages, shape, places, torch.cat(outputs).unflatten(-1, (shape.heads, -1)))

    @classmethod
    def on_own_text(cls, bench: Workbench, seed: int) -> "Responses":
        """Record a model's heads on text that it writes itself."""
        model = bench.model
        length = min(PASSAGE_TOKENS, model.context)
        sampled = sample_passages(model, PASSAGES, length, seed, bench.monitor)
        return cls.on(model, model.tokenizer.batch_decode(sampled, skip_special_tokens=True))

    def bases(self, places: list[tuple[int, int]], layer: int) -> Tensor:
        """Return [head × d_head, place]: each head's orthonormal basis of its centred outputs."""
        outputs = self.outputs[[self.places[place] for place in places], layer]
        return torch.linalg.qr((outputs - outputs.mean(0)).transpose(0, 1)).Q.mT.flatten(0, 1)


def likeness(source: Responses, target: Responses, device: torch.device) -> Tensor:
    """Return for each [source head, target head] the sum of their squared canonical correlations.

    The models are compared wherever both end a token, so their tokenizers may differ.
    """
    places = sorted(source.places.keys() & target.places.keys())
    if len(places) < 4 * max(source.shape.d_head, target.shape.d_head):
        raise InputError("The two tokenizers split text too differently; use the paper recipe")
    known = torch.cat([source.bases(places, i) for i in range(source.shape.layers)]).to(device)
    columns = []
    for layer in range(target.shape.layers):
        overlaps = product(known, target.bases(places, layer).to(device)).square_()
        by_head = overlaps.view(-1, source.shape.d_head, target.shape.heads, target.shape.d_head)
        columns.append(by_head.sum((1, 3)).cpu())
    return torch.cat(columns, 1)


def likeness_weights(source: Responses, target: Responses, device: torch.device) -> Tensor:
    """Return a [source head or MLP, target head or MLP] map that needs no training.

    Each target head is a mean of the source heads that are most like it, and each MLP a mean of the
    source's at its depth.
    """
    alike = likeness(source, target, device)
    shares = (alike / alike.amax(0).clamp_min(1e-12)) ** SHARPNESS
    weights = depth_weights(target.shape, source.shape).T.contiguous()
    rows, columns = (Nodes(side.shape).is_head[1:] for side in (source, target))
    weights[rows[:, None] & columns] = (shares / shares.sum(0).clamp_min(1)).flatten()
    return weights
