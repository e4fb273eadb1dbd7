"""Measure how well two models do each generated task."""

from circuitkit import Monitor, get_task
from circuitkit.checking import check_data
from circuitkit.config.discovery import ModelConfig
from circuitkit_tasks import GENERATED

MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")


def main() -> None:
    for name in ("ioi", *GENERATED):
        task, cells = get_task(name), []
        for model in MODELS:
            result = check_data(
                task, ModelConfig(name=model), 128, 0, Monitor(quiet=True)
            ).performance
            gap = f"{result.clean - result.corrupted:.2f}" + " (no signal)" * bool(result.problem)
            cells += [f"{result.accuracy:.2f}", gap]
        print(f"| `{name}` | `{task.metric}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
