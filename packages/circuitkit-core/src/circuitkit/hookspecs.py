"""What a plugin can offer. Everything here can be listed and validated without torch."""

import pkgutil
from typing import Any, ClassVar, Literal, get_args

import attrs
import pluggy

from circuitkit.errors import InputError, first_line

hookspec = pluggy.HookspecMarker("circuitkit")
hookimpl = pluggy.HookimplMarker("circuitkit")

Level = Literal["node", "neuron", "edge"]
Scope = Literal["heads", "mlp", "both"]
Intervention = Literal["patching", "zero", "mean", "mean-positional"]


@attrs.frozen
class NoOptions:
    """The options of a plugin that takes none."""


@attrs.frozen
class Offer:
    """Something that users choose by name."""

    hook: ClassVar[str]
    noun: ClassVar[str]

    name: str
    summary: str = attrs.field(default="", kw_only=True)
    aliases: tuple[str, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Provider(Offer):
    """An offer whose code is imported only when it is chosen."""

    target: str
    """Where the code is, as "module:attribute"."""
    options: type = attrs.field(default=NoOptions, kw_only=True)
    """An attrs class. Its fields are the keys that users may set."""

    def load(self) -> Any:
        try:
            return pkgutil.resolve_name(self.target)
        except Exception as error:
            raise InputError(
                f"The {self.noun} '{self.name}' cannot be loaded from {self.target}: "
                f"{first_line(error)}. Repair or reinstall its plugin."
            ) from error


@attrs.frozen(kw_only=True)
class Algorithm(Provider):
    """Target: `(experiment, options) -> Tensor | Scores`, a score for each component."""

    hook = "circuitkit_algorithms"
    noun = "algorithm"

    levels: tuple[Level, ...] = get_args(Level)
    interventions: tuple[Intervention, ...] = get_args(Intervention)
    needs_pairs: bool = False
    """Whether it needs corrupted prompts even when the intervention does not."""
    ablates: bool = True
    """Whether it uses the intervention at all."""
    gradients: Literal["none", "clean", "path"] = "none"
    """Where it differentiates the metric: nowhere, on the clean run alone, or elsewhere too.

    A property of this name on the options overrides it. Likewise, a `sample_size` there caps the
    rows that the algorithm is given.
    """


@attrs.frozen
class Corruption(Provider):
    """Target: a class built from `(options, context)`, with `corrupt(row) -> Row | None`.

    It may also have `vary(row)`, for the robustness pillar, and `read_ahead(rows)`.
    """

    hook = "circuitkit_corruptions"
    noun = "corruption strategy"

    keeps_answer: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Source(Provider):
    """Target: `(options, request) -> Iterable[Record]`."""

    hook = "circuitkit_sources"
    noun = "source type"


@attrs.frozen
class NamedTask(Provider):
    """Target: a `Task`, the `Path` of a task file, or a function from its options to either."""

    hook = "circuitkit_tasks"
    noun = "task"


@attrs.frozen(kw_only=True)
class Metric(Provider):
    """Target: `(readout) -> Tensor[copy, read]`, where higher is better."""

    hook = "circuitkit_metrics"
    noun = "metric"

    reads: Literal["contrast", "answer"] = "contrast"
    """The first token where answer and foil differ, or every token of the answer."""
    differentiable: bool = True
    flat_at_clean: bool = False
    """Whether its gradient is zero on the clean run, as a divergence from that run is."""


@attrs.frozen(kw_only=True)
class Pillar(Provider):
    """Target: `(evaluation, options) -> Finding`."""

    hook = "circuitkit_pillars"
    noun = "pillar"

    keys: tuple[str, ...] = ()
    """Its keys in a report. They are null when it is not run."""
    default: bool = False
    """Whether it is quick enough to run when no pillars are named."""
    needs_pairs: bool = False
    needs_signal: bool = True
    """Whether it divides by the model's own effect, and so is undefined without one."""
    rediscovers: bool = False
    """Whether it runs the circuit's algorithm again, which an imported circuit cannot do."""


@attrs.frozen
class Renderer(Provider):
    """Target: `(circuit, report or None) -> str`. Its name is the file suffix that it writes."""

    hook = "circuitkit_renderers"
    noun = "report format"


@attrs.frozen
class Application(Provider):
    """Target: `(job, options) -> Outcome`."""

    hook = "circuitkit_applications"
    noun = "application"

    check: str | None = attrs.field(default=None, kw_only=True)
    """Where a `(model, options)` function is that raises `InputError` before a pipeline's work."""


@attrs.frozen
class Exporter(Provider):
    """Target: `(job, outcomes, folder) -> Outcome`. It fills the empty folder that it is given."""

    hook = "circuitkit_exporters"
    noun = "export format"


@attrs.frozen(kw_only=True)
class Family(Offer):
    """Where the parts of one `config.model_type` are. The defaults describe Llama.

    The first three paths start at the base model, and the others at a block.
    """

    hook = "circuitkit_families"
    noun = "model family"

    blocks: str = "layers"
    final_norm: str = "norm"
    position_embedding: str | None = None
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three projections, or one that is fused."""
    interleaved: bool = False
    """Whether a fused projection runs q, k, v head by head, not all queries first."""
    attention_out: str = "self_attn.o_proj"
    attention_post_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_out: str = "mlp.down_proj"
    mlp_post_norm: str | None = None
    parallel_key: str | None = None
    """The config key that is true when a block's MLP does not read the block's heads."""
    logit_cap_key: str | None = None
    """The config key that holds the soft cap on logits."""
    mlp_width_key: str = "intermediate_size"
    explicit_head_dim: bool = True
    """Whether the config can hold a `head_dim`, which lets a checkpoint have fewer heads."""
    depth_scaling_key: str | None = None
    """The config key that is true when a block's function depends on its index."""


KINDS: tuple[type[Offer], ...] = (
    Algorithm,
    Corruption,
    Source,
    NamedTask,
    Metric,
    Family,
    Pillar,
    Renderer,
    Application,
    Exporter,
)


@hookspec
def circuitkit_algorithms() -> list[Algorithm]:
    """Return the discovery algorithms that this plugin offers."""
    return []


@hookspec
def circuitkit_corruptions() -> list[Corruption]:
    """Return the corruption strategies that this plugin offers."""
    return []


@hookspec
def circuitkit_sources() -> list[Source]:
    """Return the source types that this plugin offers."""
    return []


@hookspec
def circuitkit_tasks() -> list[NamedTask]:
    """Return the tasks that this plugin offers."""
    return []


@hookspec
def circuitkit_metrics() -> list[Metric]:
    """Return the metrics that this plugin offers."""
    return []


@hookspec
def circuitkit_families() -> list[Family]:
    """Return the model families that this plugin offers."""
    return []


@hookspec
def circuitkit_pillars() -> list[Pillar]:
    """Return the evaluation pillars that this plugin offers."""
    return []


@hookspec
def circuitkit_renderers() -> list[Renderer]:
    """Return the report formats that this plugin offers."""
    return []


@hookspec
def circuitkit_applications() -> list[Application]:
    """Return the things that this plugin can do with a circuit."""
    return []


@hookspec
def circuitkit_exporters() -> list[Exporter]:
    """Return the checkpoint formats that this plugin offers."""
    return []
