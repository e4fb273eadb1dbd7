"""Real models, against scores computed by other software and against float32."""

import pytest
import torch
import transformers

from circuitkit import Context, discover_circuit, get_task
from helpers import IOI_TASK, assert_close, reference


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
