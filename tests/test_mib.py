"""MIB's tasks, its submission and the transfer configs, on local folders of MIB's layout."""

import json
from pathlib import Path

import pandas as pd
import pytest
import transformers
import yaml

from circuitkit import Monitor, Workbench, get_task, load_circuit
from circuitkit.config.sections import ModelConfig
from circuitkit_algos.formats.mib_submission import read_submission
from circuitkit_algos.transfer.config import read_studies

import tiny
from helpers import MANY_ROWS, ROOT, cli, write_task

EXAMPLES = ROOT / "examples/mib"


def giving(receiver, giver, third="Tom"):
    start = f"{receiver} met {giver}."
    return {
        "prompt": f"{start} {giver} gave a key to",
        "metadata": {"indirect_object": receiver, "subject": giver, "random_c": third},
        "s2_io_flip_counterfactual": {"prompt": f"{start} {receiver} gave a key to"},
        "abc_counterfactual": {"prompt": f"{start} {third} gave a key to"},
    }


def question(text, key):
    def posed(labels):
        prompt = f"{text}\n{labels[0]}. red\n{labels[1]}. blue\nAnswer: "
        return {"prompt": prompt, "choices": {"label": labels}, "answerKey": key}

    return posed(["A", "B"]) | {"symbol_counterfactual": posed(["1", "2"])}


def arithmetic(a, sign, b):
    def posed(a):
        return {"prompt": f"{a} {sign} {b} =", "label": a + b if sign == "+" else a - b}

    return posed(a) | {"operator": sign, "random_counterfactual": posed(a + 11)}


NO_PARTNER = arithmetic(5, "+", 5) | {"random_counterfactual": None}
SUMS = [arithmetic(12, "+", 30), arithmetic(40, "-", 7), arithmetic(98765, "+", 1), NO_PARTNER]
QUESTIONS = [question("The sky?", 1), question("Blood?", 0)]
NAMES = [giving("Mary", "John"), giving("Evangelina", "Ben"), giving("Shakira", "Kendra", "Priya")]


def data_set(name, rows, test_rows=None, config=None):
    folder = Path("mib-bench", name)  # a local folder wins over a hub id of the same name
    folder.mkdir(parents=True)
    splits = {"train": rows, "validation": rows[:1], "test": test_rows or rows[-1:]}
    for split, listed in splits.items():
        pd.DataFrame(listed).to_parquet(folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = {"configs": [{"config_name": config or "default", "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")


@pytest.mark.parametrize(
    "task, folder, config, rows, expected",
    [
        ("ioi", "ioi", None, NAMES, [(0, " Mary", " John"), (2, " Shak", " Kend")]),
        ("mcqa", "copycolors_mcqa", "4_answer_choices", QUESTIONS, [(0, "B", "2"), (1, "A", "1")]),
        ("arc_easy", "arc_easy", None, QUESTIONS, [(0, "B", "2"), (1, "A", "1")]),
        ("arc_challenge", "arc_challenge", None, QUESTIONS, [(0, "B", "2"), (1, "A", "1")]),
        ("arithmetic_addition", "arithmetic_addition", None, SUMS, [(0, "42", "53")]),
        ("arithmetic_subtraction", "arithmetic_subtraction", None, SUMS, [(1, "33", "44")]),
    ],
)
def test_rows_are_filtered_and_scored_at_mibs_tokens(task, folder, config, rows, expected):
    data_set(folder, rows, config=config)
    words = transformers.AutoTokenizer.from_pretrained("gpt2")
    stock = tiny.stock("gpt2", vocab_size=len(words))
    bench = Workbench(ModelConfig(name="tiny"), Monitor(quiet=True), stock, words)
    sample, _ = bench.check_data(get_task(f"mib_{task}"), 8)
    found = [
        (words.decode(e.clean), words.decode(e.targets[0].right), words.decode(e.targets[0].wrong))
        for e in sample.examples
    ]
    assert found == [(f"<|endoftext|>{rows[i]['prompt']}", *labels) for i, *labels in expected]
    first, _ = bench.check_data(get_task(f"mib_{task}"), 1, seed=5)
    assert first.examples == sample.examples[:1]


def test_a_submission_has_mibs_folders_and_the_example_covers_the_leaderboard(tiny_folder):
    plan = read_submission(EXAMPLES / "submission.yaml")
    cells = {path.parent.name for files in plan.values() for path in files}
    assert len(cells) == 12 and {"ioi_gpt2", "arc-easy_gemma2", "mcqa_qwen2.5"} < cells
    data_set("arc_easy", QUESTIONS)
    config = yaml.safe_load((EXAMPLES / "submission.yaml").read_text())
    config["models"][2] |= {"model": {"name": str(tiny_folder)}, "tasks": ["mib_arc_easy"]}
    Path("s.yaml").write_text(yaml.safe_dump(config))
    cli("mib-submission", "s.yaml", "-m", "gemma2")
    written = Path("results/mib/EAP-IG-inputs_patching_edge/arc-easy_gemma2/importances.json")
    assert json.loads(written.read_text()).keys() == {"cfg", "nodes", "edges"}
    (own,) = Path("results/mib/circuits").glob("*.pt")
    assert load_circuit(written).scores == load_circuit(own).scores


def test_a_transfer_config_runs_each_pair_and_the_examples_are_valid(able_folder, tmp_path):
    studies = [read_studies(path) for path in sorted(EXAMPLES.glob("transfer_*.yaml"))]
    assert [len(pairs) for pairs in studies] == [4, 3] and len(studies[0][0].tasks) == 6
    config = yaml.safe_load((EXAMPLES / "transfer_llama3.yaml").read_text())
    config["pairs"] = [{"source": str(able_folder), "target": str(able_folder)}]
    config["tasks"] = [str(write_task(tmp_path, MANY_ROWS))]
    Path("t.yaml").write_text(yaml.safe_dump(config))
    cli("transfer", "t.yaml", "--methods", "nap", "-n", 8, "--set", "epochs=1")
    (record,) = Path("results/transfer").glob("*_to_*/settings.json")
    settings = json.loads(record.read_text())
    assert (settings["recipe"], settings["epochs"], settings["num_examples"]) == ("paper", 1, 8)
