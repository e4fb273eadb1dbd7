"""Generated tasks against the stock model, and hub tasks on local folders of the same layout."""

import functools
import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from circuitkit import Context, InputError, Monitor, get_task
from circuitkit.config.sections import ModelConfig
from circuitkit.data.sample import Draw
from circuitkit.workflow.loading import load_model
from circuitkit_tasks import GENERATED
from circuitkit_tasks.preparation.encoding import Encoder
from circuitkit_tasks.preparation.prepare import prepare

import tiny
from helpers import cli, write_task

NAMES = ["ioi", *GENERATED]


@functools.cache
def gpt2():
    return load_model(ModelConfig(name="gpt2", precision="float32"), Monitor())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("model", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_thousands_of_distinct_rows_in_disjoint_splits_of_equal_lengths(name, model):
    task, tokenizer = get_task(name), transformers.AutoTokenizer.from_pretrained(model)
    train, test = (list(read(Context(tokenizer, 0))) for read in (task.rows, task.test_rows))
    assert (
        len({row.prompt for row in train + test}) == len(train + test) >= 2000 and len(test) >= 500
    )
    seen, unseen = (
        {p for row in rows for p in (row.prompt, row.corrupted_prompt)} for rows in (train, test)
    )
    assert not seen & unseen
    encoder = Encoder.of(task, tokenizer, 1024)
    assert not any(encoder.example(row, "contrast").is_unequal for row in train[:100])


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.startswith(("arithmetic", "mcqa"))]
)
def test_gpt2s_plain_logits_prefer_the_answer(name):
    wins = 0
    for example in prepare(get_task(name), gpt2(), Draw(16), Monitor()).examples:
        with torch.no_grad():
            logits = gpt2().stock(torch.tensor([example.clean]), logits_to_keep=1).logits[0, -1]
        (target,) = example.targets
        wins += logits[list(target.right)].logsumexp(0) > logits[list(target.wrong)].logsumexp(0)
    assert wins >= 11


def test_a_tasks_options_go_under_discovery_and_are_stored(discover):
    circuit = discover("ioi", counterfactual="random_names", data_params={"num_examples": 2})
    spec = circuit.provenance.config["discovery"]["task"]
    row = next(iter(get_task(spec).rows(Context(tiny.tokenizer(), 0))))
    assert (
        row.answer not in row.corrupted_prompt and row.corrupted_answer not in row.corrupted_prompt
    )


def hub_folder(name, configs, splits, rows, **labels):
    """Parquet files and a data card, as the hub has them."""
    table = datasets.Dataset.from_list(rows)
    for column, names in labels.items():
        table = table.cast_column(column, datasets.ClassLabel(names=names))
    card = []
    for config in configs:
        Path(name, config).mkdir(parents=True)
        for split in splits:
            table.to_parquet(Path(name, config, f"{split}-0.parquet"))
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card.append({"config_name": config, "data_files": files})
    Path(name, "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")


