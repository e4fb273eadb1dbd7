"""IBCircuit (Bian et al., 2025): learn how little of each activation the output needs.

A gate λ passes that share of an activation, and fills the rest with noise of the batch's own mean
and spread. Training trades the output's divergence against the information that gets through.
"""

from typing import cast

import torch
from torch import Tensor

from circuitkit import Batch, Experiment, InputError, UnitSpace, divergence
from circuitkit_algos.options import Ibcircuit

LEAST_DEVIATION = 1e-4


def information(gate: Tensor, standardized: Tensor) -> Tensor:
    """KL from N(λh + (1−λ)μ, (1−λ)²σ²) to N(μ, σ²), where λ = sigmoid(gate)."""
    passed = gate.sigmoid()
    return (
        torch.nn.functional.softplus(gate)
        + ((1 - passed) ** 2 + (passed * standardized) ** 2 - 1) / 2
    )


def _averaging(batch: Batch) -> tuple[Tensor, Tensor]:
    """Tokens are compared with those as far from their own prompt's end.

    Returns each [token]'s group, and the [group, token] matrix that takes a group's mean.
    """
    packing, (example_of, _) = batch.plan.packing, batch.by_example
    lengths = example_of.bincount()
    # The start of the longest prompt has no counterpart, so it joins the last group that has.
    group = (lengths[example_of] - 1 - packing.positions).clamp(max=lengths.topk(2).values[1] - 1)
    members = torch.nn.functional.one_hot(group).T.float()
    return group, members / members.sum(1, keepdim=True)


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
    batch = experiment.batch(range(count))
    (group, averaging), (example_of, _) = _averaging(batch), batch.by_example
    gated = graph.in_scope(options.scope).to(device)
    gated_sites = [bool(part.any()) for part in gated.split(graph.units_per_site)]
    draws = torch.Generator(device).manual_seed(experiment.seed)
    gates = (
        5 + 0.01 * torch.randn(count, graph.size, generator=draws, device=device)
    ).requires_grad_()
    optimizer = torch.optim.Adam([gates], options.learning_rate)
    clean = experiment.patiently(lambda: batch.readout(batch.clean.hidden), batch)
    wanted, costs = clean.logits(), []

    def bottleneck(site: int, value: Tensor) -> Tensor:
        if not gated_sites[site]:
            return value
        gate = gates.split(graph.units_per_site, 1)[site][example_of, :, None]
        live = value[0].unflatten(1, (gate.shape[1], -1))
        mean = (averaging @ value[0].detach())[group]
        spread = (
            (averaging @ (value[0].detach() - mean).square())[group]
            .sqrt()
            .clamp_min(LEAST_DEVIATION)
        )
        mean, spread = mean.view_as(live), spread.view_as(live)
        costs.append(
            information(
                gate, ((live - mean) / spread).square().mean(2, keepdim=True).add(1e-12).sqrt()
            ).mean()
        )
        noise = mean + spread * torch.randn(live.shape, generator=draws, device=device)
        return torch.lerp(noise, live, gate.sigmoid()).view_as(value)

    done = 0
    if saved := experiment.checkpoint.load(None):
        done, gates.data = saved["done"], saved["gates"].to(device)
        optimizer.load_state_dict(saved["optimizer"])
        draws.set_state(saved["draws"])

    def gradient() -> Tensor:
        costs.clear()
        readout = batch.readout(batch.at_reads(batch.edited(bottleneck)))
        if options.alpha_loss == "kl":
            distortion = divergence(wanted, readout.logits()).mean()
        else:
            before, after = clean.log_probability(), readout.log_probability()
            distortion = (after.mean() - before.mean()).abs()
        loss = options.alpha * distortion + options.beta * torch.stack(costs).mean()
        return torch.autograd.grad(loss, gates)[0]

    for step in range(done, options.num_epochs):
        gates.grad = experiment.patiently(gradient, batch)
        optimizer.step()
        state = {
            "gates": gates.detach(),
            "optimizer": optimizer.state_dict(),
            "draws": draws.get_state(),
        }
        experiment.checkpoint.save(state | {"done": step + 1})
        experiment.monitor.progress("Training gates", (step + 1) / options.num_epochs)
    return torch.where(gated, gates.detach().sigmoid().mean(0), 1)
