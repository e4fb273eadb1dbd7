"""Measure what pruning, healing and quantizing cost and save, on a task and on English prose."""

import argparse
import tempfile
import time
from pathlib import Path

from circuitkit import Monitor, Pipeline
from circuitkit_algos.applying.general_text import loss, passages_from

IOI = Path(__file__).parent.parent / "examples/ioi/task.yaml"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEURONS = {"sparsity": 0.3, "scope": "mlp"}
# Each case is a model, a level, and applications that follow each other.
CASES = {
    "heads": ("gpt2", "node", [("prune", {"sparsity": 0.5, "scope": "heads"})]),
    "few-heads": (
        "gpt2",
        "node",
        [("prune", {"sparsity": 0.75, "scope": "heads"}), ("heal", {"text_tokens": 8192})],
    ),
    "neurons": (SMOL, "neuron", [("prune", NEURONS)]),
    "healed": (SMOL, "neuron", [("prune", NEURONS), ("heal", {"minutes": 4})]),
    "mixed": (SMOL, "neuron", [("quantize", {})]),
    "4-bits": (SMOL, "neuron", [("quantize", {"high_fraction": 0})]),
    "5-bits": (SMOL, "neuron", [("quantize", {"bits": 5, "high_fraction": 0})]),
}


def measure(case: str, guide: str, task: str, prose: Path, folder: Path) -> None:
    model, level, steps = CASES[case]
    run = Pipeline(model, task, output_dir=folder, monitor=Monitor(quiet=True))
    passages = passages_from(prose, run.discover(level=level, sparsity=0.3).engine, 32)
    print(f"{case}, guide {guide}: loss on prose {loss(run.engine, passages):.3f}")
    for name, options in steps:
        start = time.perf_counter()
        run.apply(name, guide=guide, **options)
        seconds = time.perf_counter() - start
        print(f"  {name} in {seconds:.0f} s: loss on prose {loss(run.engine, passages):.3f}")
    for outcome in run.export(folder / "checkpoint").outcomes:
        for row in outcome.table():
            print("    {}: {} -> {}".format(*row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file; its first 4,096 tokens are used")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--guides", nargs="+", default=["circuit", "none", "random"])
    parser.add_argument("--task", default=str(IOI))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in given.cases:
            for guide in given.guides:
                measure(case, guide, given.task, given.prose, Path(folder))


if __name__ == "__main__":
    main()
