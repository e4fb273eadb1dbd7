"""Measure what pruning costs and what it saves, on the example IOI rows and on English prose."""

import argparse
import tempfile
from pathlib import Path

from circuitkit import Monitor, Pipeline
from circuitkit_algos.applying.general_text import loss, passages_from

TASK = Path(__file__).parent.parent / "examples/ioi/task.yaml"
CASES = {
    ("gpt2", "node"): [(0.3, "heads"), (0.5, "heads")],
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "neuron"): [(0.3, "mlp")],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file; its first 4,096 tokens are used")
    prose = parser.parse_args().prose
    with tempfile.TemporaryDirectory() as folder:
        for (name, level), settings in CASES.items():
            quiet = Monitor(quiet=True)
            found = Pipeline(name, TASK, output_dir=folder, monitor=quiet).discover(level=level)
            passages = passages_from(prose, found.engine, 32)
            print(f"{name}: loss on prose {loss(found.engine, passages):.3f}")
            for sparsity, scope in settings:
                for repair in ("none", "least-squares"):
                    run = Pipeline.from_artifact(found.circuit, monitor=quiet)
                    run.prune(sparsity, scope, repair=repair).export(Path(folder, "checkpoint"))
                    print(
                        f"  {sparsity} of {scope}, repair {repair}: loss on prose "
                        f"{loss(run.engine, passages):.3f}"
                    )
                    for outcome in run.outcomes:
                        for row in outcome.table():
                            print("    {}: {} -> {}".format(*row), flush=True)


if __name__ == "__main__":
    main()
