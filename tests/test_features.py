"""The feature level, against dense dictionaries spliced into the stock model with plain hooks."""

import contextlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file

from circuitkit import (
    Experiment,
    InputError,
    Point,
    discover,
    discover_circuit,
    evaluate_circuit,
    explain,
    generate,
    load_circuit,
)
from circuitkit.engine.checks import check_experiment
from circuitkit.graph.nodes import mlp_site
from circuitkit_algos.dictionaries.loading import load_dictionaries
from circuitkit_algos.levels.feature_graph import FeatureGraph
from circuitkit_algos.options import FeatureLevel
from circuitkit_tasks.metrics import logit_diff

import tiny
import tiny_dictionaries as files
from helpers import MANY_ROWS, assert_close, cli, write_task
from naive import Naive

ANY_FIT = {"least_variance_explained": -1e9}


class Spliced(Naive):
    """A stream SAE before layer 1, one of layer 1's attention, and a transcoder of MLP 1.

    Their features are dense and in float64. All nodes that they leave are kept.
    """

    NAMES = ("blocks.1.hook_resid_pre", "blocks.1.hook_attn_out", "blocks.1.mlp.hook_in")

    @classmethod
    def write(cls, folder, width):
        kinds = ("standard", "jumprelu", "skip_transcoder")
        return tuple(
            files.saelens(folder / str(seed), name, seed, width, architecture=kind)
            for seed, (name, kind) in enumerate(zip(cls.NAMES, kinds, strict=True))
        )

    def parts(self, number, read, written):
        """[position, feature + 1, d_model] What each feature writes, and then the error."""
        width = self.shape.d_model
        own = {key: value.double() for key, value in files.weights(number, width, width).items()}
        pre = (read - own["b_dec"] * (number < 2)) @ own["W_enc"] + own["b_enc"]
        features = (pre * (pre > (own["threshold"] if number == 1 else 0)))[..., None] * own[
            "W_dec"
        ]
        return torch.cat([features, (written - features.sum(1))[:, None]], 1)

    def spliced(self, tokens, edit=lambda number, parts: parts.sum(1)):
        block, seen, read = self.blocks[1], {}, {}

        def splice(number, read, written):
            seen[number] = self.parts(number, read[0], written[0])
            return edit(number, seen[number])[None]

        attention = self.part(block, "attention_post_norm") or self.part(block, "attention_out")
        mlp = self.part(block, "mlp_post_norm") or self.part(block, "mlp")
        with contextlib.ExitStack() as stack:
            for handle in (
                block.register_forward_pre_hook(lambda _, a: (splice(0, a[0], a[0]), *a[1:])),
                attention.register_forward_hook(lambda _, __, out: splice(1, out, out)),
                self.part(block, "mlp_norm").register_forward_hook(lambda *a: read.update(x=a[2])),
                mlp.register_forward_hook(lambda _, __, out: splice(2, read["x"], out)),
            ):
                stack.enter_context(handle)
            return self.model(torch.tensor([tokens])).logits[0, -1], seen

    def metric_with(self, example, edit):
        logits, (target,) = self.spliced(example.clean, edit)[0], example.targets
        return logits[target.right[0]] - logits[target.wrong[0]]

    def patched(self, example):
        return {
            n: parts[example.alignment] for n, parts in self.spliced(example.corrupted)[1].items()
        }


def at_features(family, sources, intervention="patching", **settings):
    options = FeatureLevel(dictionaries=tuple(sources))
    experiment = Experiment(
        tiny.engine(family),
        tiny.examples(),
        logit_diff,
        "feature",
        intervention,
        level_options=options,
    ).but(**settings)
    check_experiment(experiment)
    return experiment


