"""The keys that the built-in plugins take."""

from pathlib import Path
from typing import Any, Literal

import attrs

from circuitkit import (
    Discovery,
    InputError,
    Strategy,
    Task,
    at_least,
    is_fraction,
    strategy,
)
from circuitkit.config.sections import ChatMode


@attrs.frozen(kw_only=True)
class NeuronLevel:
    """The options of the neuron level."""

    mlp_hook: Literal["post_act", "mlp_out"] = "post_act"
    """Whether a neuron is a hidden unit, or a residual coordinate of a node's output."""


IG_STEPS = 5


@attrs.frozen(kw_only=True)
class Integration:
    """The options of `eap-ig` and `eap-ig-activations`."""

    ig_steps: int | None = attrs.field(
        default=None,
        validator=attrs.validators.optional([at_least(1), attrs.validators.le(10_000)]),
    )
    """Points for each row. By default five or, under `spread`, as few as the rows allow."""
    ig_rule: Literal["midpoint", "left", "right", "spread"] = "midpoint"

    def __attrs_post_init__(self) -> None:
        if self.ig_rule != "spread":
            object.__setattr__(self, "ig_steps", self.ig_steps or IG_STEPS)

    @property
    def gradients(self) -> str:
        """Where the gradient is taken; see `Algorithm.gradients`."""
        return "clean" if (self.ig_steps, self.ig_rule) == (1, "right") else "path"


@attrs.frozen(kw_only=True)
class GradPath:
    """The options of `eap-gp`."""

    ig_steps: int = attrs.field(default=5, validator=[at_least(1), attrs.validators.le(200)])
    step_size: float = attrs.field(default=1.0, validator=at_least(0))


@attrs.frozen(kw_only=True)
class Relp:
    """The options of `relp`."""

    attention_rule: bool = False


@attrs.frozen(kw_only=True)
class Gim:
    """The options of `gim`."""

    temperature: float = attrs.field(default=2.0, validator=at_least(0.01))


@attrs.frozen(kw_only=True)
class Peap:
    """The options of `peap`."""

    reduction: Literal["sum", "magnitude"] = "sum"


@attrs.frozen(kw_only=True)
class Acdc:
    """The options of `acdc`."""

    threshold: float = attrs.field(default=0.002, validator=attrs.validators.gt(0))
    tao_bases: tuple[float, ...] = attrs.field(
        default=(), validator=attrs.validators.deep_iterable(attrs.validators.gt(0))
    )
    tao_exps: tuple[float, ...] = attrs.field(
        default=(),
        validator=attrs.validators.deep_iterable([at_least(-12), attrs.validators.le(12)]),
    )
    """With either of these two, every base × 10^exp is run in place of `threshold`."""
    faithfulness_target: Literal["kl_div", "mse"] = "kl_div"
    sample_size: int = attrs.field(default=8, validator=at_least(1))
    speculation: int = attrs.field(default=16, validator=at_least(1))
    """The most edges tried in one pass. It changes no result."""

    @property
    def thresholds(self) -> list[float]:
        """The thresholds to run at, lowest first."""
        if not (self.tao_bases or self.tao_exps):
            return [self.threshold]
        return sorted(
            {b * 10**e for b in self.tao_bases or (1, 5) for e in self.tao_exps or range(-5, -1)}
        )


@attrs.frozen(kw_only=True)
class Ibcircuit:
    """The options of `ibcircuit`."""

    num_epochs: int = attrs.field(default=200, validator=at_least(1))
    learning_rate: float = attrs.field(default=0.1, validator=attrs.validators.gt(0))
    alpha: float = attrs.field(default=1.0, validator=at_least(0))
    beta: float = attrs.field(default=1.0, validator=at_least(0))
    alpha_loss: Literal["kl", "ce"] = "kl"
    scope: Literal["heads", "mlp", "both"] = "both"
    mask_type: Literal["sigmoid"] = "sigmoid"
    sample_size: int = attrs.field(default=24, validator=at_least(2))


