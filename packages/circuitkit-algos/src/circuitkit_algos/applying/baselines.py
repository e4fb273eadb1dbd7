"""Say whether the circuit helped, by doing the same with no circuit and with a random one."""

import functools
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from circuitkit import InputError, Job, Outcome
from circuitkit_algos.applying.options import Guide, Guided

GUIDES: dict[Guide, str] = {
    "circuit": "the circuit",
    "none": "no circuit",
    "random": "a random circuit",
}


def random_scores(job: Job, count: int) -> Tensor:
    """Return the scores of a random circuit."""
    return torch.rand(count, generator=torch.Generator().manual_seed(job.seed), dtype=torch.double)


def with_baselines[Options: Guided](
    run: Callable[[Job, Options], Outcome],
) -> Callable[[Job, Options], Outcome]:
    """Make an application repeat itself under the other guides, if its options ask for that."""

    @functools.wraps(run)
    def compared(job: Job, options: Options) -> Outcome:
        others = [guide for guide in GUIDES if options.baselines and guide != options.guide]
        # They come first, so that only one changed model is held at a time.
        baselines = {
            f"With {GUIDES[guide]}: {name}": values
            for guide in others
            for name, values in run(job, attrs.evolve(options, guide=guide)).effects.items()
        }
        outcome = run(job, options)
        lines = {"Guided by": GUIDES[options.guide]} | outcome.lines
        return attrs.evolve(outcome, lines=lines, effects=outcome.effects | baselines)

    return compared


def sublayer_scores(job: Job, guide: Guide) -> Tensor:
    """Return for each [site] how much the circuit needs it: the sum of its nodes' magnitudes."""
    if job.model.shape.layers != job.original.shape.layers:
        raise InputError("The checkpoint has lost layers that the circuit names; set guide: none")
    graph = job.circuit.graph
    strength = job.circuit.values.abs() if job.circuit.has_scores else job.circuit.mask
    by_node = graph.per_node(strength.double().nan_to_num(posinf=0))
    scores = by_node.new_zeros(len(graph.nodes.per_site)).index_add(0, graph.nodes.site, by_node)
    if guide == "random":
        scores[1:] = scores[1:][random_scores(job, len(scores) - 1).argsort()]
    return scores
