"""The kinds of thing that a plugin can offer.

An offer is a name, a pointer to code, and what must be known before that code is imported. So a
config can be checked, and every plugin listed, without torch.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar, Literal, get_args

import attrs

from circuitkit.errors import InputError, first_line

Scope = Literal["heads", "mlp", "both"]
Intervention = Literal["patching", "zero", "mean", "mean-positional"]
Code = str | Callable[..., Any]
"""A function or class, or its place as "module:attribute", to be imported only when it is used."""


@attrs.frozen
class NoOptions:
    """The options of a plugin that takes none."""


@attrs.frozen
class Offer:
    """Something that users choose by name."""

    hook: ClassVar[str]
    """The name of the hook that returns offers of this kind."""
    noun: ClassVar[str]

    name: str
    summary: str = attrs.field(default="", kw_only=True)
    aliases: tuple[str, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Provider(Offer):
    """An offer that comes with code. Each kind says what its `target` must be."""

    target: Any
    """The code itself or, as "module:attribute", its place."""
    options: type = attrs.field(default=NoOptions, kw_only=True)
    """An attrs class. Its fields are the keys that users may set."""
    check: Code | None = attrs.field(default=None, kw_only=True)
    """Raises `InputError` before any long work. Algorithms, levels and applications take it."""

    def load(self) -> Any:
        """Import the target if need be, and return it."""
        return self._resolved(self.target)

    def run_check(self, *arguments: Any) -> None:
        """Call `check`, if there is one."""
        if self.check:
            self._resolved(self.check)(*arguments)

    def _resolved(self, code: Any) -> Any:
        try:
            return pkgutil.resolve_name(code) if isinstance(code, str) else code
        except Exception as error:
            raise InputError(
                f"The {self.noun} '{self.name}' cannot be loaded from {code}: "
                f"{first_line(error)}. Repair or reinstall its plugin."
            ) from error


@attrs.frozen(kw_only=True)
class Algorithm(Provider):
    """A way to score components.

    Its target is `(experiment, options) -> Tensor | Scores`, with a score for each component. Its
    `check` is given the whole `Discovery`. A `sample_size` among its options caps its rows.
    """

    hook = "circuitkit_algorithms"
    noun = "algorithm"

    levels: tuple[str, ...] = ()
    """The levels that it works at. With none named, it works at any."""
    interventions: tuple[Intervention, ...] = get_args(Intervention)
    needs_pairs: bool = False
    """Whether it needs corrupted prompts even when the intervention does not."""
    by_position: bool = True
    """Whether it can score components by position, as any written in `Batch`'s operations can."""
    aims_at_selection: bool = False
    """Whether it reads `experiment.selection`, so that its scores do not serve another."""
    ablates: bool = True
    """Whether it uses the intervention at all."""
    gradients: Literal["none", "clean", "path"] = "none"
    """Where it differentiates the metric: nowhere, on the clean run alone, or elsewhere too. A
    property of this name on its options overrides it."""


@attrs.frozen
class Level(Provider):
    """A way to divide a model into components.

    Its target is a `ComponentSpace` class, or any `(shape, level, options) -> ComponentSpace`.
    Its `check` is given a tiny `Experiment` at this level, the first time that a model is used.
    """

    hook = "circuitkit_levels"
    noun = "level"


@attrs.frozen
class Selector(Provider):
    """A rule for which of the scored components a circuit keeps.

    Its target is `(circuit, options, experiment) -> Tensor`, a boolean for each component, or that
    and a few words on the outcome. The experiment holds discovery's rows, and is None where no
    model is loaded. In a config, its first option under `pruning` is enough to choose it.
    """

    hook = "circuitkit_selectors"
    noun = "selector"

    needs_model: bool = attrs.field(default=False, kw_only=True)
    """Whether a stored circuit's model is loaded, and its rows drawn, to make the experiment."""


@attrs.frozen
class Corruption(Provider):
    """A way to make a row's corrupted prompt.

    Its target is a class built from `(options, context)`, with `corrupt(row) -> Row | None`. It
    may also have `candidates(row)`, which yields corrupted rows for the model to choose among;
    `vary(row)`, for the robustness pillar; and `read_ahead(rows)`, for batching.
    """

    hook = "circuitkit_corruptions"
    noun = "corruption strategy"

    keeps_answer: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Source(Provider):
    """A reader of one type of data. Its target is `(options, request) -> Iterable[Record]`."""

    hook = "circuitkit_sources"
    noun = "source type"

    suffixes: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """The endings, such as ".csv", that choose it for a source that has only a `path`."""


@attrs.frozen
class AnswerFormat(Provider):
    """A way to read answer cells that are not the text to be scored.

    Its target is `(read_rows, context) -> Iterable[Row]`. `read_rows()` yields the rows with their
    cells as they were typed, and may be called more than once. Where a file is only being checked,
    the context's tokenizer is None.
    """

    hook = "circuitkit_answer_formats"
    noun = "answer format"


@attrs.frozen
class NamedTask(Provider):
    """A task that users can ask for by name.

    Its target is a `Task`, the `Path` of a task file, or a function from its options to either.
    """

    hook = "circuitkit_tasks"
    noun = "task"


@attrs.frozen
class TaskReader(Provider):
    """A reader of task files, named after their suffix.

    Its target is `(path or dict) -> Task`.
    """

    hook = "circuitkit_task_readers"
    noun = "type of task file"


