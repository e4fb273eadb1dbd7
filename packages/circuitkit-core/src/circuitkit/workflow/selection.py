"""Select from a stored circuit's scores with its model at hand, on rows that are never reported."""

import attrs

from circuitkit.config.conversion import to_plain
from circuitkit.config.sections import DataParams
from circuitkit.config.selection import Selection
from circuitkit.data.sample import Draw, is_among
from circuitkit.data.task import Task
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.readiness import make_ready
from circuitkit.graph.scored import ScoredGraph
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.models.model import Model
from circuitkit.monitor import Monitor
from circuitkit.workflow.performance import measure_performance
from circuitkit.workflow.rows import draw_rows, metric_of, needs_spans


@default_torch_modes()
def select_on_rows[Scored: ScoredGraph](
    circuit: Scored,
    selection: Selection,
    task: Task,
    model: Model,
    monitor: Monitor,
    exclude: frozenset[str] = frozenset(),
) -> Scored:
    """Draw rows as discovery did, and give them to the selector.

    They join the rows that the circuit has seen, so that no evaluation will use them.
    """
    origin, found = circuit.provenance, circuit.provenance.found_with
    count = len(origin.lines) or DataParams().num_examples
    draw = Draw(
        count, found.seed, found.data_params.shuffle, needs_spans=needs_spans(circuit.graph)
    )
    sample = draw_rows(task, model, draw, monitor)
    if any(is_among(row, exclude) for row in sample.rows):  # excluding any changes the whole draw
        sample = draw_rows(task, model, attrs.evolve(draw, exclude=exclude), monitor)
    experiment = Experiment(
        model,
        sample.examples,
        metric_of(task),
        intervention=found.intervention,
        seed=found.seed,
        monitor=monitor,
    ).at(circuit.graph)
    make_ready(experiment)
    performance = to_plain(measure_performance(experiment, task.metric, sample))
    on_these_rows = attrs.evolve(circuit, provenance=attrs.evolve(origin, performance=performance))
    selected = on_these_rows.selected(selection, experiment)
    is_own = set(sample.keys) <= set(origin.row_keys) and task.name == origin.task
    return attrs.evolve(
        selected,
        selection=attrs.evolve(selected.selection, chosen_on="" if is_own else task.name),
        provenance=attrs.evolve(
            origin, row_keys=list(dict.fromkeys([*origin.row_keys, *sample.keys]))
        ),
    )
