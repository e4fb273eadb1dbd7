"""The main job: a config in, a circuit out."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import attrs
import torch

from circuitkit import __version__
from circuitkit.checkpoint import Checkpoint
from circuitkit.circuit import Circuit, Provenance, Scores
from circuitkit.config.discovery import ConfigLike, DataParams, Discovery, read_discovery
from circuitkit.config.document import plain
from circuitkit.data.example import Example
from circuitkit.data.preparing import prepare
from circuitkit.data.sample import Sample
from circuitkit.engine.checks import make_ready
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.products import dtype_name, own_modes
from circuitkit.errors import InputError
from circuitkit.files import check_writable
from circuitkit.hookspecs import Metric
from circuitkit.inputs import inputs_key
from circuitkit.loading import load_model
from circuitkit.monitor import Monitor
from circuitkit.performance import measure_performance
from circuitkit.plugins import registry
from circuitkit.processes import processes
from circuitkit.storage import save_result

POSING = (
    "chat_template_mode",
    "chat_template_kwargs",
    "prepend_bos",
    "eos_as_bos",
    "reply_prefix",
    "metric",
)


def draw_rows(request: Discovery, model: Model, monitor: Monitor) -> Sample:
    data, seed = request.settings.data_params, request.settings.seed
    return prepare(request.task, model, request.rows, monitor, seed=seed, shuffle=data.shuffle)


def set_up(
    request: Discovery, model: Model, examples: Sequence[Example], monitor: Monitor
) -> Experiment:
    """The experiment that a request's algorithm is given."""
    settings = request.settings
    return Experiment(
        model,
        examples,
        registry().find(Metric, request.task.metric).load(),
        level=settings.granularity,
        intervention=settings.intervention,
        batch_size=settings.largest_batch,
        seed=settings.seed,
        monitor=monitor,
    )


def score_components(request: Discovery, experiment: Experiment) -> Scores:
    name, graph = request.algorithm.name, experiment.graph
    result = request.algorithm.load()(experiment, request.options)
    result = result if isinstance(result, Scores) else Scores(torch.as_tensor(result))
    scores = processes().first(result.values.detach())
    priority, kept = (
        None if part is None else processes().first(part.detach().double()).cpu()
        for part in (result.priority, result.kept)
    )
    for noun, part in {"scores": scores, "priorities": priority, "a selection": kept}.items():
        if part is not None and part.shape != (graph.size,):
            raise InputError(
                f"The algorithm '{name}' returned {noun} of shape {tuple(part.shape)} for "
                f"{graph.size} {graph.noun}. Report this to its plugin's authors."
            )
    if not scores.isfinite().all():
        lower = experiment.model.precision != torch.float32
        advice = (
            "Set the precision to float32."
            if lower
            else "Check the model's weights and the metric."
        )
        raise InputError(
            f"'{name}' gave scores that are not finite, so nothing was saved. {advice}"
        )
    if not scores.any():
        raise InputError(
            f"'{name}' gave every component a score of zero, so nothing was saved. Check that the "
            f"metric '{request.task.metric}' responds to the prompts under these settings."
        )
    tables = tuple(attrs.evolve(table, values=table.values.cpu()) for table in result.tables)
    return Scores(
        scores.float().cpu().clone(), tables, priority, None if kept is None else kept.bool()
    )


@own_modes()
def find_circuit(request: Discovery, model: Model, monitor: Monitor) -> Circuit:
    """Run a checked request on a loaded model."""
    for note in request.notes:
        monitor.note(note)
    if request.rows < request.settings.data_params.num_examples:
        monitor.note(
            f"'{request.algorithm.name}' uses {request.rows} rows; its sample_size sets how many."
        )
    sample = draw_rows(request, model, monitor)
    experiment = set_up(request, model, sample.examples, monitor)
    settings = attrs.evolve(request.settings, task=None, batch_size=None, data_params=DataParams())
    inputs = sample.fingerprint, request.task.metric, settings, request.options
    processes().check_same(repr((model.fingerprint, inputs, model.precision)))
    make_ready(experiment)
    key = inputs_key(model, settings.seed, inputs, model.precision)
    can_resume = not model.settings["hooks"]
    checkpoint = Checkpoint(request.output_path if can_resume else None, key, monitor)
    experiment = experiment.but(checkpoint=checkpoint)
    scores = score_components(request, experiment)
    checkpoint.discard()
    performance = measure_performance(experiment, request.task.metric, sample)
    libraries = {name: version(name) for name in ("torch", "transformers", "nnsight")}
    provenance = Provenance(
        model=model.name,
        task=request.task.name,
        algorithm=request.algorithm.name,
        config=request.resolved(),
        posing=plain({key: getattr(request.task, key) for key in POSING}),
        precision=dtype_name(model.precision),
        model_fingerprint=model.fingerprint,
        model_settings=model.settings,
        data_fingerprint=sample.fingerprint,
        lines=[row.line for row in sample.rows],
        row_keys=sample.keys,
        examples=sample.shown(),
        performance=plain(performance),
        notes=list(monitor.notes),
        versions={"circuitkit": __version__, **libraries},
    )
    graph, pruning = experiment.graph, request.pruning
    whole = torch.ones(graph.size, dtype=torch.bool)
    circuit = Circuit(
        graph=graph,
        values=scores.values,
        mask=whole,
        pruning=pruning,
        provenance=provenance,
        priority=scores.priority,
        own_mask=scores.kept,
        tables=scores.tables,
    )
    return circuit.pruned_as(pruning)


def discover_circuit(
    config: ConfigLike | Discovery,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
) -> Circuit:
    """Find a circuit, and write it to the config's `output_path`.

    Args:
        config: a discovery config, as a dict or the path of a YAML file.
        overrides: values for dotted keys, such as `{"discovery.level": "edge"}`.
        model: a loaded Hugging Face model to use in place of `model.name`. It is not changed.
        tokenizer: likewise.
        monitor: receives notes and progress. By default, notes go to the `circuitkit` logger.
    """
    request = config if isinstance(config, Discovery) else read_discovery(config, overrides)
    monitor = monitor or Monitor()
    check_writable(request.output_path)
    loaded = load_model(request.model, monitor, model, tokenizer)
    return save_result(request, find_circuit(request, loaded, monitor))
