"""The discovery config, and the checks that need the algorithm, task and metric together."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs

from circuitkit.config.document import Document, at_least, is_fraction, is_offered, plain
from circuitkit.data.task import ChatMode, Task, resolve
from circuitkit.files import shareable
from circuitkit.hookspecs import Algorithm, Intervention, Level, Metric, Scope
from circuitkit.plugins import registry
from circuitkit.tasks import find_task, task_options

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]
Precision = Literal["bfloat16", "float16", "float32"]
DEFAULT_SPARSITY = 0.3


def is_device(_: Any, __: Any, value: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", value):
        raise ValueError(f"got '{value}'; choose from: auto, cpu, cuda, cuda:N, mps")


def is_device_map(_: Any, __: Any, value: Any) -> None:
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
    unsupported: ClassVar = (
        "fold_ln",
        "center_writing_weights",
        "center_unembed",
        "fold_value_biases",
    )

    name: str
    precision: Precision = "bfloat16"
    device: str = attrs.field(default="auto", validator=is_device)
    device_map: Any = attrs.field(default=None, validator=is_device_map)
    trust_remote_code: bool = False


@attrs.frozen(kw_only=True)
class DataParams:
    num_examples: int = attrs.field(default=128, validator=at_least(1))
    shuffle: bool = True
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))


@attrs.frozen(kw_only=True)
class DiscoverySection:
    unsupported: ClassVar = ("method",)

    algorithm: str = attrs.field(validator=is_offered(Algorithm))
    task: Any
    level: Level = "node"
    mlp_hook: Literal["post_act", "mlp_out"] = "post_act"
    intervention: Intervention = "patching"
    chat_template_mode: ChatMode | None = None
    batch_size: int | None = attrs.field(default=None, validator=at_least(1))
    data_params: DataParams = DataParams()
    seed: int = attrs.field(default=0, validator=at_least(0))

    @property
    def granularity(self) -> Literal["node", "neuron", "coordinate", "edge"]:
        return "coordinate" if (self.level, self.mlp_hook) == ("neuron", "mlp_out") else self.level

    @property
    def largest_batch(self) -> int | None:
        return min(filter(None, (self.batch_size, self.data_params.batch_size)), default=None)


@attrs.frozen(kw_only=True)
class PruningConfig:
    target_sparsity: float | None = attrs.field(default=None, validator=is_fraction)
    """The fraction removed. With none, an algorithm's own selection stands, if it makes one."""
    scope: Scope = "both"

    @property
    def sparsity(self) -> float:
        return DEFAULT_SPARSITY if self.target_sparsity is None else self.target_sparsity


@attrs.frozen(kw_only=True)
class _File:
    unsupported: ClassVar = ("eval", "evaluation", "data")

    model: ModelConfig
    discovery: dict[str, Any]
    pruning: PruningConfig = PruningConfig()
    output_path: str | None = None


@attrs.frozen(kw_only=True)
class Discovery:
    """A checked request for a circuit."""

    model: ModelConfig
    settings: DiscoverySection
    algorithm: Algorithm
    options: Any
    task: Task
    pruning: PruningConfig
    output_path: Path
    is_named: bool = attrs.field(eq=False)
    """Whether the user chose `output_path`. If not, another result there is never replaced."""
    notes: tuple[str, ...]

    @property
    def rows(self) -> int:
        asked = self.settings.data_params.num_examples
        return min(asked, getattr(self.options, "sample_size", asked))

    def resolved(self) -> dict[str, Any]:
        """The config with every default filled in, which gives this same request when read."""
        return {
            "model": plain(self.model),
            "discovery": plain(self.settings) | plain(self.options),
            "pruning": plain(self.pruning),
            "output_path": str(self.output_path),
        }


def ask_the_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two resolved configs differ only in where and how the work is done.

    A key that only one has is ignored, since it comes from another version of CircuitKit.
    """
    ignored = {"output_path", "device", "device_map", "trust_remote_code", "batch_size"}
    for key in (first.keys() & second.keys()) - ignored:
        pair = [first[key], second[key]]
        if key == "target_sparsity":
            pair = [DEFAULT_SPARSITY if value is None else value for value in pair]
        is_section = key != "task" and all(isinstance(value, Mapping) for value in pair)
        if not (ask_the_same(*pair) if is_section else pair[0] == pair[1]):
            return False
    return True


def _read_options(document: Document, values: Mapping[str, Any], notes: list[str]) -> Any:
    name = values.get("algorithm")
    chosen = [a for a in registry().all(Algorithm) if name in (a.name, *a.aliases)]
    options = document.read_options(
        Algorithm, chosen, DiscoverySection, values, ("discovery",), notes
    )
    return options[0] if options else None


def find_model(document: Document, name: str, *path: str) -> str:
    """A local folder's full path, or else the name as it was given."""
    folder = document.locate(name, *path)
    return str(folder.resolve()) if folder.is_dir() else name


