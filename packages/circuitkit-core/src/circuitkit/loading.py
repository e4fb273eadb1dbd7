"""Load a Hugging Face model, or take one that is already loaded, and ready it for the engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from circuitkit.config.discovery import ModelConfig
from circuitkit.engine.checks import check_family
from circuitkit.engine.model import Model
from circuitkit.engine.products import is_native
from circuitkit.errors import InputError, first_line
from circuitkit.hookspecs import Family
from circuitkit.monitor import Monitor
from circuitkit.plugins import registry


@contextlib.contextmanager
def _reading(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
        raise InputError(
            f"Cannot load the {part} of '{name}': {first_line(error).rstrip('.')}. "
            "A model is a Hugging Face id such as gpt2, or a folder written by save_pretrained."
        ) from error


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
    if (device.index or 0) >= count[device.type]:
        raise InputError(f"model.device: this machine has no '{name}'; use auto or cpu")
    return device


def find_family(name: str, config: Any) -> Family:
    supported = registry().names(Family)
    if config.model_type not in supported:
        raise InputError(
            f"'{name}' is a '{config.model_type}' model, which is not supported. The supported "
            f"types are {', '.join(supported)}; a plugin can add others."
        )
    return registry().find(Family, config.model_type)


def load_stock(name: str, trust_remote_code: bool = False) -> Any:
    """The model as transformers loads it, in the dtype of its checkpoint."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"There is no model folder at {name}")
    with _reading(name, "config"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    find_family(name, config)
    with _reading(name, "weights"):
        stock, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype="auto",
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' lacks {len(missing)} weights, such as {missing[0]}, which would be random. "
            "Use a whole checkpoint of a causal language model."
        )
    return stock


@torch.inference_mode(False)
def load_model(
    config: ModelConfig, monitor: Monitor, stock: Any = None, tokenizer: Any = None
) -> Model:
    """`stock` and `tokenizer` are used in place of the named ones when given, and not changed."""
    name = config.name
    monitor.progress(f"Loading {name}", 0)
    follows_stock = stock is not None and config.device == "auto"
    device = stock.device if follows_stock else find_device(config.device)
    stock = load_stock(name, config.trust_remote_code) if stock is None else stock
    family = find_family(name, stock.config)
    if stock.get_output_embeddings() is None:
        raise InputError(f"'{name}' has no language-model head; load it with AutoModelForCausalLM")
    if tokenizer is None:
        with _reading(name, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=config.trust_remote_code
            )
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"'{name}' has no tokenizer files; save the tokenizer beside the model")
    try:
        model = Model(name, stock, tokenizer, family, device)
    except AttributeError as error:
        raise InputError(f"The family '{family.name}' does not fit '{name}': {error}") from error
    check_family(model)
    precision = getattr(torch, config.precision)
    if not is_native(precision, device):
        monitor.note(f"Using float32: this {device.type} has no fast {config.precision} product.")
        precision = torch.float32
    model.set_precision(precision)
    monitor.progress(f"Loading {name}", 1)
    return model
