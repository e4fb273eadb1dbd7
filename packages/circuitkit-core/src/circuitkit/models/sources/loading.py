"""Load a Hugging Face model and its tokenizer, or take those that are already loaded."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from circuitkit.config.sections import ModelConfig
from circuitkit.errors import InputError, first_line, is_out_of_memory
from circuitkit.models.sources.adapters import (
    adapter_weights,
    base_of,
    has_own_file,
    unwrapped,
    with_adapter,
)
from circuitkit.models.sources.quantized import QUANTIZED
from circuitkit.models.twin import main_device, uncompiled
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Family
from circuitkit.plugins.registry import registry
from circuitkit.processes import on_this_machine

WHAT_A_MODEL_IS = (
    "A model is a Hugging Face id such as gpt2, or a folder written by save_pretrained."
)
WHAT_AN_ADAPTER_IS = (
    "An adapter is a folder or a hub id with an adapter_config.json for this model."
)
UNNAMED_MODEL = "model"
WEIGHTS_SHARE = 0.7
"""Of each device, under a device map. The rest is for activations and the float32 embeddings."""
DEQUANTIZED_AT_LOAD = ("compressed-tensors", "fp8", "mxfp4")
"""The methods whose checkpoints transformers can read straight into plain weights."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def _reading(name: str, part: str, advice: str = WHAT_A_MODEL_IS) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
        if is_out_of_memory(error):
            raise
        if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
            raise InputError(
                f"'{name}' is gated. Sign in at https://huggingface.co/{name} and accept its "
                "terms. Once access is granted, run `hf auth login`, or set HF_TOKEN to a token of "
                "that account that may read gated repositories."
            ) from error
        if any(isinstance(cause, RevisionNotFoundError) for cause in _causes(error)):
            advice = "model.revision must be one of its branches, tags or commits."
        elif isinstance(error, ImportError):
            advice = " ".join(re.findall(r"`pip install[^`]*`", str(error))[:1])
            advice = "" if advice in first_line(error) else f"Try {advice}."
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


def find_family(config: Any) -> Family:
    """Return the corrections for a model's type or its text tower's. Most types need none."""
    kinds = config.model_type, config.get_text_config(decoder=True).model_type
    known = [kind for kind in kinds if kind in registry().names(Family)]
    return registry().find(Family, known[0]) if known else Family(config.model_type)


def auto_class(config: Any, name: str) -> Any:
    """Return the transformers class that loads this model with its language-model head."""
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder:
        if is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    kind = "an encoder-decoder" if config.is_encoder_decoder else f"a '{config.model_type}'"
    raise InputError(f"'{name}' is {kind} model, and not a causal language model")


def _hub_keywords(model: ModelConfig) -> dict[str, Any]:
    revision = {"revision": model.revision} if model.revision else {}
    return {"trust_remote_code": model.trust_remote_code, **revision}


def _with_base(model: ModelConfig) -> ModelConfig | None:
    """If the section names an adapter as its model, the one that names that adapter's base."""
    with _reading(model.name, "config"):
        base = base_of(model.name, model.revision)
    if base and (model.adapter or model.revision):
        raise InputError(
            f"'{model.name}' is an adapter. With model.adapter or model.revision, model.name must "
            f"be the base model, such as {base[0]}"
        )
    return base and attrs.evolve(model, name=base[0], revision=base[1], adapter=model.name)


def load_config(model: ModelConfig) -> tuple[ModelConfig, Any]:
    """Return the section with a base model's name, and the config of that causal language model."""
    for key, name in (("model", model.name), ("adapter", model.adapter or "")):
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise InputError(f"There is no {key} folder at {name}")
    if model.revision and Path(model.name).is_dir():
        raise InputError(f"model.revision is for a model on the hub, and {model.name} is a folder")
    try:
        with _reading(model.name, "config"):
            config = transformers.AutoConfig.from_pretrained(model.name, **_hub_keywords(model))
    except InputError:
        if based := _with_base(model):
            return load_config(based)
        raise
    auto_class(config, model.name)
    return model, config


def _placement(device_map: Any) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    if on_this_machine()[1] > 1:
        raise InputError("model.device_map uses a whole machine, so start one process on each")
    if isinstance(device_map, Mapping):  # YAML gives a GPU's number as text
        return {"device_map": {k: int(v) if str(v).isdigit() else v for k, v in device_map.items()}}
    from accelerate.utils import get_max_memory

    room = {place: int(WEIGHTS_SHARE * size) for place, size in get_max_memory().items()}
    return {"device_map": device_map, "max_memory": room}


