"""The `benchmark` application: lm-evaluation-harness on the original model and the changed one."""

import contextlib
import copy
import functools
import io
from pathlib import Path
from typing import Any

from circuitkit import InputError, Job, Model, Outcome
from circuitkit.errors import first_line, is_out_of_memory
from circuitkit_algos.applying.extras import require
from circuitkit_algos.applying.options import Benchmark


@functools.cache
def _known_tasks(has_names: bool) -> Any:
    """Listing the harness's own tasks takes seconds, which files alone do not need."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=has_names)


def _manager(options: Benchmark) -> Any:
    return _known_tasks(not all(Path(task).is_file() for task in options.tasks))


def check(model: Model, options: Benchmark) -> None:
    """Refuse now the options that would fail after the work."""
    require("lm_eval", "lm-eval[hf]", "A benchmark")
    for task in options.tasks:
        if not Path(task).is_file() and task not in _manager(options).all_tasks:
            raise InputError(f"'{task}' is neither a file nor one of lm-evaluation-harness's tasks")


def _results(model: Model, options: Benchmark, seed: int) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    # The harness sets a pad token and eval mode, so it gets its own objects over the same weights.
    weights = (*model.stock.parameters(), *model.stock.buffers())
    stock = copy.deepcopy(model.stock, {id(tensor): tensor for tensor in weights})
    chatter = io.StringIO()  # its own bars and remarks
    try:
        with contextlib.redirect_stderr(chatter), contextlib.redirect_stdout(chatter):
            return simple_evaluate(
                HFLM(
                    stock, tokenizer=copy.deepcopy(model.tokenizer), batch_size=options.batch_size
                ),
                tasks=list(options.tasks),
                num_fewshot=options.fewshot,
                limit=options.limit,
                task_manager=_manager(options),
                bootstrap_iters=1000,
                log_samples=False,
                random_seed=None,
                numpy_random_seed=None,
                torch_random_seed=None,
                fewshot_random_seed=seed,
            )
    except Exception as error:  # its tasks and their data sets each fail in their own ways
        if is_out_of_memory(error):
            raise
        raise InputError(f"lm-evaluation-harness failed: {first_line(error)}") from error


def _figures(results: dict[str, Any]) -> dict[str, float]:
    """The harness keys each figure by its metric and its filter, as in `acc,none`."""
    return {
        f"{task}: {key.removesuffix(',none').replace('_stderr', ', standard error')}": value
        for task, own in results["results"].items()
        for key, value in own.items()
        if "," in key and isinstance(value, int | float)
    }


def benchmark(job: Job, options: Benchmark) -> Outcome:
    """Run the tasks before and after all the applications so far."""
    job.monitor.progress("Benchmarking", 0)
    original = _results(job.original, options, job.seed)
    job.monitor.progress("Benchmarking", 0.5)
    changed = original if job.model is job.original else _results(job.model, options, job.seed)
    job.monitor.progress("Benchmarking", 1)
    before, after = _figures(original), _figures(changed)
    tasks = (
        f"{task} ({rows['effective']:,} rows, {original['n-shot'][task]}-shot)"
        for task, rows in original["n-samples"].items()
    )
    return Outcome(
        lines={"Benchmark": f"lm-evaluation-harness on {', '.join(tasks)}"},
        effects={name: (before[name], after[name]) for name in before if name in after},
    )
