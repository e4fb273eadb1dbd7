"""A sample of the census that covers each way in which a model can differ from Llama."""

import functools

import attrs
import pytest
import torch
import transformers

import circuitkit
from census import survey
from census.comparison import PAIRS, TOLERANCE, Comparison
from census.tiny_models import tiny_model
from circuitkit import Algorithm, Experiment, InputError, Pipeline, Point, Row, Task, load_circuit
from circuitkit.models.anatomy import finding
from circuitkit.plugins.registry import registry
from circuitkit_algos.applying.general_text import TEXT_TO_MEASURE
from circuitkit_algos.model_check.miniature import small_config

import tiny
from helpers import ROWS, assert_close

NODES, EDGES, NEURONS, RULES = "node level", "edge level", "neuron level", "relp, gim"
ALL = {NODES, EDGES, NEURONS, RULES}
TRAPS = {
    "olmo2": ("packed", ALL),  # norms after the sublayers, and of queries and keys across heads
    "olmo": ("packed", ALL),  # norms without weights
    "phi": ("packed", ALL),  # one norm for both halves
    "cohere": ("packed", ALL),  # that too, with a logit factor and a key norm for each head
    "granite": ("packed", ALL),  # multipliers
    "stablelm": ("packed", ALL),  # it drops unknown keywords
    "opt": ("packed", ALL),  # no module for its MLP, which runs on flattened tokens
    "gemma3": ("packed", ALL),  # a text tower inside a multimodal wrapper
    "gpt_oss": ("packed", {NODES, EDGES}),  # attention sinks, and experts with biases
    "qwen2_moe": ("packed", {NODES, EDGES}),  # a window that attention is not told of
    "deepseek_v3": ("packed", {NODES, EDGES}),  # latent attention, and a shared expert
    "gemma4_text": ("packed", {NODES, NEURONS, RULES}),  # per-layer embeddings, and shared keys
    "gemma4": ("packed", {NODES}),  # experts beside its MLP, which make one node with it
    "gpt_neo": ("padded", ALL - {RULES}),  # attention of its own
    "falcon": ("packed", ALL),  # it adds to its MLP's output in place
    "qwen3_5_text": ("padded", ALL - {RULES}),  # linear attention
    "mamba2": ("padded", ALL - {RULES}),  # no MLPs
    "rwkv": ("plain", {NODES}),  # its MLP reads the token before
}


@functools.cache
def engine(kind):
    return tiny.wrap(tiny_model(kind))


def pipeline(stock):
    rows = [Row(a, answer, b, foil) for a, answer, b, foil in ROWS[:3]]
    task = Task(name="t", rows=lambda _: rows)
    return Pipeline(stock, task, tokenizer=tiny.tokenizer(), precision="float32")


@pytest.mark.parametrize("kind", TRAPS)
def test_it_agrees_with_plain_hooks(kind):
    entry = survey.survey(kind)
    assert not entry.wrong
    assert (entry.arrangement, set(entry.errors)) == TRAPS[kind]


def test_the_census_sees_a_wrong_count_of_heads(monkeypatch):
    monkeypatch.setattr("circuitkit.models.anatomy.mixers._head_count", lambda *_: 2)
    assert survey.survey("mamba2").errors[NODES] == {"the nodes' names": torch.inf}


def test_the_census_sees_wrong_values():
    model = tiny.wrap(tiny_model("mixtral"))
    mixture = model.blocks[1].feed_forward
    mixture.site = attrs.evolve(mixture.site, expert_scale=1.1)
    assert Comparison(model).nodes()["patching"] > TOLERANCE


def test_a_missed_multiplier_costs_the_edges_and_leaves_the_nodes_right(monkeypatch):
    monkeypatch.setattr(finding, "_scales", lambda _, written: [1.0] * len(written))
    entry = survey.survey("granite")
    assert not entry.wrong and "do not sum" in entry.refusals[EDGES]


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3"])
def test_every_experts_score_is_the_first_order_effect_of_patching_it(kind):
    """One router takes a softmax, and the other sigmoids with a bias and a scale."""
    comparison = Comparison(engine(kind))
    batch = Experiment(engine(kind), PAIRS, comparison.contrast).batch([0, 1])
    scores = dict(zip(batch.graph.names(), batch.attribution([Point()]).tolist(), strict=True))
    experts = [name for name in scores if name.startswith("E")]
    assert len(experts) >= 18
    assert_close([scores[name] for name in experts], list(map(comparison.node_slope, experts)))


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text"])
@pytest.mark.parametrize("intervention", ["patching", "zero", "mean-positional"])
def test_results_do_not_depend_on_the_batch(kind, intervention):
    def results(batch_size):
        setup = Experiment(
            engine(kind), tiny.examples(), Comparison.contrast, "node", intervention, batch_size
        )
        mask = (torch.arange(setup.graph.size) % 3 != 1)[None]
        scores = setup.mean(lambda batch: batch.attribution([Point(0.5), Point(0.25)]))
        return scores, setup.per_example(lambda batch: batch.measure(mask))

    for together, alone in zip(results(None), results(1), strict=True):
        assert_close(together, alone)


QUICK = {
    "acdc": {"threshold": 0.01},
    "ibcircuit": {"num_epochs": 2},
    "mattr": {"steps": 2},
    "mask-search": {"steps": 2},
}


@pytest.mark.parametrize("algorithm", registry().names(Algorithm))
def test_each_algorithm_works_on_experts_and_recurrences_or_says_why_not(algorithm):
    chain = pipeline(engine("qwen3_5_moe_text").stock)
    if algorithm in ("relp", "gim", "cdt", "peap"):
        with pytest.raises(InputError, match=r"cannot be used for .*(be packed|of experts)"):
            chain.discover(algorithm)
        return
    circuit = chain.discover(algorithm, level="node", **QUICK.get(algorithm, {})).circuit
    experts = [score for name, score in circuit.scores.items() if name.startswith("E")]
    assert len(experts) == 24 and len(set(experts)) > 1


