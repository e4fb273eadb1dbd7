"""What is timed through Python. `python cases.py NAME JSON` prints one case's result as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers

from circuitkit import (
    Algorithm,
    Discovery,
    Experiment,
    Monitor,
    Pillar,
    Pipeline,
    Workbench,
    attribution_graph,
    patch,
    read_discovery,
)
from circuitkit.config.selection import Selection
from circuitkit.models.kernels.products import Weight, is_native, product
from circuitkit.plugins.registry import registry
from circuitkit.workflow.discovery import find_circuit, score_components
from circuitkit_algos.explanation.api import explain_in
from circuitkit_algos.options import Explain
from circuitkit_algos.pillars.curve import ranking_curve
from circuitkit_algos.setting import Setting
from circuitkit_cli.startup import reuse_freed_memory

PASSES = 12  # clean, corrupted, and five gradient points of two passes each


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # Not getrusage, which also counts the parent's memory from before this process began.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def product_rate(dtype: torch.dtype, device: torch.device, d_model: int, d_mlp: int) -> float:
    """The best FLOP/s of torch's own product and the engine's, on the model's MLP matrix."""
    matrix, best = torch.randn(d_mlp, d_model, device=device).to(dtype), 0.0
    packed = Weight.cast(matrix, dtype, pack=True).forward
    for rows in (512, 1024, 2048) if device.type == "cpu" else (8192,):
        inputs = torch.randn(rows, d_model, device=device).to(dtype)
        for kernel, weight in (
            (torch.nn.functional.linear, matrix),
            (product, matrix),
            (product, packed),
        ):
            fastest = min(seconds(partial(kernel, inputs, weight)) for _ in range(6))
            best = max(best, 2 * rows * matrix.numel() / fastest)
    return best


def floor(experiment: Experiment) -> float:
    """Seconds for the blocks' products in five-point `eap-ig`, at the best rate."""
    model, examples = experiment.model, experiment.examples
    shared = sum(example.shared_start for example in examples)
    remaining = sum(len(example.clean) for example in examples) - shared
    blocks = torch.nn.ModuleList(
        model.stock.get_submodule(b.whole.path) for b in model.layout.blocks
    )
    flops = 2 * sum(p.numel() for p in blocks.parameters()) * (shared + PASSES * remaining)
    return flops / product_rate(
        model.precision, model.device, model.shape.d_model, model.shape.d_mlp
    )


def processor() -> dict[str, bool]:
    return {"bfloat16": is_native(torch.bfloat16, torch.device("cpu"))}


def request(
    model: str, task: str, rows: int, precision: str = "bfloat16", **discovery: Any
) -> Discovery:
    discovery = {
        "algorithm": "eap-ig",
        "task": task,
        "data_params": {"num_examples": rows},
    } | discovery
    return read_discovery(
        {
            "model": {"name": model, "precision": precision},
            "discovery": discovery,
            "pruning": {"target_sparsity": 0.3},  # the scores are timed, and not choosing a size
        }
    )


def attribution(repeats: int = 1, curve: bool = False, **settings: Any) -> dict[str, float]:
    """`eap-ig` from the task file to the circuit, on a loaded model."""
    wanted, quiet = request(**settings), Monitor(quiet=True)
    bench, rounds, found = Workbench(wanted.model, quiet), [], []
    for _ in range(repeats):  # in turns, so that a slow spell of the machine falls on both
        taken = seconds(lambda: found.append(bench.discover(wanted)))
        rounds.append((taken, floor(bench.experiment(wanted))))
    result = dict(
        zip(("seconds", "floor"), map(statistics.median, zip(*rounds, strict=True)), strict=True)
    )
    result |= {"first": rounds[0][0], "peak": peak_bytes()}
    if curve:
        result["curve"] = statistics.median(
            seconds(
                lambda: ranking_curve(
                    bench.evaluation(found[0], n_examples=wanted.rows), found[0].values
                )
            )
            for _ in range(repeats)
        )
    return result


def grid(model: str, task: str, rows: int) -> dict[str, Any]:
    """A layer × head × position grid in float32, from the task file, on a loaded stock model."""
    stock, found = transformers.AutoModelForCausalLM.from_pretrained(model), []
    settings = {"direction": "denoising", "positions": "tokens", "num_examples": rows}
    taken = seconds(lambda: found.append(patch(stock, task, monitor=Monitor(True), **settings)))
    return {"seconds": taken, "metric": found[0][0].metric.tolist()}


