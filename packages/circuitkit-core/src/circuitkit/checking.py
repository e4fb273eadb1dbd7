"""Look at a task through a model's eyes, before any discovery."""

import attrs

from circuitkit.config.discovery import ModelConfig
from circuitkit.data.preparing import prepare
from circuitkit.data.sample import Sample
from circuitkit.data.task import Task
from circuitkit.engine.checks import make_ready
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.products import own_modes
from circuitkit.hookspecs import Metric
from circuitkit.loading import load_model
from circuitkit.monitor import Monitor
from circuitkit.performance import Performance, measure_performance
from circuitkit.plugins import registry


@attrs.frozen
class DataCheck:
    sample: Sample
    performance: Performance


@own_modes()
def check_data(
    task: Task, config: ModelConfig, count: int, seed: int, monitor: Monitor
) -> DataCheck:
    """The rows that discovery would use, and how well the model does on them."""
    model = load_model(config, monitor)
    sample = prepare(task, model, count, monitor, seed=seed, thorough=True)
    metric = registry().find(Metric, task.metric).load()
    experiment = Experiment(model, sample.examples, metric, monitor=monitor)
    make_ready(experiment)
    return DataCheck(sample, measure_performance(experiment, task.metric, sample))
