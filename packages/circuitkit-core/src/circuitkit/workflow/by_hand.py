"""Make a circuit of a list of names."""

import re

from circuitkit import __version__
from circuitkit.config.conversion import to_plain
from circuitkit.config.sections import DataParams, ModelConfig
from circuitkit.config.selection import Selection
from circuitkit.data.sample import Draw
from circuitkit.data.task import PROMPT_FORMAT, Task
from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph, Positions, graph_at
from circuitkit.graph.provenance import Provenance
from circuitkit.graph.scored import ScoredGraph
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.models.model import Model
from circuitkit.monitor import Monitor
from circuitkit.plugins.offers import Level
from circuitkit.plugins.registry import registry
from circuitkit.workflow.rows import draw_rows, positions_of

BY_HAND = "by hand"


def _positions(names: tuple[str, ...], task: Task | None, model: Model) -> Positions | None:
    """Those that the task's rows have, if some name is at a position."""
    if not (places := [name.partition("@")[2].strip() for name in names if "@" in name]):
        return None
    if task is None:
        raise InputError("Positions such as @end are a task's, so give one with `task=`")
    by = "tokens" if any(re.fullmatch(r"(end-)?\d+", place) for place in places) else "spans"
    draw = Draw(DataParams().num_examples, needs_spans=by == "spans")
    return positions_of(by, draw_rows(task, model, draw, Monitor(quiet=True)).examples)


def level_of(names: tuple[str, ...], model: Model) -> str:
    """Return the first level that knows every name or, if none does, the one that gets furthest."""
    known = {}
    for level in sorted(registry().names(Level), key=lambda level: level != "node"):
        try:
            graph: Graph = graph_at(level, model.shape)
            found = (len(graph.named(name.partition("@")[0].strip())) for name in names)
            known[level] = next((i for i, count in enumerate(found) if not count), len(names))
        except InputError:  # a level that this model does not have
            continue
        if known[level] == len(names):
            break
    return max(known, key=lambda level: known[level])


@default_torch_modes()
def circuit_of_names(
    names: tuple[str, ...], config: ModelConfig, model: Model, task: Task | None, level: str | None
) -> ScoredGraph:
    """Return the circuit of these components and `input`. Each scores 1, and all others 0."""
    if not names:
        raise InputError("A circuit by hand needs some names, such as A9.9, MLP 0 or all MLPs")
    level = level or level_of(names, model)
    graph: Graph = graph_at(level, model.shape, None, _positions(names, task, model))
    mask = graph.find(names) | ~graph.in_scope("both")
    posed = {key: getattr(task, key) for key in PROMPT_FORMAT} if task else {}
    provenance = Provenance(
        model=model.name,
        task=task.name if task else "",
        algorithm=BY_HAND,
        config=to_plain({"model": config, "discovery": {"task": task}}),
        prompt_format=to_plain(posed),
        model_fingerprint=model.fingerprint,
        model_settings=model.settings,
        versions={"circuitkit": __version__},
    )
    return ScoredGraph(
        graph=graph,
        values=mask.float(),
        mask=mask,
        own_mask=mask,
        selection=Selection("own"),
        provenance=provenance,
    )
