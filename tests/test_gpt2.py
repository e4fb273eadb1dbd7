"""Real models, against scores computed by other software and against float32."""

import contextlib
import csv
from collections import Counter

import pytest
import torch
import transformers

from circuitkit import (
    Circuit,
    Context,
    Pipeline,
    Provenance,
    Row,
    Shape,
    Task,
    discover_circuit,
    evaluate_circuit,
    explain,
    get_task,
    graph_at,
)
from circuitkit_algos.applying.general_text import general_text, loss, sample_passages
from circuitkit_tasks.generated.numbers import year_span
from roles import ablated

from helpers import IOI_TASK, ROOT, assert_close, real, reference

YEARS = ROOT.parent / "shared/public/greater_than_data.csv"


def discover(model, precision="bfloat16", **settings):
    discovery = {"algorithm": "eap-ig", "task": str(IOI_TASK)} | settings
    return discover_circuit(
        {"model": {"name": model, "precision": precision}, "discovery": discovery}
    )


@pytest.mark.parametrize("level, rule", [("node", "right"), ("edge", "left")])
def test_scores_match_the_reference(level, rule):
    expected = reference(f"gpt2_ioi_{level}s.csv", f"eap_ig_{rule}")
    scores = discover("gpt2", "float32", level=level, ig_rule=rule).scores
    assert scores.keys() == expected.keys()
    assert_close([scores[name] for name in expected], list(expected.values()), 1e-3)