def load_stock(model: ModelConfig, config: Any, auto: Any, monitor: Monitor) -> Any:
    """Return the model as transformers loads it, in the dtype of its checkpoint."""
    name = model.name
    quantization = getattr(config, "quantization_config", None) or {}
    # transformers would unpack all layers by the first scheme, so others are left for later.
    has_one_scheme = len(quantization.get("config_groups") or ()) <= 1
    if quantization.get("quant_method") in DEQUANTIZED_AT_LOAD and has_one_scheme:
        quantization["dequantize"] = True
        monitor.note(QUANTIZED.format(name))
    advice = "Check model.device_map." if model.device_map else WHAT_A_MODEL_IS
    placement = _placement(model.device_map) if model.device_map else {}
    with _reading(name, "weights", advice):
        stock, report = auto.from_pretrained(
            name,
            config=config,
            dtype="auto",
            output_loading_info=True,
            **_hub_keywords(model),
            **placement,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' lacks {len(missing)} weights, such as {missing[0]}, which would be random. "
            "Use a whole checkpoint of a causal language model."
        )
    scales = sorted(key for key in report["unexpected_keys"] if "weight_scale" in key)
    if scales and not quantization:
        raise InputError(
            f"'{name}' is quantized, and its scales, such as {scales[0]}, were not applied, since "
            "its config.json has no quantization_config."
        )
    return stock


def _load_with_adapter(model: ModelConfig, config: Any, monitor: Monitor) -> Any:
    """An adapter's weights are named after the class that it was trained on."""
    auto = auto_class(config, model.name)
    if not model.adapter:
        return load_stock(model, config, auto, monitor)
    with _reading(model.adapter, "adapter", WHAT_AN_ADAPTER_IS):
        weights = adapter_weights(model.adapter)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and any(".language_model." in key for key in weights):
        auto = transformers.AutoModelForImageTextToText
    stock = load_stock(model, config, auto, monitor)
    with _reading(model.adapter, "adapter", WHAT_AN_ADAPTER_IS):
        return with_adapter(stock, model.adapter, weights)


def load_tokenizer(model: ModelConfig) -> Any:
    """Load a tokenizer, but never that of `mistral_common`, which has no chat template."""
    with _reading(model.name, "tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            model.name, mistral_format=False, **_hub_keywords(model)
        )


def _tokenizer_source(model: ModelConfig) -> ModelConfig:
    """An adapter may come with a tokenizer of its own, for its chat template or new tokens."""
    if model.adapter and has_own_file(model.adapter, "tokenizer_config.json"):
        return attrs.evolve(model, name=model.adapter, revision=None)
    return model


def require_model(given: Any) -> Any:
    """Return what was given as a loaded model, or refuse it if it is none."""
    if not isinstance(unwrapped(given), transformers.PreTrainedModel):
        raise InputError(
            f"`model` must be a loaded transformers model, not a {type(given).__name__}"
        )
    return given


def load_parts(
    config: ModelConfig, monitor: Monitor, stock: Any, tokenizer: Any
) -> tuple[Any, Any, torch.device]:
    """Return the model, its tokenizer and the device. Those given replace the named ones."""
    name, is_given = config.name, stock is not None
    if is_given:
        require_model(stock)
    if is_given and config.adapter:
        raise InputError(
            "`adapter` goes with a model's name. For a loaded model, give "
            "`PeftModel.from_pretrained(model, adapter)` as the model"
        )
    follows_stock = config.device == "auto" and (is_given or config.device_map)
    device = None if follows_stock else find_device(config.device)
    if not is_given:
        config, architecture = load_config(config)
        stock = _load_with_adapter(config, architecture, monitor)
    stock = uncompiled(stock)
    if stock.config.is_encoder_decoder or stock.get_output_embeddings() is None:
        auto_class(stock.config, name)
        raise InputError(f"'{name}' has no language-model head; load it with AutoModelForCausalLM")
    if tokenizer is None and is_given and not stock.name_or_path and name == UNNAMED_MODEL:
        raise InputError("This model has no name to find its tokenizer by; give `tokenizer=`")
    if tokenizer is None:
        tokenizer = load_tokenizer(_tokenizer_source(config))
    elif type(tokenizer).__name__ == "MistralCommonBackend":
        source = getattr(tokenizer, "name_or_path", None) or name
        tokenizer = load_tokenizer(attrs.evolve(config, name=source))
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"'{name}' has no tokenizer files; save the tokenizer beside the model")
    return stock, tokenizer, device or main_device(stock)
