"""IBCircuit (Bian et al., 2025): learn how little of each activation the output needs.

A gate λ passes that share of an activation, and fills the rest with noise of the batch's own mean
and spread. Training trades the output's divergence against the information that gets through.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from circuitkit import Experiment, InputError, UnitSpace, divergence
from circuitkit.processes import processes
from circuitkit_algos.options import Ibcircuit

LEAST_DEVIATION = 1e-4


def information(gate: Tensor, standardized: Tensor) -> Tensor:
    """KL from N(λh + (1−λ)μ, (1−λ)²σ²) to N(μ, σ²), where λ = sigmoid(gate)."""
    passed = gate.sigmoid()
    return (
        torch.nn.functional.softplus(gate)
        + ((1 - passed) ** 2 + (passed * standardized) ** 2 - 1) / 2
    )


class _Tokens:
    """This process's tokens among all of them.

    Tokens are compared with those as far from their own prompt's end.
    """

    def __init__(self, experiment: Experiment, rows: Sequence[int]) -> None:
        lengths = torch.tensor([len(example.clean) for example in experiment.examples])
        example_of = torch.repeat_interleave(lengths)
        from_end = lengths.cumsum(0)[example_of] - 1 - torch.arange(len(example_of))
        # The start of the longest prompt has no counterpart, so it joins the last group that has.
        groups = from_end.clamp(max=lengths.topk(2).values[1] - 1)
        members = torch.nn.functional.one_hot(groups).T.float()
        is_own, device = torch.isin(example_of, torch.tensor(rows)), experiment.model.device
        self.experiment, self.count = experiment, len(example_of)
        self.own, self.group = is_own.nonzero()[:, 0].to(device), groups[is_own].to(device)
        self.averaging = (members / members.sum(1, keepdim=True))[:, is_own].to(device)
        """[group, own token] Takes this process's part of each group's mean."""

    def means(self, values: Tensor) -> Tensor:
        """Turn [own token, width] values into the mean of each one's group."""
        return self.experiment.joined(self.averaging @ values).to(values.device)[self.group]


@torch.enable_grad()
def ibcircuit(experiment: Experiment, options: Ibcircuit) -> Tensor:
    """Score each component by the gate that it learns under an information bottleneck."""
    graph, device, count = (
        cast(UnitSpace, experiment.graph),
        experiment.model.device,
        len(experiment.examples),
    )
    if count < 2:
        raise InputError("ibcircuit needs two or more rows, to know how activations vary")
    if (experiment.batch_size or count) < count:
        experiment.monitor.note(
            "ibcircuit needs its rows in one pass; lower sample_size to save memory."
        )
    experiment = experiment.but(everywhere=True)
    rows = sorted(experiment.own_rows)
    batch, tokens = experiment.batch(rows), _Tokens(experiment, rows)
    example_of, reads = batch.by_example[0], sum(len(e.targets) for e in experiment.examples)
    gated = graph.in_scope(options.scope).to(device)
    gated_sites = [bool(part.any()) for part in gated.split(graph.units_per_site)]
    draws = torch.Generator(device).manual_seed(experiment.seed)
    gates = 5 + 0.01 * torch.randn(count, graph.size, generator=draws, device=device)[rows]
    gates.requires_grad_()
    optimizer = torch.optim.Adam([gates], options.learning_rate)
    clean = experiment.patiently(lambda: batch.readout(batch.clean.hidden), batch)
    wanted, costs = clean.logits(), []

    def bottleneck(site: int, value: Tensor) -> Tensor:
        if not gated_sites[site]:
            return value
        gate = gates.split(graph.units_per_site, 1)[site][example_of, :, None]
        live = value[0].unflatten(1, (gate.shape[1], -1))
        mean = tokens.means(value[0].detach())
        spread = tokens.means((value[0].detach() - mean).square()).sqrt().clamp_min(LEAST_DEVIATION)
        mean, spread = mean.view_as(live), spread.view_as(live)
        standardized = ((live - mean) / spread).square().mean(2, keepdim=True).add(1e-12).sqrt()
        costs.append(information(gate, standardized).mean() * len(live) / tokens.count)
        chance = torch.randn(tokens.count, *live.shape[1:], generator=draws, device=device)
        noise = mean + spread * chance[tokens.own]
        return torch.lerp(noise, live, gate.sigmoid()).view_as(value)

    done = 0
    if saved := experiment.checkpoint.load_in_step(None):
        done, gates.data = saved["done"], saved["gates"].to(device)
        optimizer.load_state_dict(saved["optimizer"])
        draws.set_state(saved["draws"])

    def gradient() -> Tensor:
        costs.clear()
        readout = batch.readout(batch.at_reads(batch.edited(bottleneck)))
        if options.alpha_loss == "kl":
            distortion = divergence(wanted, readout.logits()).sum() / reads
        else:
            change = (readout.log_probability() - clean.log_probability()).sum() / reads
            distortion = change * experiment.joined(change.detach()).sign().to(device)
        loss = options.alpha * distortion + options.beta * torch.stack(costs).mean()
        return torch.autograd.grad(loss, gates)[0]

    for step in range(done, options.num_epochs):
        # A process cannot try a pass again while the others wait for it within one.
        gates.grad = gradient() if processes().count > 1 else experiment.patiently(gradient, batch)
        optimizer.step()
        state = {
            "gates": gates.detach(),
            "optimizer": optimizer.state_dict(),
            "draws": draws.get_state(),
        }
        experiment.checkpoint.save_in_step(state | {"done": step + 1})
        experiment.monitor.progress("Training gates", (step + 1) / options.num_epochs)
    passed = experiment.joined(gates.detach().sigmoid().sum(0)).to(device) / count
    return torch.where(gated, passed, 1)
