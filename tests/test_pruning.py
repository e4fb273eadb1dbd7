"""Selection, repair and export, on tiny models of every family."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from circuitkit import InputError, Pipeline
from circuitkit_algos.applying import regression
from circuitkit_algos.applying.general_text import TEXT_TO_MEASURE, passages_from
from circuitkit_algos.export.shrink import padded_width

import tiny
from applying import QUICK, TOKENS, discovered, exported, short_passages  # noqa: F401
from helpers import MANY_ROWS, assert_close, cli, write_task
from naive import Naive

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def removed(pipeline):
    return pipeline.outcomes[0].values["removed"]


@every_family
@pytest.mark.parametrize("level", ["node", "neuron"])
def test_without_repair_the_checkpoint_is_the_model_under_zero_ablation(family, level):
    stock = tiny.stock(family)
    before = copy.deepcopy(stock.state_dict())
    pipeline = discovered(stock, level).prune(0.4, "both", repair="none", even_neurons=False)
    circuit, example = pipeline.circuit.select(0.4), tiny.examples()[1]
    assert sorted(removed(pipeline)) == sorted(circuit.pruned)
    naive = Naive(tiny.wrap(stock))
    zeros = naive.ablated([example], example, "zero", level == "neuron")
    assert_close(
        exported(pipeline)(TOKENS).logits[0, -1],
        naive.logits(circuit.graph, example, zeros, circuit.mask),
    )
    assert all(torch.equal(before[key], weight) for key, weight in stock.state_dict().items())


@every_family
def test_repair_comes_closer_than_zeroing_and_the_width_shrinks(family):
    stock = tiny.stock(family)
    zeroed, repaired = (
        discovered(stock, "neuron").prune(0.5, "mlp", repair=method, text_tokens=2048)
        for method in ("none", "least-squares")
    )
    reloaded = exported(repaired)
    assert tiny.wrap(reloaded).shape.d_mlp == 20
    assert reloaded.num_parameters() < stock.num_parameters()
    prompts = torch.tensor(passages_from(TEXT_TO_MEASURE, repaired.engine, 32))
    near, far = (
        (m(prompts).logits - stock(prompts).logits).norm() for m in (reloaded, zeroed.pruned_model)
    )
    assert near < far


def test_repair_recovers_a_head_that_another_duplicates(monkeypatch):
    monkeypatch.setattr(regression, "RIDGE", 0)
    stock = tiny.stock("llama")
    queries = stock.model.layers[1].self_attn.q_proj
    queries.weight.data[:6], queries.bias.data[:6] = (
        queries.weight.data[6:12],
        queries.bias.data[6:12],
    )
    pipeline = discovered(stock, weak=lambda name: name == "A1.0").prune(0.1, "heads", **QUICK)
    assert removed(pipeline) in (["A1.0"], ["A1.1"])
    assert pipeline.pruned_model.model.layers[1].self_attn.o_proj.weight[:, :12].any(0).sum() == 6
    assert_close(pipeline.pruned_model(TOKENS).logits, stock(TOKENS).logits, 5e-3)


@every_family
def test_whole_groups_of_heads_go_where_the_config_can_say_so(family):
    pipeline = discovered(tiny.stock(family)).prune(0.5, "heads", even_heads=True, **QUICK)
    fixed = family.startswith("gpt") or family in ("qwen2", "phi3")
    assert exported(pipeline).config.num_attention_heads == (4 if fixed else 2)
    assert ("**Only zeroed:** 6 of its heads" in Path("out/README.md").read_text()) == fixed


@every_family
@pytest.mark.parametrize("method", ["none", "least-squares"])
def test_a_block_left_empty_is_dropped(family, method):
    stock = tiny.stock(
        family, **{"scale_attn_by_inverse_layer_idx": False} if family == "gpt2" else {}
    )
    pipeline = discovered(stock, weak=lambda name: name.startswith(("A1.", "MLP 1")))
    # Without repair an attention bias stays, and so must its block.
    biased = method == "none" and family.startswith(("gpt", "llama"))
    assert (
        exported(pipeline.prune(0.34, "both", repair=method, **QUICK)).config.num_hidden_layers
        == 2 + biased
    )


@pytest.mark.parametrize(
    "weak, sparsity",
    [
        (lambda name: name.startswith("A0."), 0.34),
        (lambda name: name in ("A0.1", "A1.5", "A2.15"), 1 / 16),
        (None, 1.0),
    ],
)
def test_uneven_heads_under_grouped_queries_reload(weak, sparsity):
    stock = tiny.stock("mistral", num_attention_heads=16, num_key_value_heads=4)
    pipeline = discovered(stock, weak=weak).prune(sparsity, "heads", **QUICK)
    assert len(removed(pipeline)) == int(sparsity * 48)
    exported(pipeline)


def test_protected_layers_are_not_touched_and_the_step_gets_what_it_asked():
    stock = tiny.stock("llama")
    pipeline = discovered(stock).prune(0.25, "heads", protect_layers=[0, -1], **QUICK)
    assert len(removed(pipeline)) == 3 and all(name.startswith("A1.") for name in removed(pipeline))
    changed = {
        key
        for key, weight in pipeline.pruned_model.state_dict().items()
        if not torch.equal(weight, stock.state_dict()[key])
    }
    assert changed and all(".layers.1." in key for key in changed)
    with pytest.raises(InputError, match="layers are 0 to 2"):
        pipeline.prune(protect_layers=[3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_sources_dtype_is_written(dtype):
    discovered(tiny.stock("qwen3").to(dtype), "neuron").prune(**QUICK).export("out")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == dtype
    assert transformers.AutoTokenizer.from_pretrained("out").bos_token == "<s>"


def test_an_export_replaces_only_its_own_folder(able, able_folder, monkeypatch):
    Path("prose.txt").write_text("\ufeff" + tiny.CORPUS * 3, encoding="utf-8")
    command = ["prune", "--artifact", able().artifact_path, "--text", "prose.txt", "-o"]
    assert "prose.txt" in cli(*command, "out").stdout
    cli(*command, "out", "--sparsity", 0.5, "--scope", "heads")
    assert len(json.loads(Path("out/circuitkit.json").read_text())[0]["values"]["removed"]) == 6
    shutil.copytree(able_folder, "theirs")
    for target, message in [
        (able_folder, "would replace"),
        (".", "would replace"),
        ("results", "would replace"),
        ("theirs", "did not write"),
        ("prose.txt", "is a file"),
    ]:
        assert message in cli(*command, target, status=2).stderr

    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr("circuitkit_algos.export.huggingface.TOLERANCE", -1)
        assert "does not reload" in cli(*command, "out", status=2).stderr
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    assert not list(Path().glob(".out*"))
    Path("out/README.md").write_text("my own words")
    assert "README.md in it was added or changed" in cli(*command, "out", status=2).stderr


def test_a_second_pruning_adds_to_the_first():
    stock = tiny.stock("llama")
    stock.generation_config.temperature = 0.6
    pipeline = discovered(stock, "neuron").prune(0.5, "mlp", **QUICK).prune(0.2, "heads", **QUICK)
    assert exported(pipeline).config.intermediate_size == 20
    assert exported(pipeline.prune(0.25, "mlp", **QUICK)).config.intermediate_size == 10
    assert Path("out/model.safetensors").stat().st_mode == Path("out/config.json").stat().st_mode


def test_discovery_sees_weights_edited_between_stages():
    stock = tiny.stock("llama")
    pipeline = Pipeline(stock, write_task(Path("task")), tokenizer=tiny.tokenizer())
    assert pipeline.discover("eap").circuit.scores["MLP 1"]
    stock.model.layers[1].mlp.down_proj.weight.data.zero_()
    assert pipeline.discover("eap").circuit.scores["MLP 1"] == 0


def test_the_least_needed_inputs_are_those_that_trying_each_refit_finds():
    draws = torch.Generator().manual_seed(0)
    inputs = torch.randn(400, 12, generator=draws) @ torch.randn(12, 12, generator=draws)
    weight, errors = torch.randn(5, 12, generator=draws), torch.randn(400, 5, generator=draws)
    sums = regression.Regression(12, 5, inputs.device)
    sums.add(inputs, errors, torch.ones(400))
    fit, groups, gone = sums.fit(intercept=False), torch.arange(12).view(6, 2), []
    ridge = (fit.gram - inputs.T @ inputs / 400).diagonal()

    def cost(removed):
        kept = ~torch.isin(torch.arange(12), groups[removed])
        change = fit.change(weight, kept)
        assert not (weight + change)[:, ~kept].any()
        return (errors - inputs @ change.T).square().sum() / 400 + (change.square() @ ridge).sum()

    for _ in range(3):
        gone.append(min(set(range(6)) - set(gone), key=lambda group: cost([*gone, group])))
    assert fit.least_needed(weight, groups, 3).nonzero()[:, 0].tolist() == sorted(gone)


def test_the_refit_removes_a_duplicate_unless_the_circuit_spares_it(monkeypatch):
    monkeypatch.setattr(regression, "RIDGE", 0)

    def gone(strongest, **options):
        stock = tiny.stock("llama")
        for part in (stock.model.layers[1].mlp.gate_proj, stock.model.layers[1].mlp.up_proj):
            for weights in part.parameters():
                weights.data[8] = weights.data[7]
        pipeline = discovered(stock, "neuron", weak=lambda name: name not in strongest)
        return set(removed(pipeline.prune(0.025, "mlp", text_tokens=2048, **options)))

    twins = {"MLP 1[7]", "MLP 1[8]"}
    assert len(gone({"input"}, guide="none") & twins) == 1
    assert not gone(twins) & twins


def test_baselines_are_the_runs_under_the_other_guides():
    def effects(**options):
        pipeline = discovered(tiny.stock("llama")).prune(0.4, "heads", **QUICK, **options)
        return pipeline.outcomes[0].effects

    together, random = effects(baselines=True), effects(guide="random")
    assert len(together) == 3 * len(random)
    assert all(together[f"With a random circuit: {name}"] == own for name, own in random.items())
    assert any(together[name] != own for name, own in random.items())


@pytest.mark.parametrize(
    "needed, full, width",
    [(359, 512, 384), (1076, 1536, 1088), (10036, 14336, 10240), (490, 512, 490), (20, 40, 20)],
)
def test_a_width_is_padded_unless_that_costs_much_of_the_saving(needed, full, width):
    assert padded_width(needed, full) == width


def test_a_padded_export_is_the_same_model_and_keeps_its_sentencepiece_file():
    tiny.stock("llama", intermediate_size=128).save_pretrained("source")
    tiny.tokenizer().save_pretrained("source")
    Path("source/tokenizer.model").write_bytes(b"pieces")
    pipeline = Pipeline("source", write_task(Path("task"), MANY_ROWS), precision="float32")
    pipeline.discover("eap", level="neuron", n_examples=24).prune(0.6, "mlp", **QUICK)
    assert exported(pipeline).config.intermediate_size == 64
    assert Path("out/tokenizer.model").read_bytes() == b"pieces"
