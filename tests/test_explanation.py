"""What `explain` measures, against plain hooks. The roles are checked on GPT-2 in test_gpt2.py."""

import json
from pathlib import Path

import pytest
import torch

from circuitkit import (
    Circuit,
    Evidence,
    Example,
    InputError,
    Role,
    Target,
    discover,
    explain,
    register,
)
from circuitkit_algos.places import mentions

import tiny
from helpers import COLUMNS, MANY_ROWS, ROWS, assert_close, cli, write_task
from naive import Naive

ONE_ROW = [ROWS[0]]
PROMPT = (0, *tiny.tokenizer().encode(ROWS[0][0]))
RIGHT, WRONG = (tiny.tokenizer().encode(ROWS[0][column])[0] for column in (1, 3))


def explained(stock, task, names="all heads, all MLPs", **settings):
    words = tiny.tokenizer()
    circuit = Circuit.from_components(stock, names, task, tokenizer=words, precision="float32")
    return explain(circuit, **settings)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "gpt_neox", "gemma2", "phi", "olmo2", "mixtral", "mamba", "bloom"]
)
def test_direct_effects_and_biases_sum_to_the_logit_difference(family, tmp_path):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 16}
    changes = {"gemma2": {"final_logit_softcapping": None}, "mixtral": sizes, "olmo2": sizes}
    stock = tiny.stock(family, hidden_size=32, **changes.get(family, {}))
    found = explained(stock, write_task(tmp_path, ONE_ROW), "all heads")
    logits, effects = stock(torch.tensor([PROMPT])).logits[0, -1], found["direct_effects"]
    difference = (logits[RIGHT] - logits[WRONG]).item()
    assert sum(effects["nodes"].values()) + effects["biases"] == pytest.approx(difference, abs=1e-4)
    assert found["logit_lens"][-1]["lead"] == pytest.approx(difference, abs=1e-4)
    assert found["logit_lens"][-1]["median_rank"] == 1 + (logits > logits[RIGHT]).sum()
    assert (found.nodes["A1.0"]["attention"] is None) == (family == "mamba")


def test_a_heads_figures_match_plain_hooks(tmp_path):
    model = tiny.engine("gpt2")
    entry = explained(model.stock, write_task(tmp_path, ONE_ROW)).nodes["A2.1"]
    naive, streams = Naive(model), []
    norm = naive.body.ln_f
    norm.register_forward_pre_hook(lambda _, args: streams.append(args[0][0, -1]))
    output = naive.head_outputs(naive.blocks[2], naive.run(PROMPT)[1][5])[1, -1]
    scale = (streams[0].var(unbiased=False) + norm.eps).sqrt()
    logits = naive.model.lm_head.weight @ (norm.weight * (output - output.mean()) / scale)
    assert entry["direct_effect"] == pytest.approx(float(logits[RIGHT] - logits[WRONG]), abs=1e-4)
    words = tiny.tokenizer()
    assert entry["promotes"][0] == words.decode(logits[: len(words)].argmax())
    assert entry["suppresses"][0] == words.decode(logits[: len(words)].argmin())
    pattern = model.stock(torch.tensor([PROMPT]), output_attentions=True).attentions[2][0, 1, -1]
    assert entry["acts_at"] == "end" and list(entry["attention"])[:2] == ["first", "'The'"]
    assert_close(list(entry["attention"].values()), pattern)
    assert_close(entry["attention_on_examples"][0]["weights"], pattern, 5e-3)


def test_scores_by_place_add_up_to_discoverys(able_folder, tmp_path):
    task = write_task(tmp_path, MANY_ROWS[:8])
    circuit = discover(able_folder, task, ig_steps=3, top=6, precision="float32")
    found = explain(circuit, top=3, nodes="0.0")
    assert list(found.nodes)[:3] == [name for name in circuit.kept if name != "input"][:3]
    for name, entry in found.nodes.items():
        assert sum(entry["positions"].values()) == pytest.approx(circuit.scores[name], abs=1e-3)
    assert "A0.0" in found.nodes


def test_a_neuron_lists_the_rows_that_excite_it_most(able_folder, tmp_path):
    task, model = write_task(tmp_path, MANY_ROWS[:8]), tiny.wrap(tiny.trained("llama", MANY_ROWS))
    circuit = discover(able_folder, task, level="neuron", top=20, precision="float32")
    entry, naive = explain(circuit, nodes="MLP 1[7]").nodes["MLP 1[7]"], Naive(model)
    peaks = {}
    for prompt, *_ in MANY_ROWS[:8]:
        tokens = (0, *tiny.tokenizer().encode(prompt))
        peaks[prompt] = float(naive.run(tokens, neurons=True)[1][4][1:, 7].max())
    assert_close([row["activation"] for row in entry["rows"]], sorted(peaks.values())[:-6:-1])
    assert all(
        row["activation"] == pytest.approx(peaks[row["prompt"]], 1e-3) for row in entry["rows"]
    )


def test_a_plugins_role_is_tested_and_named(able):
    def late(study, node):
        return Evidence(node.layer == 2, {"layer": node.layer}, f"is in layer {node.layer}")

    register(Role("late_riser", late, summary="Comes last"))
    found = explain(able(pruning__top=16))
    assert sorted(found.with_role("late_riser")) == ["A2.0", "A2.1", "A2.2", "A2.3", "MLP 2"]
    assert found.nodes["A0.0"]["evidence"]["late_riser"]["layer"] == 0
    assert any("is a late riser: it is in layer 2." in e["sentence"] for e in found.nodes.values())


def test_the_command_writes_beside_the_circuit_and_report_uses_that(able, monkeypatch):
    path = able(output_path="c.pt").artifact_path
    output = cli("explain", path).stdout
    found = json.loads(Path("c_explanation.json").read_text())
    assert found["num_examples"] == 16 and not set(found["lines"]) & set(able().provenance.lines)
    name, entry = next(iter(found["nodes"].items()))
    assert entry["sentence"].startswith(name) and entry["sentence"][:40] in output
    cli("explain", path, "--top", 1)
    assert Path("c_explanation_2.json").exists()
    monkeypatch.setattr("circuitkit_algos.setting.Setting.load", None)
    cli("report", path, "--figure", "roles", "-o", "roles.svg")
    assert name in Path("roles.svg").read_text()
    refusal = cli("report", path, "--top", 2, "-e", "c_explanation.json", "--no-evaluate", status=2)
    assert "explains another circuit" in refusal.stderr


@pytest.mark.parametrize("level", ["node", "edge"])
def test_circuits_with_no_pairs_or_by_position_are_explained(able, tmp_path, level):
    task = write_task(tmp_path / "plain", MANY_ROWS, COLUMNS[:2])
    unpaired = able(
        task=task,
        discovery__level=level,
        discovery__algorithm="eap",
        discovery__intervention="mean",
    )
    for circuit in (unpaired, able(discovery__level=level, discovery__positions="spans")):
        assert all(entry["positions"] for entry in explain(circuit, top=3).nodes.values())


def test_an_answer_is_found_in_the_prompt_whatever_its_spacing():
    words = tiny.tokenizer()
    bare, spaced, other = (words.encode(text)[0] for text in ("The", " the", " is"))
    example = Example((other, spaced, other), None, (Target((bare,), ()),))
    assert bare != spaced and mentions(example, words) == [[False, True, False]]


def test_an_unknown_node_is_refused(able):
    with pytest.raises(InputError, match=r"There is no 'A9\.9'"):
        explain(able(), nodes="A9.9")
