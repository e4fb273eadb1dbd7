"""What needs CUDA. Each result is compared with the CPU's, which the other tests vouch for."""

import contextlib
from pathlib import Path

import pytest
import torch
import transformers

from circuitkit import Algorithm, Pipeline, attribution_graph, discover, patch
from circuitkit.models import identity
from circuitkit.plugins.registry import registry
from circuitkit_algos.discovery.eap import eap_ig
from circuitkit_algos.options import Integration
from test_big_models import every_kind_of_pass, mask_gradient, watch_passes
from test_narrow import check_bfloat16

import tiny
from applying import QUICK, TOKENS, WIDE, short_passages  # noqa: F401
from helpers import MANY_ROWS, assert_close, write_task
from test_engine import every_family, every_level, experiment, measure, random

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PATH = Integration(ig_steps=2, ig_rule="spread")


def on_gpu(setup, stock, precision="float32"):
    return setup.but(model=tiny.wrap(stock.cuda(), precision))


@every_family
@every_level
def test_cuda_agrees_with_the_cpu(family, level):
    setup = experiment(family, level)
    moved, masks = on_gpu(setup, tiny.stock(family)), (random(3, setup.graph.size) < 0.6).float()
    assert_close(eap_ig(moved, PATH), eap_ig(setup, PATH), 1e-3)
    assert_close(measure(moved, masks), measure(setup, masks), 1e-3)
    assert_close(mask_gradient(moved), mask_gradient(setup), 1e-3)


@every_family
@every_level
def test_no_pass_synchronises_with_cuda(family, level, monkeypatch):
    @contextlib.contextmanager
    def strict():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    setup = on_gpu(experiment(family, level), tiny.stock(family), "bfloat16")
    watch_passes(monkeypatch, strict)
    every_kind_of_pass(setup)


@every_level
@pytest.mark.parametrize("other", ["cpu", 1])
def test_a_spread_model_agrees_with_the_cpu(level, other):
    if other == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tiny.stock("llama").save_pretrained("model")
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": other, "lm_head": other}
    places |= {"model.layers.0": 0, "model.layers.1": other, "model.layers.2": "cpu"}
    stock = transformers.AutoModelForCausalLM.from_pretrained("model", device_map=places)
    on_cpu = experiment("llama", level)
    spread = on_cpu.but(model=tiny.wrap(stock))
    assert_close(eap_ig(spread, PATH), eap_ig(on_cpu, PATH), 1e-3)
    assert_close(mask_gradient(spread), mask_gradient(on_cpu), 1e-3)


def test_a_fingerprint_is_the_same_on_every_device():
    stock = tiny.stock("llama", hidden_size=1024, vocab_size=1001)
    on_cpu = identity.fingerprint(stock)
    assert identity.fingerprint(stock.cuda().bfloat16()) == on_cpu


def on_both(run, folder):
    task = write_task(Path("task"), MANY_ROWS)
    return (run(str(folder), task, device=d, precision="float32") for d in ("cuda", "cpu"))


QUICK_KEYS = {"mattr": {"steps": 3}, "mask-search": {"steps": 3}, "ibcircuit": {"num_epochs": 1}}


@pytest.mark.parametrize("algorithm", registry().names(Algorithm))
def test_every_algorithm_agrees_with_the_cpu(algorithm, able_folder):
    def run(model, task, **keys):
        keys |= QUICK_KEYS.get(algorithm, {})
        return discover(model, task, algorithm=algorithm, n_examples=16, sparsity=0.3, **keys)

    found, expected = on_both(run, able_folder)
    assert_close(found.values, expected.values, 0.1 if algorithm in QUICK_KEYS else 1e-2)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_evaluating_and_explaining_agree_with_the_cpu(level, able_folder):
    def run(model, task, **keys):
        pipeline = Pipeline(model, task, output_dir=keys["device"], **keys)
        return pipeline.discover(level=level, n_examples=24).evaluate().visualize()

    found, expected = on_both(run, able_folder)
    for key in ("patching_score", "cpr", "cmd", "ablation_score"):
        assert found.report[key] == pytest.approx(expected.report[key], abs=1e-2)


def test_patching_and_a_prompts_graph_agree_with_the_cpu(able_folder):
    def grid(model, task, **keys):
        return patch(model=model, task=task, num_examples=8, **keys)[0].metric

    def graph(model, _, **keys):
        return attribution_graph(model, MANY_ROWS[0][0], **keys).unit_names

    assert_close(*on_both(grid, able_folder), 1e-3)
    found, expected = on_both(graph, able_folder)
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("place", ["cuda", "cpu"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_applications_chain_into_a_checkpoint(place, precision):
    pytest.importorskip("compressed_tensors")
    stock = tiny.stock("llama", **WIDE).to(place, getattr(torch, precision))
    keys = {"tokenizer": tiny.tokenizer(), "precision": precision, "device": "cuda"}
    pipeline = Pipeline(stock, write_task(Path("task"), MANY_ROWS), **keys)
    pipeline.discover(level="neuron", n_examples=24).prune(size=0.9, **QUICK).export("pruned")
    pipeline.selective_finetune(**QUICK).heal(**QUICK).quantize(8, **QUICK).export("out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    expected = pipeline.pruned_model(TOKENS.to(place)).logits.cpu()
    assert_close(loaded(TOKENS).logits, expected, 0.05)
    pipeline.steer([row[0] for row in MANY_ROWS[:12]], [row[0] for row in MANY_ROWS[12:24]])
    assert pipeline.outcomes[-1].values["curves"]["circuit"][-1]["effect"] != 0


@every_family
@every_level
def test_bfloat16_is_near_float32(family, level):
    check_bfloat16(family, level, "cuda")
