"""The engine against the naive implementation, finite differences and the stock model."""

import functools
import gc

import attrs
import pytest
import torch

from circuitkit import Experiment, Point, discover_circuit
from circuitkit_algos.discovery.eap import eap, eap_ig
from circuitkit_algos.levels import edge_masks
from circuitkit_algos.options import Integration
from circuitkit_tasks import metrics

import tiny
from helpers import assert_close
from naive import Naive, group_sizes

LEVELS = ["node", "neuron", "coordinate", "edge"]
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
every_level = pytest.mark.parametrize("level", LEVELS)
EXAMPLES, EQUAL = tiny.examples(), tiny.examples(unequal=False)


@functools.cache
def naive(family):
    return Naive(tiny.engine(family))


def experiment(family, level, examples=EXAMPLES, **settings):
    if level == "coordinate":
        level, settings = "neuron", settings | {"level_options": {"mlp_hook": "mlp_out"}}
    return Experiment(tiny.engine(family), examples, metrics.logit_diff, level, **settings)


def measure(setup, masks):
    return setup.per_example(lambda batch: batch.measure(masks))


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


@every_family
@every_level
def test_full_circuit_gives_clean_logits_and_empty_one_corrupted(family, level):
    setup = experiment(family, level)
    (batch,) = setup.batches()
    stock, ones = setup.model.stock, torch.ones(1, setup.graph.size)
    for mask, corrupted in ((ones, False), (0 * ones, True)):
        expected = [
            stock(torch.tensor([e.tokens(corrupted)])).logits[0, -1] for e in batch.examples
        ]
        # A mask that needs gradients takes no shortcut.
        for variant in (mask, mask.clone().requires_grad_()):
            assert_close(batch.readout(batch.masked(variant)).logits()[0], torch.stack(expected))


@every_family
@every_level
def test_eap_ig_matches_naive_hooks(family, level):
    setup, options = experiment(family, level), Integration(ig_steps=2)
    expected = naive(family).scores(setup.graph, EXAMPLES, alphas=[0.25, 0.75])
    assert_close(eap_ig(setup, options), expected)


@every_family
@every_level
def test_eap_matches_finite_differences(family, level):
    setup = experiment(family, level)
    scores, ones = eap(setup, None), torch.ones(setup.graph.size)
    direction = scores.sign().double() * random(setup.graph.size) / setup.graph.size**0.5
    up, down = (
        naive(family).metric(setup.graph, EXAMPLES, "patching", ones + step * direction)
        for step in (5e-3, -5e-3)
    )
    assert_close(scores.double() @ direction, (up - down).mean() / 1e-2, 2e-3)


@every_family
@every_level
def test_soft_masks_and_their_gradients_match_naive_hooks(family, level):
    setup = experiment(family, level)
    batch = setup.batch(range(len(EXAMPLES)))
    masks = random(2, len(EXAMPLES), setup.graph.size).requires_grad_()
    found = batch.measure(masks)[1]
    expected = naive(family).metric(setup.graph, EXAMPLES, "patching", masks[1])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sum(), masks)[0] for x in (found, expected)))