def _check_together(
    document: Document, settings: DiscoverySection, options: Any, task: Task
) -> None:
    algorithm = registry().find(Algorithm, settings.algorithm)
    metric, name = registry().find(Metric, task.metric), algorithm.name
    for key, offered in (("level", algorithm.levels), ("intervention", algorithm.interventions)):
        if (value := getattr(settings, key)) not in offered:
            choices = ", ".join(offered)
            document.fault(("discovery", key), f"'{name}' has no '{value}'; choose from: {choices}")
    if settings.granularity == "coordinate" and not algorithm.ablates:
        document.fault(("discovery", "mlp_hook"), f"'{name}' has no 'mlp_out'; use post_act")
    if (
        algorithm.needs_pairs or (algorithm.ablates and settings.intervention == "patching")
    ) and not (task.paired or task.corruption):
        way_out = "" if algorithm.needs_pairs else ", or set discovery.intervention to zero or mean"
        document.fault(
            ("discovery", "task"),
            f"'{name}' needs corrupted prompts, and the task '{task.name}' has none; give it "
            f"schema.corrupted_prompt or a corruption.strategy{way_out}",
        )
    usable = [m.name for m in registry().all(Metric) if m.differentiable and not m.flat_at_clean]
    if not metric.differentiable:
        document.fault(
            ("discovery", "task"),
            f"the metric '{metric.name}' is for reporting only; discover with: {', '.join(usable)}",
        )
    elif metric.flat_at_clean and getattr(options, "gradients", algorithm.gradients) == "clean":
        able = [a.name for a in registry().all(Algorithm) if a.gradients == "path"]
        document.fault(
            ("discovery", "algorithm"),
            f"'{name}' takes its gradient on the clean run, where that of '{metric.name}' is zero; "
            f"use {' or '.join(able)} with several steps, or a metric from: {', '.join(usable)}",
        )


def default_stem(algorithm: str, model: str, task: str, level: str) -> str:
    parts = (algorithm, shareable(model), task, level)
    return "_".join(re.sub(r"[^\w.-]+", "_", part)[:50] for part in parts)


def read_discovery(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Discovery:
    """Check a discovery config, with dotted keys from `overrides` laid over it."""
    document = Document(config, "The config")
    if "schema" in document.values and "discovery" not in document.values:
        document.fault((), "this is a task file; give it as --task-yaml, or as discovery.task")
        document.finish()
    document.override(overrides or {})
    request = read_request(document)
    document.finish()
    assert request
    return request


def read_request(document: Document) -> Discovery | None:
    """The document as a discovery config, or None after recording why not."""
    earlier_faults = len(document.faults)
    file = document.read(_File, document.values)
    values = document.values.get("discovery")
    if not isinstance(values, Mapping):
        return None
    if for_task := {key: values[key] for key in task_options(values.get("task")) if key in values}:
        values = {key: value for key, value in values.items() if key not in for_task}
        values["task"] = {"use": values["task"], **for_task}
    settings = document.read_own(DiscoverySection, values, "discovery")
    notes: list[str] = []
    options = _read_options(document, values, notes)
    task = values.get("task") and find_task(document, values["task"], "discovery", "task")
    if settings and task:
        _check_together(document, settings, options, task)
    elif settings and task is not None:
        document.fault(("discovery", "task"), "required, but empty")
    output = document.values.get("output_path")
    if output is not None and Path(str(output)).suffix != ".pt":
        document.fault(("output_path",), f"must end in .pt, as in circuit.pt; got '{output}'")
    if len(document.faults) > earlier_faults:
        return None
    assert file and settings and task
    algorithm = registry().find(Algorithm, settings.algorithm)
    model = attrs.evolve(file.model, name=find_model(document, file.model.name, "model", "name"))
    stem = default_stem(algorithm.name, model.name, task.name, settings.level)
    mode = settings.chat_template_mode or task.chat_template_mode
    return Discovery(
        model=model,
        settings=attrs.evolve(
            settings,
            algorithm=algorithm.name,
            task=task.spec or task.name,
            chat_template_mode=mode,
        ),
        algorithm=algorithm,
        options=options,
        task=attrs.evolve(task, chat_template_mode=mode),
        pruning=file.pruning,
        output_path=resolve(Path(), file.output_path or f"results/{stem}.pt"),
        is_named=file.output_path is not None,
        notes=tuple(notes),
    )