def by_dictionary(graph, values):
    return [values[..., graph.named(f"{name}:*")] for name in Spliced.NAMES]


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_neox"])
def test_scores_match_plain_autograd(family, tmp_path):
    model = tiny.engine(family)
    experiment, naive = (
        at_features(family, Spliced.write(tmp_path, model.shape.d_model)),
        Spliced(model),
    )
    nudges, total = torch.zeros(3, files.WIDTH + 1, dtype=torch.double, requires_grad=True), 0
    for example in experiment.examples:
        clean, ablated = naive.spliced(example.clean)[1], naive.patched(example)

        def nudged(number, parts, clean=clean, ablated=ablated):
            return parts.sum(1) + ((clean[number] - ablated[number]) * nudges[number, :, None]).sum(
                1
            )

        total = total + naive.metric_with(example, nudged)
    scores = experiment.total(lambda batch: batch.attribution([Point()]))
    assert_close(
        torch.stack(by_dictionary(experiment.graph, scores)), torch.autograd.grad(total, nudges)[0]
    )
    nodes = experiment.but(level="node", level_options=None).total(
        lambda b: b.attribution([Point()])
    )
    assert_close(experiment.graph.per_node(scores)[[0, 1, 10]], nodes[[0, 1, 10]])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_neox"])
def test_masked_runs_and_their_gradients_match_dense_splicing(family, tmp_path):
    model = tiny.engine(family)
    experiment, naive = (
        at_features(family, Spliced.write(tmp_path, model.shape.d_model)),
        Spliced(model),
    )
    graph, draws = experiment.graph, torch.Generator().manual_seed(0)
    chances = torch.rand(graph.size, generator=draws)
    for mask in (chances, chances > 0.8, chances > 0.2):
        mask = mask.float().index_fill(0, torch.arange(graph.firsts[0]), 1).requires_grad_()
        wanted = []
        for example in experiment.examples:
            ablated, own = naive.patched(example), by_dictionary(graph, mask.double())

            def masked(number, parts, ablated=ablated, own=own):
                return torch.lerp(ablated[number], parts, own[number][:, None]).sum(1)

            wanted.append(naive.metric_with(example, masked))
        batch = experiment.batch(range(len(wanted)))
        assert_close(batch.measure(mask.detach()[None])[0], torch.stack(wanted))
        slopes = (
            torch.autograd.grad(x.sum(), mask)[0] for x in (batch.measure(mask[None]), sum(wanted))
        )
        assert_close(*(each[graph.firsts[0] :] for each in slopes))


def every_kind(folder):
    return {
        "sites": [
            files.saelens(
                folder / "a", "blocks.0.hook_resid_pre", normalize_activations="layer_norm"
            ),
            files.saelens(folder / "b", "blocks.0.attn.hook_z", architecture="topk", k=5),
            files.saelens(folder / "c", "blocks.1.hook_resid_mid"),
            files.sparsify(folder / "run/layers.1.mlp", transcode=True).parent,
            files.gemma_scope(folder / "gemma-scope-res/layer_2/width_16k"),
        ],
        "cross-layer": [files.tracer(folder / "clt", cross_layer=True, reads="hook_resid_mid")],
    }


@pytest.mark.parametrize("kind", ["sites", "cross-layer"])
@pytest.mark.parametrize("intervention", ["patching", "zero", "mean"])
def test_whole_and_empty_circuits_are_the_nodes_and_scores_are_the_masks_slope(
    tmp_path, kind, intervention
):
    experiment = at_features("llama", every_kind(tmp_path)[kind], intervention)
    rows, size = range(len(experiment.examples)), experiment.graph.size
    batch, nodes = (
        experiment.batch(rows),
        experiment.but(level="node", level_options=None).batch(rows),
    )
    ends = torch.tensor([[1.0], [0.0]])
    assert_close(batch.masked(ends.expand(-1, size)), nodes.masked(ends.expand(-1, 16)))
    mask = torch.ones(1, size, requires_grad=True)
    (slopes,) = torch.autograd.grad(batch.measure(mask).sum(), mask)
    assert_close(batch.attribution([Point()]), slopes[0])


def test_a_features_mean_is_that_of_its_activations(tmp_path):
    model = tiny.engine("llama")
    experiment, naive = at_features("llama", Spliced.write(tmp_path, 24), "mean"), Spliced(model)
    runs = [naive.spliced(example.clean)[1][2] for example in experiment.examples]
    mean = torch.cat(runs).mean(0)

    def averaged(number, parts):
        return parts.sum(1) + (mean[:9] - parts[:, :9]).sum(1) * (number == 2)

    mask = ~experiment.graph.find([f"{Spliced.NAMES[2]}:{index}" for index in range(9)])
    wanted = [naive.metric_with(example, averaged) for example in experiment.examples]
    assert_close(experiment.per_example(lambda b: b.measure(mask[None]))[0], torch.stack(wanted))


