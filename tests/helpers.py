import csv
import functools
from pathlib import Path

import torch
import yaml
from click.testing import CliRunner

from circuitkit import Monitor, get_task
from circuitkit.config.sections import ModelConfig
from circuitkit.workflow.loading import load_model
from circuitkit_cli.main import main

ROOT = Path(__file__).parent.parent
IOI_TASK = ROOT / "examples/ioi/task.yaml"
CASES = ROOT / "tests/cases"
COLUMNS = ["prompt", "answer", "corrupted_prompt", "corrupted_answer"]
CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Papua New Guinea": "Port Moresby",
}
ROWS = [
    [f"The capital of {land} is", f" {city}", f"The capital of {other} is", f" {foil}"]
    for land, city in CAPITALS.items()
    for other, foil in CAPITALS.items()
    if land != other
]
# Every prompt is different, and no pair is another turned round.
MET = dict(zip(CAPITALS.values(), ("Tom", "Mary", "Anna", "Ben"), strict=True))
MANY_ROWS = [
    [f"{opening}. {prompt}", answer, f"{opening}. {other}", foil]
    for prompt, answer, other, foil in ROWS
    for opening in (f"{name} met {MET[foil.strip()]}" for name in MET.values())
]


def assert_close(found, expected, tolerance=2e-4):
    """Within a share of the largest expected value."""
    found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
    assert expected.abs().max() > 0
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * float(expected.abs().max())
    )


def reference(name, column):
    with (ROOT / "tests/reference" / name).open() as file:
        return {next(iter(row.values())): float(row[column]) for row in csv.DictReader(file)}


def write_task(folder, rows=ROWS, columns=COLUMNS, **keys):
    """A CSV file and a task file over it."""
    folder.mkdir(exist_ok=True)
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *(row[: len(columns)] for row in rows)])
    task = {
        "name": "capitals",
        "source": {"type": "csv", "path": "rows.csv"},
        "schema": {name: name for name in columns},
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task | keys, sort_keys=False))
    return folder / "task.yaml"


def cli(*arguments, status=0):
    result = CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "120"}
    )
    assert result.exit_code == status, result.output
    return result


@functools.cache
def real(name):
    return load_model(ModelConfig(name=name, precision="float32"), Monitor(quiet=True))


def case(name, **keys):
    """One of the small task files, with these keys added."""
    if not keys:
        return get_task(CASES / name / "task.yaml")
    values = yaml.safe_load((CASES / name / "task.yaml").read_text())
    values["source"]["path"] = str(CASES / name / values["source"]["path"])
    return get_task(values | keys)
