"""A model under a circuit, as an nnsight trace for users' own experiments."""

from typing import Any, Literal

from circuitkit.circuit import Circuit
from circuitkit.data.encoding import Unusable
from circuitkit.data.example import Example, Target
from circuitkit.data.likelihood import encoder_for
from circuitkit.data.task import Task
from circuitkit.engine.checks import check_experiment
from circuitkit.engine.edge_masks import EdgeMasking
from circuitkit.engine.experiment import Experiment
from circuitkit.engine.model import Model
from circuitkit.engine.readout import Readout
from circuitkit.engine.walk import Walk
from circuitkit.errors import InputError
from circuitkit.loading import check_fit, load_for
from circuitkit.monitor import Monitor


def _edited_once(model: Model, walks: list[Walk]) -> Any:
    """The model's envoy, with the one walk in `walks` alongside its next trace.

    nnsight keeps this frame's variables in a reference cycle. So none of them holds a tensor, and
    the list lets go of the walk when it runs.
    """
    with model.envoy.edit() as (_, edited):
        walks.pop()(model.blocks, model.final_norm)
    return edited


class CircuitModel:
    def __init__(self, circuit: Circuit, model: Any = None, tokenizer: Any = None) -> None:
        # With one prompt there is little speed to gain, and no rows to check a lower precision on.
        self._model = load_for(circuit, Monitor(), model, tokenizer, precision="float32")
        self._model.cast_lazily(self._model.precision)  # so that later edits to weights show
        check_fit(circuit, self._model, allow_other_weights=False)
        self.circuit, self.tokenizer = circuit, self._model.tokenizer

    def trace(
        self,
        prompt: str,
        corrupted_prompt: str | None = None,
        *,
        intervention: Literal["patching", "zero"] = "patching",
    ) -> Any:
        """Use as `with ....trace(...) as tracer:`. `tracer.model` has the stock module tree.

        Prompts are posed as they were in discovery. What is outside the circuit takes its value
        on `corrupted_prompt`, or zero.
        """
        model, circuit = self._model, self.circuit
        if intervention != "zero" and (intervention != "patching" or corrupted_prompt is None):
            raise InputError(
                "A trace needs a corrupted prompt to patch from, or intervention='zero'"
            )
        if not isinstance(prompt, str) or not isinstance(corrupted_prompt, str | None):
            raise InputError("A trace takes one prompt, as text")
        posing = Task(name="trace", rows=lambda _: (), **circuit.provenance.posing)
        encoder = encoder_for(posing, model)
        try:
            clean = encoder.prompt(prompt).tokens
            corrupted = (
                None if corrupted_prompt is None else encoder.prompt(corrupted_prompt).tokens
            )
        except Unusable as fault:
            raise InputError(f"Cannot trace {fault}") from None
        example = Example(clean, corrupted, (Target((0,), ()),))
        experiment = Experiment(
            model, [example], Readout.right, circuit.graph.level, intervention, everywhere=True
        )
        check_experiment(experiment)
        batch = experiment.batch([0])
        walk = batch.masking(circuit.graph.without_dead_ends(circuit.mask)[None, None], lean=False)
        if isinstance(walk, EdgeMasking):
            walk.takes_edits = True
        model.prepare(walk, needed=None)
        edited = _edited_once(model, [walk])
        tracer = edited.trace(**model.inputs(batch.plan))
        tracer.model = edited
        return tracer
