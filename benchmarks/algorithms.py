"""Run discovery algorithms at their defaults on the example IOI rows, and score each circuit."""

import argparse
import tempfile
import time
from pathlib import Path

from circuitkit import Algorithm, Monitor, Workbench, read_discovery
from circuitkit.plugins.registry import registry
from circuitkit.workflow.plans.evaluation import plan_evaluation
from circuitkit_cli.flags import parse_settings

TASK = Path(__file__).parent.parent / "examples/ioi/task.yaml"
# The circuit of Wang et al. (2022) in GPT-2 small.
KNOWN_HEADS = """0.1 0.10 2.2 3.0 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.0 9.6 9.7 9.9 10.0 10.1
10.2 10.6 10.7 10.10 11.2 11.9 11.10""".split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", help="by default, all that have the level")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--level", default="node")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    offered = [
        a.name for a in registry().all(Algorithm) if not a.levels or arguments.level in a.levels
    ]
    plan, bench = plan_evaluation(pillars="curve", n_random_rankings=0, target_faithfulness=0), None
    for name in arguments.algorithms or offered:
        with tempfile.TemporaryDirectory() as folder:
            discovery = {"algorithm": name, "task": str(TASK), "level": arguments.level}
            config = {
                "model": {"name": arguments.model},
                "discovery": discovery,
                "output_path": f"{folder}/c.pt",
            }
            request, quiet = (
                read_discovery(config, parse_settings(tuple(arguments.set), (), "discovery.")),
                Monitor(quiet=True),
            )
            bench = bench or Workbench(request.model, quiet)
            start = time.perf_counter()
            circuit = bench.discover(request)
            seconds = time.perf_counter() - start
        report = bench.evaluate(circuit, plan)
        heads = [node[1:] for node in circuit.top_nodes(10**6) if node.startswith("A")]
        found = len(set(heads[:26]) & set(KNOWN_HEADS))
        print(
            f"| `{name}` | {report.cpr:.3f} | {report.cmd:.4f} | {seconds:.0f} | {found} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
