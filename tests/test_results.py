"""No stale result is shown as current, and none is lost or leaks a path."""

import csv
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from circuitkit import (
    Corruption,
    InputError,
    Metric,
    Monitor,
    Pipeline,
    evaluate_circuit,
    load_circuit,
)
from circuitkit.errors import is_out_of_memory
from circuitkit.plugins.registry import registry
from circuitkit.storage import cache

import tiny
from helpers import COLUMNS, MANY_ROWS, cli, write_task

PLUGIN = {
    "__init__.py": "",
    "code.py": """
import attrs
from edited_plugin import helper
def metric(readout): return helper.FACTOR * (readout.right() - readout.wrong())
class Swap:
    def __init__(self, options, context): ...
    def corrupt(self, row): return attrs.evolve(row, corrupted_prompt=row.prompt + helper.ENDING)
""",
    "helper.py": "FACTOR, ENDING = 1, ' Tom'",
}


class Listener(Monitor):
    def __init__(self):
        super().__init__()
        self.shown = []

    def show(self, text):
        self.shown.append(text)


def is_reused(model, task, **settings):
    monitor = Listener()
    Pipeline(model, task, monitor=monitor, **settings).discover("eap", n_examples=8)
    return any("Reusing" in text for text in monitor.shown)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path, MANY_ROWS)


@pytest.fixture
def model(able_folder, tmp_path):
    return Path(shutil.copytree(able_folder, tmp_path / "runA/final"))


@pytest.fixture
def other_model(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "runB/final"))


