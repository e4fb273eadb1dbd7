"""Split the answer's *lead* among the nodes that write it, and follow it through the layers.

The lead is the answer's logit minus the foil's or, with no foil, the answer's log-probability. With
the final norm's scale held at its value on the clean run, the lead is linear in the stream, so each
node's output has a *direct effect*. A soft cap or a set of answers leaves a remainder.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit import Model, Norm, Runs
from circuitkit.models.kernels.products import product
from circuitkit.models.parts.sites import Site
from circuitkit.workflow.performance import support

TOKENS_LISTED, NODES_AT_ONCE = 5, 32


def final_norm(model: Model) -> Norm:
    """Return the norm in front of the unembedding, as a formula."""
    assert model.layout.final_norm
    return model.modules.formula(model.layout.final_norm)


def lead_fault(runs: Runs) -> str | None:
    """Return why a model's logits cannot be traced to its nodes, if they cannot."""
    if not runs.model.can("stream"):
        return runs.model.lacks["stream"]
    normed = runs.at_reads(final_norm(runs.model)(runs.clean_streams[-1])[None])
    hidden = runs.clean.hidden
    is_same = normed.shape == hidden.shape and (normed - hidden).norm() < 0.02 * hidden.norm()
    return None if is_same else "more than a norm lies between its stream and its logits"


def _top_tokens(model: Model, logits: Tensor) -> list[list[str]]:
    known = logits[:, : len(model.tokenizer)].topk(TOKENS_LISTED).indices.tolist()
    return [[model.tokenizer.decode([token]) for token in row] for row in known]


def favoured_tokens(
    model: Model, outputs: Sequence[tuple[Tensor, Site | None]]
) -> list[dict[str, list[str]]]:
    """Return the tokens whose logits each node raises and lowers most on any of some rows.

    A node is its [row, d_model] outputs and its site. A mean over rows would cancel a head that
    copies another token in each.
    """
    norm, projection = final_norm(model), model.unembedding.projection
    found: list[dict[str, list[str]]] = []
    for first in range(0, len(outputs), NODES_AT_ONCE):
        written = [
            site.post_norm.gain * site.post_norm.centre(rows) if site and site.post_norm else rows
            for rows, site in outputs[first : first + NODES_AT_ONCE]
        ]
        logits = product(norm.gain * norm.centre(torch.stack(written)), projection.source)
        logits -= logits.mean(-1, keepdim=True)
        raised, lowered = (_top_tokens(model, each) for each in (logits.amax(1), -logits.amin(1)))
        found += [{"promotes": a, "suppresses": b} for a, b in zip(raised, lowered, strict=True)]
    return found


class Lead:
    """The lead on one batch. Every result is summed over its examples."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self.model, self.reads = runs, runs.model, runs.plan.packing.reads
        self.norm, self.stream = final_norm(runs.model), runs.clean_streams[-1][self.reads]
        with torch.enable_grad():
            hidden = runs.clean.hidden.clone().requires_grad_()
            lead = support(runs.readout(hidden)).sum()
            (gradient,) = torch.autograd.grad(lead, hidden)
        self.total, self.direction = lead.detach(), gradient[0]
        """[read, d_model] Answer minus foil, after the final norm."""

    def effect(self, outputs: Tensor, site: Site | None) -> Tensor:
        """Turn [..., read, d_model] outputs at a site into their [...] direct effects."""
        if site and site.post_norm:
            summed = site.summed(self.runs.clean.values[site.number][self.reads])
            outputs = site.post_norm.push(outputs, summed, frozen=True)
        normed = self.norm.push(site.scaled(outputs) if site else outputs, self.stream, frozen=True)
        return (normed * self.direction).sum((-1, -2))

    def _by_node(self, values: list[Any]) -> Tensor:
        sites = self.model.sites()
        return torch.cat([self.effect(s.by_node(values[s.number][self.reads]), s) for s in sites])

    @cached_property
    def direct(self) -> Tensor:
        """[node] The direct effects of the clean outputs."""
        return self._by_node(self.runs.clean.values)

    @property
    def direct_change(self) -> Tensor:
        """[node] How far each falls when the node takes its ablation value."""
        return self.direct - self._by_node(self.runs.replacements)

    @property
    def biases(self) -> Tensor:
        """What the biases of the heads' outputs, the norms and the unembedding add."""
        total, zeros = (self.norm.bias * self.direction).sum(), torch.zeros_like(self.stream)
        for site in self.model.sites():
            bias = getattr(getattr(site, "projection", None), "bias", None)
            total += 0 if bias is None else self.effect(zeros + bias, site)
            if site.post_norm:
                total += self.effect(zeros + site.scaled(site.post_norm.bias), None)
        if self.model.unembedding.projection.bias is not None:
            total += support(self.runs.readout(zeros[None])).sum()
        return total

    def lens(self) -> tuple[Tensor, Tensor]:
        """Read the stream that leaves each layer, and `input` first, as if it were the last.

        Returns the [layer] lead, and [layer, 3, read]: the answer's probability, its rank from 1,
        and the likeliest token.
        """
        streams = torch.stack([stream[self.reads] for stream in self.runs.clean_streams[::2]])
        step = max(1, self.runs.experiment.budget.reads // len(self.reads))
        leads, reads = [], []
        for hidden in self.norm(streams).split(step):
            readout = self.runs.readout(hidden)
            logits, right = readout.logits(), readout.targets.right
            best = logits.gather(2, right.clamp(min=0).expand(len(hidden), -1, -1))
            best = best.masked_fill(right < 0, -torch.inf).amax(-1, keepdim=True)
            probability = (readout.right() - logits.logsumexp(-1)).exp()
            leads.append(support(readout).sum(1))
            reads.append(
                torch.stack([probability, 1 + (logits > best).sum(-1), logits.argmax(-1)], 1)
            )
        return torch.cat(leads), torch.cat(reads)