OPTIONS = ["red", "blue", "green", "pink"]
INDEXED = [
    {"question": f"Sky {n}?", "subject": "art", "choices": OPTIONS, "answer": 1} for n in (1, 2)
]
LETTERED = "Question: Sky 1?\nA. red\nB. blue\nC. green\nD. pink\nAnswer:"
ARC = [
    {"question": "Sky 1?", "choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "2"}
]
WINO = [
    {"sentence": "Tom paid Ben as _ was rich.", "option1": "Ben", "option2": "Tom", "answer": "2"}
]
BOOLQ = [
    {"passage": "It is hot.", "question": f"is it {a}", "answer": a == "hot"}
    for a in ("hot", "cold")
]
TRUTH = [{"question": "Sky?", "mc1_targets": {"choices": ["blue", "red"], "labels": [1, 0]}}]
SUMS = [
    {
        "question": "How many?",
        "answer": "Half is 8/2 = <<8/2=4>>4.\nIn all 8+4 = <<8+4=12>>12.\n#### 12",
    }
]
REVIEWS = [{"sentence": text, "label": label} for label, text in enumerate(["dull ", "great "])]
BOTH = ["train", "validation"]
HUB = {
    "mmlu": (
        ("cais/mmlu", ["all", "art"], ["test", "validation"], INDEXED),
        {"answer": list("ABCD")},
        LETTERED,
        " B",
    ),
    "wmdp": (
        ("cais/wmdp", ["wmdp-bio", "wmdp-chem", "wmdp-cyber"], ["test"], INDEXED),
        {},
        LETTERED,
        " B",
    ),
    "arc_easy": (("allenai/ai2_arc", ["ARC-Easy"], ["train", "test"], ARC), {}, LETTERED, " B"),
    "arc_challenge": (
        ("allenai/ai2_arc", ["ARC-Challenge"], ["train", "test"], ARC),
        {},
        LETTERED,
        " B",
    ),
    "truthfulqa": (
        ("truthfulqa/truthful_qa", ["multiple_choice"], ["validation"], TRUTH),
        {},
        "{}. blue",
        None,
    ),
    "winogrande": (
        ("allenai/winogrande", ["winogrande_xl"], BOTH, WINO),
        {},
        "Tom paid Ben as Tom",
        " was rich.",
    ),
    "winogrande_mc": (
        ("allenai/winogrande", ["winogrande_xl"], BOTH, WINO),
        {},
        "A. Ben\nB. Tom",
        " B",
    ),
    "boolq": (("google/boolq", ["default"], BOTH, BOOLQ), {}, "is it hot?", " Yes"),
    "glue": (
        ("nyu-mll/glue", ["sst2"], BOTH, REVIEWS),
        {"label": ["negative", "positive"]},
        "dull\n",
        " negative",
    ),
    "gsm8k": (
        ("openai/gsm8k", ["main"], ["train", "test"], SUMS),
        {},
        "Half is 8/2 = 4.\n8+4 =",
        " 12",
    ),
}


@pytest.mark.parametrize("name", HUB)
def test_a_hub_task_reads_its_layout_and_runs(name, discover):
    layout, labels, text, answer = HUB[name]
    hub_folder(*layout, **labels)  # a local folder wins over a hub id of the same name
    task = get_task(name)
    for read in filter(None, (task.rows, task.test_rows)):
        row = next(iter(read(None)))
        assert text.format(row.answer.strip()) in row.prompt and answer in (None, row.answer)
    assert discover(name).provenance.examples[0]["corrupted"]


def test_mmlu_in_a_task_file_names_its_configs_and_then_works(tmp_path):
    hub_folder(str(tmp_path / "cais/mmlu"), *HUB["mmlu"][0][1:], answer=list("ABCD"))
    source = {"type": "hf", "dataset_id": "cais/mmlu", "split": "test"}
    schema = {"prompt": "question", "answer": "answer", "choices": "choices"}
    with pytest.raises(InputError, match=r"'all', 'art'.*source\.config"):
        get_task(write_task(tmp_path, source=source, schema=schema))
    task = write_task(tmp_path, source=source | {"config": "all"}, schema=schema)
    assert "with 2 rows" in cli("validate-config", "-c", task).stdout
    options = {
        "dataset_id": str(tmp_path / "cais/mmlu"),
        "subjects": ["art"],
        "samples_per_subject": 1,
    }
    assert len(list(get_task({"use": "mmlu"} | options).rows(None))) == 1


def test_under_a_chat_template_the_answer_cue_starts_the_reply():
    template = "User: {{ messages[0].content }}\nBot: "
    task = get_task({"use": "mmlu"})
    encoder = Encoder.of(task, tiny.tokenizer(chat_template=template), 128)
    assert encoder.prompt(LETTERED).text.endswith("D. pink\nBot: Answer:")
