"""Time `eap-ig` in bfloat16 on random weights of large models' shapes, beside the floor.

It uses a GPU if there is one, and needs no network. `nox -s gpu` runs it after the CUDA tests.
"""

import argparse
import ctypes
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers.initialization import no_init_weights

from cases import floor, peak_bytes, request, seconds
from circuitkit import Monitor, Pipeline, Workbench
from circuitkit.models.sources.loading import find_device
from circuitkit.workflow.discovery import discovery_experiment, score_components
from inputs import write_task
from speed import table

SHAPES = {
    "Llama-3.2-1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "Llama-3-8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "a-sixteenth-of-8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 32,
        "vocab_size": 32064,
    },
}
"""The last has the proportions of the one before, at a size that a CPU can prune."""


def random_model(shape: str, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        **{"vocab_size": 128256, "num_key_value_heads": 8} | SHAPES[shape]
    )
    with torch.device(device), no_init_weights():
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    stock.tie_weights()
    noise = torch.randn(2**22 + 1, device=device) / 50  # drawing every weight would take minutes
    for weight in stock.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.ndim == 1))
    return stock


def word_tokenizer(task: Path) -> Any:
    """One token for each of the task's words, as a real tokenizer would give."""
    words = tokenizers.ByteLevelBPETokenizer()
    words.train([str(task.with_name("train.csv"))], special_tokens=["<s>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(words.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def timings(shape: str, tasks: dict[Path, int], device: torch.device) -> Iterator[tuple[Any, ...]]:
    quiet, stock = Monitor(quiet=True), random_model(shape, device)
    for task, rows in tasks.items():
        wanted = partial(request, shape, str(task), rows)
        bench = Workbench(wanted().model, quiet, stock, word_tokenizer(task))
        for level in ("node", "edge"):
            job = wanted(level=level)
            # Random weights have no effect to explain, so the precision check would choose float32.
            experiment = discovery_experiment(job, bench.model, bench.rows(job).examples, quiet)
            if device.type == "cuda":
                score_components(job, experiment.on_rows(range(min(rows, 8))))  # loads the kernels
                torch.cuda.reset_peak_memory_stats()
            taken = seconds(partial(score_components, job, experiment))
            figures = taken, taken / floor(experiment), peak_bytes() / 1e9
            yield shape, task.parent.name.rpartition("-")[0], f"{rows:,}", level, *figures
        del bench, experiment


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def held_bytes() -> int:
    """Not the resident size, which also counts what has been freed but not handed back."""
    if torch.cuda.is_available():
        return torch.cuda.memory_allocated()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _Heap
    heap = mallinfo()
    return heap.uordblks + heap.hblkhd


def most_held(work: Callable[[], Any]) -> int:
    """The peak on a GPU. On a CPU, the largest of samples taken 5 ms apart."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()
    with ThreadPoolExecutor(1) as pool:
        running, most = pool.submit(work), 0
        while not wait([running], 0.005).done:
            most = max(most, held_bytes())
        running.result()
    return most


def pruning(shape: str, task: Path, rows: int, device: torch.device) -> tuple[Any, ...]:
    """Remove 30% of the MLP neurons, repair, and export, with two tokens for each unit of width."""
    import circuitkit_algos.export.huggingface  # noqa: F401 (the libraries are not counted)

    before, stock, words = held_bytes(), random_model(shape, device), word_tokenizer(task)
    run = Pipeline(stock, task, tokenizer=words, output_dir=task.parent, monitor=Monitor(True))
    run.discover("eap", level="neuron", n_examples=rows, sparsity=0.3)
    # A CPU with no bfloat16 would hold a float32 copy, as discovery does wherever that fits.
    run.engine.cast_lazily(run.engine.precision)
    run.engine.asked_precision = run.engine.precision
    weights, figures = sum(weight.nbytes for weight in stock.parameters()), []
    prune = partial(run.prune, 0.3, "mlp", text_tokens=2 * stock.config.hidden_size, measure=False)
    for stage in (prune, partial(run.export, task.parent / "pruned")):
        figures.append((most_held(stage) - before) / weights)
    return shape, weights / 1e9, *figures


def main() -> None:
    device = find_device("auto")
    default = ["short:128", "short:4096", "long:128"] if device.type == "cuda" else ["short:16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=default, metavar="PROMPTS:ROWS")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--seed", type=int, default=1, help="of the generated rows")
    parser.add_argument("--prune", action="store_true", help="measure the memory of that instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks = {
            write_task(Path(folder), prompts, int(count), arguments.seed): int(count)
            for prompts, count in (each.split(":") for each in arguments.inputs)
        }
        name = torch.cuda.get_device_name() if device.type == "cuda" else "a CPU"
        if arguments.prune:
            header = ["Shape", "Weights, GB", "Prune, × weights", "Export, × weights"]
            first = next(iter(tasks.items()))
            rows = (pruning(shape, *first, device) for shape in arguments.shapes)
            table(f"Peak memory of pruning, on {name}", header, rows)
            return
        table(
            f"Random weights of large shapes, on {name} with torch {torch.__version__}",
            ["Shape", "Prompts", "Rows", "Level", "Seconds", "× floor", "Peak GB"],
            (row for shape in arguments.shapes for row in timings(shape, tasks, device)),
        )


if __name__ == "__main__":
    main()
