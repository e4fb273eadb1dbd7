"""Load a Hugging Face model, or take one that is already loaded, and ready it for the engine."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers

from circuitkit.circuit import Circuit
from circuitkit.config.discovery import ModelConfig
from circuitkit.config.document import checked
from circuitkit.engine.checks import check_family
from circuitkit.engine.model import Model
from circuitkit.engine.products import is_native, own_modes
from circuitkit.engine.twin import main_device, uncompiled
from circuitkit.errors import InputError, first_line, is_out_of_memory
from circuitkit.hookspecs import Family
from circuitkit.monitor import Monitor
from circuitkit.plugins import registry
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
    supported = registry().names(Family)
    if config.model_type not in supported:
        raise InputError(
            f"'{name}' is a '{config.model_type}' model, which is not supported. The supported "
            f"types are {', '.join(supported)}; a plugin can add others."
        )
    return registry().find(Family, config.model_type)


def load_config(name: str, trust_remote_code: bool) -> Any:
    """That of a model which exists and is supported."""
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
    """The model as transformers loads it, in the dtype of its checkpoint."""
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
    """Never the one of `mistral_common`, which has no chat template and wins if it is installed."""
    with _reading(name, "tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, mistral_format=False
        )


@own_modes()
def load_model(
    config: ModelConfig, monitor: Monitor, stock: Any = None, tokenizer: Any = None
) -> Model:
    """`stock` and `tokenizer` are used in place of the named ones when given, and not changed."""
    name = config.name
    if stock is not None and not isinstance(uncompiled(stock), transformers.PreTrainedModel):
        raise InputError(
            f"`model` must be a loaded transformers model, not a {type(stock).__name__}"
        )
    monitor.progress(f"Loading {name}", 0)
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
                else "Try --device-map auto."
            )
        ) from None
    check_family(model)
    precision = getattr(torch, config.precision)
    if not is_native(precision, device):
        monitor.note(f"Using float32: this {device.type} has no fast {config.precision} product.")
        precision = torch.float32
    model.asked_precision = precision
    model.set_precision(precision)
    monitor.progress(f"Loading {name}", 1)
    return model


def model_config_for(circuit: Circuit, model: Any, **settings: Any) -> ModelConfig:
    """The circuit's own model, unless `model` names another or is one.

    A stored circuit never decides the device, nor whether remote code may run.
    """
    named = isinstance(model, str | os.PathLike)
    name = str(model) if named else getattr(model, "name_or_path", "") or circuit.model_name
    if not name and model is None:
        raise InputError("This circuit does not say which model it is for; give one with --model")
    own = {"precision": circuit.provenance.config.get("model", {}).get("precision")}
    given = {key: value for key, value in settings.items() if value is not None}
    return checked(ModelConfig, name=name or "model", **own | given)


def load_for(
    circuit: Circuit, monitor: Monitor, model: Any, tokenizer: Any, **settings: Any
) -> Model:
    stock = None if isinstance(model, str | os.PathLike) else model
    return load_model(model_config_for(circuit, model, **settings), monitor, stock, tokenizer)


def check_fit(circuit: Circuit, model: Model, allow_other_weights: bool) -> None:
    """Refuse a circuit that was found on another model."""
    found, actual = attrs.asdict(circuit.graph.shape), attrs.asdict(model.shape)
    if circuit.graph.level != "edge":
        del found["parallel"]  # it changes only the edges, and some files do not record it
    # An imported circuit has 0 for the sizes that its file does not give.
    known = {key: value for key, value in found.items() if value or key == "parallel"}
    if wrong := [
        f"{key} {value}, not {actual[key]}" for key, value in known.items() if value != actual[key]
    ]:
        raise InputError(
            f"The circuit is for another model than '{model.name}': it has {'; '.join(wrong)}. "
            f"Use {circuit.model_name or 'the model that it was found on'}."
        )
    if not allow_other_weights and (difference := model_difference(circuit, model)):
        raise InputError(
            f"The circuit is for another model: '{model.name}' differs from "
            f"'{circuit.model_name}' as it was when the circuit was found, in {difference}. Pass "
            "--allow-other-weights if that is meant."
        )


def model_difference(circuit: Circuit, model: Model) -> str | None:
    """How a model of the circuit's shape differs from the one that it was found on, if it does."""
    origin, now = circuit.provenance, model.settings
    if origin.model_fingerprint and origin.model_fingerprint != model.fingerprint:
        return "its weights"
    # A key that only one side has comes from another version of transformers.
    changed = [
        f"{key} ({now[key]}, not {then})"
        for key, then in origin.model_settings.items()
        if now.get(key, then) != then
    ]
    return ", ".join(changed) or None
