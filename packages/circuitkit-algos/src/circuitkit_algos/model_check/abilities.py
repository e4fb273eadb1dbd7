"""`check_model`: run the engine's own checks on a model, and say what each one allows."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import attrs

from circuitkit import InputError, Level, Model, Monitor
from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ModelConfig
from circuitkit.engine.checks import check_length, check_level
from circuitkit.engine.proving import proved_model
from circuitkit.errors import first_line
from circuitkit.models.sources.loading import find_device, find_family, load_config, require_model
from circuitkit.plugins.registry import registry
from circuitkit.workflow.loading import load_model, name_and_stock
from circuitkit_algos.discovery.cdt import activation_of
from circuitkit_algos.model_check.miniature import WINDOW, miniature

SPEEDS = {
    "packed": "full speed, with prompts packed",
    "padded": "nearly full speed, with prompts padded",
    "plain": "slower, with every token of every prompt run in each pass",
}


@attrs.frozen
class Verdict:
    """Whether one thing works, with the reason if it does not and any limit if it does."""

    works: bool
    detail: str = ""


@attrs.frozen(repr=False)
class ModelCheck:
    """What can be done with a model."""

    name: str
    model_type: str
    from_config: bool
    """Whether the checks ran on a tiny random model of its architecture, and not on its weights."""
    verdicts: dict[str, Verdict]
    """By level, and then for the methods that need more than a level does."""

    @property
    def title(self) -> str:
        """What was checked."""
        checked = "a tiny random model built from its config" if self.from_config else "its weights"
        return f"{self.name} ({self.model_type}), checked on {checked}"

    def __repr__(self) -> str:
        width = max(map(len, self.verdicts))
        lines = [
            f"{name:{width}}  {'yes' if each.works else 'no ':3}  {each.detail}".rstrip()
            for name, each in self.verdicts.items()
        ]
        return "\n".join([self.title, *lines])


def _verdict(check: Callable[[], Any], detail: str = "") -> Verdict:
    try:
        check()
    except InputError as refusal:
        return Verdict(False, str(refusal).partition(": ")[2] or str(refusal))
    return Verdict(True, detail)


def _has_whole_mixtures(model: Model) -> bool:
    return any(b.feed_forward and not all(b.feed_forward.writers) for b in model.blocks)


def _nodes(model: Model) -> str:
    layers = model.shape.by_layer
    kinds = {
        "heads": any(layer.heads for layer in layers),
        "MLPs": any(layer.d_mlp or (layer.mlp and layer.experts) for layer in layers),
        "single experts": any(layer.experts for layer in layers),
        "each mixture of experts as one node": _has_whole_mixtures(model),
    }
    return f"{', '.join(kind for kind, has in kinds.items() if has)}; {SPEEDS[model.arrangement]}"


def _edges(model: Model) -> str:
    apart = [layer.own_inputs for layer in model.shape.by_layer if layer.heads]
    if all(apart):
        return "into each head's query, key and value"
    return f"into all of a layer's heads at once{', in some layers' * any(apart)}"


def verdicts(model: Model) -> dict[str, Verdict]:
    """Run every installed level's check on a loaded model, and read off its other abilities."""
    details = {"node": _nodes(model), "edge": _edges(model)}
    levels = sorted(registry().names(Level), key=lambda level: level != "node")
    found = {
        f"{level} level": _verdict(partial(check_level, model, level), details.get(level, ""))
        for level in levels
    }
    # Its own check needs the dictionaries, and this is all that it asks of a model.
    found["feature level"] = _verdict(partial(model.require, "stream", "it"))

    def rules() -> None:
        model.require("rules", "them")
        model.formula_norms()

    found["peap"] = _verdict(partial(model.require, "attention", "it"))
    found["relp, gim"] = _verdict(rules)
    found["cdt"] = found["relp, gim"]
    if found["cdt"].works:
        found["cdt"] = _verdict(partial(activation_of, model))
    limits = {
        "with `repair: none`": not model.can("stream"),
        "not its mixtures": _has_whole_mixtures(model),
    }
    found["prune and export"] = Verdict(True, "; ".join(compress(limits, limits.values())))
    return found


def check_model(
    model: Any,
    *,
    weights: bool = False,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> ModelCheck:
    """Say which levels and methods a model can be used with, and why not where it cannot.

    Args:
        model: a hub id, a folder or a loaded model. For a name only the config is read, where a
            tiny model can be built from it.
        weights: load the weights and check those, as every job does.
        settings: the keys of a config's `model` section, such as `revision` and `adapter`.
    """
    (name, stock), monitor = name_and_stock(model), monitor or Monitor()
    section = from_keywords(ModelConfig, **settings | {"name": name, "precision": "float32"})
    based, config = (
        load_config(section) if stock is None else (section, require_model(stock).config)
    )
    tiny = None
    if stock is None and not weights and not based.adapter:
        try:
            with warnings.catch_warnings(action="ignore"):
                tiny = miniature(config)
                tiny(tiny.dummy_inputs["input_ids"], use_cache=False)
        except Exception as error:  # each type checks its own sizes, with its own errors
            tiny = None
            monitor.note(
                f"No tiny model can be built ({first_line(error)}), so its weights are loaded."
            )
    try:
        if tiny is None:
            loaded = load_model(section, monitor, stock, tokenizer)
        else:
            loaded = proved_model(name, tiny, None, find_family(config), find_device("cpu"))
            check_length(loaded, 3 * WINDOW)
    except InputError as refusal:
        reason = str(refusal).removeprefix(f"{name} cannot be used: ")
        if reason == str(refusal):
            raise
        return ModelCheck(
            name, config.model_type, tiny is not None, {"node level": Verdict(False, reason)}
        )
    return ModelCheck(name, config.model_type, tiny is not None, verdicts(loaded))
