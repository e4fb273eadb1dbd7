"""Each algorithm against the independent check of its own definition, on every family."""

import csv
import itertools
from pathlib import Path

import attrs
import pytest
import torch

from circuitkit import Algorithm, Experiment, InputError, Point, evaluate_circuit
from circuitkit.plugins.registry import registry
from circuitkit.storage import cache
from circuitkit_algos import options
from circuitkit_algos.discovery import acdc, backward_rules, cdt, eap_gp, ibcircuit
from circuitkit_algos.discovery.soft_top_k import soft_top_k
from circuitkit_tasks import metrics

import tiny
from helpers import COLUMNS, MANY_ROWS, assert_close, cli, write_task
from naive_cdt import follow_head
from test_engine import EQUAL, EXAMPLES, every_family, experiment, measure, naive

both_levels = pytest.mark.parametrize("level", ["node", "edge"])


def run(name, setup, **keys):
    algorithm = registry().find(Algorithm, name)
    return algorithm.load()(setup, algorithm.options(**keys))


@every_family
@both_levels
def test_exact_matches_ablating_one_component_with_hooks(family, level):
    setup = experiment(family, level)
    scores, ones = run("eap-exact", setup), torch.ones(setup.graph.size)
    chosen = torch.linspace(0, len(ones) - 1, 5).long()
    values = [
        naive(family).metric(setup.graph, EXAMPLES, "patching", mask).mean()
        for mask in (ones, *(1 - torch.eye(len(ones))[chosen]))
    ]
    assert_close(scores[chosen], values[0] - torch.stack(values[1:]))


@every_family
def test_ig_activations_tends_to_patching_the_whole_site(family):
    setup = experiment(family, "node")
    scores, sites = run("eap-ig-activations", setup, ig_steps=24), setup.graph.nodes.site
    masks = (sites != torch.arange(-1, 7)[:, None]).float()
    full, *without = measure(setup, masks).mean(1)
    assert_close(torch.zeros(7).index_add(0, sites, scores), full - torch.stack(without), 0.02)


@every_family
@pytest.mark.parametrize(
    "name, keys",
    [
        ("eap-ig-activations", {"ig_steps": 2}),
        ("eap-clean-corrupted", {}),
        ("relp", {}),
        ("gim", {}),
        ("eap-gp", {"ig_steps": 2}),
    ],
)
def test_outgoing_edges_sum_to_the_node(family, name, keys):
    edges = experiment(family, "edge")
    assert_close(
        edges.graph.per_node(run(name, edges, **keys)),
        run(name, experiment(family, "node"), **keys),
    )


@every_family
@both_levels
def test_clean_corrupted_is_negated_by_exchanging_the_prompts(family, level):
    exchanged = [attrs.evolve(e, clean=e.corrupted, corrupted=e.clean) for e in EQUAL]
    there, back = (
        run("eap-clean-corrupted", experiment(family, level, rows)) for rows in (EQUAL, exchanged)
    )
    assert_close(there, -back)


def test_at_unequal_lengths_the_corrupted_gradient_is_that_prompts_own():
    example, model = EXAMPLES[5], naive("llama")
    delta = [
        c - a
        for c, a in zip(
            model.run(example.clean)[1], model.ablated([], example, "patching", False), strict=True
        )
    ]
    logits, sites = model.run(
        example.corrupted, lambda site, value: value if site else value.requires_grad_()
    )
    target = example.targets[0]
    (gradient,) = torch.autograd.grad(logits[target.right[0]] - logits[target.wrong[0]], sites[2])
    found = experiment("llama", "node", [example]).batch([0]).attribution([Point(corrupted=True)])
    assert_close(found[5], (delta[2] * gradient[example.alignment]).sum())


@every_family
@both_levels
def test_graddrop_leaves_the_last_mlp_its_mean_magnitude(family, level):
    setup = experiment(family, level)
    singly = torch.stack([run("eap", setup.but(examples=[example])) for example in EXAMPLES])
    scores = run("atp-gd", setup)
    assert_close(scores[-1], singly[:, -1].abs().mean())
    assert scores.min() >= 0 and not torch.allclose(scores, singly.abs().mean(0), atol=1e-3)


@every_family
def test_graddrop_matches_detaching_each_block_with_hooks(family):
    example, model = EXAMPLES[0], naive(family)
    delta = model.run(example.clean)[1][2] - model.ablated([], example, "patching", False)[2]
    target, expected = example.targets[0], 0
    for layer in (1, 2):

        def edit(site, value, layer=layer):
            return value.detach().requires_grad_() if (site - 1) // 2 in (-1, layer) else value

        logits, sites = model.run(example.clean, edit)
        (gradient,) = torch.autograd.grad(
            logits[target.right[0]] - logits[target.wrong[0]], sites[2]
        )
        expected += (delta * gradient).sum().abs() / 2
    assert_close(run("atp-gd", experiment(family, "node", [example]))[5], expected)


