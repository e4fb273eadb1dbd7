"""What a GPU runs in bfloat16 between the large products, run here on the CPU."""

import random as draws

import pytest
import torch

from circuitkit import Example, Target
from circuitkit.models.kernels.attention import Attention
from circuitkit_algos.discovery.eap import eap_ig
from circuitkit_algos.options import Integration

import tiny
from helpers import assert_close
from test_engine import every_family, every_level, experiment, measure, random

PATH = Integration(ig_steps=2, ig_rule="spread")


def long_rows():
    """Each fills an attention tile, so that the causal kernel runs."""
    tokens = draws.Random(0)
    return [
        Example(
            *((0, 5, *tokens.sample(range(6, 400), length)) for _ in range(2)),
            (Target((7,), (8,)),),
        )
        for length in (40, 37, 33)
    ]


def check_bfloat16(family, level, device):
    wide = tiny.wrap(tiny.stock(family, hidden_size=32).bfloat16())
    narrow = tiny.wrap(tiny.stock(family, hidden_size=32).to(device, torch.bfloat16))
    narrow.set_precision(torch.bfloat16)
    assert narrow.inner_dtype == narrow.unembedding.projection.ready.dtype == torch.bfloat16
    for rows in (tiny.examples(), long_rows()):
        exact = experiment(family, level).but(model=wide, examples=rows)
        masks, rounded = (random(3, exact.graph.size) < 0.6).float(), exact.but(model=narrow)
        scores = eap_ig(exact, PATH)
        assert 0 < (eap_ig(rounded, PATH) - scores).norm() < 0.15 * scores.norm()
        assert_close(measure(rounded, masks), measure(exact, masks), 0.1)
        with narrow.exact():
            assert_close(eap_ig(rounded.but(), PATH), scores, 1e-3)
    assert narrow.inner_dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2", "phi3"])
@every_level
def test_bfloat16_is_near_float32(family, level, monkeypatch):
    for module in ("model", "kernels.products"):
        monkeypatch.setattr(
            f"circuitkit.models.{module}.narrows", lambda dtype, _: dtype == torch.bfloat16
        )
    check_bfloat16(family, level, "cpu")


@every_family
@pytest.mark.parametrize("rows", [tiny.examples(), long_rows()], ids=["short", "long"])
def test_a_gpus_attention_is_exact_in_float32(family, rows, monkeypatch):
    setup = experiment(family, "node").but(examples=rows)
    expected, fused = eap_ig(setup, PATH), Attention._fused

    def as_on_a_gpu(self, *parts):
        return fused(self, *parts) if self.softcap else self._on_gpu(*parts)

    monkeypatch.setattr(Attention, "_fused", as_on_a_gpu)
    monkeypatch.setattr("circuitkit.models.kernels.attention._takes_flash", lambda *_: True)
    assert_close(eap_ig(setup.but(), PATH), expected)