@pytest.mark.parametrize(
    "model", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_default_precision_ranks_nodes_as_float32_does(model):
    rows = {"data_params": {"num_examples": 32}}
    default, exact = discover(model, **rows), discover(model, "float32", **rows)
    assert len(default.top_nodes(20).keys() & exact.top_nodes(20).keys()) >= 18
    if "pythia" in model:
        assert default.provenance.precision == "float32"
        assert any(note.startswith("Using float32") for note in default.provenance.notes)


def test_the_built_in_ioi_task_agrees_with_the_models_plain_logits():
    circuit = discover(
        "gpt2", "float32", algorithm="eap", task="ioi", data_params={"num_examples": 16}
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    rows, differences = list(get_task("ioi").rows(Context(tokenizer, 0))), []
    for row in (rows[line - 1] for line in circuit.provenance.lines):
        with torch.no_grad():
            logits = model(
                torch.tensor([tokenizer.encode(tokenizer.bos_token + row.prompt)])
            ).logits
        right, wrong = logits[0, -1, tokenizer.encode(row.answer + row.corrupted_answer)]
        differences.append(float(right - wrong))
    assert circuit.provenance.performance["clean"] == pytest.approx(sum(differences) / 16, abs=1e-3)
    assert circuit.provenance.performance["clean"] > 2


def test_a_chat_model_that_would_not_start_its_reply_with_the_answer_is_reported():
    circuit = discover(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        algorithm="eap",
        chat_template_mode="auto",
        data_params={"num_examples": 8},
    )
    assert "reply_prefix" in circuit.provenance.performance["problem"]


@pytest.mark.parametrize(
    "level, column, curve, cpr, cmd",
    [
        ("node", "eap_ig_right", [0, 0, 0, 0, 0, 0.163, 0.706, 1.634, 1.895, 1], 1.394, 0.164),
        (
            "edge",
            "eap_ig_left",
            [0.285, 0.644, 1.423, 1.928, 2.336, 2.453, 2.519, 2.522, 2.571, 1],
            2.138,
            0.012,
        ),
    ],
)
def test_curves_match_the_reference(level, column, curve, cpr, cmd):
    graph = graph_at(level, Shape(12, 12, 768, 64, 3072, False))
    scores = reference(f"gpt2_ioi_{level}s.csv", column)
    values = torch.tensor([scores[name] for name in graph.names()])
    origin = Provenance(model="gpt2", task=str(IOI_TASK), algorithm="reference")
    circuit = Circuit(graph=graph, values=values, mask=values > 0, provenance=origin)
    exact = {
        "num_examples": 128,
        "target_faithfulness": 0,
        "n_random_rankings": int(level == "node"),
    }
    report = evaluate_circuit(circuit, pillars="curve", precision="float32", **exact)
    assert [report.performance[key] for key in ("clean", "corrupted")] == pytest.approx(
        [2.9755, -3.0265], abs=1e-3
    )
    assert report.curve["signed"]["faithfulness"] == pytest.approx(curve, abs=0.005)
    assert (report.cpr, report.cmd) == pytest.approx((cpr, cmd), abs=0.005)
    if level == "node":
        assert report.curve["random"]["cpr"] == pytest.approx(0.25, abs=0.03)


@pytest.mark.skipif(not YEARS.exists(), reason="Hanna's data is not part of this project")
def test_greater_than_on_hannas_data_is_near_the_published_figure():
    with YEARS.open() as file:
        lines = list(csv.DictReader(file))

    def rows(context):
        return [
            year_span(context.tokenizer, r["clean"], r["corrupted"], int(r["label"])) for r in lines
        ]

    task = Task(name="years", rows=rows, metric="prob_diff")
    assert discover("gpt2", algorithm="eap", task=task).provenance.performance[
        "clean"
    ] == pytest.approx(0.8, abs=0.05)


def test_answers_with_no_leading_space_come_out_right_either_way():
    for cells, answer in [
        (("The capital of Italy is", "Rome", "The capital of France is", "Paris"), " Rome"),
        (
            (
                "It ran from the year 1342 to the year 13",
                "52",
                "It ran from the year 1301 to the year 13",
                "12",
            ),
            "52",
        ),
    ]:
        task = Task(name="t", rows=lambda _, cells=cells: [Row(*cells)])
        assert discover("gpt2", algorithm="eap", task=task).provenance.examples[0]["answer"] == [
            answer
        ]


def test_exact_patching_matches_the_reference():
    expected = reference("gpt2_ioi_nodes.csv", "exact_first_16_rows")
    scores = discover(
        "gpt2", "float32", algorithm="eap-exact", data_params={"num_examples": 16, "shuffle": False}
    ).scores
    assert_close([scores[name] for name in expected], list(expected.values()), 1e-3)


def test_pythia_in_float16_gives_right_scores():
    rows = {"algorithm": "eap", "data_params": {"num_examples": 8}}
    half, exact = (
        discover("EleutherAI/pythia-70m", dtype, **rows) for dtype in ("float16", "float32")
    )
    assert_close(half.values, exact.values, 0.05)


def test_general_text_is_varied_and_not_the_models_own_even_on_distilgpt2():
    pipeline = Pipeline("distilgpt2", "ioi").discover("eap", n_examples=8)
    model = pipeline.engine
    fitting, held_out = general_text(pipeline._job(pipeline._bench), None, 8192)
    sampled = sample_passages(model, 16, 48, 0, pipeline.monitor)
    for passages in (fitting, held_out, sampled):
        tokens = Counter(token for passage in passages for token in passage)
        assert tokens.most_common(1)[0][1] < 0.15 * tokens.total()
    assert (len(fitting), len(held_out)) == (64, 16) and not set(fitting) & set(held_out)
    assert 3.3 < loss(model, held_out) < 4.5  # as on news; on its own samples it is under 2


def test_wang_et_als_heads_typed_as_a_list_evaluate_as_plain_hooks_do():
    heads = """0.1 0.10 2.2 3.0 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.0 9.6 9.7 9.9 10.0 10.1 10.2
    10.6 10.7 10.10 11.2 11.9 11.10"""
    model = real("gpt2")
    circuit = Circuit.from_components(
        model.stock, [heads, "all MLPs"], IOI_TASK, tokenizer=model.tokenizer, precision="float32"
    )
    report = evaluate_circuit(circuit, pillars="patching", num_examples=12)
    kept = {tuple(map(int, head.split("."))) for head in heads.split()}
    rows = list(get_task(IOI_TASK).test_rows(None))

    @torch.no_grad()
    def margin(row, prompt, edit):
        with contextlib.ExitStack() as stack:
            for layer, block in enumerate(model.stock.transformer.h):
                hook = block.attn.c_proj.register_forward_pre_hook
                stack.enter_context(hook(lambda _, args, layer=layer: edit(layer, args[0])))
            logits = model.stock(
                torch.tensor([model.tokenizer.encode("<|endoftext|>" + prompt)])
            ).logits
        right, wrong = (
            model.tokenizer.encode(text)[0] for text in (row.answer, row.corrupted_answer)
        )
        return float(logits[0, -1, right] - logits[0, -1, wrong])

    effect = gap = 0
    for row in (row for row in rows if row.line in report.lines):
        other = {}

        def patch(layer, value, other=other):
            is_kept = torch.tensor([(layer, head) in kept for head in range(12)])
            return torch.where(is_kept.repeat_interleave(64), value, other[layer])

        empty = margin(row, row.corrupted_prompt, other.__setitem__)
        effect += margin(row, row.prompt, patch) - empty
        gap += margin(row, row.prompt, lambda _, value: value) - empty
    assert len(circuit) == 39 and report.patching_score == pytest.approx(effect / gap, abs=1e-4)


def test_heads_get_their_published_roles():
    published = {
        "mover": "A9.6 A9.9 A10.0",
        "negative_mover": "A10.7 A11.10",
        "inhibition": "A7.9 A8.6 A8.10",
        "induction": "A5.5 A6.9",
        "duplicate_token": "A0.1 A3.0",
        "previous_token": "A4.11",
    }
    circuit = discover("gpt2")
    found = explain(circuit, nodes="A4.11")
    for role, heads in published.items():
        assert {found.role_here(head) for head in heads.split()} == {role}
    assert len(found.with_role("mover")) <= 12 and "A4.11" not in circuit
    assert abs(found["direct_effects"]["remainder"]) < 0.01


def test_ablating_the_induction_heads_that_are_found_destroys_induction():
    _, (whole, without, *controls) = ablated("EleutherAI/pythia-70m")
    assert without < 0.1 * whole and min(controls) > 2 * without