@every_family
def test_gradpath_takes_equal_steps_towards_the_corrupted_logits_and_tends_to_eap(family):
    setup = experiment(family, "node", everywhere=True)
    batch = setup.batch([1])
    points = [batch.embedded(), *eap_gp.path(batch, options.GradPath(step_size=0.01))]
    assert_close([(a - b).norm() for a, b in itertools.pairwise(points)], [0.01] * 5, 1e-3)
    outputs = [batch.edited(eap_gp.starting_from(point).edit) for point in points]
    distances = [
        float((setup.model.unembedding(o) - setup.model.unembedding(batch.corrupted.output)).norm())
        for o in outputs
    ]
    assert distances == sorted(distances, reverse=True)
    assert_close(run("eap-gp", setup, step_size=1e-6), run("eap", setup), 1e-3)


def without_biases(family):
    stock = tiny.stock(family, **{"final_logit_softcapping": None} if "gemma" in family else {})
    for name, weight in stock.named_parameters():
        if name.endswith(("bias", "wpe.weight")):
            weight.data.zero_()
    return tiny.wrap(stock)


@every_family
def test_relp_conserves_the_logit_difference(family):
    setup = Experiment(without_biases(family), EXAMPLES, metrics.logit_diff, intervention="zero")
    whole = measure(setup, torch.ones(1, setup.graph.size)).mean()
    assert_close(run("relp", setup, attention_rule=True)[0], whole, 1e-3)
    assert abs(run("relp", setup)[0] - whole) > 1e-3
    edges = setup.but(level="edge")
    scores = dict(
        zip(edges.graph.names(), run("relp", edges, attention_rule=True).tolist(), strict=True)
    )
    assert not any(score for name, score in scores.items() if name.endswith(("<q>", "<k>")))


@every_family
def test_gim_rescales_the_last_layers_edges_as_it_says(family):
    setup = experiment(family, "edge")
    names = setup.graph.names()
    plain = setup.mean(
        lambda batch: batch.attribution([Point(overrides=backward_rules._Linearised())])
    )
    neutral, tempered = run("gim", setup, temperature=1), run("gim", setup)
    for ending, factor in (("<q>", 0.25), ("<k>", 0.25), ("<v>", 0.5), ("logits", 1)):
        chosen = [
            i
            for i, name in enumerate(names)
            if name.endswith(ending) and ("->A2." in name or ending == "logits")
        ]
        assert_close(neutral[chosen], factor * plain[chosen])
        assert torch.allclose(tempered[chosen], neutral[chosen], atol=1e-5) == (factor > 0.25)


@every_family
@pytest.mark.parametrize("level", ["node", "neuron", "coordinate", "edge"])
def test_peap_sums_over_positions_to_eap(family, level):
    setup = experiment(family, level)
    result = run("peap", setup)
    assert_close(result.tables[0].values.sum(1), run("eap", setup))
    assert_close(result.values, run("eap", setup))


def test_peap_between_positions_matches_recomputing_a_head():
    example, model = EQUAL[1], naive("gpt2")
    attention, outputs = model.blocks[1].attn, []
    hook = attention.c_attn.register_forward_hook(
        lambda _, __, out: outputs.append(out[0].detach())
    )
    logits, sites = model.run(
        example.clean, lambda site, value: value if site else value.requires_grad_()
    )
    model.run(example.corrupted)
    hook.remove()
    target = example.targets[0]
    (gradient,) = torch.autograd.grad(logits[target.right[0]] - logits[target.wrong[0]], sites[3])
    (q, k, v), (q2, k2, v2) = (out.unflatten(1, (3, 4, 6))[:, :, 2].unbind(1) for out in outputs)
    source, at = 6, 7

    def head(query, key, value):
        scores, values = k[: at + 1] @ q[at], v[: at + 1].clone()
        scores[source], values[source] = query[at] @ key[source], value[source]
        return (scores * attention.scaling).softmax(0) @ values @ gradient[at, 12:18]

    table = run("peap", experiment("gpt2", "node", [example])).tables[1]
    column = table.columns.index(f"position {source} → position {at}")
    found = [table.values[table.rows.index(f"A1.2<{part}>"), column] for part in "qkv"]
    assert_close(
        found, [head(q, k, v) - head(*parts) for parts in ((q2, k, v), (q, k2, v), (q, k, v2))]
    )


