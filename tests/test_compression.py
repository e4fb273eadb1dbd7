"""`quantize` and `heal`, on tiny models."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from census.tiny_models import tiny_model
from circuitkit import InputError, Pipeline
from circuitkit_algos.applying.general_text import TEXT_TO_MEASURE, passages_from
from circuitkit_algos.quantizing.rounding import best_scales, rounded

import tiny
from applying import QUICK, WIDE, discovered, exported, short_passages  # noqa: F401
from helpers import MANY_ROWS, cli, write_task


def divergence(pipeline):
    prose = torch.tensor(passages_from(TEXT_TO_MEASURE, pipeline.engine, 32))
    wanted, found = (
        m(prose).logits.log_softmax(-1) for m in (pipeline.model, pipeline.pruned_model)
    )
    return float((wanted.exp() * (wanted - found)).sum(-1).mean().detach())


def test_rounding_is_that_of_refitting_the_rest_after_each_input():
    draws = torch.Generator().manual_seed(0)
    inputs = torch.randn(500, 80, generator=draws) @ torch.randn(80, 80, generator=draws)
    weight, gram = torch.randn(6, 80, generator=draws), inputs.T @ inputs / 500 + torch.eye(80)
    steps = best_scales(weight.view(6, 5, 16), gram.diagonal().view(5, 16), 3, torch.float32)
    steps, order = steps.repeat_interleave(16, 1), gram.diagonal().argsort(descending=True)
    levels, exact = torch.zeros(6, 80).double(), gram.double()
    for count, column in enumerate(order):
        done, rest = order[:count], order[count:]
        errors = weight[:, done] - levels[:, done] * steps[:, done]
        shift = torch.linalg.solve(exact[rest][:, rest], exact[rest][:, done] @ errors.T)[0]
        levels[:, column] = ((weight[:, column] + shift) / steps[:, column]).round().clamp(-4, 3)
    assert torch.equal(rounded(weight, gram, steps, 3), levels.float())
    nearest = (weight / steps).round().clamp(-4, 3)
    fed, plain = ((inputs @ (weight - own.float() * steps).T).norm() for own in (levels, nearest))
    assert fed < 0.8 * plain


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_quantized_export_loads_as_the_rounded_model(family):
    pipeline = discovered(tiny.stock(family)).quantize(**QUICK)
    config, lines = exported(pipeline).config, pipeline.outcomes[-1].lines
    before, after = pipeline.outcomes[-1].effects["Bytes of weights"]
    if family == "gpt2":
        assert "no smaller" in lines["Not packed"] and after == before
    else:
        assert hasattr(config, "quantization_config") and after < before


def test_more_bits_come_closer():
    def at(bits):
        pipeline = discovered(tiny.stock("llama", **WIDE)).quantize(bits, 0, text_tokens=2048)
        assert len(exported(pipeline).model.layers) == 3
        groups = pipeline.pruned_model.model.layers[1].mlp.down_proj.weight.view(-1, 64)
        assert max(len(group.unique()) for group in groups) <= 2**bits
        return divergence(pipeline)

    assert at(2) > at(3) > at(5) > at(8)


def test_the_circuit_gets_the_bits_and_a_size_is_met():
    def weak(name):
        return name != "MLP 1"

    pipeline = discovered(tiny.stock("llama", **WIDE), weak=weak)
    bits = (
        pipeline.quantize(high_fraction=0.3, guide="circuit", protect_layers=[0], **QUICK)
        .outcomes[0]
        .values["bits"]
    )
    assert not any(".0." in name for name in bits)
    pipeline = discovered(tiny.stock("llama", **WIDE), weak=weak).quantize(
        high_fraction=0.3, guide="circuit", **QUICK
    )
    high = {name for name, own in pipeline.outcomes[0].values["bits"].items() if own == 8}
    assert high == {f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")}

    before, after = pipeline.export("out").outcomes[-1].effects["Bytes of weights"]
    size = after / before + 0.03
    sized = discovered(tiny.stock("llama", **WIDE)).quantize(size=size, **QUICK).export("out")
    assert after < sized.outcomes[-1].effects["Bytes of weights"][1] <= size * before
    with pytest.raises(InputError, match="over the size of"):
        discovered(tiny.stock("llama")).quantize(size=0.01)


def test_pruning_healing_and_quantizing_chain_into_a_narrow_packed_checkpoint():
    pipeline = discovered(tiny.stock("llama", **WIDE), "neuron").prune(0.6, "mlp", **QUICK)
    config = exported(pipeline.heal(epochs=1, **QUICK).quantize(2, **QUICK)).config
    assert config.intermediate_size == 64
    assert json.loads(Path("out/config.json").read_text())["quantization_config"]["ignore"] == [
        "lm_head"
    ]
    assert "## Heal" in Path("out/README.md").read_text()


def test_weights_changed_after_rounding_are_not_packed():
    pipeline = discovered(tiny.stock("llama")).quantize(**QUICK).heal(epochs=1, **QUICK)
    assert not hasattr(exported(pipeline).config, "quantization_config")
    assert "Not packed" in pipeline.outcomes[-1].lines


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_healing_comes_closer_and_revives_nothing(family):
    pipeline = discovered(tiny.stock(family), "neuron").prune(0.5, "mlp", repair="none")
    before = divergence(pipeline)
    pipeline.heal(epochs=1, batch_size=8, text_tokens=4096, learning_rate=0.01)
    assert divergence(pipeline) < 0.9 * before
    assert tiny.wrap(exported(pipeline)).shape.d_mlp == 20


def test_healing_keeps_to_its_time_and_needs_something_to_heal():
    pipeline = discovered(tiny.stock("llama"))
    with pytest.raises(InputError, match="nothing to heal"):
        pipeline.heal()
    pipeline.prune(0.3, "heads", repair="none").heal(epochs=10**6, minutes=0.002, **QUICK)
    assert "time ran out" in pipeline.outcomes[-1].lines["Steps"]


def test_a_missing_library_gives_its_install_command(monkeypatch):
    pipeline = discovered(tiny.stock("llama"))
    monkeypatch.setattr("circuitkit_algos.applying.extras.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install 'compressed-tensors'"):
        pipeline.quantize()


def test_the_commands_heal_a_narrower_checkpoint_and_quantize(able_folder):
    task = str(write_task(Path("task"), MANY_ROWS))
    cli("discover", "-m", str(able_folder), "-t", task, "-l", "neuron", "-s", "0.5", "-o", "c.pt")
    quick = "--set", "text_tokens=256"
    cli("prune", "-a", "c.pt", "--scope", "mlp", "-o", "narrow", *quick)
    assert "Trained" in cli("heal", "-c", "c.pt", "-p", "narrow", "-o", "healed", *quick).stdout
    assert "## Prune" in Path("healed/README.md").read_text()
    configs = [transformers.AutoConfig.from_pretrained(name) for name in ("narrow", "healed")]
    assert configs[0].to_diff_dict() == configs[1].to_diff_dict()
    output = cli("quantize", "-a", "c.pt", "--bits", "3", "--baselines", "-o", "q", *quick).stdout
    assert "at 3 bits" in output and "With the circuit" in output


def test_a_bfloat16_export_with_biases_and_mixed_bits_loads_here_too():
    tiny.stock("qwen2", **WIDE).bfloat16().save_pretrained("source")
    tiny.tokenizer().save_pretrained("source")
    pipeline = Pipeline("source", write_task(Path("task"), MANY_ROWS)).discover(
        "eap", n_examples=24
    )
    assert set(pipeline.quantize(**QUICK).export("out").outcomes[0].values["bits"].values()) == {
        4,
        8,
    }
    loaded = Pipeline("out").engine.stock.state_dict()
    assert all(torch.equal(loaded[k], v) for k, v in pipeline.pruned_model.state_dict().items())


def test_a_refused_healing_of_a_checkpoint_loses_nothing():
    pipeline = discovered(tiny.stock("llama")).prune(0.3, "heads", repair="none").export("out")
    pruned = pipeline.pruned_model
    with pytest.raises(InputError, match="epochs"):
        pipeline.heal("out", epochs=0)
    assert pipeline.pruned_model is pruned and len(pipeline.outcomes) == 2


@pytest.mark.parametrize("kind", ["gpt_neo", "lfm2", "deepseek_v3", "mixtral"])
def test_other_architectures_are_rounded_closely_and_exported(kind):
    pipeline = discovered(tiny_model(kind)).quantize(8, **QUICK).export("out")
    assert divergence(pipeline) < 0.05  # a random router flips at the least change
    assert ("Not packed" in pipeline.outcomes[-1].lines) == (kind in ("deepseek_v3", "mixtral"))
