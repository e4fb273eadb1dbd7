"""Measure how well two models do each generated task."""

from circuitkit import Monitor, Workbench, get_task
from circuitkit.config.sections import ModelConfig
from circuitkit_tasks import GENERATED

MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")


def main() -> None:
    for name in ("ioi", *GENERATED):
        task, cells = get_task(name), []
        for model in MODELS:
            bench = Workbench(ModelConfig(name=model), Monitor(quiet=True))
            _, result = bench.check_data(task, 128)
            gap = f"{result.clean - result.corrupted:.2f}" + " (no signal)" * bool(result.problem)
            cells += [f"{result.accuracy:.2f}", gap]
        print(f"| `{name}` | `{task.metric}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
