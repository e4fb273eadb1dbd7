"""The model's choice among a strategy's candidates, and pairs that are exported or shared."""

import csv
import json
from pathlib import Path

import attrs
import pytest
import torch
import yaml

from circuitkit import (
    Corruption,
    InputError,
    Monitor,
    Row,
    Task,
    Workbench,
    get_task,
    load_circuit,
    register,
    strategy,
)
from circuitkit.config.sections import ModelConfig
from circuitkit_algos.shared_pairs import with_shared_pairs
from circuitkit_cli.commands.compare import _shared_task

from helpers import COLUMNS, MANY_ROWS, case, cli, write_task


@pytest.fixture(scope="module")
def gpt2():
    return Workbench(ModelConfig(name="gpt2", precision="float32"), Monitor(quiet=True))


def lead(bench, prompt, answer, foil):
    """By the stock model, at the first token of each."""
    encode = bench.model.tokenizer.encode
    with torch.no_grad():
        logits = bench.model.stock(torch.tensor([encode(f"<|endoftext|>{prompt}")])).logits[0, -1]
    return float(logits[encode(answer)[0]] - logits[encode(foil)[0]])


@pytest.mark.parametrize("name", ["entity_swap", "token_swap"])
def test_plain_facts_get_counterfactuals_or_are_named(gpt2, name):
    gpt2.monitor.notes.clear()
    sample, performance = gpt2.check_data(case("plain-facts", corruption={"strategy": name}), 16)
    assert len(sample.rows) >= 9 and not performance.problem
    for row in sample.rows:
        assert lead(gpt2, row.prompt, row.answer, row.corrupted_answer) > 0
        assert lead(gpt2, row.corrupted_prompt, row.answer, row.corrupted_answer) < 0
        assert row.corrupted_answer[1].isupper() == row.answer[1].isupper()
    assert not any(
        "spider" in row.prompt and "Paris" in row.corrupted_answer for row in sample.rows
    )
    notes = " ".join(gpt2.monitor.notes)
    assert "were chosen among several" in notes and "left out" in notes
    assert len(sample.unchosen) > len(sample.rows) and performance.flip_rate < 1


def test_role_swap_scrambles_none_of_the_plain_facts(gpt2):
    with pytest.raises(InputError, match="16 with a prompt that the strategy could not change"):
        gpt2.check_data(case("plain-facts", corruption={"strategy": "role_swap"}), 16)


def test_choosing_cannot_make_a_signal(gpt2):
    """Each row's first candidate is idle. The model finds the one that works, after it."""
    lands = {"France": " French", "Italy": " Italian", "Spain": " Spanish", "Japan": " Japanese"}

    class IdleFirst:
        def __init__(self, options, context):
            pass

        def candidates(self, row):
            yield attrs.evolve(row, corrupted_prompt=row.prompt.replace("main", "chief"))
            yield attrs.evolve(row, corrupted_prompt="In Poland, the main language is")

        def corrupt(self, row):
            return next(self.candidates(row))

    register(Corruption("idle-first", IdleFirst))
    rows = [Row(f"In {land}, the main language is", answer) for land, answer in lands.items()]
    task = Task(name="t", rows=lambda _: rows, paired=False, corruption=strategy("idle-first"))
    sample, performance = gpt2.check_data(task, 4)
    assert [row.corrupted_answer for row in sample.rows] == [" Polish"] * 4
    assert sample.chosen_foils == 4 and performance.flip_rate == 0
    assert "no effect" in performance.problem


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_exported_pairs_read_back_as_the_same_tokens(tiny_folder, tmp_path, suffix):
    rows = [
        ["=1+1 é is", '["Paris", "Rome"]', '- "Tom", he\nsaid'],
        ["@Anna is", " -3", "Ben is"],
        ["It is ", "Madrid", "Tom is "],
        ["Mary is ", """["['a', 'b']"]""", "Ben is "],
    ]
    task, output = write_task(tmp_path, rows, COLUMNS[:3], prepend_bos=False), f"pairs{suffix}"
    printed = cli("data", "export", task, "-m", tiny_folder, "-o", output).stdout
    assert "Foils: 0 given, 4 chosen" in printed
    again = get_task(yaml.safe_load(printed.partition("reads them:")[2]))
    bench = Workbench(ModelConfig(name=str(tiny_folder)), Monitor(quiet=True))
    first, second = (bench.check_data(each, 8)[0] for each in (get_task(task), again))
    assert second.examples == first.examples and second.chosen_foils == 0
    if suffix == ".csv":
        with Path(output).open(encoding="utf-8-sig", newline="") as file:
            _, header, *cells = csv.reader(file)
        assert header == COLUMNS and not any(c.startswith(tuple("=-@")) for r in cells for c in r)
    export = "data", "export", task, "-m", tiny_folder, "-o"
    assert "--force" in cli(*export, output, status=2).output
    assert "input" in cli(*export, tmp_path / "rows.csv", "--force", status=2).output


def test_data_check_counts_given_foils_and_flips(able_folder, tmp_path):
    output = cli("data", "check", write_task(tmp_path, MANY_ROWS), "-m", able_folder).output
    assert "Foils: 48 given, 0 chosen" in output and "preference on 100% of 48 rows" in output


def test_compared_models_share_the_first_ones_pairs(able_folder, tiny_folder, tmp_path):
    task = write_task(tmp_path, MANY_ROWS, COLUMNS[:3])
    models = f"{able_folder},{tiny_folder}"
    cli("compare", "-m", models, "-t", task, "-a", "eap", "-n", 8, "-o", "out")
    (pairs,) = Path("out").glob("pairs_*.jsonl")
    circuits = [load_circuit(path).provenance for path in Path("out").glob("*.pt")]
    assert len(circuits) == 2 and circuits[0].data_fingerprint == circuits[1].data_fingerprint
    assert all(list(json.loads(line)) == COLUMNS for line in pairs.read_text().splitlines())


def test_pairs_with_no_signal_and_given_ones_are_not_replaced(able_folder, tiny_folder, tmp_path):
    for folder, columns in [(able_folder, COLUMNS), (tiny_folder, COLUMNS[:3])]:
        task = get_task(write_task(tmp_path, MANY_ROWS, columns))
        bench = Workbench(ModelConfig(name=str(folder)), Monitor(quiet=True))
        assert with_shared_pairs(task, bench, 16, 0, tmp_path) is task


def test_token_ids_are_exported_as_ids(tiny_folder, tmp_path):
    rows = [["It is ", "200", "Tom is ", "7"], ["Anna is", "[9, 150]", "Ben is", "8"]]
    task = write_task(tmp_path, rows, answer_format="token_id")
    printed = cli("data", "export", task, "-m", tiny_folder, "-o", "pairs.csv").stdout
    again = get_task(yaml.safe_load(printed.partition("reads them:")[2]))
    bench = Workbench(ModelConfig(name=str(tiny_folder)), Monitor(quiet=True))
    first, second = (bench.check_data(each, 8)[0].examples for each in (get_task(task), again))
    assert first == second and second[1].targets[0].right == (9, 150)


def test_compare_says_when_the_models_do_not_share_their_pairs(tiny_folder, tmp_path):
    task = write_task(tmp_path, MANY_ROWS, COLUMNS[:3])
    request = {"model.name": str(tiny_folder), "discovery.task": str(task)}
    spec, notes = _shared_task(request | {"discovery.algorithm": "eap"}, tmp_path)
    assert spec == str(task) and notes == ["Each model makes its own pairs for 'capitals'."]
