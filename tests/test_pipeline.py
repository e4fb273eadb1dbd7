import json
import math
from pathlib import Path

import pytest
import torch
import yaml

from circuitkit import Pipeline, load_circuit
from circuitkit.models.sources import loading

from helpers import CAPITALS, MANY_ROWS, cli, write_task


@pytest.fixture
def pipeline_file(able_folder, tmp_path):
    write_task(tmp_path, MANY_ROWS)

    def write(**changes):
        keys = {
            "model": str(able_folder),
            "task": "task.yaml",
            "output_dir": "./results",
            "discovery": {"sparsity": 0.5, "n_examples": 24, "ig_steps": 2},
            "evaluate": {"pillars": ["patching"]},
            "applications": [
                {"type": "prune", "sparsity": 0.1, "scope": "heads", "text_tokens": 256}
            ],
            "export": {"path": "./checkpoints/pruned"},
        }
        kept = {key: value for key, value in (keys | changes).items() if value is not None}
        (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(kept, sort_keys=False))
        return tmp_path / "pipeline.yaml"

    return write


def reused(path):
    said = cli("run", path).stderr
    return [stage for stage in ("discovery", "evaluation", "export") if f"earlier {stage}" in said]


def test_a_run_loads_once_and_writes_everything(pipeline_file, monkeypatch):
    loads, load = [], loading.load_stock
    monkeypatch.setattr(loading, "load_stock", lambda *args: loads.append(1) or load(*args))
    assert "valid pipeline" in cli("validate-config", "-c", pipeline_file()).stdout
    assert "1 of 12 heads" in cli("run", pipeline_file()).stdout
    assert len(loads) == 1
    assert len(load_circuit("results/eap-ig_able-llama_capitals_node.pt").pruned) == 6 + 1
    assert json.loads(Path("results/faithfulness_report.json").read_text())["patching_score"]
    assert Path("results/faithfulness_report.html").exists()
    card = Path("checkpoints/pruned/README.md").read_text()
    assert all(
        text in card
        for text in ("logit_diff", "Accuracy", "Loss on", "Parameters", "Bytes", "Speed")
    )
    assert str(Path.cwd().parent.parent) not in card


def test_a_rerun_reuses_what_has_not_changed(pipeline_file, tmp_path):
    assert reused(pipeline_file()) == []
    assert reused(pipeline_file()) == ["discovery", "evaluation", "export"]
    zeroing = {"prune": {"repair": "none"}}
    assert reused(pipeline_file(applications=zeroing)) == ["discovery", "evaluation"]
    Path("results/faithfulness_report.json").write_text("{}")
    assert reused(pipeline_file(applications=zeroing)) == ["discovery", "export"]
    sparser = {"sparsity": 0.7, "n_examples": 24, "ig_steps": 2}
    assert reused(pipeline_file(applications=zeroing, discovery=sparser)) == ["discovery"]
    write_task(tmp_path, MANY_ROWS[1:])
    assert reused(pipeline_file(applications=zeroing, discovery=sparser)) == []


def test_the_whole_file_is_checked_before_any_work(pipeline_file):
    path = pipeline_file(
        model="./gone",
        discovery={"sparsity": 30, "n_example": 3},
        evaluate={"pillars": ["patchng"]},
        applications=[
            {"type": "selective_finetune", "top_fraction": 20},
            {"type": "prun"},
            {"type": "prune", "text": "gone.txt"},
        ],
        export={"path": ".", "push_to_hub": True},
        benchmark={"tasks": ["mmlu"], "limit": 0},
        visualize={"mode": "dashboard"},
    )
    said = cli("run", path, status=2).stderr
    for fault in (
        "discovery.sparsity (line 5)",
        "discovery.n_example ",
        "did you mean 'patching'",
        "top_fraction",
        "did you mean 'prune'",
        "no file at",
        "push_to_hub",
        "benchmark.limit",
        "visualize.mode",
    ):
        assert fault in said
    assert not list(Path().iterdir())


def test_a_failed_stage_fails_the_run(pipeline_file):
    path = pipeline_file(applications=[{"type": "prune", "protect_layers": [9]}])
    assert "protect_layers" in cli("run", path, status=2).stderr
    assert not Path("checkpoints").exists()


def test_custom_data_fills_templates_and_can_be_evaluated_later(pipeline_file, tmp_path):
    lines = [f"{a},{b},{c},{d}" for a, b in CAPITALS.items() for c, d in CAPITALS.items() if a != c]
    (tmp_path / "lands.csv").write_text("\n".join(["land,city,other,foil", *lines]))
    custom = {
        "path": "lands.csv",
        "clean_prompt": "The capital of {land} is",
        "clean_answer": " {city}",
        "corrupt_prompt": "The capital of {other} is",
        "corrupt_answer": " {foil}",
    }
    cli(
        "run",
        pipeline_file(
            task=None,
            custom_data=custom,
            applications=None,
            export=None,
            visualize={"output": "page.html"},
        ),
    )
    (path,) = Path("results").glob("*.pt")
    assert (
        "".join(load_circuit(path).provenance.examples[0]["clean"]) == "<s>The capital of France is"
    )
    assert Path("page.html").exists() and "12 rows" in cli("evaluate", "-a", path).stdout


def test_the_class_chains_and_agrees_with_the_file(pipeline_file, able_folder, tmp_path):
    cli("run", pipeline_file())
    pipeline = Pipeline(able_folder, task=tmp_path / "task.yaml")
    pipeline.discover(sparsity=0.5, n_examples=24, ig_steps=2).evaluate(["patching"])
    pipeline.prune(sparsity=0.1, scope="heads", text_tokens=256).export("chained")
    assert dict(pipeline.report) | {"notes": 0} == json.loads(
        Path("results/faithfulness_report.json").read_text()
    ) | {"notes": 0}
    assert (
        Path("chained/model.safetensors").read_bytes()
        == Path("checkpoints/pruned/model.safetensors").read_bytes()
    )


def test_a_benchmark_scores_a_local_task_before_and_after(pipeline_file):
    choices = [" Paris", " Rome", " Berlin"]
    rows = [{"q": f"The capital of {land} is", "a": n % 3} for n, land in enumerate("ABCDEFGH")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "q",
        "doc_to_target": "{{ " + str(choices) + "[a] }}",
        "metric_list": [{"metric": "perplexity"}],
    }
    path = Path(pipeline_file(benchmark={"tasks": ["harness.yaml"], "limit": 6}))
    path.with_name("harness.yaml").write_text(yaml.safe_dump(task))
    pipeline = Pipeline.run(path)

    def perplexity(stock):
        encode, total = pipeline.engine.tokenizer.encode, 0
        for row in rows[:6]:
            tokens = torch.tensor(encode(row["q"] + choices[row["a"]]))
            chances = stock(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
            total -= chances[len(encode(row["q"])) - 1 :].sum().item()
        return math.exp(total / 6)

    expected = perplexity(pipeline.model), perplexity(pipeline.pruned_model)
    assert pipeline.outcomes[-2].effects["capitals: perplexity"] == pytest.approx(
        expected, rel=1e-3
    )
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)
    assert "capitals (6 rows, 0-shot)" in (pipeline.written[-1] / "README.md").read_text()
