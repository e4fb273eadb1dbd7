"""Data files as people really save them."""

import json

import datasets
import pytest

from circuitkit import InputError, get_task

from helpers import COLUMNS, write_task

ROWS = [["It is, he said,", "None", "Tom is", "07"], ["é is", " NA", 'A "b" is', "1.50"]]
CLEAN = "prompt,answer,corrupted_prompt,corrupted_answer\n"
CLEAN += '"It is, he said,",None,Tom is,07\né is, NA,"A ""b"" is",1.50\n'


def read(folder, data=None, kind="csv", schema=COLUMNS, **source):
    if data is not None:
        (folder / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
        source["path"] = "data"
    task = get_task(write_task(folder, columns=schema, source={"type": kind} | source))
    return [[getattr(row, name) for name in COLUMNS] for row in task.rows(None)]


def separated(separator):
    return "\n".join(separator.join(row) for row in [COLUMNS, *ROWS])


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("prompt,answer", "Prompt, ANSWER "),
        "Capitals, by prompt\n\n" + CLEAN,
        separated(";"),
        "sep=;\n" + separated(";"),
        separated("\t"),
    ],
)
def test_csv_variants_give_the_same_cells(tmp_path, data):
    assert read(tmp_path, data) == ROWS


def test_columns_named_after_their_part_need_no_mapping(tmp_path):
    assert read(tmp_path, CLEAN, schema=COLUMNS[:2]) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_and_can_be_set(tmp_path, encoding):
    with pytest.raises(InputError, match=r"not utf-8 text.*source\.encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == ROWS


@pytest.mark.parametrize(
    "data, kind, message",
    [
        (CLEAN + "Well, it is,a,b,c\n", "csv", "line 4: 5 cells under 4 columns"),
        (CLEAN + '"open,a,b,c\nmore,a,b,c\n', "csv", "line 4: .*Close each quoted cell"),
        (CLEAN.replace("prompt,a", "promt,a"), "csv", "no column 'prompt'; did you mean 'promt'"),
        (CLEAN.replace("answer\n", "answer,answer\n"), "csv", "2 columns named 'answer'"),
        (CLEAN.replace("\n", ",\n") + "Well, it is,a,b,c\n", "csv", "line 4: 5 cells under 4"),
        (json.dumps(dict.fromkeys(COLUMNS, ("a",))), "jsonl", "Line 1 .* must be text"),
        ("", "csv", "has no rows"),
        ("x" * (2**20 + 1), "csv", "line 1: over the limit"),
        ("\n{'prompt': 1}\n", "jsonl", "line 2: .*JSON object"),
        ("[" * 100_000, "jsonl", "line 1: this is a JSON array"),
        ('{"text": "a"}\n', "jsonl", "no column 'prompt'"),
    ],
    ids=range(11),
)
def test_a_faulty_file_is_refused_by_line(tmp_path, data, kind, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, kind)


def test_jsonl_cells_are_text_as_typed(tmp_path):
    text = "\n\n".join(json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in ROWS)
    assert read(tmp_path, "\ufeff" + text.replace('"1.50"', "1.50"), "jsonl") == ROWS


@pytest.mark.parametrize("layout", ["csv", "json", "parquet", "saved"])
def test_hf_reads_a_local_folder_as_text(tmp_path, layout):
    table = datasets.Dataset.from_list([dict(zip(COLUMNS, row, strict=True)) for row in ROWS])
    (tmp_path / "set").mkdir()
    if layout == "saved":
        datasets.DatasetDict(test=table).save_to_disk(tmp_path / "set")
    else:
        getattr(table, f"to_{layout}")(tmp_path / "set" / f"test.{layout}".replace("json", "jsonl"))
    assert read(tmp_path, kind="hf", dataset_id="set") == ROWS
    with pytest.raises(InputError, match=r"no split 'train'.*test"):
        read(tmp_path, kind="hf", path_or_id="set", split="train")


def posed(folder, record, schema, **keys):
    (folder / "data").write_text(
        "\n".join(map(json.dumps, record if isinstance(record, list) else [record]))
    )
    task = write_task(folder, source={"type": "jsonl", "path": "data"}, schema=schema, **keys)
    return next(iter(get_task(task).rows(None)))


def test_context_and_prompt_template_apply_to_both_prompts(tmp_path):
    record = {"q": "Who?", "a": "Tom", "c": "Why?", "text": "Tom ran.", "topic": "sport"}
    schema = {"prompt": "q", "answer": "a", "corrupted": "c", "context": "text"}
    assert posed(tmp_path, record, schema).corrupted_prompt == "Tom ran.\nWhy?"
    row = posed(tmp_path, record, schema, prompt_template="{{{topic}}} {context} Q: {prompt} A:")
    assert (row.prompt, row.corrupted_prompt) == (
        "{sport} Tom ran. Q: Who? A:",
        "{sport} Tom ran. Q: Why? A:",
    )
    assert (
        posed(tmp_path, record, {"answer": "a"}, prompt_template="{text} {q}").prompt
        == "Tom ran. Who?"
    )


@pytest.mark.parametrize(
    "choices",
    [
        ["red", "blue"],
        '["red", "blue"]',
        "['red', 'blue']",
        "red|blue",
        {"text": ["red", "blue"], "label": ["A", "B"]},
    ],
)
@pytest.mark.parametrize("answer", ["B", "blue", 2])
def test_choices_in_any_form_are_lettered(tmp_path, choices, answer):
    row = posed(
        tmp_path,
        {"q": "Sky?", "a": answer, "o": choices},
        {"prompt": "q", "answer": "a", "choices": "o"},
    )
    assert (row.prompt, row.answer) == ("Sky?\nA. red\nB. blue\nAnswer:", " B")
    assert (row.corrupted_prompt, row.corrupted_answer) == ("Sky?\nA. blue\nB. red\nAnswer:", " A")


def test_an_answer_that_could_be_an_index_or_a_number_is_not_guessed(tmp_path):
    record, schema = (
        {"q": "Sky?", "a": 1, "x": "red", "y": "blue"},
        {"prompt": "q", "answer": "a", "choices": ["x", "y"]},
    )
    with pytest.raises(InputError, match=r"index or number.*answer_format"):
        posed(tmp_path, record, schema)
    assert posed(tmp_path, record, schema, answer_format="index").answer == " B"
    assert posed(tmp_path, [record, record | {"a": 0}], schema).answer == " B"


def test_a_gap_among_the_options_does_not_move_the_answer(tmp_path):
    whole = {"q": "Sky?", "a": "B", "x": "red", "y": "blue", "z": ""}
    schema = {"prompt": "q", "answer": "a", "choices": ["x", "y", "z"]}
    assert posed(tmp_path, whole, schema).prompt.endswith("B. blue\nAnswer:")
    assert posed(tmp_path, [whole | {"x": "", "z": "red"}, whole], schema).answer == ""
    with pytest.raises(InputError, match=r"must hold \{choices"):
        posed(tmp_path, whole, schema, prompt_template="Q: {prompt}")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(4 * 2**30 + 1)
    with pytest.raises(InputError, match="4 GiB"):
        read(tmp_path, path="huge")
