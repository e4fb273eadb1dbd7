"""What the tests of applications share."""

from pathlib import Path

import attrs
import pytest
import torch
import transformers

from circuitkit import Pipeline

import tiny
from helpers import MANY_ROWS, assert_close, write_task

TOKENS = torch.tensor([tiny.examples()[1].clean])
QUICK = {"text_tokens": 256}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr("circuitkit_algos.applying.general_text.PASSAGE_TOKENS", 16)


def discovered(stock, level="node", weak=None):
    """`weak(name)` marks the components that should rank lowest."""
    task = write_task(Path("task"), MANY_ROWS)
    pipeline = Pipeline(stock, task, tokenizer=tiny.tokenizer(), precision="float32")
    circuit = pipeline.discover("eap", level=level, n_examples=24).circuit
    if weak:
        values = torch.tensor([0.0 if weak(name) else 2.0 for name in circuit.graph.names()])
        circuit = attrs.evolve(circuit, values=values)
    return Pipeline.from_artifact(circuit, stock, task, tokenizer=tiny.tokenizer())


def exported(pipeline):
    pipeline.export("out")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("out", attn_implementation="eager")
    assert_close(reloaded(TOKENS).logits, pipeline.pruned_model(TOKENS).logits)
    return reloaded