@attrs.frozen(kw_only=True)
class Preparer(Provider):
    """A way to draw a task's rows and fill in what they lack, chosen by `Task.preparer`.

    Its target is `(task, model, draw, monitor) -> Sample`.
    """

    hook = "circuitkit_preparers"
    noun = "row preparer"

    encoder: Code
    """A `(task, model) -> PromptEncoder` function, for prompts that are no rows, as in a trace."""

    def encoder_for(self, task: Any, model: Any) -> Any:
        """Return what poses the task's prompts to this model."""
        return self._resolved(self.encoder)(task, model)


@attrs.frozen(kw_only=True)
class Metric(Provider):
    """A measure of how well a run does the task.

    Its target is `(readout) -> Tensor[copy, read]`, where higher is better.
    """

    hook = "circuitkit_metrics"
    noun = "metric"

    reads: Literal["contrast", "answer"] = "contrast"
    """Where it is read: at the first token where answer and foil differ, or at all the answer's."""
    differentiable: bool = True
    flat_at_clean: bool = False
    """Whether its gradient is zero on the clean run, as a divergence from that run is."""


@attrs.frozen(kw_only=True)
class Pillar(Provider):
    """One test of a circuit. Its target is `(evaluation, options) -> Finding`."""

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


@attrs.frozen(kw_only=True)
class Format(Provider):
    """A file format for circuits.

    Its target is `(file: StoredFile) -> Circuit | None`, which returns None for a file that is
    not in this format.
    """

    hook = "circuitkit_formats"
    noun = "circuit format"

    suffixes: tuple[str, ...]
    """The endings of the files that it may be shown, such as ".json"."""
    writer: Code | None = None
    """A `(circuit, path)` function, for `circuitkit convert`."""

    def write(self, circuit: Any, path: Any) -> None:
        """Write the circuit in this format, or refuse if it can only be read."""
        if self.writer is None:
            raise InputError(f"The format '{self.name}' can be read, but not written")
        self._resolved(self.writer)(circuit, path)


@attrs.frozen
class Renderer(Provider):
    """A view of a circuit, named after the suffix of the file that it writes.

    Its target is `(circuit, report or None) -> str | bytes`.
    """

    hook = "circuitkit_renderers"
    noun = "report format"

    extras: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """The keywords that its target also takes, such as `explanation`."""


@attrs.frozen
class Role(Provider):
    """A test of what a node does.

    Its target is `(study, node) -> Evidence | None`, with None for a node that it does not apply
    to. Its `summary` says in plain words what a node with this role does.
    """

    hook = "circuitkit_roles"
    noun = "role"


@attrs.frozen(kw_only=True)
class Application(Provider):
    """Something to do with a circuit.

    Its target is `(job, options) -> Outcome`, and its `check` is `(model, options)`.
    """

    hook = "circuitkit_applications"
    noun = "application"

    edits: Literal["weights", "activations", "nothing"] = "weights"
    """An edit to activations is in no weight, so neither an export nor new weights may follow."""


@attrs.frozen
class Exporter(Provider):
    """A checkpoint format.

    Its target is `(job, outcomes, folder) -> Outcome`, and fills the empty folder that it is given.
    """

    hook = "circuitkit_exporters"
    noun = "export format"


@attrs.frozen(kw_only=True)
class Command(Provider):
    """A subcommand of `circuitkit`. Its target is a click command or group."""

    hook = "circuitkit_commands"
    noun = "command"

    shares_rows: bool = False
    """Whether every process runs it under torchrun. Otherwise only the first does."""


@attrs.frozen
class PublicName(Provider):
    """A class or function that programs can import from `circuitkit`. Its target is that object."""

    hook = "circuitkit_public_names"
    noun = "public name"


@attrs.frozen(kw_only=True)
class Family(Offer):
    """Corrections for one `config.model_type` whose parts are not found by themselves.

    Give only what is found wrongly. The first three paths start at the base model, and the others
    at a block. What a family says is checked like any guess.
    """

    hook = "circuitkit_families"
    noun = "model family"

    blocks: str | None = None
    final_norm: str | None = None
    position_embedding: str | None = None
    """The table that gives the part of the first block's input that belongs to no node."""
    attention_norm: str | None = None
    attention: str | None = None
    qkv: tuple[str, ...] | None = None
    """Three projections, or one that is fused. With none, a layer's heads have one input."""
    interleaved: bool | None = None
    """Whether a fused projection runs q, k, v head by head, not all queries first."""
    attention_out: str | None = None
    attention_post_norm: str | None = None
    mlp_norm: str | None = None
    mlp: str | None = None
    mlp_out: str | None = None
    mlp_post_norm: str | None = None
    packs: bool = True
    """False if prompts affect each other when packed, in a way that short ones do not show."""
    parallel_key: str | None = None
    """The config key that is true when a block's MLP does not read the block's heads."""
    logit_cap_key: str | None = None
    """The config key that holds the soft cap on logits."""
    mlp_width_key: str | None = None
    """The config key that sets the number of an MLP's hidden units."""
    explicit_head_dim: bool = True
    """False to keep a checkpoint from having fewer heads, even if its config seems to allow it."""
    depth_scaling_key: str | None = None
    """The config key that is true when a block's function depends on its index."""


KINDS: tuple[type[Offer], ...] = (
    Algorithm,
    Level,
    Selector,
    Corruption,
    Source,
    AnswerFormat,
    NamedTask,
    TaskReader,
    Preparer,
    Metric,
    Family,
    Pillar,
    Role,
    Format,
    Renderer,
    Application,
    Exporter,
    Command,
    PublicName,
)
