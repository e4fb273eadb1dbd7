"""`steer`, and generating with its vector."""

import json
from pathlib import Path

import pytest
import torch

from circuitkit import InputError, Pipeline, generate
from circuitkit_algos.steering.vector import SteeringVector

import tiny
from applying import TOKENS, discovered, short_passages  # noqa: F401
from helpers import MANY_ROWS, ROOT, assert_close, cli, write_task

ITALY, SPAIN = (
    [row[0] for row in MANY_ROWS if row[0].endswith(f"{land} is")] for land in ("Italy", "Spain")
)


def head_outputs(stock, text, layer):
    seen = []
    projection = stock.model.layers[layer].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        stock(torch.tensor([tiny.tokenizer().encode("<s>" + text)]))
    return seen[0].detach()


@pytest.mark.parametrize("tokens", ["last", "all"])
def test_the_vector_and_the_steered_model_are_those_of_plain_hooks(tokens, monkeypatch):
    monkeypatch.setattr("circuitkit_algos.steering.texts.MOST_HELD_OUT", 1)
    monkeypatch.setattr("random.Random.sample", lambda _, items, count: list(items)[:count])
    stock = tiny.stock("llama")
    pipeline = discovered(stock).steer(ITALY, SPAIN, heads="A1.2", tokens=tokens, coefficient=3)

    def mean(texts):
        outputs = [head_outputs(stock, text, 1) for text in texts[1:]]
        return torch.stack([o[-1] if tokens == "last" else o[1:].mean(0) for o in outputs]).mean(0)

    push = (mean(SPAIN) - mean(ITALY)) * (torch.arange(24) // 6 == 2)
    vector = SteeringVector.load("pipeline_output/steering.pt")
    assert list(vector.pushes) == [3]
    assert_close(vector.pushes[3], push)
    steered, projection = pipeline.pruned_model, stock.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, inputs: inputs[0] + 3 * push):
        expected = stock(TOKENS).logits[:, -1]
        prompt = torch.tensor([tiny.tokenizer().encode("<s>" + ITALY[0])])
        written = stock.generate(prompt, max_new_tokens=5)[0, prompt.shape[1] :].tolist()
    assert_close(steered(TOKENS).logits[:, -1], expected)
    keys = {"model": stock, "tokenizer": tiny.tokenizer(), "max_new_tokens": 5}
    assert generate(ITALY[0], steering=pipeline.written[0], **keys).changed.tokens == written


def test_the_command_flips_an_answer_and_its_vector_generates(able_folder):
    task = write_task(Path("task"), MANY_ROWS)
    cli("discover", "-m", able_folder, "-t", task, "-s", "0", "-o", "c.pt")
    Path("source.csv").write_text("\n".join(["Text", *ITALY]), encoding="utf-8-sig")
    Path("target.txt").write_text(" \r\n\r\n".join(SPAIN), encoding="utf-8-sig")
    command = "steer", "-cs", "c.pt", "-se", "source.csv", "-te", "target.txt", "--output", "out"
    output = cli(*command, "--analyze", "--strengths", "0,1", "--metric", "logprob").stdout
    assert "Random heads × 1" in output and "logprob" in output
    none, full = json.loads(Path("out/steering.json").read_text())["curves"]["circuit"]
    assert none == pytest.approx(dict.fromkeys(none, 0), abs=1e-4)
    assert full["flipped"] == 1 and full["effect"] > 0.5
    found = generate(ITALY[0], steering="out/steering.pt", max_new_tokens=1)
    assert (found.plain.text, found.changed.text) == (" Rome", " Madrid")
    unpushed = cli("generate", "-p", ITALY[0], "--steering", "out/steering.pt", "--coefficient", 0)
    assert unpushed.stdout.count("\n  ' Rome") == 2
    cli(*command, "--top", "2")
    assert len(SteeringVector.load("out/steering_2.pt").heads) == 2
    with pytest.raises(InputError, match="other weights"):
        keys = {"model": tiny.stock("llama"), "tokenizer": tiny.tokenizer()}
        generate(ITALY[0], steering="out/steering.pt", **keys)


def test_a_push_at_random_heads_is_as_long_as_the_circuits():
    def length(guide):
        pipeline = discovered(tiny.stock("gpt2")).steer(ITALY, SPAIN, top=3, guide=guide)
        vector = SteeringVector.load(pipeline.written[0])
        blocks = pipeline.model.transformer.h
        written = [
            push @ blocks[site // 2].attn.c_proj.weight for site, push in vector.pushes.items()
        ]
        return set(vector.heads), float(torch.cat(written).detach().norm())

    (own, wanted), (drawn, found) = length("circuit"), length("random")
    assert own != drawn and len(drawn) == 3 and found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": None}, "give target"),
        ({"target": ITALY}, "the same texts"),
        ({"target": SPAIN[:3] * 2}, "3 different texts"),
        ({"target": "task/rows.csv"}, "no column 'text'"),
        ({"heads": "MLP 1"}, "not a head"),
        ({"threshold": 1e6}, "none reaches"),
    ],
)
def test_what_cannot_be_steered_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        discovered(tiny.stock("llama")).steer(**{"source": ITALY, "target": SPAIN} | keys)


def test_a_pipelines_page_shows_what_was_applied(able_folder):
    steer = {"type": "steer", "source_texts": ITALY, "target_texts": SPAIN, "prompt": "<b>Tom"}
    task = str(write_task(Path("task"), MANY_ROWS))
    Pipeline.run({"model": str(able_folder), "task": task, "applications": [steer]})
    page = Path("pipeline_output/faithfulness_report.html").read_text()
    assert "<h2>Steer</h2>" in page and "Loss on general text" in page and "<b>Tom" not in page


def test_a_stored_vector_of_format_1_opens():
    vector = SteeringVector.load(ROOT / "tests/stored/steering_v1.pt")
    assert (vector.heads, vector.coefficient) == (["A1.2"], 3)
    assert vector.pushes[3].nonzero()[:, 0].tolist() == list(range(12, 18))
