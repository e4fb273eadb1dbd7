"""Text under a circuit or an ablation, and traces with means and patterns."""

import json
from pathlib import Path

import pytest
import torch

from circuitkit import Example, InputError, Target, generate, get_task
from circuitkit.data.sample import Draw
from circuitkit.monitor import Monitor
from circuitkit.workflow.rows import draw_rows

import tiny
from helpers import MANY_ROWS, assert_close, cli, write_task
from naive import Naive

PROMPT, OTHER = "The capital of France is", "The capital of Papua New Guinea is"


def encoded(text):
    return (0, *tiny.tokenizer().encode(text))


def greedy(logits_after, count=5):
    tokens = ()
    for _ in range(count):
        tokens += (int(logits_after(tokens).argmax()),)
    return list(tokens[: tokens.index(0)] if 0 in tokens else tokens)


def task_examples(model, task):
    return draw_rows(get_task(task), model, Draw(128), Monitor(quiet=True)).examples


@pytest.mark.parametrize("level", ["node", "neuron", "edge"])
@pytest.mark.parametrize("intervention", ["patching", "zero", "mean"])
def test_a_circuit_writes_what_whole_passes_under_its_mask_would(
    discover, tmp_path, level, intervention
):
    task, model = write_task(tmp_path), tiny.engine("llama")
    circuit = discover(task, level=level).select(0.4)
    corrupted = OTHER if intervention == "patching" else None
    found = generate(
        PROMPT, circuit, corrupted_prompt=corrupted, intervention=intervention, max_new_tokens=5
    )
    naive, graph, rows = Naive(model), circuit.graph, task_examples(model, task)

    def logits_after(tokens):
        targets = (Target((0,), ()),) * (1 + len(tokens))
        example = Example(encoded(PROMPT) + tokens, encoded(OTHER) + tokens, targets)
        ablated = naive.ablated(rows, example, intervention, graph.records_neurons)
        return naive.logits(graph, example, ablated, graph.without_dead_ends(circuit.mask))

    assert found.changed.tokens == greedy(logits_after)
    assert found.plain.tokens == greedy(lambda tokens: naive.run(encoded(PROMPT) + tokens)[0])
    assert found.changed.first_choices != found.plain.first_choices
    likeliest = float(logits_after(()).softmax(-1).max())
    assert next(iter(found.changed.first_choices.values())) == pytest.approx(likeliest, rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_components_are_zeroed_averaged_and_scaled_together(tmp_path, family):
    task, model = write_task(tmp_path), tiny.engine(family)
    found = generate(
        PROMPT,
        model=model.stock,
        tokenizer=tiny.tokenizer(),
        task=task,
        zero="0.1",
        mean="MLP 1",
        scale={"A2.0": -3},
        max_new_tokens=8,
    )
    naive, rows, size = Naive(model), task_examples(model, task), model.shape.d_head
    mean = naive.ablated(rows, rows[0], "mean", False)[4][0]

    def edit(site, value):
        value = value.clone()
        if site == 1:
            value[:, size : 2 * size] = 0
        if site == 5:
            value[:, :size] *= -3
        return mean.expand_as(value) if site == 4 else value

    assert found.changed.tokens == greedy(lambda t: naive.run(encoded(PROMPT) + t, edit)[0], 8)
    assert found.change == "MLP 1 at the mean; 0.1 at zero; A2.0 × -3"


@pytest.mark.parametrize("family", ["llama", "mamba", "bloom", "mixtral"])
def test_each_step_runs_one_token_on_the_models_own_cache(family):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 16} if family == "mixtral" else {}
    stock, lengths = tiny.stock(family, **sizes), []
    prompt = torch.tensor([encoded(PROMPT)])
    wanted = stock.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    stock.base_model.register_forward_hook(lambda _, __, out: lengths.append(out[0].shape[1]))
    found = generate(
        PROMPT, model=stock, tokenizer=tiny.tokenizer(), scale={"A0.0": 1}, max_new_tokens=6
    )
    assert found.changed.tokens == found.plain.tokens == wanted.tolist()
    assert lengths[-6:] == [prompt.shape[1], 1, 1, 1, 1, 1]


def test_sampling_is_seeded_and_shares_its_draws(tiny_folder):
    def sampled(seed):
        return generate(PROMPT, model=tiny_folder, scale={"A0.0": 1}, temperature=1, seed=seed)

    first = sampled(0)
    assert first.plain == first.changed == sampled(0).plain != sampled(1).plain


def test_the_command_shows_both_texts(able):
    path = able(discovery__positions="tokens", pruning__top=30).artifact_path
    prompt, answer, other, _ = MANY_ROWS[0]
    flags = "-p", prompt, "--corrupted-prompt", other, "-n", 3
    assert "The plain model" in cli("generate", path, *flags, "--invert", "-o", "g.json").stdout
    found = json.loads(Path("g.json").read_text())
    assert found["plain"]["text"].startswith(answer)
    assert not found["changed"]["text"].startswith(answer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Give a circuit, or a steering vector"),
        ({"mean": "A0.0"}, "needs a task"),
        ({"zero": "A7.0"}, "There is no 'A7.0'"),
        ({"zero": "A0.0", "mean": "A0.*"}, "A0.0 cannot take its mean and also"),
        ({"scale": {"A0.0": "twice"}}, "expected a number"),
    ],
)
def test_bad_requests_name_their_cause(tiny_folder, settings, message):
    with pytest.raises(InputError, match=message):
        generate(PROMPT, model=tiny_folder, **settings)


def test_a_trace_takes_means_and_shows_patterns(discover, tmp_path):
    task, model = write_task(tmp_path), tiny.engine("llama")
    circuit = discover(task).select(0.4)
    with circuit.trace(PROMPT, intervention="mean") as tracer:
        pattern = tracer.pattern(1).save()
        logits = tracer.model.output.logits.save()
    naive, example, patterns = Naive(model), Example(encoded(PROMPT), None, ()), []
    ablated = naive.ablated(task_examples(model, task), example, "mean", False)
    naive.blocks[1].self_attn.register_forward_hook(lambda _, __, out: patterns.append(out[1]))
    assert_close(logits[0, -1], naive.logits(circuit.graph, example, ablated, circuit.mask))
    assert_close(pattern, patterns[-1])
