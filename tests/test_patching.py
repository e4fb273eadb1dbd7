"""Grids and paths, against plain hooks on the stock model."""

import csv
import itertools
from pathlib import Path

import pytest
import torch

from circuitkit import Example, Experiment, InputError, patch
from circuitkit_algos.patching.grids import check_grid, grid
from circuitkit_algos.patching.paths import Paths
from circuitkit_algos.places import Places
from circuitkit_tasks.metrics import logit_diff

import tiny
from helpers import COLUMNS, MANY_ROWS, assert_close, cli, write_task
from naive import Naive

SITES = ["stream", "attention", "mlp", "heads", "q", "k", "v"]


class Hooks(Naive):
    """One pair of prompts. `tokens` are the base prompt's that a patch is at."""

    def pose(self, example, direction):
        if direction == "denoising":
            example = Example(example.corrupted, example.clean, example.targets)
        self.example = example
        self.base = self.record(example.clean)
        source = self.record(example.corrupted)
        self.source = {key: value[example.alignment] for key, value in source.items()}

    def column(self, part, head):
        heads, size = self.shape.heads, self.shape.d_head
        fused = 3 * head + part if self.family.interleaved else part * heads + head
        index = head if len(self.family.qkv) == 3 else fused
        return slice(index * size, (index + 1) * size)

    def hook(self, key, edit):
        """`edit` is given the [position, width] value, and returns it or None."""
        kind, layer = key
        block = self.blocks[layer]
        if kind in "qkv":
            module = block.get_submodule(self.family.qkv["qkv".index(kind) % len(self.family.qkv)])
        else:
            module = {
                "stream": block,
                "heads": self.part(block, "attention_out"),
                "mlp": self.part(block, "mlp_post_norm") or self.part(block, "mlp"),
                "mlp in": self.part(block, "mlp_norm"),
                "logits": self.part(self.body, "final_norm"),
            }[kind]
        if kind in ("q", "k", "v", "mlp"):
            return module.register_forward_hook(lambda _, __, out: edit(out[0].clone())[None])
        return module.register_forward_pre_hook(lambda _, a: (edit(a[0][0].clone())[None], *a[1:]))

    def forward(self, tokens, edits):
        handles = [self.hook(key, edit) for key, edit in edits]
        logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
        for handle in handles:
            handle.remove()
        (target,) = self.example.targets
        return logits[target.right[0]] - logits[target.wrong[0]]

    def record(self, tokens, edits=()):
        kinds, found = ["stream", "heads", "mlp", "q", "k", "v", "mlp in"], {}
        keys = [*itertools.product(kinds, range(self.shape.layers)), ("logits", 0)]
        keeping = [(key, lambda value, key=key: found.setdefault(key, value)) for key in keys]
        self.forward(tokens, [*edits, *keeping])
        return found

    def taking(self, values, kind, layer, head, tokens):
        key, columns = ("heads" if kind == "attention" else kind, layer), slice(None)
        if head is not None:
            size = self.shape.d_head
            own = slice(head * size, (head + 1) * size)
            columns = own if kind == "heads" else self.column("qkv".index(kind), head)

        def edit(value):
            value[tokens, columns] = values[key][tokens, columns]
            return value

        return key, edit

    def change(self, edits):
        return self.forward(self.example.clean, edits) - self.forward(self.example.clean, [])


def places_of(examples):
    """Two stretches of each prompt, and its last token."""
    lengths = [len(example.clean) for example in examples]
    return Places(["a", "b", "end"], [[0] * (n - 3) + [1, 1, 2] for n in lengths])


def tokens_at(example, row, place, direction):
    if direction == "denoising":
        row = [row[p] for p in Example(example.corrupted, example.clean, example.targets).alignment]
    return [position for position, own in enumerate(row) if own == place]


def expected(model, examples, direction, rows, edits_of):
    hooks, places = Hooks(model), places_of(examples)
    found = torch.zeros(len(rows), 3, len(examples), dtype=torch.double)
    for index, (example, row) in enumerate(zip(examples, places.of_tokens, strict=True)):
        hooks.pose(example, direction)
        for (number, label), place in itertools.product(enumerate(rows), range(3)):
            tokens = tokens_at(example, row, place, direction)
            found[number, place, index] = hooks.change(edits_of(hooks, label, tokens))
    return found


def some_examples(unequal=True):
    return [tiny.examples(unequal)[index] for index in ((1, 2, 4, 5) if unequal else (0, 1, 2))]


@pytest.mark.parametrize(
    ("family", "direction", "sites"),
    [
        ("gpt2", "noising", SITES),
        ("llama", "denoising", SITES),
        ("gpt_neox", "noising", ["mlp", "k"]),
        ("gemma2", "noising", ["stream", "mlp", "heads", "v"]),
        ("phi3", "denoising", ["k"]),
        ("qwen3", "noising", ["k"]),
    ],
)
def test_grids_match_plain_hooks(family, direction, sites):
    model, examples = tiny.engine(family), some_examples()
    experiment = Experiment(model, examples, logit_diff)
    for site in sites:
        check_grid(experiment, site)
        labels, found = grid(experiment, site, direction, places_of(examples))

        def edits(hooks, label, tokens, site=site):
            return [hooks.taking(hooks.source, site, label.layer, label.head, tokens)]

        assert_close(found, expected(model, examples, direction, labels, edits))


@pytest.mark.parametrize("arrangement", ["padded", "plain"])
def test_grids_are_the_same_on_a_model_that_cannot_be_packed(arrangement):
    other, examples = tiny.wrap(tiny.stock("llama")), some_examples()
    other.arrange(arrangement)
    for site in ("stream", "heads", "k"):
        found, wanted = (
            grid(Experiment(model, examples, logit_diff), site, "noising", places_of(examples))[1]
            for model in (other, tiny.engine("llama"))
        )
        assert_close(found, wanted)


