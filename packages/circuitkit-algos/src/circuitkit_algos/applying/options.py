"""The keys that the built-in applications take."""

from pathlib import Path
from typing import Any, Literal

import attrs

from circuitkit import Metric, Selector, at_least, is_fraction
from circuitkit.config.conversion import is_offered


@attrs.frozen(kw_only=True)
class ScaleHeads:
    """The options of `scale_heads`."""

    heads: tuple[str, ...] = ()
    """Names such as A9.9. By default, the circuit's `top` strongest heads."""
    top: int = attrs.field(default=3, validator=at_least(1))
    factor: float = 0.0


Guide = Literal["circuit", "none", "random"]


@attrs.frozen(kw_only=True)
class Guided:
    """The options of every application that a circuit guides, and that fits on general text."""

    guide: Guide = "circuit"
    baselines: bool = False
    """Whether it is also run under the other two guides, to compare."""
    text: Path | None = None
    """General text to fit on. By default, the prose that comes with CircuitKit."""
    text_tokens: int = attrs.field(
        default=8192, validator=[at_least(256), attrs.validators.le(2**18)]
    )


@attrs.frozen(kw_only=True)
class Prune(Guided):
    """The options of the `prune` application."""

    unsupported = ("release_original", "inplace", "dry_run")

    sparsity: float | None = attrs.field(default=None, validator=is_fraction)
    scope: Literal["heads", "mlp", "both"] | None = None
    """This and `sparsity` default to the circuit's own."""
    size: float | None = attrs.field(default=None, validator=is_fraction)
    """In place of those two, the checkpoint's share of the original's bytes."""
    speedup: float | None = attrs.field(default=None, validator=at_least(1))
    """Or how many times fewer multiplications a token is to take than in the original."""
    protect_layers: tuple[int, ...] = ()
    even_neurons: bool = True
    even_heads: bool = False
    selector: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(is_offered(Selector))
    )
    """Another rule for what stays, in place of `even` with the options above."""
    selector_options: dict[str, Any] = attrs.Factory(dict)
    repair: Literal["least-squares", "none"] = "least-squares"
    measure: bool = True
    """Whether the task and general text are measured before and after."""

    def __attrs_post_init__(self) -> None:
        if self.selector and (self.baselines or self.guide != "circuit"):
            raise ValueError("a selector follows the circuit, so it takes no guide or baselines")
        if self.baselines and not self.measure:
            raise ValueError("baselines are compared by measuring them")
        clashes = self.sparsity is not None or self.scope or self.selector or self.even_heads
        if self.has_budget and (clashes or not self.even_neurons):
            raise ValueError(
                "size and speedup choose what goes, so they take no sparsity, scope, selector, "
                "even_heads or even_neurons"
            )

    @property
    def has_budget(self) -> bool:
        """Whether a size or a speed says how much goes."""
        return self.size is not None or self.speedup is not None


_IS_BITS = [at_least(2), attrs.validators.le(8)]


@attrs.frozen(kw_only=True)
class Quantize(Guided):
    """The options of the `quantize` application."""

    unsupported = ("release_original",)

    guide: Guide = "none"
    """More bits in the first and last layers have done better than in a circuit's."""
    bits: int = attrs.field(default=4, validator=_IS_BITS)
    high_bits: int = attrs.field(default=8, validator=_IS_BITS)
    high_fraction: float | None = attrs.field(default=None, validator=is_fraction)
    """The share of the rounded weights that get `high_bits`: 0.3, unless `size` is given."""
    size: float | None = attrs.field(default=None, validator=is_fraction)
    """The checkpoint's share of the original's bytes."""
    group_size: int = attrs.field(default=64, validator=attrs.validators.in_((16, 32, 64, 128)))
    protect_layers: tuple[int, ...] = ()
    backend: Literal["quanto", "llmcompressor"] | None = None
    """Accepted, so that the other CircuitKit's files run. Either gives the same result."""

    def __attrs_post_init__(self) -> None:
        if self.size is not None and self.high_fraction is not None:
            raise ValueError("give size or high_fraction, not both")
        if self.high_bits < self.bits:
            raise ValueError(f"high_bits must be at least bits, which is {self.bits}")