@pytest.fixture
def found(able, tmp_path):
    files.sparsify(tmp_path / "saes/layers.0.mlp")
    files.sparsify(tmp_path / "saes/layers.1", 1)

    def run(**overrides):
        level = {"level": "feature", "dictionaries": [str(tmp_path / "saes")], **ANY_FIT}
        return able(**{f"discovery__{key}": value for key, value in level.items()} | overrides)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"discovery__algorithm": "eap"},
        {"discovery__algorithm": "relp"},
        {"discovery__algorithm": "eap-clean-corrupted", "discovery__positions": "spans"},
        {"discovery__algorithm": "mask-search", "discovery__steps": 6, "discovery__swap_rounds": 0},
    ],
)
def test_algorithms_find_faithful_circuits_of_features(found, settings):
    circuit = found(**settings)
    assert len(circuit) < circuit.graph.size
    assert evaluate_circuit(circuit, pillars="patching").patching_score > 0.7


def test_a_circuit_is_stored_judged_explained_and_drawn(found, tmp_path, browser):
    circuit = found(output_path="c.pt")
    summary = json.loads(Path("c_scores.json").read_text())
    assert summary["scores"] == {name: score for name, score in circuit.scores.items() if score}
    assert {"layers.0.mlp:error", "A1.0"} < summary[
        "scores"
    ].keys() and "MLP 0" not in circuit.scores
    assert len(summary["scores"]) < circuit.graph.size
    report = evaluate_circuit("c.pt", pillars="all", n_stability_runs=2, variants="distractor")
    assert report.cmd < 0.5 and report.baseline_comparison["better_than_random"]
    feature = next(name for name in circuit.kept if name[-1].isdigit() and ":" in name)
    assert explain("c.pt").nodes[feature]["rows"][0]["activation"] > 0
    assert generate(MANY_ROWS[0][0], "c.pt", max_new_tokens=2).changed.tokens
    cli("report", "c.pt", "-o", "page.html")
    cli("report", "c.pt", "-o", "figure.svg")
    browser.get(Path("page.html").resolve().as_uri())
    browser.find_element("css selector", f'.box[data-name="{feature}"]').click()
    assert "excite it most" in browser.find_element("css selector", ".inspector").text
    assert browser.get_log("browser") == []

    shutil.rmtree(tmp_path / "saes/layers.1")
    files.sparsify(tmp_path / "saes/layers.1", 2)
    with pytest.raises(InputError, match="have changed since"):
        evaluate_circuit("c.pt")
    shutil.rmtree(tmp_path / "saes")
    assert load_circuit("c.pt").kept == circuit.kept


def test_a_config_finds_its_dictionaries_beside_it(able_folder, tmp_path):
    files.sparsify(tmp_path / "layers.0")
    config = {
        "model": {"name": str(able_folder)},
        "discovery": {"algorithm": "eap", "task": str(write_task(tmp_path, MANY_ROWS))}
        | {"level": "feature", "dictionaries": "layers.0", **ANY_FIT},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert "layers.0:error" in discover_circuit(tmp_path / "config.yaml").scores


def test_an_exact_dictionary_passes_and_a_random_one_is_refused(able_folder, tmp_path):
    both_signs = torch.cat([torch.eye(24), -torch.eye(24)])
    exact = {"W_enc": both_signs.T.contiguous(), "W_dec": both_signs}
    exact |= {"b_enc": torch.zeros(48), "b_dec": torch.zeros(24)}
    task, hook = write_task(tmp_path, MANY_ROWS), "blocks.1.hook_mlp_out"

    def run(folder):
        return discover(
            able_folder, task, level="feature", dictionaries=[folder], precision="float32"
        )

    circuit = run(files.saelens(tmp_path / "exact", hook, tensors=exact))
    assert abs(circuit.scores[f"{hook}:error"]) < 1e-4
    assert any("explain 100%" in note for note in circuit.provenance.notes)
    with pytest.raises(InputError, match="probably for another model or site"):
        run(files.saelens(tmp_path / "random", hook))


@pytest.mark.parametrize(
    ("hooks", "width", "message"),
    [
        (["blocks.1.hook_mlp_out"], 16, "its width there is 24, and the dictionary's is 16"),
        (["blocks.7.hook_mlp_out"], 24, "it has only 3 layers"),
        (["blocks.1.attn.hook_q"], 24, "cannot be placed at"),
        (["blocks.1.hook_resid_pre", "blocks.0.hook_resid_post"], 24, "are at the same site"),
        ([], 24, "needs `dictionaries`"),
    ],
)
def test_a_dictionary_that_does_not_fit_is_refused(able_folder, tmp_path, hooks, width, message):
    sources = [files.saelens(tmp_path / hook, hook, width=width) for hook in hooks]
    with pytest.raises(InputError, match=message):
        discover(
            able_folder, write_task(tmp_path, MANY_ROWS), level="feature", dictionaries=sources
        )


def test_pickles_and_damaged_files_are_refused(tmp_path):
    (tmp_path / "ae.pt").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="are never read"):
        load_dictionaries([tmp_path / "ae.pt"])
    weights = files.saelens(tmp_path / "sae", "blocks.0.hook_mlp_out") / "sae_weights.safetensors"
    partial = {key: value for key, value in load_file(weights).items() if key != "b_enc"}
    with pytest.raises(InputError, match="'b_enc' is missing"):
        load_dictionaries(
            [files.saelens(tmp_path / "other", "blocks.0.hook_mlp_out", tensors=partial)]
        )
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/sae_weights.safetensors").write_bytes(weights.read_bytes()[:-9])
    shutil.copy(weights.with_name("cfg.json"), tmp_path / "cut")
    with pytest.raises(InputError, match="is damaged"):
        load_dictionaries([tmp_path / "cut"])


