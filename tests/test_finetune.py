"""`selective_finetune`, on tiny models."""

import pytest
import torch

from census.tiny_models import tiny_model
from circuitkit import InputError

import tiny
from applying import QUICK, discovered, exported, short_passages  # noqa: F401


def changes(pipeline):
    before, after = pipeline.model.state_dict(), pipeline.pruned_model.state_dict()
    return {name: after[name] != own for name, own in before.items() if not own.equal(after[name])}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "phi3"])
def test_it_learns_the_task_and_exports(family):
    pipeline = discovered(tiny.stock(family))
    pipeline.selective_finetune(0.5, epochs=20, learning_rate=0.02, general_weight=0)
    before, after = next(v for k, v in pipeline.outcomes[0].effects.items() if "on top" in k)
    assert before < 0.1 and after > 0.4
    exported(pipeline)


def test_only_the_weights_of_the_chosen_heads_change():
    chosen = ("A1.0", "A1.1", "A2.3")
    pipeline = discovered(tiny.stock("llama"), weak=lambda name: name not in chosen)
    found = changes(pipeline.selective_finetune(0.25, "heads", **QUICK))
    assert pipeline.outcomes[0].values["trained"] == list(chosen)

    def changed(layer, part, axis):
        marks = found.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight")
        return marks.any(axis).nonzero()[:, 0].tolist()

    assert changed(1, "q", 1) == changed(1, "o", 0) == list(range(12))
    assert changed(1, "k", 1) == changed(1, "v", 1) == list(range(6))
    assert changed(2, "q", 1) == changed(2, "o", 0) == list(range(18, 24))
    assert not found  # A2.3 shares its key and value with a head that is left alone


def test_only_the_weights_of_the_chosen_neurons_change():
    chosen = ("MLP 0[3]", "MLP 0[17]", "MLP 0[39]")
    pipeline = discovered(tiny.stock("phi3"), "neuron", weak=lambda name: name not in chosen)
    found = changes(pipeline.selective_finetune(3 / 120, "mlp", **QUICK))
    down, up = (found.pop(f"model.layers.0.mlp.{x}_proj.weight") for x in ("down", "gate_up"))
    assert down.any(0).nonzero()[:, 0].tolist() == [3, 17, 39] and not found
    assert up.any(1).nonzero()[:, 0].tolist() == [3, 17, 39, 43, 57, 79]


def test_general_text_holds_the_model_near_what_it_was():
    def drift(weight):
        pipeline = discovered(tiny.stock("llama"))
        pipeline.selective_finetune(1, epochs=10, learning_rate=0.02, general_weight=weight)
        tokens = torch.tensor([tiny.tokenizer().encode("Nothing here is about that task.")])
        wanted, found = (m(tokens).logits for m in (pipeline.model, pipeline.pruned_model))
        return (wanted.log_softmax(-1) - found.log_softmax(-1)).abs().mean()

    assert drift(10) < 0.7 * drift(0)


def test_baselines_are_reported_and_protected_layers_stay():
    pipeline = discovered(tiny.stock("llama"))
    pipeline.selective_finetune(protect_layers=[0, -1], baselines=True, epochs=1, **QUICK)
    assert all(".1." in name for name in changes(pipeline))
    assert sum("Loss on general" in name for name in pipeline.outcomes[0].effects) == 3
    with pytest.raises(InputError, match="nothing to train"):
        pipeline.selective_finetune(protect_layers=[0, 1, 2])


def test_healing_aims_at_the_fine_tuned_model():
    pipeline = discovered(tiny.stock("llama"))
    pipeline.selective_finetune(1, epochs=20, learning_rate=0.02, general_weight=0)
    pipeline.prune(0.2, "heads", repair="none").export("out")
    pipeline.heal(epochs=10, learning_rate=0.01, **QUICK)
    tuned, healed = (next(iter(pipeline.outcomes[i].effects.values()))[1] for i in (0, -1))
    assert healed > 0.7 * tuned > 1
    with pytest.raises(InputError, match="undo its fine-tuning"):
        pipeline.heal("out")


def test_what_cannot_be_trained_is_not_named_as_trained():
    pipeline = discovered(tiny_model("mixtral")).prune(0.5, "heads", repair="none")
    removed, trained = (
        set(pipeline.selective_finetune(0.25, epochs=1, **QUICK).outcomes[i].values[key])
        for i, key in ((0, "removed"), (1, "trained"))
    )
    assert len(trained) == 4 and not removed & trained and all(name[0] == "A" for name in trained)
