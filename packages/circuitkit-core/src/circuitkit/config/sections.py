"""The sections of a discovery config, and the settings of an evaluation.

A section's `unsupported` keys are the other CircuitKit's, and are refused by name.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs

from circuitkit.config.conversion import at_least, is_offered
from circuitkit.plugins.offers import Algorithm, Intervention, Level, Metric, Scope, Selector

ChatMode = Literal["auto", "on", "off"]
ConfigLike = str | os.PathLike[str] | Mapping[str, Any]

Precision = Literal["bfloat16", "float16", "float32"]


def is_device(_: Any, __: Any, value: str) -> None:
    """Refuse a name that is no device's."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", value):
        raise ValueError(f"got '{value}'; choose from: auto, cpu, cuda, cuda:N, mps")


def is_device_map(_: Any, __: Any, value: Any) -> None:
    """Refuse what transformers would not take as a `device_map`."""
    plans = ("auto", "balanced", "balanced_low_0", "sequential")
    if isinstance(value, Mapping) and value:
        for place in value.values():
            if not re.fullmatch(r"cpu|disk|mps|cuda|(cuda:)?\d+", str(place)):
                raise ValueError(f"'{place}' is no device; use a GPU's number, cpu or disk")
    elif value is not None and value not in plans:
        raise ValueError(
            f"got '{value}'; map modules to devices, or choose from: {', '.join(plans)}"
        )


@attrs.frozen(kw_only=True)
class ModelConfig:
    """The `model` section: which model to load, and how."""

    unsupported: ClassVar = (
        "fold_ln",
        "center_writing_weights",
        "center_unembed",
        "fold_value_biases",
    )

    name: str
    revision: str | None = None
    """A branch, tag or commit on the hub, such as one of Pythia's `step1000`."""
    adapter: str | None = None
    """A PEFT adapter's folder or hub id."""
    precision: Precision = "bfloat16"
    device: str = attrs.field(default="auto", validator=is_device)
    device_map: Any = attrs.field(default=None, validator=is_device_map)
    trust_remote_code: bool = False


@attrs.frozen(kw_only=True)
class DataParams:
    """How many rows a discovery uses, and which."""

    num_examples: int = attrs.field(default=128, validator=at_least(1))
    shuffle: bool = True
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))


@attrs.frozen(kw_only=True)
class DiscoverySection:
    """The `discovery` section. Its other keys are the options of the plugins that it names."""

    unsupported: ClassVar = ("method",)

    algorithm: str = attrs.field(validator=is_offered(Algorithm))
    task: Any
    level: str = attrs.field(default="node", validator=is_offered(Level))
    positions: Literal["spans", "tokens", "auto"] | None = None
    """What each component is divided by. With `auto`, or nothing, it covers every position."""
    intervention: Intervention = "patching"
    metric: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(is_offered(Metric))
    )
    """In place of the task's own."""
    chat_template_mode: ChatMode | None = None
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))
    data_params: DataParams = DataParams()
    seed: int = attrs.field(default=0, validator=at_least(0))

    @property
    def by_position(self) -> bool:
        """Whether each component is at one position."""
        return self.positions not in (None, "auto")

    @property
    def largest_batch(self) -> int | None:
        """The lower of the two places where a batch size can be set."""
        return min(filter(None, (self.batch_size, self.data_params.batch_size)), default=None)


@attrs.frozen(kw_only=True)
class PruningSection:
    """Which components a circuit keeps. Its other keys are the selector's options."""

    selector: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(is_offered(Selector))
    )
    scope: Scope = "both"
    """What may be removed."""
    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class EvaluateSection:
    """The settings of an evaluation. Its other keys are the pillars' options."""

    unsupported: ClassVar = ("configs",)

    enabled: bool = True
    pillars: tuple[str, ...] | None = None
    task: Any = None
    metric: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(is_offered(Metric))
    )
    n_examples: int | None = attrs.field(default=None, validator=at_least(1))
    """By default up to 256, of which each figure takes as many as settle it."""
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))
    seed: int = attrs.field(default=0, validator=at_least(0))
    allow_other_weights: bool = False
    """Accept a model of the circuit's shape with other weights, such as a fine-tuned one."""