@pytest.mark.parametrize(
    "keys", [{"metric": "edited"}, {"corruption": {"strategy": "edited"}, "columns": COLUMNS[:2]}]
)
def test_an_edit_anywhere_in_a_plugin_is_a_changed_input(model, tmp_path, monkeypatch, keys):
    (package := tmp_path / "edited_plugin").mkdir()
    for name, code in PLUGIN.items():
        (package / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    offers = (
        Metric("edited", "edited_plugin.code:metric"),
        Corruption("edited", "edited_plugin.code:Swap"),
    )
    known = registry().offers
    monkeypatch.setattr(registry(), "offers", known + [("edited_plugin", o) for o in offers])
    task = write_task(tmp_path, MANY_ROWS, **keys)
    try:
        assert [is_reused(model, task), is_reused(model, task)] == [False, True]
        (package / "helper.py").write_text("FACTOR, ENDING = 2, ' Mary'")
        assert not is_reused(model, task)
    finally:
        for name in [name for name in sys.modules if name.startswith("edited_plugin")]:
            del sys.modules[name]


def test_a_hook_on_the_model_is_a_changed_input(model, task):
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    pipeline, scale = Pipeline(stock, task), [0.5]
    found = [pipeline.discover("eap").circuit]
    stock.model.layers[1].mlp.down_proj.register_forward_hook(
        lambda _, __, output: output * scale[0]
    )
    found.append(pipeline.discover("eap").circuit)
    scale[0] = 0
    found.append(pipeline.discover("eap").circuit)
    assert len({circuit.scores["MLP 1"] for circuit in found}) == 3
    with pytest.raises(InputError, match="in hooks"):
        evaluate_circuit(load_circuit(found[1].artifact_path))


@pytest.mark.parametrize("edit", ["backward hook", "global hook", "other module"])
def test_other_edits_to_a_loaded_model_are_changed_inputs(model, task, edit, request):
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert [is_reused(stock, task), is_reused(stock, task)] == [False, True]
    mlp = stock.model.layers[1].mlp
    if edit == "backward hook":
        mlp.act_fn.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    elif edit == "global hook":
        handle = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
        request.addfinalizer(handle.remove)
    else:
        mlp.act_fn = torch.nn.ReLU()
    assert not is_reused(stock, task)


def test_an_edited_config_is_neither_resumed_nor_evaluated(model, task, monkeypatch):
    command = "discover", "-m", model, "-t", task, "-n", 8, "-b", 2
    cli(*command, "-o", "first.pt")
    save = cache.PartialFile.save

    def save_then_stop(self, state):
        save(self, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cache, "SECONDS_BETWEEN", 0)
        patch.setattr(cache.PartialFile, "save", save_then_stop)
        cli(*command, status=1)
    assert list(Path("results").glob("*.partial"))
    edit_config(model, use_cache=False)
    cli("evaluate", "-a", "first.pt", "--pillars", "patching")
    edit_config(model, rms_norm_eps=0.5)
    assert "Resumed" not in cli(*command).stderr
    assert "rms_norm_eps (0.5, not 1e-06)" in cli("evaluate", "-a", "first.pt", status=2).stderr


def test_report_shows_only_a_current_evaluation_of_the_circuits_own_model(
    model, other_model, task, tmp_path
):
    def shown(*flags):
        cli("report", "c.pt", "-o", "page.html", *flags)
        return Path("page.html").read_text()

    cli("discover", "-m", model, "-t", task, "-n", 24, "-o", "c.pt")
    cli("evaluate", "-a", "c.pt", "-m", other_model, "--allow-other-weights")
    assert 'id="findings"' not in shown("--no-evaluate")
    assert "The evaluation is of another model" in shown("-r", "c_report.json")
    cli("evaluate", "-a", "c.pt")
    assert "On 24 rows" in shown("--no-evaluate")
    unseen = json.loads(Path("c_report_2.json").read_text())["lines"]
    write_task(tmp_path, [row for line, row in enumerate(MANY_ROWS, 2) if line != unseen[0]])
    assert 'id="findings"' not in shown("--no-evaluate")
    assert "On 23 rows" in shown()
    assert "c_report.html" not in cli("report", "c.pt", "-r", "c_report.json").stdout
    (tmp_path / "rows.csv").write_text("question,answer\nIt is,Rome")
    assert 'id="findings"' not in shown("--no-evaluate")


def test_a_different_result_gets_a_name_of_its_own(model, other_model, task):
    base = "discover", "-t", task, "-n", 8, "-a", "eap"
    variants = [
        ("-m", model),
        ("-m", model, "--seed", 1),
        ("-m", model, "--intervention", "zero"),
        ("-m", model, "-s", 0.5),
        ("-m", other_model),
    ]
    written = {}
    for count, flags in enumerate(variants, 1):
        cli(*base, *flags)
        now = {path: path.read_bytes() for path in Path("results").glob("*.pt")}
        assert len(now) == count and now.items() >= written.items()
        written = now
    cli(*base, *variants[1], "-b", 2)
    assert len(list(Path("results").glob("*.pt"))) == len(variants)


def test_a_config_finds_its_own_circuit_again(able, able_folder, task):
    able(8), able(16)
    discovery = {"algorithm": "eap-ig", "task": str(task), "data_params": {"num_examples": 16}}
    config = {"model": {"name": str(able_folder), "precision": "float32"}, "discovery": discovery}
    assert evaluate_circuit(config, pillars="patching").num_examples == len(MANY_ROWS) - 16
    with pytest.raises(InputError, match="No circuit like"):
        evaluate_circuit(config | {"pruning": {"target_sparsity": 0.3}})


def test_when_the_data_changes_the_earlier_circuit_is_set_aside_with_its_report(
    model, task, tmp_path
):
    command, stem = ("discover", "-m", model, "-t", task), "results/eap-ig_final_capitals_node"
    cli(*command, "--evaluate")
    first = load_circuit(f"{stem}.pt")
    write_task(tmp_path, MANY_ROWS[:12])
    cli(*command)
    assert len(load_circuit(f"{stem}.pt").provenance.lines) == 12
    assert load_circuit(f"{stem}_earlier.pt").scores == first.scores
    assert Path(f"{stem}_earlier_report.json").exists() and not Path(f"{stem}_report.json").exists()


def test_a_plain_evaluate_leaves_a_richer_report(able):
    able(output_path="c.pt")
    cli("evaluate", "-a", "c.pt", "--pillars", "patching,stability", "--set", "n_stability_runs=2")
    richer = Path("c_report.json").read_bytes()
    for _ in range(2):
        assert "c_report_2.json" in cli("evaluate", "-a", "c.pt").stdout
    assert Path("c_report.json").read_bytes() == richer


def test_compare_keeps_earlier_rows_and_tells_like_named_models_apart(model, other_model, task):
    command = "compare", "-t", task, "-n", 8, "-a", "eap", "-o", "out"
    cli(*command, "-m", model)
    cli(*command, "-m", other_model)
    with Path("out/table.csv").open() as file:
        earlier, latest = csv.DictReader(file)
    assert "earlier run" in earlier["note"] and "earlier run" not in latest["note"]
    models = [load_circuit(Path("out", row["circuit"])).model_name for row in (earlier, latest)]
    assert models == [str(model), str(other_model)]


def test_no_local_path_reaches_a_page_or_a_json_file(model, tmp_path):
    rows = [*MANY_ROWS, ["It is", "", "Tom is", " Rome"]]
    task = write_task(tmp_path, rows, source={"type": "csv", "path": str(tmp_path / "rows.csv")})
    pipeline = Pipeline(model, task, output_dir=tmp_path / "out").discover(n_examples=8)
    pipeline.evaluate("generalization", target_task=task).visualize()
    pipeline.prune(repair="none").export(tmp_path / "out/pruned")
    files = [path for path in (tmp_path / "out").rglob("*") if path.suffix in (".json", ".html")]
    assert len(files) > 6
    assert [path.name for path in files if tmp_path.name in path.read_text()] == []


EXPORT = """
import os, sys
from circuitkit_algos.export import huggingface
from circuitkit_cli.main import main
huggingface.model_card = lambda *_: os.kill(os.getpid(), int(os.environ["SIGNAL"]))
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_killed_export_leaves_no_hidden_copy(able):
    command = ["prune", "-a", str(able(8).artifact_path), "--repair", "none", "-o", "out/model"]

    def left_after(number):
        settings = os.environ | {"SIGNAL": str(int(number))}
        subprocess.run([sys.executable, "-c", EXPORT, *command], env=settings, capture_output=True)
        return [path.name for path in Path("out").iterdir()]

    assert left_after(signal.SIGTERM) == []
    assert left_after(signal.SIGKILL) == ["model.partial"]
    cli(*command)
    assert [path.name for path in Path("out").iterdir()] == ["model"]


def test_a_failed_write_is_a_short_error(able, monkeypatch):
    def full_disk(*_, **__):
        raise Exception("I/O error: No space left on device (os error 28)")

    command = "prune", "-a", able(8).artifact_path, "--repair", "none", "-o", "out"
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", full_disk)
    assert "No space left" in cli(*command, status=2).stderr
    assert not list(Path().glob("*out*"))


def test_running_out_of_memory_while_timing_keeps_the_export(able, monkeypatch):
    def too_large(models):
        torch.empty(2**50, dtype=torch.uint8)

    monkeypatch.setattr("circuitkit_algos.export.huggingface._tokens_per_second", too_large)
    neurons = able(8, discovery__level="neuron").artifact_path
    said = cli("prune", "-a", neurons, "--repair", "none", "-o", "out").stdout
    assert "for lack of memory" in said and Path("out/model.safetensors").exists()


@pytest.mark.parametrize(
    "message",
    [
        "[enforce fail at alloc_cpu.cpp:121] DefaultCPUAllocator: not enough memory: you tried",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_every_allocators_complaint_is_recognised(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


def test_the_library_leaves_its_hosts_allocator_alone(monkeypatch):
    called = []
    monkeypatch.setattr("ctypes.CDLL", lambda name: called.append(name) or 1 / 0)
    tiny.wrap(tiny.stock("llama"))
    assert called == []