def check_ibcircuit(request: Discovery) -> None:
    """Refuse residual coordinates, which are not among the values that `ibcircuit` gates."""
    if getattr(request.level_options, "mlp_hook", None) == "mlp_out":
        raise InputError("'ibcircuit' has no mlp_hook 'mlp_out'; use post_act")


@attrs.frozen(kw_only=True)
class Cdt:
    """The options of `cdt`."""

    sample_size: int = attrs.field(default=16, validator=at_least(2))


@attrs.frozen(kw_only=True)
class Mattr:
    """The options of `mattr`."""

    steps: int | None = attrs.field(default=None, validator=at_least(1))
    learning_rate: float = attrs.field(default=0.05, validator=attrs.validators.gt(0))
    temperature: float = attrs.field(default=0.5, validator=attrs.validators.gt(0))
    pairs_per_step: int = attrs.field(default=1, validator=at_least(1))
    budgets: Literal["uniform", "log-uniform"] = "uniform"


@attrs.frozen(kw_only=True)
class MaskSearch:
    """The options of `mask-search`."""

    objective: Literal["faithful", "performance"] = "faithful"
    aim: Literal["selection", "curve"] = "selection"
    """Whether it trains for the size that is selected, or only for MIB's ten."""
    steps: int | None = attrs.field(default=None, validator=at_least(0))
    learning_rate: float | None = attrs.field(default=None, validator=at_least(1e-9))
    pairs_per_step: int = attrs.field(default=8, validator=at_least(1))
    swap_rounds: int = attrs.field(default=2, validator=at_least(0))


@attrs.frozen(kw_only=True)
class Ablation:
    """The options of the `ablation` pillar."""

    eval_intervention: Literal["zero", "mean", "mean-positional"] = "zero"


@attrs.frozen(kw_only=True)
class Baselines:
    """The options of the `baselines` pillar."""

    n_random_circuits: int = attrs.field(
        default=20, validator=[at_least(20), attrs.validators.le(10_000)]
    )


@attrs.frozen(kw_only=True)
class Curve:
    """The options of the `curve` pillar."""

    n_random_rankings: int = attrs.field(
        default=1, validator=[at_least(0), attrs.validators.le(1000)]
    )
    target_faithfulness: float = attrs.field(default=0.9, validator=is_fraction)


@attrs.frozen(kw_only=True)
class Stability:
    """The options of the `stability` pillar."""

    n_stability_runs: int = attrs.field(
        default=5, validator=[at_least(2), attrs.validators.le(1000)]
    )


@attrs.frozen(kw_only=True)
class Robustness:
    """The options of the `robustness` pillar."""

    variants: tuple[str, ...] = (
        "distractor",
        "entity_swap",
        "paraphrase",
        "role_swap",
        "token_swap",
    )
    variant_config: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """For each strategy, its options."""

    def __attrs_post_init__(self) -> None:
        self.strategies()

    def strategies(self) -> list[Strategy]:
        """Return each variant's strategy, with its options checked."""
        return [strategy(name, **self.variant_config.get(name, {})) for name in self.variants]


@attrs.frozen(kw_only=True)
class Generalization:
    """The options of the `generalization` pillar."""

    target_task: Task | None = None


@attrs.frozen(kw_only=True)
class Completeness:
    """The options of the `completeness` pillar."""

    n_random_subsets: int = attrs.field(
        default=8, validator=[at_least(1), attrs.validators.le(1000)]
    )
    greedy_steps: int = attrs.field(default=4, validator=[at_least(0), attrs.validators.le(100)])


@attrs.frozen(kw_only=True)
class Faithful:
    """The options of the `faithful` selector."""

    faithfulness: float = attrs.field(default=0.9, validator=is_fraction)
    """0.9 asks for a faithfulness from 0.9 to 1.1."""


