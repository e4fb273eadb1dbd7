import csv
import shutil
from pathlib import Path

import attrs
import pytest
import torch

from circuitkit import (
    Experiment,
    InputError,
    Monitor,
    Readout,
    Shape,
    discover_circuit,
    evaluate_circuit,
    load_circuit,
)
from circuitkit_algos.transfer import load_alignment, transfer
from circuitkit_algos.transfer.controls import depth_weights
from circuitkit_algos.transfer.likeness import Responses, likeness
from circuitkit_algos.transfer.paper import restoration_loss
from circuitkit_algos.transfer.ridge import RidgeRecipe
from circuitkit_algos.transfer.score_map import Correction

import tiny
from helpers import MANY_ROWS, ROOT, assert_close, cli, write_task
from naive import paths_of

SETTINGS = """gold in_distribution near_distribution zero_shot scrambled_s permuted_W random
heuristic_depth_mean likeness_only no_source shared_mask""".split()
QUICK = {"num_examples": 8, "precision": "float32", "steps": 20, "methods": "nap-ig-inputs"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory, able_folder):
    """A source of another family and size than the target, and three tasks that both do."""
    folder = tmp_path_factory.mktemp("transfer")
    tiny.trained("gpt2", MANY_ROWS, num_hidden_layers=2, num_attention_heads=3).save_pretrained(
        folder / "small"
    )
    tiny.tokenizer().save_pretrained(folder / "small")
    tasks = [
        write_task(folder / name, MANY_ROWS[first::3], name=name)
        for first, name in enumerate(("one", "two", "three"))
    ]
    return folder / "small", able_folder, tasks


@pytest.fixture(scope="module")
def study(pair, tmp_path_factory):
    return transfer(*pair, tmp_path_factory.mktemp("study"), near="one:two", **QUICK)


def source_circuit(pair, task, **discovery):
    return discover_circuit(
        {
            "model": {"name": str(pair[0]), "precision": "float32"},
            "discovery": {
                "algorithm": "eap-ig",
                "task": str(task),
                "data_params": {"num_examples": 8},
                **discovery,
            },
        }
    )


def test_the_table_has_every_setting_and_learning_beats_its_controls(study):
    with study.written[0].open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["task", "method", "setting", "cpr", "cmd"]
    assert [row["setting"] for row in rows if row["task"] == "one"] == SETTINGS
    assert "near_distribution" not in [row["setting"] for row in rows if row["task"] == "three"]
    mean = {
        name: torch.tensor([float(row["cpr"]) for row in rows if row["setting"] == name]).mean()
        for name in SETTINGS
    }
    assert min(mean["in_distribution"], mean["zero_shot"]) > max(mean["random"], mean["permuted_W"])


def test_zero_shot_is_what_an_alignment_that_never_saw_the_task_gives(pair, study):
    source, target, (*others, new) = pair
    transfer(source, target, others, "without", **QUICK)
    circuit = source_circuit(pair, new)
    hidden = Path(target).rename(f"{target}-away")  # applying must not need the target
    try:
        cli(
            "apply-alignment",
            "without/alignment_nap-ig-inputs.pt",
            circuit.artifact_path,
            "-o",
            "c.pt",
        )
    finally:
        hidden.rename(target)
    predicted = load_circuit("c.pt")
    assert predicted.values.min() == 0 and predicted.kept[0] == "input"
    seen = attrs.evolve(predicted.provenance, row_keys=study.alignments["nap-ig-inputs"].row_keys)
    report = evaluate_circuit(
        attrs.evolve(predicted, provenance=seen),
        pillars="curve",
        num_examples=8,
        precision="float32",
    )
    (row,) = (r for r in study.table if (r.task, r.setting) == ("three", "zero_shot"))
    assert report.held_out and (report.cpr, report.cmd) == pytest.approx((row.cpr, row.cmd))
    with pytest.raises(InputError, match="edited circuit cannot"):
        evaluate_circuit(predicted, pillars="stability")


