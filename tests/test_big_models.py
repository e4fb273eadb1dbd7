"""Short memory, spread weights, and graphs of millions of edges."""

import gc
import itertools
import json
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from circuitkit import (
    Experiment,
    InputError,
    Model,
    Pipeline,
    Point,
    discover_circuit,
    evaluate_circuit,
)
from circuitkit.engine import budget
from circuitkit.models.kernels import memory
from circuitkit.models.kernels.products import Projection, _FrozenProduct, product
from circuitkit.models.walk import Recording
from circuitkit_algos.discovery.backward_rules import relp
from circuitkit_algos.discovery.eap import eap_ig
from circuitkit_algos.options import Integration, Relp
from circuitkit_tasks import metrics

import tiny
from helpers import MANY_ROWS, assert_close, cli, write_task
from test_engine import EXAMPLES, every_family, every_level, experiment, random


def mask_gradient(setup):
    masks = random(2, setup.graph.size).requires_grad_()
    return setup.total(lambda batch: torch.autograd.grad(batch.measure(masks).sum(), masks)[0])


@every_family
@every_level
def test_recomputing_changes_no_gradient(family, level, monkeypatch):
    setup, two = experiment(family, level), Integration(ig_steps=2)

    def results():
        inner = setup.total(lambda batch: batch.attribution([Point(0.5, site=2)]))
        return eap_ig(setup, two), inner, relp(setup, Relp()), mask_gradient(setup)

    plain = results()
    monkeypatch.setattr(setup.model.memory_pressure, "recompute", True)
    for found, expected in zip(results(), plain, strict=True):
        assert_close(found, expected, 1e-5)


def test_recomputing_keeps_less_for_the_backward_pass():
    model = tiny.wrap(tiny.stock("llama", intermediate_size=96, num_hidden_layers=8))

    def kept():
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            Experiment(model, EXAMPLES, metrics.logit_diff).batch(range(8)).differentiable(Point())
        return sum(sizes.values())

    plain, model.memory_pressure.recompute = kept(), True
    assert kept() < plain / 2


def test_the_budget_follows_the_free_memory(monkeypatch):
    def chosen(tokens):
        setup = experiment("llama", "edge")
        free = 2 * tokens * 4 * setup.graph.shape.layers * setup.graph.floats_per_token()
        monkeypatch.setattr(budget, "free_bytes", lambda device: free)
        return setup.budget.tokens, setup.budget.recompute

    assert [chosen(n) for n in (10**6, 20, 2)] == [(512, False), (20, False), (2, True)]


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert memory.free_bytes(torch.device("cpu")) > 0
    limit.write_text("1000\n")
    assert memory.free_bytes(torch.device("cpu")) == 0


def run_out(monkeypatch, when):
    """Make a pass ask for more memory than there is, `when(tokens, plan)`."""
    run = Model.run

    def limited(self, walk, plan, copies=1, *rest):
        if not plan.fills_past and when(copies * len(plan.packing.tokens), plan):
            torch.empty(2**50, dtype=torch.uint8)
        return run(self, walk, plan, copies, *rest)

    monkeypatch.setattr(Model, "run", limited)


@pytest.mark.parametrize("name", ["eap-ig", "eap-exact", "peap", "mask-search", "acdc", "cdt"])
def test_running_out_of_memory_halves_the_passes_and_changes_no_result(able, monkeypatch, name):
    settings = {
        "discovery__algorithm": name,
        "discovery__steps": 3,
        "discovery__pairs_per_step": 1,
        "discovery__swap_rounds": 0,
    }
    expected = able(12, **settings)
    curve = evaluate_circuit(expected, pillars="curve", num_examples=12)
    run_out(monkeypatch, lambda tokens, plan: tokens > 30)
    found = able(12, **settings)
    assert_close(found.values, expected.values)
    assert any("made smaller" in note for note in found.provenance.notes)
    again = evaluate_circuit(expected, pillars="curve", num_examples=12)
    assert again.cpr == pytest.approx(curve.cpr, abs=1e-4)


def test_when_one_row_is_too_much_it_recomputes_and_then_says_so(able, monkeypatch):
    expected = able(4)
    with monkeypatch.context() as patch:
        run_out(patch, lambda tokens, plan: torch.is_grad_enabled() and not plan.recompute)
        found = able(4)
    assert_close(found.values, expected.values)
    assert any("recomputed" in note for note in found.provenance.notes)
    run_out(monkeypatch, lambda tokens, plan: torch.is_grad_enabled())
    with pytest.raises(InputError, match=r"too little memory for 1 row"):
        able(4)


@pytest.mark.parametrize(
    "place", [(Projection, "project"), (Recording, "visit"), (_FrozenProduct, "backward")]
)
def test_memory_can_run_out_in_the_model_in_the_walk_or_on_the_way_back(place, monkeypatch):
    setup = experiment("llama", "edge").but(model=tiny.wrap(tiny.stock("llama")))
    expected, calls, original = (
        eap_ig(setup, Integration()),
        itertools.count(),
        getattr(*place),
    )

    def failing(*args):
        if next(calls) == 5:
            raise torch.OutOfMemoryError
        return original(*args)

    monkeypatch.setattr(*place, failing)
    assert_close(eap_ig(setup, Integration()), expected, 1e-5)
    assert setup.model.memory_pressure.halvings == 1


def test_a_later_job_does_not_inherit_small_passes(able_folder, tmp_path, monkeypatch):
    pipeline = Pipeline(able_folder, write_task(tmp_path, MANY_ROWS))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="too little memory"):
        run_out(patch, lambda tokens, plan: torch.is_grad_enabled())
        pipeline.discover(n_examples=2)
    assert pipeline.engine.memory_pressure == memory.MemoryPressure()


