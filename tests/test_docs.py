"""Run every example in the docs, in order, with tiny models standing in for the real ones."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import tiny
from helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    # A local folder wins over a hub id of the same name.
    for name, layers in (("gpt2", 3), ("distilgpt2", 2)):
        tiny.stock("gpt2", max_position_embeddings=512, num_hidden_layers=layers).save_pretrained(
            name
        )
        tiny.tokenizer().save_pretrained(name)
    # Random weights do no task, and a transfer would stop there.
    monkeypatch.setattr("circuitkit_algos.transfer.study._Study._has_signal", lambda *_: True)
    monkeypatch.setattr("circuitkit.Evaluation.has_signal", True)
    monkeypatch.setattr("circuitkit_algos.applying.general_text.PASSAGE_TOKENS", 16)
    # The tiny tokenizer leaves a generated task few rows, which the first draws find.
    monkeypatch.setattr("circuitkit_tasks.generated.splits.MAX_DRAWS", 10_000)
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            script = Path(f"example_{len(names)}.py")  # nnsight reads a trace's source file
            script.write_text(code)
            exec(compile(code, script.resolve(), "exec"), names)
        elif language == "yaml":
            name = code.splitlines()[0].removeprefix("# ")
            Path(name).write_text(code)
            cli("validate-config", "-c", name)
        elif language == "bash":
            for command in re.findall(
                r"(?:^|&& )circuitkit (.*)", code.replace("\\\n", ""), re.MULTILINE
            ):
                cli(*shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_what_the_docstrings_say():
    page = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render"]()
    assert "### discover\n" in page and "- `keep_top(count, signed=False)`: Return" in page
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "run docs/generate_api.py"
