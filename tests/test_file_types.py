"""Every type of data file gives the same rows, and one of the wrong type is named."""

import datetime
import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from circuitkit import InputError, Pipeline, get_task

from helpers import CASES, COLUMNS, case, cli

ROWS = [["It is, he said,", "None", "Tom is", "07"], ["é is", " NA", 'A "b" is', "1.50"]]
FRAME = pd.DataFrame(ROWS, columns=COLUMNS)
OBJECTS = FRAME.to_dict("records")


def read(path, **source):
    keys = {"name": "t", "source": {"path": str(path)} | source}
    task = get_task(keys | {"schema": {"prompt": "prompt", "answer": "answer"}})
    return [[getattr(row, name) for name in COLUMNS] for row in task.rows(None)]


def workbook(path, sheets, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    for place, pattern in dict(formats).items():
        sheet[place].number_format = pattern
    book.save(path)
    return path


WRITERS = {
    "a.csv.gz": lambda path: FRAME.to_csv(path),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "a.TSV.gz": lambda path: FRAME.to_csv(path, sep="\t"),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "deep.json.gz": lambda path: path.write_bytes(
        gzip.compress(json.dumps({"v": 1, "set": {"rows": OBJECTS}}, indent=1).encode("utf-8-sig"))
    ),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": FRAME.to_excel,
    "titled.xlsx": lambda path: workbook(
        path, {"Notes": [["Read me"]], "Data": [["My pairs"], [], COLUMNS, ROWS[0], [], ROWS[1]]}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_suffix_decides_and_cells_stay_as_typed(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("name", ["a.tsv", "records.json", "a.parquet", "a.xlsx", "a.csv.gz"])
def test_custom_data_takes_every_type(tmp_path, name):
    WRITERS[name](tmp_path / name)
    task = Pipeline.from_custom_data("gpt2", tmp_path / name, "So {prompt}", "{answer}").task
    assert [row.prompt for row in task.rows(None)] == [f"So {row[0]}" for row in ROWS]


@pytest.mark.parametrize(
    "name, kind, message",
    [
        ("a.xlsx", "csv", "an Excel workbook.*xlsx"),
        ("a.parquet", "jsonl", "a Parquet file"),
        ("a.parquet", "xlsx", "a Parquet file"),
        ("a.tsv", "parquet", "seems to be text"),
        ("a.tsv", "json", "table, set source.type to csv"),
        ("a.tsv", "jsonl", "looks like a table"),
        ("records.json", "csv", "is JSON"),
        ("records.json", "jsonl", "JSON array; set source.type to json"),
        ("a.csv.gz", "csv", "gzipped; end its name in .gz"),
    ],
)
def test_a_file_of_the_wrong_type_is_named_as_what_it_is(tmp_path, name, kind, message):
    WRITERS[name](tmp_path / name)
    with pytest.raises(InputError, match=message):
        read((tmp_path / name).rename(tmp_path / "data"), type=kind)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx", "records.json"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(InputError, match=r"damaged|Cannot read .* as Parquet|not valid JSON"):
        read(path)


def test_each_limit_has_its_own_message(tmp_path, monkeypatch):
    (tmp_path / "cell.csv").write_text(f"prompt,answer\n{'a' * 140_000},b\n")
    with pytest.raises(InputError, match="line 2: a cell is over the limit of 131,072"):
        read(tmp_path / "cell.csv")
    for name, limit, message in [
        ("records.json", "json_file.MAX_CHARACTERS", "limit for a JSON document"),
        ("a.xlsx", "xlsx_file.MAX_UNPACKED_BYTES", "limit for an unpacked workbook"),
    ]:
        WRITERS[name](tmp_path / name)
        monkeypatch.setattr(f"circuitkit_tasks.sources.{limit}", 50)
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"prompt,answer\n" + b"a,b\n" * 1000))
    monkeypatch.setattr("circuitkit_tasks.sources.files.MAX_FILE_BYTES", 500)
    with pytest.raises(InputError, match="limit once it is unpacked"):
        read(tmp_path / "a.csv.gz")


def test_several_lists_or_sheets_are_not_guessed_among(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": OBJECTS[:1], "x": {"test": OBJECTS[1:]}}))
    workbook(tmp_path / "a.xlsx", {"train": [COLUMNS, ROWS[0]], "test": [COLUMNS, ROWS[1]]})
    for name, key, value in [("a.json", "records", "x.test"), ("a.xlsx", "sheet", "test")]:
        with pytest.raises(InputError, match=f"set source.{key} to one of: train, {value}"):
            read(tmp_path / name)
        assert read(tmp_path / name, **{key: value}) == ROWS[1:]


def test_a_workbooks_numbers_are_as_shown_and_a_date_is_refused(tmp_path):
    values = [7, 1.5, 0.1 + 0.2, 0.25, 12345, True, 3.0]
    rows = [COLUMNS[:2], *(["It is", value] for value in values)]
    formats = {"B2": "00", "B3": "0.00", "B5": "0%", "B6": "#,##0"}
    found = read(workbook(tmp_path / "a.xlsx", {"s": rows}, formats))
    assert [row[1] for row in found] == ["07", "1.50", "0.3", "25%", "12,345", "TRUE", "3"]
    with pytest.raises(InputError, match="cell B2: this is a date"):
        read(workbook(tmp_path / "a.xlsx", {"s": [rows[0], ["On", datetime.date(2020, 1, 2)]]}))
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as archive:
        archive.writestr("content.xml", "")
    with pytest.raises(InputError, match="no Excel workbook"):
        read(tmp_path / "b.xlsx")


def test_parquet_numbers_beside_a_gap_stay_whole_and_lists_are_sets(tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": [3, None], "foil": [["x", "y"], ["z"]]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [["a", "3", None, "x"], ["b", "", None, "z"]]


def test_quotation_marks_in_a_tab_separated_file_are_text(tmp_path):
    (row,) = case("tsv-quotes").rows(None)
    assert (row.prompt, row.corrupted_prompt) == ('"Hello," said Anna to', '"Hello," said Ben to')
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"My name is\tBen\nIt is\tso\n')
    assert [row[0] for row in read(tmp_path / "a.tsv")] == ['"My name is', "It is"]
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"Q: a\nA:"\tBen\n')
    assert [row[0] for row in read(tmp_path / "a.tsv")] == ["Q: a\nA:"]


def test_json_arrays_and_wrapped_rows():
    assert len(list(case("json-array").rows(None))) == 6
    rows = list(case("json-wrapped-rows").rows(None))
    assert len(rows) == 4 and (rows[0].answer, rows[0].corrupted_answer) == (" Nora", " Paul")


def test_a_path_starts_beside_the_task_file_and_else_from_the_working_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(CASES / "path-from-working-dir")
    assert "with 4 rows" in cli("validate-config", "-c", "examples/task.yaml").output
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/pairs.csv").write_text(
        "question,answer,corrupted,corrupt_answer\na,b,c,d"
    )
    (tmp_path / "t.yaml").write_text(
        (CASES / "path-from-working-dir/examples/task.yaml").read_text()
    )
    assert [row.prompt for row in get_task(tmp_path / "t.yaml").rows(None)] == ["a"]


def test_apostrophes_mixed_quoting_and_metadata_are_not_misread(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nPlus is,'+'\n")
    assert read(tmp_path / "a.csv")[0][1] == "'+'"
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"One\ntwo"\tc\nHe is 5" and\tshort\n')
    assert [row[0] for row in read(tmp_path / "a.tsv")] == ["One\ntwo", 'He is 5" and']
    (tmp_path / "a.json").write_text(json.dumps({"prompt": "Do", "answer": "so", "rows": OBJECTS}))
    assert read(tmp_path / "a.json") == ROWS
