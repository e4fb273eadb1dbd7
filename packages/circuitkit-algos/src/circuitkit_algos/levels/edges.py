"""The edge level, and the check that a model's edges are what its family says."""

import attrs
import torch
from torch import Tensor

from circuitkit import (
    Attention,
    Batch,
    ComponentSpace,
    Experiment,
    GradientSum,
    Masks,
    Overrides,
    Point,
    Runs,
    Walk,
)
from circuitkit.engine.checks import require_close
from circuitkit_algos.levels.edge_masks import EdgeMasking
from circuitkit_algos.levels.edge_scores import EdgeGradients
from circuitkit_algos.levels.wiring import EdgeGraph

STEP = 0.01
"""Of a finite difference, as a share of the way from the clean to the corrupted embedding."""

STEP_TOLERANCE = 0.05


class Edges(EdgeGraph, ComponentSpace):
    """Every edge from a node's output to a later query, key, value, MLP or the logits."""

    def gradient_sum(self, runs: Runs, frozen_norms: bool) -> GradientSum:
        """Return an empty sum of the gradients at the destinations."""
        return EdgeGradients(self, runs.model.blocks, frozen_norms)

    def masking(self, runs: Runs, masks: Masks) -> Walk:
        """Return the walk that builds each destination's own input."""
        return EdgeMasking(self, runs, masks)

    def floats_per_token(self) -> int:
        """Add room for each head's own output and inputs."""
        return super().floats_per_token() + (self.shape.heads + 8) * self.shape.d_model


class _FirstAttention(Overrides):
    """Keeps the first layer's queries, keys and values, with one of each for every head."""

    parts: list[Tensor]

    def attention(self, attention: Attention) -> Tensor:
        if attention.layer:
            return attention.fused()
        heads = attention.query.shape[2]
        self.parts = query, key, value = [
            part.repeat_interleave(heads // part.shape[2], 2)
            for part in (attention.query, attention.key, attention.value)
        ]
        return attrs.evolve(attention, query=query, key=key, value=value).fused()


@torch.enable_grad()
def _first_edges_by_difference(batch: Batch) -> Tensor:
    """[q k v × head] The scores of the edges from `input` into the first layer's heads.

    They come from what the attention function is really handed, and so do not depend on how the
    family says that the projections are laid out.
    """
    steps = torch.tensor([0, STEP, -STEP], device=batch.model.device)[:, None, None]

    def nudge(site: int, value: Tensor) -> Tensor:
        return value if site else (value + steps * batch.delta[0]).detach().requires_grad_()

    seen = _FirstAttention()
    hidden = batch.at_reads(batch.edited(nudge, overrides=seen, copies=3))
    gradients = torch.autograd.grad(batch.metric(hidden[:1]).sum(), seen.parts)
    slopes = [(part[1] - part[2]).detach() / (2 * STEP) for part in seen.parts]
    return torch.cat([(g[0] * s).sum((0, 2)) for g, s in zip(gradients, slopes, strict=True)])


def check_edges(probe: Experiment) -> None:
    """Refuse a model whose edge scores disagree with its node scores or with finite differences."""
    model, graph, nodes = probe.model, probe.graph, probe.but(level="node").batch([0])
    scores = probe.batch([0]).attribution([Point()]).cpu()
    fault = "its edges' scores do not sum to its nodes'"
    require_close(model, graph.per_node(scores), nodes.attribution([Point()]).cpu(), fault)
    first_layer = scores[: 3 * graph.shape.heads]
    fault = "its edges into queries, keys and values do not match finite differences"
    expected = _first_edges_by_difference(nodes).cpu()
    require_close(model, first_layer, expected, fault, STEP_TOLERANCE)