def explanation(repeats: int = 3, **settings: Any) -> dict[str, float]:
    """`discover` and `explain` at their defaults, in turns, on a loaded model."""
    wanted = request(**settings)
    wanted = attrs.evolve(wanted, selection=Selection())
    bench, rounds, found = Workbench(wanted.model, Monitor(quiet=True)), [], []
    for _ in range(repeats):
        discovery = seconds(lambda: found.append(bench.discover(wanted)))
        setting = Setting(bench, found[-1], None)
        rounds.append((discovery, seconds(partial(explain_in, setting, Explain()))))
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(("discover", "explain"), medians, strict=True))


def prompt_graph(model: str, **settings: Any) -> dict[str, Any]:
    """A pruned graph, from a loaded stock model and the transcoders' files."""
    stock, found = transformers.AutoModelForCausalLM.from_pretrained(model), []

    def work() -> None:
        found.append(attribution_graph(stock, monitor=Monitor(quiet=True), **settings))
        found[0].matrix.pruned(0.8, 0.98)

    result = {"seconds": seconds(work), "peak": peak_bytes()}
    return result | {"nodes": found[0].unit_names, "active": found[0].active}


GATED, UNGATED = {"intermediate_size": 2048, "num_key_value_heads": 12}, 3072
TYPES = {
    "llama": GATED,
    "olmo2": GATED,
    "granite": GATED | {"residual_multiplier": 0.5},
    "cohere": GATED,
    "stablelm": GATED,
    "phi": {"intermediate_size": UNGATED, "num_key_value_heads": 12},
    "gptj": {"n_inner": UNGATED},
    "opt": {"ffn_dim": UNGATED},
    "gpt_neo": {"intermediate_size": UNGATED, "attention_types": [[["global", "local"], 4]]},
    "bloom": {},
    "mixtral": GATED | {"intermediate_size": 1024, "num_local_experts": 8},
    "qwen3_moe": GATED | {"moe_intermediate_size": 256, "num_experts": 32, "head_dim": 64},
}
"""Each has the products of eight of GPT-2's blocks at every token."""


def types(level: str, repeats: int = 3, **settings: Any) -> dict[str, float]:
    """`eap-ig` in float32 on random models of several types, taken in turns."""
    sizes = {"hidden_size": 768, "num_hidden_layers": 8, "num_attention_heads": 12}
    words, quiet = transformers.AutoTokenizer.from_pretrained("gpt2"), Monitor(quiet=True)
    wanted, runs = request(level=level, precision="float32", **settings), {}
    for kind, own in TYPES.items():
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(words), pad_token_id=0, **sizes | own
        )
        bench = Workbench(
            wanted.model, quiet, transformers.AutoModelForCausalLM.from_config(config), words
        )
        runs[kind] = partial(score_components, wanted, bench.experiment(wanted))
    rounds = [{kind: seconds(run) for kind, run in runs.items()} for _ in range(repeats)]
    return {kind: min(each[kind] for each in rounds) for kind in runs}


class _Stopwatch(Monitor):
    """Ends a run at its first report of progress after `limit` seconds."""

    def __init__(self, limit: float) -> None:
        super().__init__(quiet=True)
        self.end = time.perf_counter() + limit

    def progress(self, stage: str, fraction: float) -> None:
        if time.perf_counter() > self.end and fraction < 1:
            raise TimeoutError(fraction)


def algorithms(level: str, limit: float, **settings: Any) -> dict[str, float | str]:
    """Each algorithm's seconds at its defaults, or how far it got."""
    model, results = Workbench(request(**settings).model, Monitor(quiet=True)).model, {}
    for name in (
        offer.name for offer in registry().all(Algorithm) if level in (offer.levels or [level])
    ):
        wanted = request(algorithm=name, level=level, aim="curve", **settings)
        model.reset()
        try:
            results[name] = seconds(
                partial(find_circuit, wanted, model, _Stopwatch(limit), resumable=False)
            )
        except TimeoutError as stop:
            results[name] = f"{stop.args[0]:.1%} in {limit:g} s"
    return results


def stages(model: str, task: str, rows: int) -> dict[str, float]:
    """Each pillar, then the page, pruning and export, of one node-level circuit."""
    pipeline = Pipeline(model, task, monitor=Monitor(quiet=True)).discover(n_examples=rows)
    results = {}
    for pillar in registry().all(Pillar):
        options = {
            "target_task": "ioi",
            "n_stability_runs": 3,
            "variants": "distractor,entity_swap",
        }
        results[pillar.name] = seconds(
            partial(pipeline.evaluate, pillar.name, n_examples=rows, **options)
        )
    results["report"] = seconds(partial(pipeline.visualize, output="page.html"))
    bare = partial(pipeline.prune, 0.3, "heads", repair="none", measure=False)
    results["prune, no repair"] = seconds(bare)
    results["export"] = seconds(partial(pipeline.export, "pruned"))
    return results


if __name__ == "__main__":
    reuse_freed_memory()  # as the command line does
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