@attrs.frozen(kw_only=True)
class Training(Guided):
    """The options of every application that trains low-rank changes."""

    lora_rank: int = attrs.field(default=16, validator=[at_least(1), attrs.validators.le(1024)])
    epochs: int = attrs.field(default=1, validator=at_least(1))
    learning_rate: float = attrs.field(default=1e-3, validator=attrs.validators.gt(0))
    batch_size: int = attrs.field(default=4, validator=at_least(1))
    minutes: float = attrs.field(default=20, validator=attrs.validators.gt(0))
    """It ends by then, however few of the `epochs` are done."""


@attrs.frozen(kw_only=True)
class Heal(Training):
    """The options of the `heal` application."""

    score_threshold: float = attrs.field(default=0, validator=at_least(0))
    """Only attention and MLP layers whose scores' magnitudes sum to this or more are trained."""
    text_tokens: int = attrs.field(
        default=2**17, validator=[at_least(256), attrs.validators.le(2**22)]
    )

    def __attrs_post_init__(self) -> None:
        if self.baselines and not self.score_threshold:
            raise ValueError(
                "with no score_threshold every layer is trained, so baselines are alike"
            )


@attrs.frozen(kw_only=True)
class Finetune(Training):
    """The options of the `selective_finetune` application."""

    top_fraction: float = attrs.field(default=0.2, validator=[attrs.validators.gt(0), is_fraction])
    """The share of each kind in scope that is trained, strongest first."""
    scope: Literal["heads", "mlp", "both"] = "both"
    protect_layers: tuple[int, ...] = ()
    epochs: int = attrs.field(default=3, validator=at_least(1))
    n_examples: int = attrs.field(default=256, validator=at_least(1))
    batch_size: int = attrs.field(default=16, validator=at_least(1))
    general_weight: float = attrs.field(default=1.0, validator=at_least(0))
    """How much a change to the model's predictions on general text counts against it."""


@attrs.frozen(kw_only=True)
class Steer:
    """The options of the `steer` application."""

    source: Path | None = None
    target: Path | None = None
    """Files with a `text` column."""
    source_texts: tuple[str, ...] = ()
    target_texts: tuple[str, ...] = ()
    """The texts themselves, in place of a file."""
    tokens: Literal["last", "all"] = "last"
    """Which tokens of each text the means are taken over."""
    heads: tuple[str, ...] = ()
    """By default, those of the circuit."""
    top: int | None = attrs.field(default=None, validator=at_least(1))
    threshold: float = attrs.field(default=0, validator=at_least(0))
    """Heads whose scores are smaller in magnitude are left out."""
    top_k: int = attrs.field(default=5, validator=at_least(1))
    """How many of the heads are named."""
    coefficient: float = 1.0
    strengths: tuple[float, ...] = attrs.field(
        default=(0.5, 1, 2, 4), validator=attrs.validators.max_len(100)
    )
    """Further coefficients, at which the effect and the loss are measured."""
    prompt: str | None = None
    """What is continued. By default, some source texts that were held out."""
    max_new_tokens: int = attrs.field(default=12, validator=at_least(1))
    guide: Guide = "circuit"
    baselines: bool = False
    seed: int | None = attrs.field(default=None, validator=at_least(0))
    """Draws the random heads. By default, the circuit's."""
    text: Path | None = None
    metric: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(is_offered(Metric))
    )
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))

    def __attrs_post_init__(self) -> None:
        for side in ("source", "target"):
            if bool(getattr(self, side)) == bool(getattr(self, f"{side}_texts")):
                raise ValueError(f"give {side}, a file with a `text` column, or else {side}_texts")
        if self.heads and (self.top or self.threshold):
            raise ValueError("give heads, or else top and threshold")


@attrs.frozen(kw_only=True)
class Benchmark:
    """The options of the `benchmark` application."""

    tasks: tuple[str, ...] = attrs.field(validator=attrs.validators.min_len(1))
    """lm-evaluation-harness's names, or the paths of its task files."""
    limit: int | None = attrs.field(default=None, validator=at_least(1))
    fewshot: int | None = attrs.field(default=None, validator=at_least(0))
    """By default, each task's own."""
    batch_size: int = attrs.field(default=8, validator=at_least(1))
    backend: Literal["hf"] = "hf"
