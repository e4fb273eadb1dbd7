"""One loaded model, for code that runs many jobs on it."""

from typing import Any

from circuitkit.circuit import Circuit
from circuitkit.config.discovery import Discovery, ModelConfig
from circuitkit.config.evaluation import plan_evaluation
from circuitkit.data.sample import Sample
from circuitkit.discovery import draw_rows, set_up
from circuitkit.engine.checks import make_ready
from circuitkit.engine.experiment import Experiment
from circuitkit.evaluating import set_up_evaluation
from circuitkit.evaluation import Evaluation
from circuitkit.loading import load_config, load_model
from circuitkit.monitor import Monitor
from circuitkit.stages import find_or_reuse


class Workbench:
    """Requests come from `read_discovery`. Each job settles its own precision."""

    def __init__(
        self, config: ModelConfig, monitor: Monitor, stock: Any = None, tokenizer: Any = None
    ) -> None:
        self.model, self.monitor = load_model(config, monitor, stock, tokenizer), monitor

    @staticmethod
    def check(config: ModelConfig) -> None:
        """Refuse now a model that is absent or not supported, without loading its weights."""
        load_config(config.name, config.trust_remote_code)

    def circuit(self, request: Discovery) -> Circuit:
        """Find it and write it, unless its file already holds it."""
        return find_or_reuse(request, self.model, self.monitor, request.output_path.stem)

    def rows(self, request: Discovery) -> Sample:
        """Those that the request's algorithm is given."""
        self.model.reset()
        return draw_rows(request, self.model, self.monitor)

    def experiment(self, request: Discovery) -> Experiment:
        experiment = set_up(request, self.model, self.rows(request).examples, self.monitor)
        make_ready(experiment)
        return experiment

    def evaluation(self, circuit: Circuit, **settings: Any) -> Evaluation:
        """Rows that the circuit's discovery did not see. `settings` are those of `evaluate`."""
        self.model.reset()
        return set_up_evaluation(circuit, plan_evaluation(**settings), self.model, self.monitor)
