"""Measure what each application costs and saves, on a task and on English prose."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import attrs
import torch

from circuitkit import Model, Monitor, Pipeline, get_task
from circuitkit.data.sample import Draw
from circuitkit.workflow.rows import draw_rows, unseen_rows
from circuitkit_algos.applying.general_text import TEXT_TO_FIT, loss, passages_from
from circuitkit_algos.applying.predictions import divergence
from circuitkit_cli.startup import reuse_freed_memory

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEURONS = {"sparsity": 0.3, "scope": "mlp"}
QUIET = Monitor(quiet=True)
# Each case is a model, a level, and applications that follow each other.
CASES = {
    "heads": ("gpt2", "node", [("prune", {"sparsity": 0.5, "scope": "heads"})]),
    "few-heads": (
        "gpt2",
        "node",
        [("prune", {"sparsity": 0.75, "scope": "heads"}), ("heal", {"text_tokens": 32768})],
    ),
    "finetuned": ("gpt2", "node", [("selective_finetune", {"epochs": 1})]),
    "neurons": (SMOL, "neuron", [("prune", NEURONS)]),
    "sized": (SMOL, "neuron", [("prune", {"size": 0.83})]),
    "healed": (SMOL, "neuron", [("prune", NEURONS), ("heal", {})]),
    "briefly-healed": (SMOL, "neuron", [("prune", NEURONS), ("heal", {"text_tokens": 32768})]),
    "mixed": (SMOL, "neuron", [("quantize", {"bits": 4, "high_fraction": 0.3})]),
    "4-bits": (SMOL, "neuron", [("quantize", {"bits": 4, "high_fraction": 0})]),
    "5-bits": (SMOL, "neuron", [("quantize", {"bits": 5, "high_fraction": 0})]),
}


@torch.no_grad()
def describe(run: Pipeline, original: Model, changed: Model, prose: Path) -> str:
    """The loss on prose, and the KL divergence at the answers of 128 unseen rows."""
    draw = Draw(128, exclude=frozenset(run.circuit.provenance.row_keys))
    examples = unseen_rows(run.task, original, draw, QUIET)[0].examples
    parts = (examples[start : start + 16] for start in range(0, len(examples), 16))
    total = sum(
        len(part) * float(divergence(original, changed, [(e.clean, len(e.targets)) for e in part]))
        for part in parts
    )
    on_prose = loss(changed, passages_from(prose, original, 32))
    return f"loss on prose {on_prose:.3f}, task KL {total / len(examples):.4f}"


def discovered(model: str, task: str, level: str, folder: Path) -> Pipeline:
    run = Pipeline(model, task, output_dir=folder, monitor=QUIET)
    return run.discover(level=level, sparsity=0.3)


def measure(case: str, guide: str, task: str, prose: Path, folder: Path) -> None:
    model, level, steps = CASES[case]
    run = discovered(model, task, level, folder)
    original = run.engine
    print(f"{case}, guide {guide}: loss {loss(original, passages_from(prose, original, 32)):.3f}")
    for name, options in steps:
        start = time.perf_counter()
        run.apply(name, guide=guide, **options)
        seconds = time.perf_counter() - start
        print(f"  {name} in {seconds:.0f} s: {describe(run, original, run.engine, prose)}")
    for outcome in run.export(folder / "checkpoint").outcomes:
        print(f"    {outcome.lines}")
        for row in outcome.table():
            print("    {}: {} -> {}".format(*row), flush=True)


def gptq(peers: Path, task: str, prose: Path, folder: Path) -> None:
    """llmcompressor at 4 bits in groups of 64, on the prose and the prompts that we fit on."""
    run = discovered(SMOL, task, "neuron", folder)
    original, tokens, output = run.engine, folder / "tokens.json", folder / "gptq"
    examples = draw_rows(run.task, original, Draw(128), QUIET).examples
    prompts = [own for example in examples for own in (example.clean, example.corrupted)]
    tokens.write_text(json.dumps([*passages_from(TEXT_TO_FIT, original, 64), *prompts]))
    settings = {"model": SMOL, "tokens_file": str(tokens), "bits": 4, "group_size": 64}
    script = peers / "llmcompressor/bin/python", HERE / "peers/llmcompressor_case.py"
    subprocess.run([*script, json.dumps(settings | {"output": str(output)})], check=True)
    size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
    rounded = Pipeline(output, monitor=QUIET).engine
    print(f"llmcompressor: {size:,} bytes, {describe(run, original, rounded, prose)}")


def steering(model: str, task: str, folder: Path, top: int | None, draws: int = 3) -> None:
    """From a task's clean prompts with its commonest answer, to their corrupted partners."""
    run = Pipeline(model, task, output_dir=folder, monitor=QUIET).discover()
    own = get_task(task)
    rows = draw_rows(attrs.evolve(own, rows=own.test_rows), run.engine, Draw(256), QUIET).rows
    answers = [row.answer for row in rows]
    rows = [row for row in rows if row.answer == max(answers, key=answers.count)]
    texts = [row.prompt for row in rows], [row.corrupted_prompt for row in rows]
    guides = [("circuit", 0), *(("random", seed) for seed in range(draws))]
    for guide, seed in guides:
        fresh = Pipeline.from_artifact(run.circuit, run.model, output_dir=folder, monitor=QUIET)
        fresh.steer(*texts, guide=guide, seed=seed, top=top, strengths=[0.5, 1, 2])
        print(*map(": ".join, fresh.outcomes[0].lines.items()), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file; its first 4,096 tokens are used")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "gptq", "steering"], default=CASES)
    parser.add_argument("--guides", nargs="+", default=["circuit", "none", "random"])
    parser.add_argument("--task", default=str(HERE.parent / "examples/ioi/task.yaml"))
    parser.add_argument("--peers", type=Path, help="holds llmcompressor's environment, for gptq")
    parser.add_argument("--folder", type=Path, help="keeps the circuits for another run")
    parser.add_argument("--top", type=int, help="how many heads are steered")
    given = parser.parse_args()
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.folder or Path(scratch)
        for case in given.cases:
            if case == "gptq":
                gptq(given.peers, given.task, given.prose, folder)
            elif case == "steering":
                steering("gpt2", "gender_bias", folder, given.top)
            for guide in given.guides if case in CASES else ():
                measure(case, guide, given.task, given.prose, folder)


if __name__ == "__main__":
    main()
