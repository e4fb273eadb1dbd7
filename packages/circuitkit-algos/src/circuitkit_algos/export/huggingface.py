"""Write the checkpoint, load it back as any user would, and measure what it gained."""

import contextlib
import copy
import io
import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from circuitkit import Example, Experiment, InputError, Job, Model, Outcome, Readout, Shape
from circuitkit.engine.checks import check_length
from circuitkit.errors import first_line, is_out_of_memory
from circuitkit.models.kernels.products import is_native
from circuitkit.models.sources.quantized import dequantized
from circuitkit.models.twin import sharing_copy
from circuitkit.storage.files import read_json
from circuitkit_algos.export.card import model_card
from circuitkit_algos.export.packing import GRIDS, Grid, packable, packed
from circuitkit_algos.export.shrink import MUST_SHRINK, Shrunk

TOLERANCE = 1e-3
"""The reloaded logits may differ by this share of the largest, from summing in another order."""
TIMED_SHAPE, EMULATED_SHAPE = (4, 128), (1, 32)
SENTENCEPIECE = "tokenizer.model"
NOT_PACKED = (
    "{} of the {} rounded layers are written in full, and are no smaller. Only plain nn.Linear "
    "layers can be packed, in a model with no experts, and none that were changed after rounding"
)

Grids = dict[str, Grid]


