"""What is saved and judged is what was selected."""

import gc
import json
from pathlib import Path

import attrs
import pytest
import torch

from circuitkit import Pipeline, evaluate_circuit, load_circuit

import tiny
from helpers import MANY_ROWS, assert_close, cli, write_task
from test_engine import live_tensor_bytes


def test_acdc_keeps_its_own_circuit_unless_a_sparsity_is_given(able):
    settings = {"discovery__algorithm": "acdc", "discovery__level": "edge"}
    circuit = load_circuit(able(**settings).artifact_path)
    assert any(f"keeps {len(circuit.kept)} edges" in note for note in circuit.provenance.notes)
    assert evaluate_circuit(circuit, pillars="patching").size["asked"] == len(circuit.kept)
    assert "own selection" in cli("inspect", circuit.artifact_path).stdout
    sparse = able(**settings, pruning__target_sparsity=0.5)
    assert len(sparse.pruned) == sparse.graph.size // 2


def test_a_pipeline_that_reuses_acdcs_scores_still_has_its_circuit(able_folder, tmp_path):
    pipeline = Pipeline(able_folder, write_task(tmp_path, MANY_ROWS))
    pipeline.discover("acdc", sparsity=0.1)
    circuit = pipeline.discover("acdc").circuit
    assert torch.equal(circuit.mask, circuit.values >= 1)


def test_negative_priorities_rank_as_they_say(able):
    circuit = able()
    shifted = attrs.evolve(circuit, priority=circuit.values.abs() - 100)
    assert shifted.select(0.5).kept == circuit.select(0.5).kept


def test_the_signed_rule_is_stored_and_used_again(able):
    circuit = able(48, discovery__level="edge")
    circuit.keep_top(200, signed=True).save("c.pt")
    loaded, scores = load_circuit("c.pt"), circuit.scores
    assert [scores[name] for name in loaded.kept] == sorted(scores.values(), reverse=True)[:200]
    assert json.loads(Path("c_scores.json").read_text())["selection"]["signed"]
    stability = evaluate_circuit(loaded, pillars="stability", n_stability_runs=2).stability
    assert stability["jaccard_by_chance"] == pytest.approx(200 / (2 * circuit.graph.size - 200))


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("side", ["input", "output"])
def test_under_an_edge_circuit_a_trace_can_edit_the_attention_norm(family, side, tmp_path):
    stock, words = tiny.stock(family), tiny.tokenizer()
    pipeline = Pipeline(stock, write_task(tmp_path), tokenizer=words)
    whole = pipeline.discover("eap", level="edge", sparsity=0).circuit.attach(stock, words)
    prompt, _, corrupted, _ = MANY_ROWS[0]
    shift = torch.linspace(-1, 1, 24)
    with whole.trace(prompt, corrupted) as tracer:
        norm = tracer.model.model.layers[1].input_layernorm
        setattr(norm, side, getattr(norm, side) + shift)
        logits = tracer.model.output.logits.save()
    plain = stock.model.layers[1].input_layernorm
    if side == "input":
        plain.register_forward_pre_hook(lambda _, inputs: inputs[0] + shift)
    else:
        plain.register_forward_hook(lambda _, __, output: output + shift)
    assert_close(logits, stock(torch.tensor([words.encode("<s>" + prompt)])).logits)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_traces_leave_no_tensors_for_the_garbage_collector(able, level):
    circuit, (prompt, _, corrupted, _) = able(discovery__level=level), MANY_ROWS[0]

    def trace():
        with circuit.trace(prompt, corrupted) as tracer:
            logits = tracer.model.output.logits.save()
        return logits.shape

    trace()
    gc.collect()
    gc.disable()
    try:
        before = live_tensor_bytes()
        for _ in range(5):
            trace()
        assert live_tensor_bytes() <= before
    finally:
        gc.enable()