@every_family
def test_ifr_shares_sum_to_one_and_are_taken_from_the_logits_back(family):
    setup = experiment(family, "edge")
    result = run("eap-ifr", setup)
    assert result.values.min() >= 0
    assert_close(
        setup.graph.matrix(result.values).sum(1), torch.ones(len(setup.graph.destinations))
    )
    first = result.priority > result.priority.max() - 30
    is_useful = setup.graph.at_fed_nodes(setup.graph.reaching_logits(first))
    assert is_useful[setup.graph.matrix(first).any(1)].all()


def test_ifr_scores_a_node_by_how_its_share_differs_on_the_control():
    model, example = naive("llama"), EQUAL[0]

    def shares(tokens):
        _, sites = model.run(tokens)
        parts = torch.cat([model.head_outputs(model.blocks[0], sites[1]), sites[0][None]])
        stream = parts.sum(0) + model.blocks[0].self_attn.o_proj.bias
        near = (stream.abs().sum(1) - (stream - parts).abs().sum(2)).clamp_min(0)
        return (near / near.sum(0))[:-1]

    found = run("eap-ifr", experiment("llama", "node", [example])).values
    assert_close(found[1:5], (shares(example.clean) - shares(example.corrupted)).abs().sum(1))


def test_ifr_matches_its_formula():
    model, example = naive("llama"), EQUAL[0]
    _, sites = model.run(example.clean)
    sources = torch.cat([sites[0][None], model.head_outputs(model.blocks[0], sites[1])])
    stream = sources.sum(0) + model.blocks[0].self_attn.o_proj.bias
    near = (stream.abs().sum(1) - (stream - sources).abs().sum(2)).clamp_min(0)
    setup = experiment("llama", "edge", [example])
    assert_close(
        setup.graph.matrix(run("eap-ifr", setup).values)[12, :5], (near / near.sum(0)).mean(1)
    )


@every_family
@both_levels
def test_acdc_ends_on_its_own_divergence_however_much_it_speculates(family, level):
    setup = experiment(family, level, EQUAL)
    (whole,) = acdc.Distance(setup, "kl_div")(torch.zeros(1, setup.graph.size))
    threshold = whole / (100 if level == "edge" else 8)
    scores = run("acdc", setup, threshold=threshold).values
    assert_close(run("acdc", setup, threshold=threshold, speculation=1).values, scores, 1e-3)
    kept = scores >= 1
    (fresh,) = acdc.Distance(setup, "kl_div")(kept[None])
    assert 0 < kept.sum() < len(kept) and fresh <= threshold * int((~kept).sum())
    assert (
        f"keeps {int(kept.sum())} {level}s, with a divergence of {fresh:.3g}"
        in setup.monitor.notes[0]
    )
    assert run("acdc", setup, threshold=1e9).values.max() < 1


def test_acdc_scores_a_sweep_by_the_smallest_threshold_that_removes():
    setup = experiment("llama", "edge", EQUAL)
    low, high = (run("acdc", setup, threshold=t).values >= 1 for t in (0.001, 0.01))
    assert torch.equal(
        run("acdc", setup, tao_bases=(1,), tao_exps=(-2, -3)).values.long(),
        low.long() + (low & high),
    )


def test_the_information_cost_is_a_gaussian_divergence():
    gate, value, mean, spread = torch.tensor([-2.0, 0.3, 5]), torch.tensor([1.0, -4, 0.5]), 0.7, 1.9
    normal, passed = torch.distributions.Normal, gate.sigmoid()
    expected = torch.distributions.kl_divergence(
        normal(passed * value + (1 - passed) * mean, (1 - passed) * spread), normal(mean, spread)
    )
    assert_close(ibcircuit.information(gate, (value - mean) / spread), expected)


@every_family
def test_ibcircuit_closes_the_gate_of_a_head_that_writes_nothing(family):
    model = tiny.wrap(tiny.stock(family))
    model.blocks[2].w_o.source[:, : model.shape.d_head] = 0
    model = tiny.wrap(model.stock)  # which packs the edited weights
    scores = run(
        "ibcircuit",
        Experiment(model, EXAMPLES, metrics.logit_diff),
        num_epochs=40,
        learning_rate=0.3,
        beta=0.01,
    )
    assert scores.argmin() == 11


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_cdt_matches_carrying_both_parts_by_the_published_rules(family):
    example = EQUAL[1]
    batch = experiment(family, "node", [example], everywhere=True).batch([0])
    effects, relevances = cdt.decompose(batch, site=1, nodes=slice(2, 3))
    expected_effect, expected_relevances = follow_head(naive(family), example, head=2)
    assert_close(effects[0], expected_effect, 1e-3)
    assert_close(relevances[0], expected_relevances, 1e-3)


