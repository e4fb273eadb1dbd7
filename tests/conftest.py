import pytest
from hypothesis import settings

import tiny
from circuitkit import discover_circuit

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Default output paths are relative, and must not land in the checkout."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-llama"
    tiny.stock("llama").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def discover(tiny_folder):
    """Discover on a task with the tiny model; keywords go under `discovery`."""

    def run(task, **settings):
        discovery = {"algorithm": "eap", "task": str(task)} | settings
        model = {"name": str(tiny_folder), "precision": "float32"}
        return discover_circuit({"model": model, "discovery": discovery})

    return run
