"""Make a `Model` of a stock one: find its parts, and prove what it can do.

Two short prompts go through the engine and through the model's own forward pass. That settles how
prompts are arranged, and which abilities the model has.
"""

from functools import partial
from typing import Any

import torch

from circuitkit.engine.batch import Batch
from circuitkit.engine.checks import (
    ADVICE,
    arrange,
    check_cover,
    check_sum,
    fault_of,
    probe_example,
    refusing,
    require_close,
)
from circuitkit.models.anatomy.finding import find_layout
from circuitkit.models.anatomy.observing import observe
from circuitkit.models.kernels.memory import LEFTOVERS
from circuitkit.models.model import Ability, Model
from circuitkit.models.own_forward import as_published
from circuitkit.models.parts.block import Block
from circuitkit.models.walk import Values, Walk
from circuitkit.plugins.offers import Family


class _Skipping(Walk):
    """Runs no sublayer, and gives each its recorded value."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def block(self, block: Block) -> None:
        for site in block.sites(neurons=False):
            site.skip(self.values[site.number][None])


def _rules_fault(model: Model) -> str | None:
    for part in filter(None, (block.feed_forward for block in model.blocks)):
        if not part.layout.out:
            return "these methods are not defined for a mixture of experts"
        if not part.layout.activation:
            return "its hidden units are not an activation's output, alone or times a projection's"
    return model.lacks.get("attention")


def _prove_abilities(batch: Batch) -> None:
    model, layout = batch.model, batch.model.layout

    def skipping() -> None:
        fault = "its sublayers do more than return their outputs"
        require_close(batch.walk(_Skipping(batch.clean.values)), batch.clean.hidden, fault)

    faults: dict[Ability, str | None] = {"skipping": None, "stream": None}
    if layout.blocks_confer:
        faults = dict.fromkeys(
            faults, "its blocks get the tokens, or each other's keys, outside the stream"
        )
    elif layout.lookups or not layout.final_norm:
        faults["stream"] = "it has no single residual stream from its embedding to its logits"
    faults["skipping"] = faults["skipping"] or fault_of(skipping, "it cannot skip a sublayer")
    summing = partial(check_sum, batch, "nodes")
    faults["stream"] = (
        faults["stream"] or fault_of(summing, "it cannot skip a block") or faults["skipping"]
    )
    faults["rules"] = _rules_fault(model)
    model.lacks |= {ability: fault for ability, fault in faults.items() if fault}
    if not model.can("stream"):  # a stream that is the nodes' sum leaves no other way
        check_cover(batch, "heads and MLPs")


@torch.no_grad()
def proved_model(
    name: str, stock: Any, tokenizer: Any, family: Family, device: Any, like: Model | None = None
) -> Model:
    """Find a model's parts and prove what it can do, or refuse it.

    Where it shares weights with a model `like` it, it shares their copies too.
    """
    LEFTOVERS.free()
    LEFTOVERS.note(stock.parameters())
    with refusing(name, "", "its own forward pass fails on a short prompt"):
        seen = observe(stock, device)
    with refusing(name, "", "the engine fails on it", ADVICE):
        with as_published(stock, device):
            layout = find_layout(stock, seen, family)
        model = Model(name, stock, tokenizer, family, device, layout, like)
        if not family.packs:
            model.arrange("padded")
            model.lacks["attention"] = "its attention depends on where a token lies in the pass"
        first, second = seen.tokens.tolist()
        examples = [probe_example(first, second), probe_example(second[:-1], first[:-1])]
        expected = torch.stack([seen.logits[0, -1], seen.logits[1, -2]])
        _prove_abilities(arrange(model, examples, expected))
    return model
