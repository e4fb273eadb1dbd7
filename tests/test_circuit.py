"""The graph, the selection rule and stored circuits."""

import hashlib
import json
import os
from pathlib import Path

import pytest
import torch

from circuitkit import Circuit, InputError, Provenance, Shape, graph_at, load_circuit
from circuitkit.graph.selectors import floor_fraction
from circuitkit.models import identity

import tiny
from helpers import ROOT, cli, write_task

GPT2 = Shape(12, 12, 768, 64, 3072, False)


def test_component_counts():
    assert [graph_at(level, GPT2).size for level in ("node", "edge")] == [157, 32_491]
    assert graph_at("edge", Shape(16, 32, 2048, 64, 8192, False)).size == 386_713
    assert graph_at("edge", Shape(12, 12, 768, 64, 3072, True)).size == 32_491 - 144
    assert graph_at("neuron", GPT2).names(torch.tensor([0, 1, 66, 769])) == [
        "input",
        "A0.0[0]",
        "A0.1[1]",
        "MLP 0[0]",
    ]


@pytest.mark.parametrize(
    "sparsity, scope, heads, mlps",
    [(0.3, "both", 43, 3), (1.0, "heads", 144, 0), (0.5, "mlp", 0, 6), (0, "both", 0, 0)],
)
def test_sparsity_removes_the_weakest_of_each_kind(sparsity, scope, heads, mlps):
    graph = graph_at("node", GPT2)
    scores = torch.arange(157.0) * (-1) ** torch.arange(157)
    origin = Provenance(model="", task="", algorithm="")
    gone = (
        ~Circuit(graph=graph, values=scores, mask=scores > 0, provenance=origin)
        .select(sparsity, scope)
        .mask
    )
    assert gone[graph.nodes.is_head].tolist() == [True] * heads + [False] * (144 - heads)
    assert gone[graph.nodes.is_mlp].tolist() == [True] * mlps + [False] * (12 - mlps)
    assert not gone[0] and floor_fraction(0.29, 100) == 29


def test_dead_ends_go():
    graph = graph_at("edge", GPT2)
    useful = {"input->logits", "input->A2.1<v>", "A2.1->MLP 2", "MLP 2->logits"}
    dead = {"input->A0.0<q>", "A0.0->A1.0<k>", "A3.3->MLP 4", "MLP 4->logits"}
    kept = torch.tensor([name in useful | dead for name in graph.names()])
    assert set(graph.names(graph.without_dead_ends(kept))) == useful


@pytest.mark.parametrize(
    "settings",
    [{}, {"level": "edge"}, {"level": "neuron"}, {"level": "neuron", "mlp_hook": "mlp_out"}],
)
def test_a_circuit_survives_storing(discover, tmp_path, settings):
    found = discover(write_task(tmp_path), **settings)
    loaded = load_circuit(found.artifact_path)
    assert (loaded.scores, loaded.kept, loaded.provenance) == (
        found.scores,
        found.kept,
        found.provenance,
    )
    assert sorted(loaded.kept + loaded.pruned) == sorted(loaded.scores)
    summary = json.loads(next(found.artifact_path.parent.glob("*_scores.json")).read_text())
    assert summary["pruned"] == found.pruned and summary["num_examples"] == 12
    assert summary["node_scores"]["A1.2"] == abs(found.node_scores["A1.2"])


