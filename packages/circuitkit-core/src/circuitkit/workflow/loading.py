"""Load the model for a job, and make sure that a circuit is one of that model's."""

import os
from typing import Any

import torch

from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ModelConfig
from circuitkit.engine.proving import proved_model
from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph
from circuitkit.models.kernels.memory import LEFTOVERS
from circuitkit.models.kernels.products import default_torch_modes, is_native
from circuitkit.models.model import Model
from circuitkit.models.sources.adapters import has_adapter
from circuitkit.models.sources.loading import UNNAMED_MODEL, find_family, load_parts
from circuitkit.models.sources.plain import plain_model
from circuitkit.monitor import Monitor


@default_torch_modes()
def load_model(
    config: ModelConfig,
    monitor: Monitor,
    stock: Any = None,
    tokenizer: Any = None,
    *,
    frugal: bool = False,
) -> Model:
    """Load a model, check the engine against it, and set its precision.

    `stock` and `tokenizer` are used in place of the named ones when given, and are not changed. A
    `frugal` model holds no copy of its weights, which suits a job of few passes.
    """
    monitor.progress(f"Loading {config.name}", 0)
    LEFTOVERS.free()
    given, tokenizer, device = load_parts(config, monitor, stock, tokenizer)
    try:
        stock = plain_model(given, config.name, device, monitor)
        model = proved_model(config.name, stock, tokenizer, find_family(stock.config), device)
    except torch.OutOfMemoryError:
        advice = (
            "Give it less in model.device_map." if config.device_map else "Try `device_map='auto'`."
        )
        raise InputError(
            f"The weights of '{config.name}' do not fit on {device}. {advice}"
        ) from None
    model.given = given
    precision = getattr(torch, config.precision)
    if precision != torch.float32 and has_adapter(given):
        monitor.note(f"Using float32: {config.precision} would round part of the adapter away.")
        precision = torch.float32
    if not is_native(precision, device):
        monitor.note(f"Using float32: this {device.type} has no fast {config.precision} product.")
        precision = torch.float32
    model.asked_precision = precision
    model.set_precision(precision, frugal)
    monitor.progress(f"Loading {config.name}", 1)
    return model


def name_and_stock(model: Any) -> tuple[str, Any]:
    """Split a `model` argument into a name, and the loaded model if it is one."""
    if isinstance(model, str | os.PathLike):
        return str(model), None
    return getattr(model, "name_or_path", "") or UNNAMED_MODEL, model


def model_config_for(circuit: ScoredGraph, model: Any, **settings: Any) -> ModelConfig:
    """Describe the circuit's own model, unless `model` names another or is one.

    A stored circuit never decides the device, nor whether remote code may run.
    """
    if model is None and not circuit.model_name:
        raise InputError("This circuit does not say which model it is for; give one with `model=`")
    name = circuit.model_name if model is None else name_and_stock(model)[0]
    found_with = circuit.provenance.found_with
    own = {"precision": found_with.precision}
    if name == circuit.model_name and name_and_stock(model)[1] is None:
        own |= {"revision": found_with.revision, "adapter": found_with.adapter}
    given = {key: value for key, value in settings.items() if value is not None}
    return from_keywords(ModelConfig, name=name, **own | given)


def check_fit(circuit: ScoredGraph, model: Model, allow_other_weights: bool) -> None:
    """Refuse a circuit that was found on another model."""
    wrong = []
    for key in circuit.graph.shape_keys:
        then, now = getattr(circuit.graph.shape, key), getattr(model.shape, key)
        is_known = then is False or then != 0  # an imported file may leave a size out
        if is_known and then != now:
            wrong.append(f"{key} {then}, not {now}")
    if not wrong and circuit.graph.shape.irregular != model.shape.irregular:
        wrong.append("other kinds of layer")
    if wrong:
        raise InputError(
            f"The circuit is for another model than '{model.name}': it has {'; '.join(wrong)}. "
            f"Use {circuit.model_name or 'the model that it was found on'}."
        )
    if not allow_other_weights and (difference := model_difference(circuit, model)):
        raise InputError(
            f"The circuit is for another model: '{model.name}' differs from "
            f"'{circuit.model_name}' as it was when the circuit was found, in {difference}. Pass "
            "`allow_other_weights=True` if that is meant, or give the adapter that it had."
        )


def model_difference(circuit: ScoredGraph, model: Model) -> str | None:
    """Say how a model of the circuit's shape differs from the one it was found on, if it does."""
    origin, now = circuit.provenance, model.settings
    if origin.model_fingerprint and not model.has_fingerprint(origin.model_fingerprint):
        return "its weights"
    # A key that only one side has comes from another version of transformers.
    changed = [
        f"{key} ({now[key]}, not {then})"
        for key, then in origin.model_settings.items()
        if now.get(key, then) != then
    ]
    return ", ".join(changed) or None
