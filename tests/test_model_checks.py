"""A model that the engine would get wrong is refused."""

import attrs
import pytest
import safetensors.torch
import torch
import transformers

from circuitkit import Family, InputError, Pipeline, Row, Task
from circuitkit.plugins.registry import registry

import tiny
from helpers import ROWS


def discover(stock, level="node", opening=""):
    rows = [Row(opening + a, answer, opening + b, foil) for a, answer, b, foil in ROWS[:2]]
    task = Task(name="t", rows=lambda _: rows)
    pipeline = Pipeline(stock, task, tokenizer=tiny.tokenizer(), precision="float32")
    return pipeline.discover("eap", level=level).circuit


def describe(monkeypatch, name, **changes):
    offers = [
        (module, attrs.evolve(offer, **changes))
        if isinstance(offer, Family) and offer.name == name
        else (module, offer)
        for module, offer in registry().offers
    ]
    monkeypatch.setattr(registry(), "offers", offers)


@pytest.mark.parametrize(
    "change, fault",
    [({"parallel_key": None}, "do not sum"), ({"interleaved": False}, "finite differences")],
)
def test_a_misdescribed_block_is_refused_at_edge_level(monkeypatch, change, fault):
    describe(monkeypatch, "gpt_neox", **change)
    assert discover(tiny.stock("gpt_neox")).kept
    with pytest.raises(InputError, match=fault):
        discover(tiny.stock("gpt_neox"), "edge")


def test_a_window_that_attention_is_not_told_of_is_refused_on_longer_prompts(monkeypatch):
    attend = transformers.AttentionInterface._global_mapping["circuitkit"]
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping,
        "circuitkit",
        lambda *args, sliding_window, **rest: attend(*args, **rest),
    )
    stock = tiny.stock("mistral", sliding_window=8)
    assert discover(stock).kept
    with pytest.raises(InputError, match=r"on 18 tokens, its own logits differ"):
        discover(stock, opening="Tom met Mary. " * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_replaced_forward_is_refused_if_it_changes_anything(dtype):
    stock = tiny.stock("llama").to(dtype)
    mlp = stock.model.layers[1].mlp
    forward = mlp.forward
    mlp.forward = lambda inputs: forward(inputs)
    assert discover(stock).kept
    mlp.forward = lambda inputs: 1.1 * forward(inputs)
    with pytest.raises(InputError, match="its own logits differ"):
        discover(stock)


def test_fp8_weights_are_refused_loaded_or_from_a_checkpoint():
    stock = tiny.stock("llama")
    stock.save_pretrained("model")
    weights = safetensors.torch.load_file("model/model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    weights |= {
        name: (weights[name] * 64).to(torch.float8_e4m3fn),
        f"{name}_scale": torch.ones(1) / 64,
    }
    safetensors.torch.save_file(weights, "model/model.safetensors", {"format": "pt"})
    stock.model.layers[0].mlp.up_proj.weight.data = weights[name]
    for model in (stock, "model"):
        with pytest.raises(InputError, match="quantiz"):
            discover(model)