def test_the_command_runs_the_papers_recipe_and_a_rerun_reuses_circuits(pair):
    source, target, tasks = pair
    command = [
        *("transfer", "--source", source, "--target", target, "-n", 8, "-o", "out"),
        *("--tasks", ",".join(map(str, tasks[:2])), "--recipe", "paper", "--evaluate-on", "one"),
        *("--precision", "float32", "--set", "epochs=1"),
    ]
    assert "Reusing" not in cli(*command).output
    table = Path("out/table.csv").read_text()
    assert {tuple(line.split(",")[:2]) for line in table.splitlines()[1:]} == {
        ("one", method) for method in ("nap", "nap-ig-inputs", "nap-ig-activations")
    }
    assert cli(*command).output.count("Reusing") == 6 + 4
    assert Path("out/table.csv").read_text() == table


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_papers_loss_matches_plain_hooks_and_reaches_every_head(family):
    model, examples = tiny.engine(family), tiny.examples(unequal=False)
    graph = Experiment(model, examples, Readout.right).graph
    mask = torch.rand(graph.size - 1, generator=torch.Generator().manual_seed(0)).requires_grad_()
    batch = Experiment(model, examples, Readout.right, everywhere=True).batch(range(len(examples)))
    loss = restoration_loss(batch, mask)

    stock, gates, clean = tiny.stock(family), mask.view(graph.shape.layers, -1), {}

    def restore(key, value, gate):
        if key not in clean:
            return clean.setdefault(key, value)
        return value + gate.repeat_interleave(value.shape[-1] // len(gate)) * (clean[key] - value)

    for block, gate in zip(
        stock.base_model.get_submodule(paths_of(stock).blocks), gates, strict=True
    ):
        block.get_submodule(paths_of(stock).attention_out).register_forward_pre_hook(
            lambda module, inputs, gate=gate: restore(module, inputs[0], gate[:-1])
        )
        block.get_submodule(
            paths_of(stock).mlp_post_norm or paths_of(stock).mlp
        ).register_forward_hook(
            lambda module, _, output, gate=gate: restore(module, output, gate[-1:])
        )
    expected = 0
    for example in examples:
        clean.clear()
        p, q = (
            stock(torch.tensor([tokens])).logits.log_softmax(-1)
            for tokens in (example.clean, example.corrupted)
        )
        expected += torch.nn.functional.kl_div(q, p, reduction="sum", log_target=True) / len(
            examples
        )
    assert_close(loss, expected)
    (gradient,) = torch.autograd.grad(loss, mask)
    assert_close(gradient, torch.autograd.grad(expected, mask)[0])
    assert gradient.all()


def test_a_correction_fits_its_tasks_and_leaves_unlike_ones_alone():
    draws = torch.Generator().manual_seed(0)
    inputs, wanted = torch.randn(5, 90, generator=draws), torch.randn(4, 6, generator=draws)
    correction = Correction.fitted(inputs[:4], wanted, torch.ones(90), 0.5)
    assert_close(torch.stack([correction(task) for task in inputs[:4]]), wanted, 2e-3)
    assert not correction(inputs[4]).any()
    near = correction(3 * (inputs[0] + 0.2 * inputs[4]))
    assert_close(near, 3 * wanted[0], 0.1)


@pytest.mark.parametrize(("merits", "least_cosine"), [((0, 1, 2), 0.0), ((0, -1, 2), 0.75)])
def test_the_reach_is_the_best_that_harms_no_left_out_task(merits, least_cosine):
    gains = dict(zip((0.75, 0.5, 0.0), merits, strict=True))

    class Recipe(RidgeRecipe):
        def __init__(self): ...

        def _gains(self, scores, least):
            return [gains.get(least, 0), min(0.5, gains[0.5] if least < 0.75 else 0)]

        def _map(self, scores, least):
            return least

    assert Recipe().fit({"a": None, "b": None}) == least_cosine


def test_likeness_finds_each_head_again_after_the_heads_are_reordered():
    order, changed = torch.tensor([2, 0, 3, 1]), tiny.stock("gpt2")
    for block in changed.transformer.h:
        qkv, out = block.attn.c_attn, block.attn.c_proj
        for weight in (qkv.weight, qkv.bias):
            weight.data = weight.data.unflatten(-1, (3, 4, -1))[..., order, :].flatten(-3)
        out.weight.data = out.weight.data.unflatten(0, (4, -1))[order].flatten(0, 1)
    passages = [line.strip() for line in tiny.CORPUS.splitlines()]
    source, target = (Responses.on(m, passages) for m in (tiny.engine("gpt2"), tiny.wrap(changed)))
    best = likeness(source, target, torch.device("cpu")).max(0)
    assert best.indices.tolist() == [4 * layer + head for layer in range(3) for head in order]
    assert_close(best.values, torch.full((12,), 6.0))  # every canonical correlation is 1


def test_responses_are_placed_by_character_so_that_tokenizers_may_differ():
    words = tiny.tokenizer()
    words.add_tokens(["The capital"])
    passages = ["The capital of Spain", "Tom met"]
    plain, merged = (
        Responses.on(tiny.wrap(tiny.stock("gpt2"), words=w), passages) for w in (None, words)
    )
    assert plain.places.keys() - merged.places.keys() == {(0, 3)}
    assert_close(merged.outputs[merged.places[1, 7]], plain.outputs[plain.places[1, 7]])


def test_the_depth_heuristic_shares_each_node_among_its_kind_at_its_depth():
    weights = depth_weights(Shape(3, 1, 8, 8, 8, False), Shape(4, 2, 8, 4, 8, False))
    assert_close(weights.sum(1), torch.ones(6))
    # The middle layer falls halfway between layers 1 and 2.
    assert weights[2].tolist() == [0, 0, 0, 0.25, 0.25, 0, 0.25, 0.25, 0, 0, 0, 0]
    assert weights[3].tolist() == [0, 0, 0, 0, 0, 0.5, 0, 0, 0.5, 0, 0, 0]


def test_an_alignment_refuses_other_circuits(pair, study, able):
    alignment = study.alignments["nap-ig-inputs"]
    with pytest.raises(InputError, match="of another model"):
        alignment.apply(able(8))
    for settings in ({"level": "edge"}, {"algorithm": "eap"}):
        with pytest.raises(InputError, match="reads node scores from 'eap-ig'"):
            alignment.apply(source_circuit(pair, pair[2][0], **settings))
    with pytest.raises(InputError, match="not by zero ablation"):
        attrs.evolve(alignment, method="eap").apply(
            source_circuit(pair, pair[2][0], algorithm="eap", intervention="zero")
        )


def test_a_stored_alignment_of_each_version_opens_whole():
    alignment = load_alignment(ROOT / "tests/stored/alignment_v1.pt")
    predicted = alignment.apply(load_circuit(ROOT / "tests/stored/alignment_source.pt"))
    assert (alignment.method, alignment.tasks) == ("eap-ig", ["one", "two", "three"])
    assert_close(predicted.values, load_circuit(ROOT / "tests/stored/alignment_result.pt").values)
    source = load_circuit(ROOT / "tests/stored/alignment_source.pt")
    found_anew = attrs.evolve(source.provenance, model_fingerprint="0" * 20)
    assert alignment.apply(attrs.evolve(source, provenance=found_anew)).scores == predicted.scores
    # Version 2 has a correction as well. This one ranks later nodes first, for this very source.
    corrected = load_alignment(ROOT / "tests/stored/alignment_v2.pt")
    assert torch.equal(corrected.weights, alignment.weights)
    values = corrected.apply(load_circuit(ROOT / "tests/stored/alignment_source.pt")).values
    assert (values[1:].diff() > 0).all()


def test_files_that_are_no_alignment_are_named(study):
    good = shutil.copy(study.written[1], "good.pt")
    stored = torch.load(good, weights_only=True)
    torch.save(stored | {"format_version": 99}, "newer.pt")
    torch.save(stored | {"weights": torch.ones(2, 2)}, "misfit.pt")
    Path("cut.pt").write_bytes(Path(good).read_bytes()[:-200])
    causes = {"newer.pt": "Upgrade", "misfit.pt": "do not fit", "cut.pt": "damaged"}
    for path, cause in (causes | {ROOT / "tests/stored/v1.pt": "holds no alignment"}).items():
        with pytest.raises(InputError, match=cause):
            load_alignment(path)
    with pytest.raises(InputError, match="holds no circuit"):
        load_circuit(good)


@pytest.mark.parametrize(
    ("tasks", "settings", "cause"),
    [
        ("", {}, "at least one task"),
        ("ioi,ioi", {}, "list each task and method once"),
        ("ioi,svaa", {}, "did you mean 'sva'"),
        ("ioi", {"methods": "nap,eap"}, "list each task and method once"),
        ("ioi", {"near": "ioi:sva"}, "near"),
        ("ioi", {"evaluate_on": "sva"}, "evaluate_on"),
        ("ioi", {"recipe": "best"}, "ridge, paper"),
        ("ioi", {"epochs": 1}, "not an option of the recipe 'ridge'"),
        ("ioi", {"epoch": 1}, "did you mean 'epochs'"),
    ],
)
def test_faults_are_found_before_a_model_loads(tasks, settings, cause):
    with pytest.raises(InputError, match=cause):
        transfer("./absent", "./absent", tasks, **settings)


def test_a_task_that_the_target_cannot_do_is_left_out(pair, tmp_path):
    source, target, tasks = pair
    backwards = [[prompt, foil, other, answer] for prompt, answer, other, foil in MANY_ROWS]
    monitor, hopeless = Monitor(quiet=True), write_task(tmp_path, backwards, name="backwards")
    result = transfer(source, target, [tasks[0], hopeless], monitor=monitor, **QUICK)
    assert {row.task for row in result.table} == {"one"}
    assert any("does not do 'backwards', so it is left out" in note for note in monitor.notes)
    before = result.written[0].read_text()
    with pytest.raises(InputError, match="none of the tasks to be judged"):
        transfer(source, target, [tasks[0], hopeless], evaluate_on="backwards", **QUICK)
    assert result.written[0].read_text() == before


def test_a_small_task_keeps_half_of_its_rows_for_judging(pair):
    source, target, tasks = pair
    transfer(source, target, tasks[:1], "out", **QUICK | {"num_examples": 128})
    assert {len(load_circuit(path).provenance.lines) for path in Path("out").glob("*/*.pt")} == {8}


def test_an_absent_target_is_found_before_the_source_is_run(pair):
    with pytest.raises(InputError, match="no model folder"):
        transfer(pair[0], "./absent", pair[2], "out")
    assert not Path("out").exists()


def test_another_transfer_into_the_same_folder_gets_names_of_its_own(pair):
    source, target, tasks = pair
    first = transfer(source, target, tasks[:1], **QUICK)
    before = [path.read_bytes() for path in first.written]
    second = transfer(source, target, tasks[:1], seed=1, **QUICK)
    assert [path.read_bytes() for path in first.written] == before
    assert second.written[0].name == "table_2.csv"
    assert str(Path(source).parent) not in second.written[-1].read_text()