@every_family
@every_level
def test_shortcuts_under_hard_masks_change_nothing(family, level):
    setup = experiment(family, level)
    size, groups = setup.graph.size, group_sizes(setup.graph)
    masks = [(random(size) < density).float() for density in (0.1, 0.3, 0.9)]
    for group in range(len(groups)):  # restarts at each layer, and skips each site
        masks.append(torch.cat([torch.full((n,), float(i != group)) for i, n in enumerate(groups)]))
    masks += [1 - torch.eye(size)[index] for index in (size // 7, size // 2, size - 1)]
    late = (torch.arange(size) < size // 2) | (random(size) < 0.1)
    masks = torch.stack(
        [
            late.float(),
            late.float() * random(size).gt(0.5).logical_or(torch.arange(size) < size // 2),
            *masks,
        ]
    )
    expected = measure(setup, masks.clone().requires_grad_())
    assert_close(measure(setup, masks), expected)
    for part in (slice(2), slice(-2, None)):
        assert_close(measure(setup, masks[part]), expected[part])
    assert_close(torch.cat([measure(setup, mask[None]) for mask in masks]), expected)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize("intervention", ["zero", "mean", "mean-positional"])
@every_level
def test_ablations_that_need_no_pairs_match_naive_hooks(family, intervention, level):
    examples = [attrs.evolve(example, corrupted=None) for example in EQUAL]
    setup = experiment(family, level, examples, intervention=intervention, batch_size=3)
    mask = ((random(setup.graph.size) < 0.7) | (setup.graph.node_of == 0)).float()
    assert_close(eap(setup, None), naive(family).scores(setup.graph, examples, intervention))
    assert_close(
        measure(setup, mask[None])[0],
        naive(family).metric(setup.graph, examples, intervention, mask),
    )


@pytest.mark.parametrize("rule, alphas", [("left", [0, 0.5]), ("right", [0.5, 1])])
@pytest.mark.parametrize("examples", [EXAMPLES, EQUAL], ids=["unequal", "equal"])
def test_integration_rules(rule, alphas, examples):
    setup = experiment("gpt2", "edge", examples)
    expected = naive("gpt2").scores(setup.graph, examples, alphas=alphas)
    assert_close(eap_ig(setup, Integration(ig_steps=2, ig_rule=rule)), expected)


@every_family
def test_scores_leaving_input_sum_to_the_whole_effect(family):
    setup = experiment(family, "edge", EQUAL)
    full, empty = measure(setup, torch.tensor([[1.0], [0.0]]).expand(2, setup.graph.size))
    scores = eap_ig(setup, Integration(ig_steps=40))
    assert (
        abs(setup.graph.per_node(scores)[0] - (full - empty).mean())
        < 0.02 * (full - empty).abs().mean()
    )


@every_family
@pytest.mark.parametrize("level", ["coordinate", "edge"])
def test_finer_scores_sum_to_node_scores(family, level):
    fine, options = experiment(family, level), Integration(ig_steps=2)
    assert_close(
        fine.graph.per_node(eap_ig(fine, options)), eap_ig(experiment(family, "node"), options)
    )


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@every_level
def test_batch_size_changes_no_score(level, batch_size):
    whole, parts = experiment("qwen2", level), experiment("qwen2", level, batch_size=batch_size)
    assert max(len(batch.examples) for batch in parts.batches()) == batch_size
    assert_close(eap(parts, None), eap(whole, None))


def test_edge_work_split_into_slices_gives_the_same(monkeypatch):
    setup = experiment("llama", "edge")
    mask = random(1, setup.graph.size)
    expected = eap(setup, None), measure(setup, mask)
    monkeypatch.setattr(edge_masks, "CACHED_FLOATS", 1000)
    assert_close(eap(setup, None), expected[0])
    assert_close(measure(setup, mask), expected[1])


def test_a_shared_start_is_run_once_and_gets_no_gradient_pass():
    (batch,) = experiment("gpt2", "node", EQUAL).batches()
    keys, _ = batch.plan.past[0]
    assert keys.shape[1] == 6  # a four-token header, and two more tokens in one row
    assert len(batch.plan.packing.tokens) == 4 + 3 + 5 + 1


def live_tensor_bytes():
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_memory_is_flat_with_the_garbage_collector_off(level):
    setup = experiment("llama", level)
    mask = random(1, setup.graph.size)

    def work(rounds):
        for _ in range(rounds):
            eap(setup, None)
            measure(setup, mask)

    work(1)
    gc.collect()
    gc.disable()
    try:
        before = live_tensor_bytes()
        work(20)
        assert live_tensor_bytes() <= before
    finally:
        gc.enable()


def test_the_users_model_is_untouched_even_by_an_error_in_mid_pass():
    stock = tiny.stock("gpt2").to(torch.bfloat16).train()

    def state():
        modules = [
            (type(m), sorted(vars(m)), m.training, len(m._forward_hooks)) for m in stock.modules()
        ]
        weights = [
            (p.dtype, p.requires_grad, p.grad, float(p.detach().sum())) for p in stock.parameters()
        ]
        return modules, weights, stock.config.to_dict(), stock.config._attn_implementation

    before = state()
    setup = Experiment(tiny.wrap(stock), EXAMPLES, metrics.logit_diff, "edge")
    expected = eap(setup, None)
    with pytest.raises(ZeroDivisionError):
        setup.batch([0]).edited(lambda site, value: value if site < 3 else 1 / 0)
    assert state() == before
    assert torch.equal(eap(setup, None), expected)


def test_gradients_work_under_no_grad():
    setup = experiment("llama", "node")
    with torch.no_grad():
        found = setup.batch([0, 1]).attribution([Point(0.5)])
    assert_close(found, setup.batch([0, 1]).attribution([Point(0.5)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("level", ["node", "edge"])
def test_half_precision_keeps_even_tiny_gradients(dtype, level):
    model = tiny.wrap(tiny.stock("llama"))
    setup = Experiment(model, EXAMPLES, lambda readout: 1e-9 * metrics.logit_diff(readout), level)
    expected = eap(setup, None)
    model.set_precision(dtype)
    found = eap(setup, None)
    assert not torch.equal(found, expected)
    assert_close(found, expected, 0.1)


def test_a_compiled_model_under_autocast_gives_the_same_and_survives():
    stock = tiny.stock("llama")
    config = {
        "model": {"name": "tiny", "precision": "float32"},
        "discovery": {"algorithm": "eap", "task": "ioi", "data_params": {"num_examples": 4}},
    }
    expected = discover_circuit(config, model=stock, tokenizer=tiny.tokenizer())
    stock.config.return_dict = False
    with torch.autocast("cpu"), torch.inference_mode():
        found = discover_circuit(config, model=torch.compile(stock), tokenizer=tiny.tokenizer())
    assert found.scores == expected.scores and list(stock._modules) == ["model", "lm_head"]
