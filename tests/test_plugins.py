"""The example plugin, installed with pip and driven through the real command line."""

import json
import os
import subprocess
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pytest

from circuitkit import Algorithm, InputError, load_circuit
from circuitkit.plugins.registry import Registry

import tiny
from helpers import CAPITALS, MANY_ROWS, ROOT, write_task


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT / "examples/plugin"], check=True)

    def run(*arguments):
        command = [sys.executable, "-m", "circuitkit_cli", *arguments]
        result = subprocess.run(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_it_adds_one_of_each(run):
    listing = json.loads(run("plugins", "--json"))
    assert listing.pop("broken") == {}
    for kind in (
        "exporters",
        "task_readers",
        "preparers",
        "public_names",
        "answer_formats",
        "roles",
    ):
        del listing[kind]
    for offers in listing.values():
        assert sum(offer["plugin"] == "circuitkit_example" for offer in offers) >= 1


def test_its_algorithm_runs_on_its_task(run, tiny_folder):
    run(
        "discover",
        "-m",
        tiny_folder,
        "-t",
        "example_task",
        "-a",
        "example-norm",
        "--set",
        "power=1",
        "-o",
        "c.pt",
    )
    circuit = load_circuit("c.pt")
    assert circuit.task == "example_task" and min(circuit.scores.values()) > 0
    run("evaluate", "-a", "c.pt", "--pillars", "example-top")
    run("report", "c.pt", "-o", "c.txt")
    assert "half_score" in json.loads(Path("c_report.json").read_text())
    assert Path("c.txt").read_text().startswith(circuit.kept[0])


def test_its_source_strategy_metric_and_family_work_together(run, tmp_path):
    tiny.stock("starcoder2", **tiny.GROUPED).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    (tmp_path / "lines.txt").write_text(
        "\n".join(f"The capital of {a} is {b}" for a, b in CAPITALS.items())
    )
    task = write_task(
        tmp_path,
        source={"type": "example-lines", "path": "lines.txt"},
        schema={"prompt": "start", "answer": "last_word"},
        corruption={"strategy": "example-swap", "config": {"words": ["France", "Italy", "Spain"]}},
        metric="example-logit",
    )
    assert "example-logit" in run(
        "discover-yaml", "-m", "model", "-t", task, "-l", "edge", "-o", "c.pt"
    )
    origin = load_circuit("c.pt").provenance
    assert origin.lines == [1, 2, 3] and any("could not change (line 4)" in n for n in origin.notes)


def test_its_level_is_discovered_selected_evaluated_stored_reloaded_and_drawn(
    run, able_folder, tmp_path
):
    task = write_task(tmp_path, MANY_ROWS)
    found = run(
        *("discover", "-m", able_folder, "-t", task, "-n", "24", "-l", "example-layer"),
        *("--set", "pruning.above=0.5", "-o", "c.pt", "--evaluate"),
    )
    assert "Layer 0" in found and "above 0.5" in found and "CMD" in found
    scores = json.loads(Path("c_scores.json").read_text())["scores"]
    kept = f"{sum(abs(score) > 0.5 for score in scores.values())} of 4 layers"
    run("convert", "c.pt", "--to", "example-table", "-o", "c.tsv")
    assert run("example-count", "c.tsv").strip() == kept
    run("report", "c.pt")
    assert "The strongest layers" in Path("c_report.html").read_text()
    assert "example-count" in run("--help")
    with pytest.raises(InputError, match="Unknown level 'example-layer'"):
        load_circuit("c.pt")


def with_plugin(folder, monkeypatch, name, code):
    (folder / f"{name}.py").write_text(f"from circuitkit import Algorithm, hookimpl\n{code}")
    monkeypatch.syspath_prepend(folder)
    return Registry([EntryPoint(name, name, "circuitkit"), *entry_points(group="circuitkit")])


@pytest.mark.parametrize(
    "name, code",
    [
        ("fails_to_import", "import not_installed"),
        ("fails_in_hook", "@hookimpl\ndef circuitkit_algorithms(): return 1 / 0"),
        ("wrong_type", "@hookimpl\ndef circuitkit_algorithms(): return ['eap']"),
        ("too_new", "@hookimpl\ndef circuitkit_interface(): return 99"),
        ("misspelt_hook", "@hookimpl\ndef circuitkit_algorithm(): return []"),
    ],
)
def test_a_broken_plugin_is_named_and_spares_the_others(tmp_path, monkeypatch, name, code):
    registry = with_plugin(tmp_path, monkeypatch, name, code)
    assert list(registry.broken) == [name] and registry.find(Algorithm, "eap").name == "eap"
    with pytest.raises(InputError, match=f"{name} failed to load"):
        registry.find(Algorithm, "its-own")


def test_two_plugins_with_one_name_are_an_error(tmp_path, monkeypatch):
    code = "@hookimpl\ndef circuitkit_algorithms(): return [Algorithm('eap', 'a:b')]"
    with pytest.raises(InputError, match="offered by rival and circuitkit_algos"):
        with_plugin(tmp_path, monkeypatch, "rival", code).find(Algorithm, "eap")


def test_its_application_runs_in_a_pipeline(run, tiny_folder):
    stages = {"applications": [{"type": "example-boost", "factor": 2}], "export": {"path": "out"}}
    Path("p.yaml").write_text(
        json.dumps({"model": str(tiny_folder), "task": "example_file_task"} | stages)
    )
    run("run", "p.yaml")
    assert "Boosted" in Path("out/README.md").read_text()