def test_only_the_named_folder_of_a_hub_repository_is_fetched(tmp_path, monkeypatch):
    for width in ("width_16k", "width_1m"):
        files.gemma_scope(tmp_path / "repo" / "layer_1" / width)

    def download(repo, revision, allow_patterns):
        assert (repo, revision) == ("lab/gemma-scope-mlp", "v1")
        names = (p.relative_to(tmp_path / "repo").as_posix() for p in tmp_path.rglob("*.npz"))
        (name,) = filter_repo_objects(list(names), allow_patterns=allow_patterns)
        snapshot = tmp_path / "models--lab--gemma-scope-mlp/snapshots/abc"
        shutil.copytree((tmp_path / "repo" / name).parent, (snapshot / name).parent)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (found,) = load_dictionaries(["lab/gemma-scope-mlp@v1/layer_1/width_16k"])
    assert found.name == "blocks.1.hook_mlp_out"


def test_older_saelens_configs_are_read_as_saelens_reads_them(tmp_path):
    def read(name, **config):
        return load_dictionaries(
            [files.saelens(tmp_path / name, "blocks.1.hook_mlp_out", **config)]
        )

    assert read("top", activation_fn="topk", activation_fn_kwargs={"k": 3})[0].top_k == 3
    assert read("scaled", normalize_activations=True)[0].normalization == "none"
    with pytest.raises(InputError, match="abstopk"):
        read("signed", activation_fn="topk", activation_fn_kwargs={"k": 3, "signed": True})
    with pytest.raises(InputError, match="one head"):
        read("head", hook_point_head_index=2)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_transcoder_writes_the_mlp_of_the_layer_that_it_reads(tmp_path, layer):
    def read(written):
        folder = files.saelens(
            tmp_path / written,
            f"blocks.{layer}.hook_resid_pre",
            architecture="transcoder",
            hook_name_out=f"blocks.{layer}.{written}",
        )
        return load_dictionaries([folder])[0]

    assert read("hook_mlp_out").writes[0].site == mlp_site(layer)
    with pytest.raises(InputError, match="not the output of its own layer's MLP"):
        read("hook_resid_post")


def test_heads_under_one_dictionary_are_named_only_together(tmp_path):
    sites = ("blocks.1.hook_attn_out", "blocks.1.hook_resid_pre")
    options = FeatureLevel(dictionaries=tuple(files.saelens(tmp_path / s, s) for s in sites))
    graph = FeatureGraph(tiny.engine("llama").shape, "feature", options)
    assert not graph.tells_nodes_apart
    assert len(graph.named("A1.*")) == files.WIDTH + 1
    assert len(graph.named("*")) == graph.size
    with pytest.raises(InputError, match="only part of"):
        graph.named("A1.2")
