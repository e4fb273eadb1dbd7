"""`circuitkit.patch`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from circuitkit import Circuit, Experiment, InputError, Monitor
from circuitkit.config.conversion import to_plain
from circuitkit.config.document import from_keywords
from circuitkit.config.names import Names, split_names
from circuitkit.data.sample import independent_groups
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.workflow.performance import Performance, measure_performance
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit.workflow.uncertainty import interval, resampled_means
from circuitkit_algos.options import Direction, Patch
from circuitkit_algos.patching.grids import Label, check_grid, grid
from circuitkit_algos.patching.paths import Paths
from circuitkit_algos.patching.result import Patching
from circuitkit_algos.patching.tables import SHARE, PatchTable
from circuitkit_algos.places import Places, by_position
from circuitkit_algos.setting import CircuitLike, Setting, take_model_keys

NAMED_RECEIVERS = 6
Changes = tuple[str, Direction, list[Label], Tensor]
"""A table's site, direction and rows, and its [row, place, example] changes in the metric."""


def _grids(experiment: Experiment, options: Patch, places: Places) -> Iterator[Changes]:
    sites = dict.fromkeys(options.sites or ("heads",))
    for site in sites:
        check_grid(experiment, site)
    for site in sites:
        for direction in options.directions:
            yield site, direction, *grid(experiment, site, direction, places)


def _paths(
    setting: Setting, experiment: Experiment, options: Patch, places: Places
) -> Iterator[Changes]:
    paths = Paths(experiment.model, options.receivers, options.through_mlps)
    nodes, chosen = experiment.graph.nodes, paths.can_send
    if options.senders:
        named = experiment.graph.find(options.senders)
        if late := experiment.graph.names(named & ~chosen):
            experiment.monitor.note(f"Left out, since no receiver comes after: {', '.join(late)}.")
        chosen = chosen & named
    elif setting.circuit is not None:
        chosen = chosen & setting.circuit.kept_nodes()
    if not chosen.any():
        raise InputError("None of the senders comes before any of the receivers")
    members = chosen.nonzero()[:, 0]
    if options.together:
        senders = chosen[None]
        name = " + ".join(nodes.names[node] for node in members)
        labels = [Label(name, int(nodes.layer[members[0]]))]
    else:
        senders = torch.nn.functional.one_hot(members, len(nodes)).bool()
        labels = [
            Label(
                nodes.names[node],
                int(nodes.layer[node]),
                nodes.place_in_site[node] if nodes.is_head[node] else None,
            )
            for node in members
        ]
    spare = len(paths.receivers) - NAMED_RECEIVERS
    site = f"path to {', '.join(paths.receivers[:NAMED_RECEIVERS])}"
    site += f" and {spare} more" * (spare > 0)
    for direction in options.directions:
        yield site, direction, labels, paths.patched(experiment, senders, direction, places)


def _table(
    found: Changes, experiment: Experiment, places: Places, performance: Performance
) -> PatchTable:
    site, direction, labels, changes = found

    def resampled(values: Tensor) -> Tensor:
        return resampled_means(values, independent_groups(experiment.examples), experiment.seed)

    is_share = experiment.paired and not performance.problem
    gap: Any = 1
    if is_share:
        gap = resampled(experiment.metric_on("clean") - experiment.metric_on("corrupted"))
    parts = []
    for rows in changes.split(64):  # each cell has 2,000 resamples
        effects = resampled(-rows if direction == "noising" else rows) / gap
        parts.append(torch.cat([effects[None, ..., 0], interval(effects)]))
    effect, low, high = torch.cat(parts, 1).float()
    if is_share and not interval(gap)[0] > 0:  # a share of what may be zero has no bounds
        low = high = torch.full_like(effect, torch.nan)
    base = performance.clean if direction == "noising" else performance.corrupted
    return PatchTable(
        site=site,
        direction=direction,
        labels=labels,
        positions=places.names,
        effect=effect,
        low=low,
        high=high,
        unit=SHARE
        if is_share
        else f"{'fall' if direction == 'noising' else 'rise'} in {performance.metric}",
        metric=changes.mean(-1) + (base or 0),
    )


@default_torch_modes()
def patch(
    model: Any = None,
    task: TaskLike | None = None,
    sites: Any = (),
    *,
    circuit: CircuitLike | None = None,
    senders: Names = (),
    receivers: Names = (),
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Patching:
    """Patch activations exactly, as grids or along paths.

    Args:
        model: a hub id, a folder, or a loaded transformers model. A `circuit` will do too.
        sites: some of `stream`, `attention`, `mlp`, `heads` (the default), `q`, `k`, `v` and
            `pattern`. The first three have a row for each layer, and the others for each head.
        circuit: gives the default model, task and senders. Its rows are not used.
        senders: nodes, each patched alone. By default, all that come before a receiver.
        receivers: such as "A9.9<q>", "MLP 3" or "logits". They ask for paths in place of grids.
        settings: `direction` (noising, denoising or both), `positions` (spans, tokens or none),
            `together`, `through_mlps`, `num_examples`, `seed`, and the keys of a config's `model`.
    """
    of_model = take_model_keys(settings, precision="float32")
    options = from_keywords(
        Patch,
        sites=sites,
        senders=split_names(senders),
        receivers=split_names(receivers),
        **settings,
    )
    if options.receivers and options.sites:
        raise InputError("Give sites for grids or receivers for paths, but not both")
    if not options.receivers and (options.senders or options.together or options.through_mlps):
        raise InputError("Senders need receivers, such as logits or A9.9<q>")
    if isinstance(model, Circuit) or str(model).endswith(".pt"):
        circuit, model = model, None
    if circuit is None and task is None:
        raise InputError("Give a circuit, or a model and a task with `model=` and `task=`")
    setting = Setting.load(circuit, model, task, tokenizer, monitor, **of_model)
    experiment, sample = setting.experiment(options.num_examples, options.seed)
    if not experiment.paired:
        if "denoising" in options.directions:
            raise InputError("Denoising needs corrupted prompts, and this task has none")
        experiment.monitor.note(
            f"With no corrupted prompts, patches are {experiment.intervention} ablations."
        )
    experiment = experiment.but(reuse=True)
    performance = measure_performance(experiment, setting.task.metric, sample)
    by = options.positions or ("none" if options.receivers else "auto")
    places = by_position(by, sample.examples, experiment.model.tokenizer)
    if options.receivers:
        found = _paths(setting, experiment, options, places)
    else:
        found = _grids(experiment, options, places)
    return Patching(
        tables=[_table(each, experiment, places, performance) for each in found],
        num_examples=len(sample.rows),
        performance=to_plain(performance),
    )
