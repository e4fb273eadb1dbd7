"""A model under a circuit, as an nnsight trace for users' own experiments."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Literal

from torch import Tensor

from circuitkit.data.task import Task
from circuitkit.engine.experiment import Experiment
from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph
from circuitkit.models.model import Model
from circuitkit.models.patterns import pattern_in
from circuitkit.monitor import Monitor
from circuitkit.workflow.loading import check_fit, load_model, model_config_for, name_and_stock
from circuitkit.workflow.one_prompt import means_experiment, prompt_example, prompt_experiment


def _edited_once(model: Model, steps: list[Callable[[], None]]) -> Any:
    """The model's envoy, with `steps` alongside its next trace.

    nnsight keeps this frame's variables in a reference cycle. So none of them holds a tensor, and
    the list lets go of each step when it runs.
    """
    with model.envoy.edit() as (_, edited):
        while steps:
            steps.pop(0)()
    return edited


def _pattern(model: Model, envoy: Any, layer: int) -> Tensor:
    if layer not in range(model.shape.layers):
        raise InputError(f"There is no layer {layer}; the last is {model.shape.layers - 1}")
    mixer = model.blocks[layer].mixer
    pattern = pattern_in(envoy.get(mixer.layout.module).output, mixer.heads) if mixer else None
    if pattern is None:
        raise InputError(f"Layer {layer} has no attention pattern")
    return pattern


class CircuitModel:
    """A loaded model under a circuit. Get one from `Circuit.attach`."""

    def __init__(
        self, circuit: ScoredGraph, model: Any, tokenizer: Any, task: Callable[[], Task]
    ) -> None:
        """`task` gives the task whose prompts a mean is taken over."""
        # With one prompt there is little speed to gain, and no rows to check a lower precision on.
        config = model_config_for(circuit, model, precision="float32")
        _, stock = name_and_stock(model)
        # It holds no copy of the weights, so later edits to them show.
        self._model = load_model(config, Monitor(), stock, tokenizer, frugal=True)
        self._model.arrange("plain", patterns=True)
        check_fit(circuit, self._model, allow_other_weights=False)
        self.circuit, self.tokenizer, self._task = circuit, self._model.tokenizer, task

    @cached_property
    def _means(self) -> Experiment:
        return means_experiment(self._model, self.circuit.graph, self._task(), Monitor(quiet=True))

    def trace(
        self,
        prompt: str,
        corrupted_prompt: str | None = None,
        *,
        intervention: Literal["patching", "zero", "mean"] = "patching",
        spans: Mapping[str, str] | None = None,
    ) -> Any:
        """Start an nnsight trace, as in `with attached.trace(...) as tracer:`.

        `tracer.model` has the stock module tree, and `tracer.pattern(layer)` is a layer's
        [1, head, query, key] attention. Prompts are posed as they were in discovery. What is
        outside the circuit takes its value on `corrupted_prompt`, zero, or its mean over the task.
        A circuit by named spans needs the prompt's `spans`, as in a `Row`.
        """
        model, circuit = self._model, self.circuit
        if intervention in ("zero", "mean"):
            corrupted_prompt = None
        elif intervention != "patching" or corrupted_prompt is None:
            raise InputError(
                "A trace needs a corrupted prompt to patch from, or intervention='zero' or 'mean'"
            )
        posing = circuit.provenance.prompt_format
        example = prompt_example(model, posing, prompt, corrupted_prompt, spans)
        means = self._means if intervention == "mean" else None
        batch = prompt_experiment(model, circuit.graph, example, means).batch([0])
        walk = batch.masking(circuit.graph.without_dead_ends(circuit.mask)[None, None], "trace")
        edited = _edited_once(model, [model.prepare(walk, batch.plan), partial(walk, model.route)])
        tracer = edited.trace(**model.inputs(batch.plan))
        tracer.model, tracer.pattern = edited, partial(_pattern, model, edited)
        return tracer