@attrs.frozen(kw_only=True)
class Even:
    """The options of the `even` selector."""

    even_sparsity: float = attrs.field(validator=is_fraction)
    """The fraction of each kind that is removed."""
    protect_layers: tuple[int, ...] = ()
    even_neurons: bool = True
    even_heads: bool = False


NODES_EXPLAINED = 150
"""How many a page explains."""
Direction = Literal["noising", "denoising"]
GridSite = Literal["stream", "attention", "mlp", "heads", "q", "k", "v", "pattern"]


@attrs.frozen(kw_only=True)
class Patch:
    """The settings of `patch`."""

    sites: tuple[GridSite, ...] = ()
    senders: tuple[str, ...] = ()
    receivers: tuple[str, ...] = ()
    together: bool = False
    through_mlps: bool = False
    direction: Literal["noising", "denoising", "both"] = "noising"
    positions: Literal["auto", "spans", "tokens", "none"] | None = None
    num_examples: int = attrs.field(default=32, validator=at_least(1))
    seed: int = attrs.field(default=0, validator=at_least(0))

    @property
    def directions(self) -> tuple[Direction, ...]:
        """Those that `direction` stands for."""
        return ("noising", "denoising") if self.direction == "both" else (self.direction,)


@attrs.frozen(kw_only=True)
class Explain:
    """The settings of `explain`."""

    top: int = attrs.field(default=40, validator=at_least(0))
    nodes: tuple[str, ...] = ()
    num_examples: int | None = attrs.field(default=None, validator=at_least(1))
    """By default half as many as discovery had, from 16 to 64."""
    seed: int = attrs.field(default=0, validator=at_least(0))


@attrs.frozen(kw_only=True)
class Sampling:
    """How `generate` chooses each token."""

    max_new_tokens: int = attrs.field(default=20, validator=at_least(1))
    temperature: float = attrs.field(default=0.0, validator=at_least(0))
    """At 0, the likeliest token is taken."""
    top_p: float = attrs.field(default=1.0, validator=is_fraction)
    seed: int = attrs.field(default=0, validator=at_least(0))


@attrs.frozen(kw_only=True)
class Posing:
    """How `generate` poses its prompt, ablates a circuit's outside, and steers."""

    chat_template_mode: ChatMode | None = None
    intervention: Literal["patching", "mean", "zero"] | None = None
    coefficient: float | None = None


LEAST_VARIANCE_EXPLAINED = 0.2


@attrs.frozen
class Described:
    """What a stored circuit knows of one dictionary."""

    name: str
    site: int
    kind: Literal["normalized", "normed", "heads", "output", "stream"]
    width: int
    fingerprint: str


@attrs.frozen(kw_only=True)
class FeatureLevel:
    """The options of the feature level."""

    dictionaries: tuple[Path, ...] = ()
    """Folders, files or hub ids."""
    dictionary_sites: tuple[str, ...] = ()
    """One for each, in place of what its files say."""
    centred: bool | None = None
    """Whether they were trained on a stream with its mean taken out. By default, as they say."""
    least_variance_explained: float = attrs.field(default=LEAST_VARIANCE_EXPLAINED, eq=False)
    described: tuple[Described, ...] = ()
    """Filled in from the files."""


@attrs.frozen(kw_only=True)
class PromptGraphOptions:
    """The settings of `attribution_graph`."""

    target: str | None = None
    """One next token to explain, in place of the likeliest."""
    max_nodes: int | None = attrs.field(default=None, validator=at_least(1))
    node_threshold: float = attrs.field(default=0.8, validator=is_fraction)
    edge_threshold: float = attrs.field(default=0.98, validator=is_fraction)
    check: int = attrs.field(default=20, validator=at_least(0))
    """How many of the strongest nodes are ablated, and of random ones."""
    seed: int = attrs.field(default=0, validator=at_least(0))
    least_variance_explained: float = LEAST_VARIANCE_EXPLAINED
    centred: bool | None = None
    chat_template_mode: ChatMode = "off"
    reply_prefix: str = ""