@pytest.mark.parametrize("direction", ["noising", "denoising"])
def test_a_patched_pattern_mixes_the_base_values_by_the_sources_attention(direction):
    model, examples = tiny.engine("llama"), some_examples(unequal=False)
    labels, found = grid(
        Experiment(model, examples, logit_diff), "pattern", direction, places_of(examples)
    )

    def edits(hooks, label, tokens):
        other = hooks.model(torch.tensor([hooks.example.corrupted]), output_attentions=True)
        pattern = other.attentions[label.layer][0, label.head].double()
        values = hooks.base["v", label.layer][:, hooks.column(2, label.head)]
        mixed = {("heads", label.layer): (pattern @ values).repeat(1, model.shape.heads)}
        return [hooks.taking(mixed, "heads", label.layer, label.head, tokens)]

    assert_close(found, expected(model, examples, direction, labels, edits))


@pytest.mark.parametrize(
    ("family", "direction", "through_mlps"),
    [
        ("gpt2", "noising", False),
        ("gpt2", "noising", True),
        ("gemma2", "denoising", True),
        ("gpt_neox", "noising", False),
    ],
)
def test_paths_match_freezing_every_other_node(family, direction, through_mlps):
    model, examples = tiny.engine(family), some_examples()
    experiment = Experiment(model, examples, logit_diff)
    paths = Paths(model, "2.1q, A2.3<k>, 1.0.v, MLP 1, logits", through_mlps)
    receivers = [("q", 2, 1), ("k", 2, 3), ("v", 1, 0), ("mlp in", 1, None), ("logits", 0, None)]
    sets = {
        "A0.2": [("heads", 0, 2)],
        "MLP 0": [("mlp", 0, None)],
        "A1.1": [("heads", 1, 1)],
        "input A1.3": [("stream", 0, None), ("heads", 1, 3)],
    }
    senders = torch.stack([experiment.graph.find(names) for names in sets])

    def edits(hooks, sending, tokens):
        kinds = ["heads"] if through_mlps else ["heads", "mlp"]
        held = [
            hooks.taking(hooks.base, kind, layer, None, slice(None))
            for kind, layer in itertools.product(kinds, range(model.shape.layers))
        ]
        sent = [hooks.taking(hooks.source, *sender, tokens) for sender in sending]
        read = hooks.record(hooks.example.clean, held + sent)
        return [hooks.taking(read, *receiver, slice(None)) for receiver in receivers]

    assert_close(
        paths.patched(experiment, senders, direction, places_of(examples)),
        expected(model, examples, direction, list(sets.values()), edits),
    )


def test_the_command_writes_labelled_tables_and_a_vector_figure(able_folder, tmp_path):
    flags = "-m", able_folder, "-t", write_task(tmp_path, MANY_ROWS), "-n", 12
    output = cli(
        "patch",
        *flags,
        "--site",
        "stream,heads",
        "--direction",
        "both",
        "-o",
        "p.csv",
        "-o",
        "p.svg",
    ).stdout
    assert "stream, denoising" in output
    with Path("p.csv").open() as file:
        cells = list(csv.DictReader(file))
    assert {(cell["site"], cell["direction"]) for cell in cells} == set(
        itertools.product(["stream", "heads"], ["noising", "denoising"])
    )
    assert all(float(cell["low"]) <= float(cell["high"]) for cell in cells)
    figure = Path("p.svg").read_text()
    assert "share of the gap" in figure and "<image" not in figure
    assert (
        "holds something else" in cli("patch", *flags, "-o", tmp_path / "rows.csv", status=2).stderr
    )
    cli("patch", *flags, "--receivers", "logits", "-o", "p.csv")
    cli("patch", *flags, "--receivers", "logits")
    cli("patch", *flags, "--receivers", "2.0q", "--senders", "A0.*", "--together")
    assert "A0.0 + A0.1" in Path("results/patching_2.csv").read_text()


def test_patching_the_whole_first_stream_closes_the_whole_gap(able_folder, tmp_path):
    rows = [row for row in MANY_ROWS if "Papua" not in row[0] + row[2]]
    task = write_task(tmp_path, rows)
    found = patch(able_folder, task, "stream", direction="both", positions="none")
    for direction, end in (("noising", "corrupted"), ("denoising", "clean")):
        table = found["stream", direction]
        cell = table.at("stream 0")
        assert [cell.low, cell.value, cell.high] == pytest.approx([1, 1, 1], abs=1e-4)
        assert float(table.metric[0, 0]) == pytest.approx(found.performance[end], abs=1e-3)


def test_a_task_with_no_pairs_is_ablated(able_folder, tmp_path):
    task = write_task(tmp_path, MANY_ROWS, COLUMNS[:2])
    table = patch(able_folder, task, "mlp", num_examples=8)["mlp"]
    assert table.unit == "fall in logit_diff" and table.effect.any()
    with pytest.raises(InputError, match="Denoising needs corrupted"):
        patch(able_folder, task, direction="denoising")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": "resid"}, "choose from: stream"),
        ({"senders": "A0.0"}, "Senders need receivers"),
        ({"receivers": "A9.0<q>"}, "no receiver"),
        ({"receivers": "A0.0", "senders": "A2.0"}, "None of the senders comes before"),
    ],
)
def test_bad_requests_name_their_cause(able_folder, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        patch(able_folder, write_task(tmp_path, MANY_ROWS), num_examples=4, **settings)
