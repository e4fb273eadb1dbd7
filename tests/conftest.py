import os
import shutil

import huggingface_hub
import pytest
from hypothesis import settings

from circuitkit import discover_circuit
from circuitkit.plugins.registry import registry

import tiny
from helpers import MANY_ROWS, write_task

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")

# The hub's HTTP client overflows on a wait of 25 days or more.
hub_constants = huggingface_hub.constants
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 10**6)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Default output paths are relative, and must not land in the checkout."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What one test registers, the next does not see."""
    monkeypatch.setattr(registry(), "offers", list(registry().offers))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-llama"
    tiny.stock("llama").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def able_folder(tmp_path_factory):
    """A tiny model that does the capitals task."""
    folder = tmp_path_factory.mktemp("models") / "able-llama"
    tiny.trained("llama", MANY_ROWS).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def able(able_folder, tmp_path):
    """Discover on 24 of the capitals task's rows, with a model that does it."""

    def run(rows=24, task=None, **overrides):
        discovery = {"algorithm": "eap-ig", "task": str(task or write_task(tmp_path, MANY_ROWS))}
        config = {
            "model": {"name": str(able_folder), "precision": "float32"},
            "discovery": discovery,
        }
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        return discover_circuit(config, {"discovery.data_params.num_examples": rows} | overrides)

    return run


@pytest.fixture
def discover(tiny_folder):
    """Discover on a task with the tiny model; keywords go under `discovery`."""

    def run(task, **settings):
        discovery = {"algorithm": "eap", "task": str(task)} | settings
        model = {"name": str(tiny_folder), "precision": "float32"}
        return discover_circuit({"model": model, "discovery": discovery})

    return run


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in f"{flags} disable-component-update disable-sync window-size=1400,1500".split():
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session
