"""Pruning to a size or a speed, and what pruning holds in memory."""

from pathlib import Path

import pytest
import torch

from census.tiny_models import tiny_model
from circuitkit import InputError, Pipeline

import tiny
from applying import QUICK, TOKENS, WIDE, discovered, exported, short_passages  # noqa: F401
from helpers import assert_close, cli


def bytes_of(stock):
    return sum(weight.nbytes for weight in stock.parameters())


@pytest.mark.parametrize(
    ("family", "level"),
    [("gpt2", "node"), ("gpt_neox", "edge"), ("gemma2", "neuron"), ("phi3", "neuron")],
)
def test_a_size_is_met_with_little_to_spare(family, level):
    stock = tiny.stock(family)
    found = exported(discovered(stock, level).prune(size=0.92, **QUICK))
    block = bytes_of(next(m for m in stock.modules() if isinstance(m, torch.nn.ModuleList))[0])
    assert 0.92 * bytes_of(stock) - block < bytes_of(found) <= 0.92 * bytes_of(stock)


def test_a_speed_counts_the_products_and_gives_a_width_that_runtimes_take():
    def products(stock):
        return sum(m.weight.numel() for m in stock.modules() if isinstance(m, torch.nn.Linear))

    stock = tiny.stock("llama", hidden_size=32, intermediate_size=512)
    found = exported(discovered(stock, "neuron").prune(speedup=1.3, **QUICK))
    assert 1.29 < products(stock) / products(found) < 1.5
    assert found.config.intermediate_size % 32 == 0


@pytest.mark.parametrize("repair", ["none", "least-squares"])
def test_a_block_that_does_next_to_nothing_goes_before_any_neuron(repair):
    stock = tiny.stock("llama", num_hidden_layers=4, **WIDE)
    for projection in (stock.model.layers[2].self_attn.o_proj, stock.model.layers[2].mlp.down_proj):
        projection.weight.data *= 1e-3
        projection.bias.data *= 1e-3
    size = 1.001 - bytes_of(stock.model.layers[2]) / bytes_of(stock)
    pipeline = discovered(stock, "neuron").prune(size=size, repair=repair, text_tokens=2048)
    found = exported(pipeline)
    assert pipeline.outcomes[0].lines["Dropped layers"] == "2"
    assert (found.config.num_hidden_layers, found.config.intermediate_size) == (3, 128)
    assert_close(found(TOKENS).logits, stock(TOKENS).logits, 0.05)


def test_a_budget_counts_from_the_original_and_spares_protected_layers():
    stock = tiny.stock("llama", num_hidden_layers=4, **WIDE)
    pipeline = discovered(stock, "neuron").prune(size=0.9, **QUICK).prune(size=0.8, **QUICK)
    assert 0.6 * bytes_of(stock) < bytes_of(exported(pipeline)) <= 0.8 * bytes_of(stock)
    pipeline = discovered(stock).prune(size=0.9, protect_layers=[0, 1, 3], **QUICK)
    assert pipeline.outcomes[0].lines["Dropped layers"] == "2"


def test_a_budget_that_cannot_be_met_or_clashes_is_refused():
    pipeline = discovered(tiny.stock("llama"))
    with pytest.raises(InputError, match="that small or fast"):
        pipeline.prune(size=0.05, **QUICK)
    pipeline.circuit.save("c.pt")
    failed = cli("prune", "-a", "c.pt", "--size", "0.9", "-s", "0.3", "-o", "out", status=2)
    assert "take no sparsity" in failed.output and not Path("out").exists()


def test_pruning_copies_only_what_changes_until_the_model_is_handed_out():
    stock = tiny.stock("llama")
    before = stock(TOKENS).logits
    pipeline = discovered(stock, "neuron").prune(0.3, "mlp", **QUICK)
    held = {weight.data_ptr() for weight in stock.parameters()}
    new = [
        n for n, w in pipeline._changes.model.stock.named_parameters() if w.data_ptr() not in held
    ]
    assert new and all("o_proj" in name or "down_proj" in name for name in new)
    for weight in pipeline.pruned_model.parameters():
        weight.data.zero_()
    assert torch.equal(stock(TOKENS).logits, before)


def test_editing_the_original_in_place_leaves_no_half_edited_model_to_export():
    stock = tiny.stock("llama")
    pipeline = discovered(stock).prune(0.3, "heads", repair="none")
    stock.lm_head.weight.data *= 2
    with pytest.raises(InputError, match="another model"):
        pipeline.export("out")
    keys = {"tokenizer": tiny.tokenizer(), "allow_other_weights": True}
    pipeline = Pipeline.from_artifact(pipeline.circuit, stock, **keys).prune(repair="none")
    stock.lm_head.weight.data *= 2
    with pytest.raises(InputError, match="edited in place"):
        pipeline.quantize()


def test_an_edit_to_the_latest_copy_is_exported_and_one_to_an_earlier_copy_is_not():
    pipeline = discovered(tiny.stock("llama")).prune(0.2, "heads", repair="none")
    first, head = pipeline.pruned_model, pipeline.model.lm_head.weight.detach().clone()
    pipeline.prune(0.2, "heads", repair="none")
    first.lm_head.weight.data.zero_()
    assert torch.equal(exported(pipeline).lm_head.weight, head)
    pipeline.engine.stock.lm_head.weight.data *= 3
    assert torch.equal(exported(pipeline).lm_head.weight, 3 * head)
    assert torch.equal(pipeline.model.lm_head.weight, head)


def test_a_budget_that_the_checkpoint_would_miss_is_refused():
    pipeline = discovered(tiny_model("diffllama")).prune(size=0.85, protect_layers=[-1], **QUICK)
    with pytest.raises(InputError, match="budget cannot be met"):
        pipeline.export("out")
    with pytest.raises(InputError, match="then quantize"):
        discovered(tiny.stock("llama")).quantize(**QUICK).prune(size=0.9, **QUICK)