@pytest.mark.parametrize("level", ["node", "edge"])
def test_a_circuit_of_experts_is_stored_evaluated_and_drawn(level):
    chain = pipeline(engine("nemotron_h").stock).discover("eap-ig", level=level).evaluate()
    stored = load_circuit(chain.circuit.artifact_path)
    assert stored.graph == chain.circuit.graph and stored.scores == chain.circuit.scores
    stored.plot("page.html")
    with pytest.raises(InputError, match="another model"):
        circuitkit.evaluate_circuit(
            stored,
            task=chain.task,
            model=tiny_model("mixtral"),
            tokenizer=tiny.tokenizer(),
            allow_other_weights=True,
        )


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text", "opt", "gemma3", "qwen2_moe"])
def test_an_export_computes_what_zeroing_its_nodes_does(kind):
    model = engine(kind)
    chain = pipeline(model.stock).discover("eap").prune(sparsity=0.5, repair="none").export("out")
    truth = Comparison(model).truth
    values = truth.record(PAIRS[0].clean)[1]
    zeros = {name: 0 * values[name] for name in chain.outcomes[0].values["removed"]}
    exported = type(model.stock).from_pretrained("out")
    found = exported(input_ids=torch.tensor([PAIRS[0].clean]), use_cache=False).logits[0, -1]
    assert_close(found, truth.run(PAIRS[0].clean, zeros))


@pytest.mark.parametrize("kind", ["phi", "gemma3", "gpt_neo"])
def test_an_export_has_narrower_mlps_under_the_types_own_key(kind):
    stock = engine(kind).stock
    chain = pipeline(stock).discover("eap", level="neuron")
    chain.prune(sparsity=0.5, scope="mlp", text_tokens=256).export("out")
    # Half of 96 neurons are removed, and the width is padded to 64.
    assert type(stock).from_pretrained("out").num_parameters() < stock.num_parameters() - 16_000


@pytest.mark.parametrize("kind", ["granitemoe", "mamba2"])
def test_repair_brings_a_pruned_model_nearer_to_the_original(kind):
    stock, tokens = (
        engine(kind).stock,
        torch.tensor([tiny.tokenizer().encode(TEXT_TO_MEASURE.read_text())[:120]]),
    )

    def distance(**options):
        pruned = pipeline(stock).discover("eap").prune(sparsity=0.25, **options).pruned_model
        return (pruned(tokens).logits - stock(tokens).logits).square().mean()

    assert distance(text_tokens=2048) < distance(repair="none")


def test_a_trace_of_a_padded_model_runs_under_its_circuit():
    chain = pipeline(engine("qwen3_5_text").stock).discover("eap")
    prompt, _, other, _ = ROWS[0]
    with chain.circuit.keep_top(0).trace(prompt, other) as tracer:
        empty = tracer.model.lm_head.output.save()
    with chain.circuit.select(0).trace(other, prompt) as tracer:
        whole = tracer.model.lm_head.output.save()
    assert_close(empty[0, -1], whole[0, -1])


@pytest.mark.parametrize(
    "kind, reason",
    [
        ("falcon_h1", "two parts that mix tokens"),
        ("jetmoe", "no output projection"),
        ("deepseek_v4", "reads the token ids"),
        ("hrm_text", "more than once"),
    ],
)
def test_a_model_that_has_no_such_nodes_is_refused_with_the_reason(kind, reason):
    with pytest.raises(InputError, match=reason):
        tiny.wrap(tiny_model(kind))


def test_an_encoder_is_refused():
    config = transformers.BertConfig(**tiny.SIZES, intermediate_size=40)
    with pytest.raises(InputError, match="not causal"):
        tiny.wrap(tiny.randomised(transformers.BertLMHeadModel(config)))


@pytest.mark.parametrize(
    "kind, level, reason",
    [
        ("mixtral", "neuron", "routed experts"),
        ("gemma4_text", "edge", "outside the stream"),
        ("openai-gpt", "edge", "do not sum"),
    ],
)
def test_a_level_that_cannot_be_proved_is_refused_with_the_reason(kind, level, reason):
    with pytest.raises(InputError, match=reason):
        pipeline(engine(kind).stock).discover("eap", level=level)


@pytest.mark.parametrize("kind", ["mamba2", "gpt_oss", "gemma4_text"])
def test_half_precision_weights_give_the_scores_of_their_float32_copy(kind):
    stock = tiny_model(kind)
    for weight in stock.parameters():
        weight.data = weight.data.bfloat16()
    found = pipeline(stock).discover("eap").circuit.values
    assert_close(found, pipeline(stock.float()).discover("eap").circuit.values)


@pytest.mark.parametrize("kind", ["gemma3", "llava", "qwen3_5"])
def test_a_multimodal_checkpoint_is_loaded_by_its_ordinary_name(kind):
    config = transformers.AutoConfig.for_model(kind)
    whole = transformers.AutoModelForImageTextToText.from_config(small_config(config))
    tiny.randomised(whole).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    by_name = pipeline("model").discover("eap").circuit
    assert_close(by_name.values, pipeline(whole).discover("eap").circuit.values)


def test_a_mixture_that_is_one_node_is_not_pruned_and_a_repair_needs_a_stream():
    chain = pipeline(tiny_model("gemma4")).discover("eap")
    with pytest.raises(InputError, match="repair: none"):
        chain.prune(0.5)
    assert chain.prune(0.5, "mlp", repair="none").outcomes[-1].values["removed"] == []
    assert any("mixtures of experts that are one node" in note for note in chain.monitor.notes)