def test_format_version_1_opens_whole():
    circuit = load_circuit(ROOT / "tests/stored/v1.pt")
    summary = json.loads((ROOT / "tests/stored/v1_scores.json").read_text())
    assert (circuit.scores, circuit.pruned) == (summary["scores"], summary["pruned"])
    assert len(circuit.provenance.lines) == summary["num_examples"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_bad_file_is_refused_and_never_run(tmp_path):
    whole = (ROOT / "tests/stored/v1.pt").read_bytes()
    stored, path = torch.load(ROOT / "tests/stored/v1.pt"), tmp_path / "bad.pt"
    flipped = bytearray(whole)
    flipped[whole.index(stored["scores"].numpy().tobytes())] ^= 1
    for content, message in [
        (whole[:500], "damaged"),
        (bytes(flipped), "damaged"),
        (Payload(), "plain values"),
        (stored | {"format_version": 99}, "format_version 99.*Upgrade"),
        (stored | {"scores": stored["scores"][1:]}, "do not fit"),
        (stored | {"scores": stored["scores"] / 0}, "not finite"),
        ({"weight": torch.ones(1)}, "not a circuit"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(InputError, match=message):
            load_circuit(path)
    assert not os.listdir()  # noqa: PTH208


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left")])
def test_an_interrupted_save_leaves_the_earlier_files_whole(tmp_path, monkeypatch, failure):
    circuit, folder = load_circuit(ROOT / "tests/stored/v1.pt"), tmp_path / "out"
    circuit.save(folder / "c.pt")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    calls = []

    def fail_on_the_second_file(_):
        calls.append(1)
        if len(calls) == 2:
            raise failure

    monkeypatch.setattr(os, "fsync", fail_on_the_second_file)
    with pytest.raises((KeyboardInterrupt, InputError)):
        circuit.select(0.9).save(folder / "c.pt")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_format_version_1_of_residual_coordinates_opens_whole():
    circuit, stored = (
        read(ROOT / "tests/stored/v1_coordinates.pt") for read in (load_circuit, torch.load)
    )
    assert (circuit.level, circuit.graph.options.mlp_hook) == ("neuron", "mlp_out")
    assert torch.equal(circuit.values, stored["scores"]) and torch.equal(
        circuit.mask, stored["kept"]
    )
    assert circuit.provenance.prompt_format == stored["provenance"]["posing"]
    assert (circuit.sparsity, circuit.selection.scope) == (0.5, "heads")


def test_format_version_2_opens_whole():
    circuit = load_circuit(ROOT / "tests/stored/v2.pt")
    summary = json.loads((ROOT / "tests/stored/v2_scores.json").read_text())
    assert (circuit.scores, circuit.pruned) == (summary["scores"], summary["pruned"])
    assert circuit.selection.as_section() == summary["selection"]
    assert torch.equal(circuit.select_by("own").mask, circuit.values >= 1)


def test_a_long_list_is_left_out_of_the_json_file_until_it_is_asked_for(monkeypatch):
    circuit = load_circuit(ROOT / "tests/stored/v2.pt").keep_top(3)
    monkeypatch.setattr("circuitkit.storage.native.MOST_LISTED", 5)
    monkeypatch.setattr("circuitkit.storage.native.STRONGEST_LISTED", 2)
    circuit.save("c.pt")
    short = json.loads(Path("c_scores.json").read_text())
    assert (short["scores"], short["pruned"], short["kept"]) == (None, None, circuit.kept)
    assert short["strongest"] == circuit.top(2)
    cli("convert", "c_scores.json", "--to", "scores", "-o", "all.json")
    whole = json.loads(Path("all.json").read_text())
    assert (whole["scores"], whole["pruned"]) == (circuit.scores, circuit.pruned)


def test_a_fingerprint_follows_every_weight_and_one_of_format_1_is_still_checked():
    stock = tiny.stock("llama", hidden_size=512, vocab_size=601)
    bits = (weight.detach().bfloat16().view(torch.int16).numpy() for weight in stock.parameters())
    earlier = hashlib.sha256(b"".join(map(bytes, bits))).hexdigest()[:16]
    seen = {own := identity.fingerprint(stock)}
    assert identity.has_fingerprint(stock, own, earlier)
    weight = stock.lm_head.weight.data
    for edit in (weight[:, 3].neg_, weight[-1, -1:].zero_, lambda: weight.copy_(weight.flip(0))):
        edit()
        seen.add(own := identity.fingerprint(stock))
    assert len(seen) == 4 and not identity.has_fingerprint(stock, own, earlier)
    assert identity.fingerprint(stock.bfloat16()) == own
