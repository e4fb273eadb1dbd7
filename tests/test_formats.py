"""MIB's files, in and out, and the other CircuitKit's scores."""

import json
from pathlib import Path

import pytest
import torch

from circuitkit import InputError, evaluate_circuit, load_circuit

from helpers import ROOT, cli

SAMPLE = ROOT.parent / "shared/public/mib-ioi-eap-ig.json.gz"


@pytest.mark.parametrize("suffix", [".json", ".pt"])
@pytest.mark.parametrize("level", ["node", "neuron", "edge"])
def test_a_circuit_survives_mibs_formats(able, level, suffix):
    circuit = able(discovery__level=level, discovery__mlp_hook="mlp_out")
    cli("convert", circuit.artifact_path, "--to", "mib", "-o", f"importances{suffix}")
    cli("convert", f"importances{suffix}", "--to", "circuitkit", "-o", "back.pt")
    back = load_circuit("back.pt")
    assert (back.scores, back.kept) == (circuit.scores, circuit.kept)


def test_mibs_names_and_order(able):
    circuit = able(discovery__level="edge")
    for name in ("m.json", "m.pt"):
        cli("convert", circuit.artifact_path, "--to", "mib", "-o", name)
    score, stored, tensors = (
        circuit.scores["A0.3->A2.1<k>"],
        json.loads(Path("m.json").read_text()),
        torch.load("m.pt"),
    )
    assert stored["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 24, "parallel_attn_mlp": False}
    assert stored["edges"]["a0.h3->a2.h1<k>"]["score"] == score and "m2->logits" in stored["edges"]
    # Source 1 + l(H+1) + h, and destination l(3H+1) + cH + h.
    assert tensors["edges_scores"][1 + 3, 2 * 13 + 4 + 1] == score
    assert (tensors["src_nodes"][4], tensors["dst_nodes"][31]) == ("a0.h3", "a2.h1<k>")


def test_an_imported_circuit_evaluates_as_ours_does(able, able_folder):
    circuit = able(48, discovery__level="edge")
    cli("convert", circuit.artifact_path, "--to", "mib", "-o", "m.json")
    task = circuit.provenance.config["discovery"]["task"]
    assert "--task" in cli("evaluate", "-a", "m.json", status=2).stderr
    theirs = evaluate_circuit(
        "m.json", model=able_folder, task=task, precision="float32", pillars="curve"
    )
    assert theirs.cpr == pytest.approx(evaluate_circuit(circuit, pillars="curve").cpr)
    assert theirs.held_out is None


@pytest.mark.skipif(not SAMPLE.exists(), reason="MIB's sample is not part of this project")
def test_mibs_own_sample_and_its_reversed_sign():
    circuit = load_circuit(SAMPLE)
    assert (len(circuit.scores), len(circuit.kept)) == (32_491, 756)
    assert "may be reversed" in circuit.provenance.notes[0]
    cli("convert", SAMPLE, "--to", "circuitkit", "--negate", "-o", "c.pt")
    assert load_circuit("c.pt").scores["A9.9->logits"] > 0


def test_the_other_circuitkits_scores_keep_input_without_counting_it(able):
    circuit = able()
    summary = json.loads(next(Path("results").glob("*_scores.json")).read_text())
    theirs = {key: summary[key] for key in ("task", "model", "algorithm", "level", "node_scores")}
    Path("x_scores.json").write_text(json.dumps(theirs | {"version": "1.0"}))
    loaded = load_circuit("x_scores.json")
    assert loaded.pruned == circuit.pruned
    report = evaluate_circuit(
        loaded, task=circuit.provenance.config["discovery"]["task"], pillars="curve"
    )
    assert report.curve["sizes"][-1] == 15


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"cfg": {"n_layers": 1', "not JSON"),
        ('{"cfg": {"n_layers": 1}, "nodes": {}}', "'n_heads' is missing"),
        ('{"node_scores": {"A99999.99999": 1}}', "not a size that can be read"),
        ('{"node_scores": {"A0.1": 1}}', "'A0.0' is missing"),
        ("[1]", "not a circuit"),
    ],
)
def test_a_damaged_file_names_its_fault(text, message):
    Path("bad.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_circuit("bad.json")