@pytest.mark.parametrize("name", [algorithm.name for algorithm in registry().all(Algorithm)])
def test_each_runs_from_a_config_and_without_pairs_if_it_says_it_can(able, tmp_path, name):
    algorithm = registry().find(Algorithm, name)
    quick = {
        f"discovery__{key}": 5
        for key in ("num_epochs", "steps")
        if key in attrs.fields_dict(algorithm.options)
    }
    for level in algorithm.levels or ("node", "neuron", "edge"):
        if (name, level) != ("eap-exact", "neuron"):
            assert able(8, discovery__algorithm=name, discovery__level=level, **quick).pruned
    task = write_task(tmp_path / "clean", MANY_ROWS, COLUMNS[:2])
    if algorithm.needs_pairs:
        with pytest.raises(InputError, match="needs corrupted prompts"):
            able(8, task, discovery__algorithm=name)
    else:
        intervention = "mean" if algorithm.ablates else "patching"
        assert able(
            8, task, discovery__algorithm=name, discovery__intervention=intervention, **quick
        ).pruned


@pytest.mark.parametrize(
    "name", ["eap-exact", "acdc", "eap-ig", "ibcircuit", "mattr", "mask-search"]
)
def test_an_interrupted_run_resumes_to_the_same_scores(able, monkeypatch, name):
    settings = {
        "discovery__algorithm": name,
        "discovery__level": "node" if name == "ibcircuit" else "edge",
        "discovery__num_epochs": 6,
        "discovery__steps": 6,
        "discovery__pairs_per_step": 2,
        "discovery__swap_rounds": 0,
        "discovery__batch_size": 3,
    }
    expected, saves, save = able(8, **settings), itertools.count(), cache.PartialFile._write

    def save_then_stop(self, state):
        save(self, state)
        if next(saves) == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "SECONDS_BETWEEN", 0)
        patch.setattr(cache.PartialFile, "_write", save_then_stop)
        able(8, **settings)
    resumed = able(8, **settings | {"discovery__batch_size": 2})
    assert any("Resumed" in note for note in resumed.provenance.notes)
    assert_close(resumed.values, expected.values)
    assert not list(Path("results").glob("*.partial"))


def test_compare_makes_one_table_and_keeps_finished_cells(able_folder, tmp_path):
    command = [
        "compare",
        "-m",
        able_folder,
        "-t",
        write_task(tmp_path, MANY_ROWS, name="=1+1"),
        "-n",
        24,
        "-o",
        "out",
    ]
    assert "has no 'edge'" in cli(*command, "-a", "eap,cdt", "-l", "edge", status=2).stderr
    cli(*command, "-a", "eap-ig")
    assert cli(*command, "-a", "eap-ig,random").stderr.count("kept from before") == 1
    with Path("out/table.csv").open() as file:
        found, chance = csv.DictReader(file)
    assert float(found["cpr"]) > float(chance["cpr"]) and float(found["peak_gb"]) > 0
    assert found["task"] == "'=1+1"


def test_soft_top_k_keeps_its_budget_and_has_the_published_gradient():
    draws = torch.Generator().manual_seed(0)
    scores, pull = (
        torch.randn(50, generator=draws).requires_grad_(),
        torch.randn(50, generator=draws),
    )
    masks = soft_top_k(scores, torch.tensor([7.5, 30]), 0.5)
    assert_close(masks.sum(1), [7.5, 30])
    slopes = masks[0].detach() * (1 - masks[0].detach())
    expected = slopes / 0.5 * (pull - slopes @ pull / slopes.sum())
    assert_close(torch.autograd.grad(masks[0] @ pull, scores)[0], expected)


def test_learned_rankings_beat_their_baselines_on_their_own_objective(able):
    def judged(name, **keys):
        settings = {f"discovery__{key}": value for key, value in keys.items()}
        return evaluate_circuit(
            able(48, discovery__algorithm=name, discovery__level="edge", **settings),
            pillars="curve",
        )

    start = judged("eap-ig")
    assert judged("mattr", steps=200).cpr > start.curve["random"]["cpr"] + 0.3
    assert judged("mask-search", steps=40, objective="performance").cpr > start.cpr
    assert judged("mask-search", steps=40, aim="curve").cmd < start.cmd