@pytest.mark.parametrize("places", [{"": "gpu"}, {}, "everywhere", {"": 99}])
def test_a_bad_device_map_is_named(able, places):
    with pytest.raises(InputError, match="device_map"):
        able(model__device_map=places)


@pytest.mark.parametrize(("family", "body"), [("gpt2", "transformer.h"), ("llama", "model.layers")])
def test_a_model_with_offloaded_weights_gives_the_same_circuit(family, body, tmp_path):
    tiny.stock(family).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    places = {name: "cpu" for name, _ in tiny.stock(family).named_modules() if name.count(".") == 1}
    del places[body]
    places |= {f"{body}.0": "cpu", f"{body}.1": "disk", f"{body}.2": "disk", "lm_head": "cpu"}
    discovery = {"algorithm": "eap-ig", "task": write_task(tmp_path, MANY_ROWS), "level": "edge"}
    config = {"model": {"name": "model", "precision": "float32"}, "discovery": discovery}
    whole = discover_circuit(config)
    spread = discover_circuit(config, {"model.device_map": places})
    assert_close(spread.values, whole.values, 1e-6)
    assert spread.provenance.model_fingerprint == whole.provenance.model_fingerprint

    stock = transformers.AutoModelForCausalLM.from_pretrained("model", device_map=places)
    before = stock(torch.tensor([[1, 2, 3]])).logits
    pipeline = Pipeline(stock, discovery["task"], precision="float32").discover(level="edge")
    assert_close(pipeline.circuit.values, whole.values, 1e-6)
    assert any(weight.is_meta for weight in stock.parameters())
    assert torch.equal(stock(torch.tensor([[1, 2, 3]])).logits, before)
    with pytest.raises(InputError, match="only on one device"):
        pipeline.prune()
    cli("evaluate", "-a", whole.artifact_path, "--device-map", "auto", "--pillars", "patching")


@pytest.mark.parametrize("place", ["cuda:1", "cpu"])
def test_a_product_with_a_weight_elsewhere_comes_back_to_its_input(place):
    # Fake tensors need no GPU, and refuse an operation across devices as real ones do.
    with torch._subclasses.FakeTensorMode():
        inputs, bias = torch.empty(1, 5, 4, device="cuda:0"), torch.empty(3, device="cuda:0")
        outputs = product(inputs, torch.empty(3, 4, device=place, dtype=torch.bfloat16), bias)
    assert (outputs.device, outputs.dtype, outputs.shape) == (
        inputs.device,
        torch.float32,
        (1, 5, 3),
    )


class HostReads(TorchFunctionMode):
    """Notes the calls that would make a CPU wait for a GPU."""

    NAMES = """item tolist cpu numpy nonzero bincount unique masked_select equal tensor as_tensor
    __bool__ __int__ __float__ __index__""".split()

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else (index,)
        if name in self.NAMES or any(getattr(p, "dtype", None) == torch.bool for p in parts):
            self.seen.append(name)
        return function(*args, **kwargs or {})


def watch_passes(monkeypatch, watcher):
    run = Model.run

    def watched(*args):
        with watcher():
            return run(*args)

    monkeypatch.setattr(Model, "run", watched)


def every_kind_of_pass(setup):
    eap_ig(setup, Integration(ig_steps=1))
    mask_gradient(setup)
    for kept in (0.1, 0.99):
        setup.per_example(lambda b, kept=kept: b.measure(random(2, setup.graph.size) < kept))


@every_family
@every_level
def test_no_pass_reads_a_value_on_the_host(family, level, monkeypatch):
    setup, reads = experiment(family, level), HostReads()
    watch_passes(monkeypatch, lambda: reads)
    every_kind_of_pass(setup)
    assert reads.seen == []
    setup.batch([0]).edited(lambda site, value: value if site else value / value.max().item())
    assert reads.seen == ["item"]


def test_an_8b_models_edges_need_no_object_each(tmp_path):
    """Llama-3-8B's layers and heads, and so its graph, on narrow weights."""
    sizes = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    stock = tiny.stock("llama", hidden_size=64, **sizes)
    discovery = {"algorithm": "eap", "task": write_task(tmp_path), "level": "edge"}
    config = {"model": {"name": "deep", "precision": "float32"}, "discovery": discovery}
    small = {"discovery.data_params.num_examples": 2, "output_path": "deep.pt"}
    discover_circuit(
        config, small, model=tiny.stock("llama"), tokenizer=tiny.tokenizer()
    )  # imports
    tracemalloc.start()
    try:
        circuit = discover_circuit(config, small, model=stock, tokenizer=tiny.tokenizer())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert circuit.graph.size == 1_592_881
    assert peak < 24 * circuit.graph.size  # what one Python float takes
    written = json.loads(Path("deep_scores.json").read_text())
    assert written["scores"] is None and Path("deep_scores.json").stat().st_size < 2**20
    assert {name: written["strongest"][name] for name in circuit.top(3)} == circuit.top(3)


def test_an_unused_model_is_freed_before_the_next_is_loaded(monkeypatch):
    monkeypatch.setattr("circuitkit.models.kernels.memory.WORTH_COLLECTING", 0)
    gc.disable()
    try:
        first = weakref.ref(tiny.wrap(tiny.stock("llama")).twin)
        tiny.wrap(tiny.stock("llama"))
    finally:
        gc.enable()
    assert first() is None
