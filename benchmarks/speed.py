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
from circuitkit.discovery import find_circuit, set_up
from circuitkit.engine.products import product
from circuitkit.loading import load_model
from circuitkit.monitor import Monitor

TASK = Path(__file__).parent.parent / "examples/ioi/task.yaml"
PASSES = 12  # clean, corrupted, and five gradient points of two passes each


class Quiet(Monitor):
    def show(self, text: str) -> None:
        pass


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
    request = read_discovery({"model": model_keys, "discovery": settings})
    model = load_model(request.model, Quiet())
    times = [seconds(lambda: find_circuit(request, model, Quiet())) for _ in range(repeats)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    _, experiment = set_up(request, model, Quiet())
    shared = sum(experiment.starts)
    remaining = sum(len(example.clean) for example in experiment.examples) - shared
    blocks = model.stock.base_model.get_submodule(model.family.blocks)
    flops = 2 * sum(p.numel() for p in blocks.parameters()) * (shared + PASSES * remaining)
    return {"time": statistics.median(times), "peak": peak, "floor": flops / product_rate()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--task", default=str(TASK))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| `eap-ig` | precision | seconds | float32 floor | × floor | × node | peak GB "
        "|\n|---|---|---|---|---|---|---|"
    )
    for precision in ("float32", "bfloat16"):
        results = {}
        for level in ("node", "neuron", "edge"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply(
                    case, (arguments.model, arguments.task, level, precision, arguments.repeats)
                )
            results[level] = taken = result["time"]
            print(
                f"| {level} | {precision} | {taken:.2f} | {result['floor']:.2f} | "
                f"{taken / result['floor']:.2f} "
                f"| {taken / results['node']:.2f} | {result['peak'] / 1e9:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
