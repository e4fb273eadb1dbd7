"""A graph checks itself: change nodes in the real model, beside what the graph predicts."""

from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit_algos.prompt_graph.influence import Matrix
from circuitkit_algos.prompt_graph.units import Units


@attrs.frozen
class Interventions:
    """Runs the real model, in which attention, norms and all other units respond."""

    units: Units
    matrix: Matrix
    token: int
    """The graph's first logit."""

    def _logits(self, factors: Tensor) -> Tensor:
        """[copy, vocabulary] with the nodes multiplied by [copy, node] factors."""
        whole, nodes = self.units.run.runs, self.matrix.nodes
        found: dict[int, Tensor] = {}
        is_changed = factors != 1
        firsts = torch.where(is_changed, nodes.positions, self.matrix.length - 1).amin(1)
        for first in firsts.unique().tolist():  # nothing before a copy's first change is run
            runs, tokens = whole.from_tokens([first])
            for part in (firsts == first).nonzero()[:, 0].split(runs.copies):
                own = is_changed[part].any(0)
                walk = self.units.scaling(nodes[own], factors[part][:, own], int(tokens[0]))
                found.update(zip(part.tolist(), runs.walk(walk, len(part))[:, 0], strict=True))
        return whole.model.unembedding(torch.stack([found[copy] for copy in range(len(factors))]))

    def _relative(self, logits: Tensor) -> Tensor:
        """The token's logit less the mean of all, with any soft cap undone, as the graph has it."""
        if cap := self.units.run.model.unembedding.cap:
            logits = cap * (logits / cap).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        return logits[..., self.token] - logits.mean(-1)

    @torch.no_grad()
    def outcomes(self, factors: Tensor) -> list[dict[str, Any]]:
        """Return the predicted and the real change for each row of [copy, node] factors."""
        runs, logits = self.units.run.runs, self._logits(factors)
        before = self._relative(runs.model.unembedding(runs.clean.hidden)[0, 0])
        columns = {
            "predicted": self.matrix.predicted(factors).tolist(),
            "real": (self._relative(logits) - before).tolist(),
            "probability": logits.softmax(-1)[:, self.token].tolist(),
            "top_token": [runs.model.tokenizer.decode([t]) for t in logits.argmax(-1).tolist()],
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def scaled(self, sets: list[list[int]], factor: float) -> list[dict[str, Any]]:
        """Return the outcome of multiplying each set of nodes by one factor."""
        factors = self.matrix.values.new_ones(len(sets), len(self.matrix.nodes))
        for row, members in zip(factors, sets, strict=True):
            row[members] = factor
        return self.outcomes(factors)

    def check(self, names: list[str], count: int, seed: int) -> dict[str, Any] | None:
        """Ablate the nodes that help the first logit most, and as many others drawn at random."""
        if not (count := min(count, len(self.matrix.nodes) // 2)):
            return None
        order = self.matrix.effects.argsort(descending=True).cpu()
        draws = torch.randperm(len(order) - count, generator=torch.Generator().manual_seed(seed))
        strongest, random = order[:count].tolist(), order[count:][draws[:count]].tolist()
        together, control, *alone = self.scaled([strongest, random, *([n] for n in strongest)], 0)
        pairs = torch.tensor([[each[key] for each in alone] for key in ("predicted", "real")])
        correlation = pairs.corrcoef()[0, 1] if count > 2 else torch.tensor(torch.nan)
        return {
            "strongest": together | {"nodes": [names[node] for node in strongest]},
            "random": control | {"nodes": [names[node] for node in random]},
            "each": {names[node]: each for node, each in zip(strongest, alone, strict=True)},
            "correlation": None if correlation.isnan() else float(correlation),
        }
