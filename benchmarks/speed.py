"""Time the engine on GPT-2 and the example IOI rows, against this machine's product floor.

Each case runs in a process of its own, so that its peak memory is its own. Loading the model is
not timed; reading and tokenising the rows and the precision check are.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from pathlib import Path

import torch

from circuitkit.config.discovery import read_discovery
from circuitkit.discovery import draw_rows, find_circuit, set_up
from circuitkit.engine.products import product
from circuitkit.evaluation import Evaluation
from circuitkit.loading import load_model
from circuitkit.monitor import Monitor
from circuitkit_algos.pillars.curve import ranking_curve

TASK = Path(__file__).parent.parent / "examples/ioi/task.yaml"
PASSES = 12  # clean, corrupted, and five gradient points of two passes each


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def product_rate() -> float:
    """The best float32 FLOP/s of torch's own product and the engine's, on MLP-sized matrices."""
    best = 0.0
    for rows in (512, 1024, 2048):
        inputs, weight = torch.randn(rows, 768), torch.randn(3072, 768)
        for kernel in (product, torch.nn.functional.linear):
            fastest = min(seconds(lambda: kernel(inputs, weight)) for _ in range(10))  # noqa: B023
            best = max(best, 2 * rows * weight.numel() / fastest)
    return best


def case(model_name: str, task: str, level: str, precision: str, repeats: int) -> dict[str, float]:
    settings = {"algorithm": "eap-ig", "task": task, "level": level}
    model_keys = {"name": model_name, "precision": precision, "device": "cpu"}
    request, quiet = (
        read_discovery({"model": model_keys, "discovery": settings}),
        Monitor(quiet=True),
    )
    model = load_model(request.model, quiet)
    circuit = find_circuit(request, model, quiet)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    examples = draw_rows(request, model, quiet).examples

    def one_curve() -> None:
        experiment = set_up(request, model, draw_rows(request, model, quiet).examples, quiet)
        evaluation = Evaluation(circuit, request.task, None, experiment.but(reuse=True), None)
        ranking_curve(evaluation, circuit.values)

    shared = sum(example.shared_start for example in examples)
    remaining = sum(len(example.clean) for example in examples) - shared
    blocks = model.stock.base_model.get_submodule(model.family.blocks)
    flops = 2 * sum(p.numel() for p in blocks.parameters()) * (shared + PASSES * remaining)
    # Taken in turns, so that a slow spell of the machine falls on all three.
    rounds = [
        (
            seconds(lambda: find_circuit(request, model, quiet)),
            seconds(one_curve),
            flops / product_rate(),
        )
        for _ in range(repeats)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(("time", "curve", "floor"), medians, strict=True), peak=peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--task", default=str(TASK))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Level | Precision | `eap-ig`, s | × floor | × node | Peak GB | Curve, s | × `eap-ig` |"
    )
    print("|---" * 8 + "|")
    for precision in ("float32", "bfloat16"):
        times = {}
        for level in ("node", "neuron", "edge"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply(
                    case, (arguments.model, arguments.task, level, precision, arguments.repeats)
                )
            times[level] = taken = result["time"]
            figures = (
                taken,
                taken / result["floor"],
                taken / times["node"],
                result["peak"] / 1e9,
                result["curve"],
                result["curve"] / taken,
            )
            print(
                f"| {level} | {precision} |", *(f"{figure:.2f} |" for figure in figures), flush=True
            )


if __name__ == "__main__":
    main()
