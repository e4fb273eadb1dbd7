"""Load a Hugging Face model, or take one that is already loaded, and ready it for the engine."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from circuitkit.config.sections import ModelConfig
from circuitkit.errors import InputError, first_line, is_out_of_memory
from circuitkit.models.model import Model
from circuitkit.models.twin import main_device, uncompiled
from circuitkit.plugins.offers import Family
from circuitkit.plugins.registry import registry
from circuitkit.processes import on_this_machine

WHAT_A_MODEL_IS = (
    "A model is a Hugging Face id such as gpt2, or a folder written by save_pretrained."
)
WEIGHTS_SHARE = 0.7
"""Of each device, under a device map. The rest is for activations and the float32 embeddings."""


@contextlib.contextmanager
def _reading(name: str, part: str, advice: str = WHAT_A_MODEL_IS) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot load the {part} of '{name}': {first_line(error).rstrip('.')}. {advice}"
        ) from error


def find_device(name: str) -> torch.device:
    """Return the device that a config's name means on this machine."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and torch.cuda.is_available():
        number, neighbours = on_this_machine()
        index = (
            number % torch.cuda.device_count() if neighbours > 1 else torch.cuda.current_device()
        )
        return torch.device("cuda", index)
    device = torch.device(name)
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
    if (device.index or 0) >= count[device.type]:
        raise InputError(f"model.device: this machine has no '{name}'; use auto or cpu")
    return device


def find_family(name: str, config: Any) -> Family:
    """Return the family of a model's config, or refuse the model."""
    supported = registry().names(Family)
    if config.model_type not in supported:
        raise InputError(
            f"'{name}' is a '{config.model_type}' model, which is not supported. The supported "
            f"types are {', '.join(supported)}; a plugin can add others."
        )
    return registry().find(Family, config.model_type)


def load_config(name: str, trust_remote_code: bool) -> Any:
    """Return the config of a model, provided that it exists and is supported."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"There is no model folder at {name}")
    with _reading(name, "config"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    find_family(name, config)
    return config


def _placement(device_map: Any) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    if on_this_machine()[1] > 1:
        raise InputError("model.device_map uses a whole machine, so start one process on each")
    if isinstance(device_map, Mapping):  # YAML gives a GPU's number as text
        return {"device_map": {k: int(v) if str(v).isdigit() else v for k, v in device_map.items()}}
    from accelerate.utils import get_max_memory

    room = {place: int(WEIGHTS_SHARE * size) for place, size in get_max_memory().items()}
    return {"device_map": device_map, "max_memory": room}


def load_stock(name: str, trust_remote_code: bool = False, device_map: Any = None) -> Any:
    """Return the model as transformers loads it, in the dtype of its checkpoint."""
    config = load_config(name, trust_remote_code)
    advice = "Check model.device_map." if device_map else WHAT_A_MODEL_IS
    placement = _placement(device_map) if device_map else {}
    with _reading(name, "weights", advice):
        stock, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype="auto",
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' lacks {len(missing)} weights, such as {missing[0]}, which would be random. "
            "Use a whole checkpoint of a causal language model."
        )
    if scales := sorted(key for key in report["unexpected_keys"] if "scale" in key):
        raise InputError(
            f"'{name}' is quantized, and its scales, such as {scales[0]}, were not applied. Use a "
            "checkpoint that is not quantized."
        )
    return stock


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Load a tokenizer, but never that of `mistral_common`, which has no chat template."""
    with _reading(name, "tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, mistral_format=False
        )


def load_twin(config: ModelConfig, stock: Any, tokenizer: Any) -> Model:
    """Make a `Model`. A given `stock` or `tokenizer` replaces the named one, and is not changed."""
    name = config.name
    if stock is not None and not isinstance(uncompiled(stock), transformers.PreTrainedModel):
        raise InputError(
            f"`model` must be a loaded transformers model, not a {type(stock).__name__}"
        )
    follows_stock = config.device == "auto" and (stock is not None or config.device_map)
    device = None if follows_stock else find_device(config.device)
    if stock is None:
        stock = load_stock(name, config.trust_remote_code, config.device_map)
    stock = uncompiled(stock)
    device = device or main_device(stock)
    family = find_family(name, stock.config)
    if stock.get_output_embeddings() is None:
        raise InputError(f"'{name}' has no language-model head; load it with AutoModelForCausalLM")
    if tokenizer is None or type(tokenizer).__name__ == "MistralCommonBackend":
        source = getattr(tokenizer, "name_or_path", None) or name
        tokenizer = load_tokenizer(source, config.trust_remote_code)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"'{name}' has no tokenizer files; save the tokenizer beside the model")
    try:
        model = Model(name, stock, tokenizer, family, device)
    except AttributeError as error:
        raise InputError(f"The family '{family.name}' does not fit '{name}': {error}") from error
    except torch.OutOfMemoryError:
        raise InputError(
            f"The weights of '{name}' do not fit on {device}. "
            + (
                "Give it less in model.device_map."
                if config.device_map
                else "Try `device_map='auto'`."
            )
        ) from None
    return model