@torch.no_grad()
def _logits(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    with model.exact():
        batch = Experiment(model, examples, Readout.right).batch(range(len(examples)))
        return batch.readout(batch.clean.hidden).logits()


@torch.no_grad()
def _tokens_per_second(models: Sequence[Model]) -> list[float]:
    """Each stock model's best of three forward passes, taken in turns."""
    first = models[0]
    rows, length = TIMED_SHAPE if is_native(first.stock.dtype, first.device) else EMULATED_SHAPE
    draws = torch.Generator().manual_seed(0)
    tokens = torch.randint(
        first.unembedding.vocabulary, (rows, min(length, first.context)), generator=draws
    )
    stocks: list[Any] = []
    for model in models:
        # float16 on a CPU is emulated, and hundreds of times slower than anyone would run it.
        dtype = (
            torch.float32
            if model.stock.dtype == torch.float16 and first.device.type == "cpu"
            else model.stock.dtype
        )
        if (model.stock.device, model.stock.dtype) == (first.device, dtype):
            stocks.append(sharing_copy(model.stock))
        else:
            stocks.append(copy.deepcopy(model.stock).to(first.device, dtype).eval())
    best = [0.0] * len(stocks)
    for _ in range(3):
        for index, stock in enumerate(stocks):
            start = time.perf_counter()
            stock(tokens.to(first.device), use_cache=False, logits_to_keep=1)[0].cpu()
            best[index] = max(best[index], tokens.numel() / (time.perf_counter() - start))
    return best


def _describe_size(shape: Shape, shrunk: Shrunk, is_packed: bool) -> dict[str, str]:
    sizes = {
        "layers": (shape.layers, len(shrunk.blocks)),
        "heads per layer": (shape.heads, shrunk.heads),
        "MLP width": (shape.d_mlp, shrunk.width),
    }
    smaller = [f"{name} {old:,} to {new:,}" for name, (old, new) in sizes.items() if new < old]
    smaller += ["bits for each weight, as compressed-tensors"] * is_packed
    lines = {"Smaller in": "; ".join(smaller) or "nothing, so it is no smaller and no faster"}
    counts = shrunk.zeroed().items()
    if zeroed := " and ".join(f"{count:,} of its {noun}" for noun, count in counts if count):
        lines["Only zeroed"] = f"{zeroed}, because a stock config cannot leave them out"
    return lines


def _copy_sentencepiece(model: Model, folder: Path) -> None:
    """Saving a tokenizer leaves this file out, and llama.cpp needs it for Gemma and Phi-3."""
    source, is_models = model.tokenizer.name_or_path, model.stock.name_or_path
    commit = getattr(model.stock.config, "_commit_hash", None) if source == is_models else None
    try:
        found = source and transformers.utils.cached_file(source, SENTENCEPIECE, revision=commit)
    except OSError:  # most tokenizers have none
        return
    if found:
        shutil.copyfile(found, folder / SENTENCEPIECE)


def _write(job: Job, shrunk: Shrunk, grids: Grids, folder: Path) -> None:
    state, quantization = packed(shrunk, grids)
    # Saving refuses sampling settings that loading accepts, such as a lone temperature.
    saved, generation = copy.copy(job.model.stock), job.model.stock.generation_config
    saved.generation_config = transformers.GenerationConfig()
    saved.config = copy.deepcopy(saved.config)  # saving writes to it
    saved.save_pretrained(folder, state_dict=state)
    generation.to_json_file(folder / "generation_config.json")
    for weights_file in folder.glob("*.safetensors"):  # which only their owner could read
        shutil.copymode(folder / "config.json", weights_file)
    config = shrunk.config()
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(folder)
    job.model.tokenizer.save_pretrained(folder)
    _copy_sentencepiece(job.original, folder)


def _write_and_reload(job: Job, shrunk: Shrunk, grids: Grids, folder: Path) -> tuple[Model, float]:
    """Return the checkpoint as it loads, and its logits' error. It is infinite if they differ."""
    for earlier in folder.glob("model*.safetensors*"):
        earlier.unlink()
    try:
        _write(job, shrunk, grids, folder)
    except Exception as failure:  # safetensors and tokenizers each have their own for a full disk
        if is_out_of_memory(failure):
            raise
        raise InputError(f"Cannot write the checkpoint: {first_line(failure)}") from failure
    job.monitor.progress("Exporting", 0.3)
    with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors draws its own bars
        stock, loading = type(job.model.stock).from_pretrained(folder, output_loading_info=True)
    stock = dequantized(stock) if getattr(stock, "is_quantized", False) else stock
    for name, weight in stock.named_parameters():  # what came back the same is held only once
        held = shrunk.state.get(name)
        if held is not None and held.dtype == weight.dtype and held.cpu().equal(weight):
            weight.data = held
    reloaded = job.wrap(stock.to(job.model.stock.device))
    examples = job.fitting_rows.examples[:8]
    check_length(reloaded, max(example.length for example in examples))
    expected = _logits(job.model, examples)
    error = float((_logits(reloaded, examples) - expected).abs().max())
    is_same = not any(loading.values()) and error <= TOLERANCE * float(expected.abs().max())
    return reloaded, error if is_same else math.inf


@torch.no_grad()
def _check_range(job: Job, reloaded: Model) -> None:
    """The other checks run in float32, where nothing overflows."""

    def is_finite(stock: Any) -> bool:
        tokens = torch.tensor([job.fitting_rows.examples[0].clean[:16]], device=stock.device)
        return bool(stock(tokens, use_cache=False, logits_to_keep=1)[0].isfinite().all())

    is_half = reloaded.stock.dtype == torch.float16
    if is_half and not is_finite(reloaded.stock) and is_finite(job.original.stock):
        raise InputError(
            "The changed model overflows in float16, and was not kept. Load the model in bfloat16 "
            "or float32, and give that to Pipeline."
        )


def _smallest_that_reloads(
    job: Job, grids: Grids, folder: Path, must_shrink: bool
) -> tuple[Shrunk, Model, float]:
    """A layer's function may depend on its index or its sizes, which only its logits show."""
    tried, is_read = [], {name: grid.is_read for name, grid in grids.items()}
    for narrows, drops_blocks in ((True, True), (True, False), (False, False)):
        shrunk = Shrunk(job.model, narrows, drops_blocks, is_read)
        if shrunk.changes not in tried:
            tried.append(shrunk.changes)
            reloaded, error = _write_and_reload(job, shrunk, grids, folder)
            if error < math.inf:
                return shrunk, reloaded, error
            if must_shrink:
                raise InputError(
                    f"The budget cannot be met: the layers of {job.model_name} depend on their "
                    "index or their size, so a smaller checkpoint computes something else. Prune "
                    "by sparsity."
                )
    raise InputError(
        f"The checkpoint of {job.model_name} does not reload as the changed model, and was not kept"
    )


def export(job: Job, outcomes: Sequence[Outcome], folder: Path) -> Outcome:
    """Write a checkpoint that transformers loads, as small as its config allows, and check it."""
    job.monitor.progress("Exporting", 0)
    rounded = {name: grid for o in outcomes for name, grid in o.for_export.get(GRIDS, {}).items()}
    grids = packable(job.model.stock, rounded)
    must_shrink = any(outcome.for_export.get(MUST_SHRINK) for outcome in outcomes)
    shrunk, reloaded, error = _smallest_that_reloads(job, grids, folder, must_shrink)
    is_packed = "quantization_config" in read_json(folder / "config.json")
    _check_range(job, reloaded)
    job.monitor.progress("Exporting", 0.6)

    weights = [list(model.stock.parameters()) for model in (job.original, reloaded)]
    measures: dict[str, Sequence[float]] = {
        "Parameters": [sum(weight.numel() for weight in model) for model in weights],
        "Bytes of weights": [sum(weight.nbytes for weight in model) for model in weights],
    }
    lines = _describe_size(job.original.shape, shrunk, is_packed)
    lines["Reloaded"] = f"its logits match the changed model's to {error:.1g}"
    if unpacked := len(rounded) - len(grids) * is_packed:
        lines["Not packed"] = NOT_PACKED.format(unpacked, len(rounded))
    if is_packed:
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        measures["Bytes of weights"] = [measures["Bytes of weights"][0], stored]
        lines["Speed"] = "not measured, as it depends on the runtime's kernels for packed weights"
    elif not shrunk.changes:
        lines["Speed"] = "not measured, as it has the same products"
    else:
        try:
            speeds = _tokens_per_second([job.original, reloaded])
            measures[f"Tokens per second ({job.model.device.type})"] = speeds
        except (RuntimeError, MemoryError) as failure:
            if not is_out_of_memory(failure):
                raise
            lines["Speed"] = "not measured, for lack of memory"
    outcome = Outcome(
        lines=lines,
        effects={name: (before, after) for name, (before, after) in measures.items()},
        values={"kept_layers": [block.index for block in shrunk.blocks], "logit_error": error},
    )
    (folder / "README.md").write_text(model_card(job, [*outcomes, outcome]), encoding="utf-8")
    job.monitor.progress("Exporting", 1)
    return outcome
