"""Does `ig_rule: spread` differ from five points by less than another sample of rows does?

Each figure is a distance between two sets of scores, as a share of the norm of the five-point
ones. Two samples of all the rows differ by 1/√2 times what their two halves do, and that stands in
for a second sample.
"""

import argparse

import torch

from cases import request
from circuitkit import Monitor, Workbench
from circuitkit_algos.discovery.eap import eap_ig
from circuitkit_algos.options import Integration
from circuitkit_cli.startup import reuse_freed_memory
from circuitkit_tasks import GENERATED
from speed import table

MODELS = ("EleutherAI/pythia-70m", "distilbert/distilgpt2", "gpt2")


def distances(bench: Workbench, task: str, rows: int, steps: int | None) -> list[str]:
    """At node and at edge level, from one run on edges."""
    experiment = bench.experiment(request(bench.model.name, task, rows, "float32", level="edge"))
    order = torch.randperm(len(experiment.examples), generator=torch.Generator().manual_seed(1))
    halves = [own.tolist() for own in order.chunk(2)]
    first, second = (eap_ig(experiment.on_rows(own), Integration(ig_steps=5)) for own in halves)
    five = (len(halves[0]) * first + len(halves[1]) * second) / len(order)
    spread = eap_ig(experiment, Integration(ig_steps=steps, ig_rule="spread"))
    return [
        f"{at_level(change).norm() / at_level(five).norm():.3f}"
        for at_level in (experiment.graph.per_node, torch.clone)
        for change in (spread - five, (first - second) / 2**0.5)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+", default=["ioi", *GENERATED])
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--steps", type=int, help="by default, as many as the rows call for")
    given = parser.parse_args()
    reuse_freed_memory()
    header = ["Task", "Nodes: spread", "other rows", "Edges: spread", "other rows"]
    for model in given.models:
        bench = Workbench(request(model, "ioi", 1, "float32").model, Monitor(quiet=True))
        rows = ((task, *distances(bench, task, given.rows, given.steps)) for task in given.tasks)
        table(model, header, rows)


if __name__ == "__main__":
    main()
