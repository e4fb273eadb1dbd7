"""The circuit as users hold it: scores and a selection that can be saved, drawn and run."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from circuitkit.data.task import Task
from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph
from circuitkit.processes import processes
from circuitkit.storage.formats import read_circuit
from circuitkit.storage.naming import holding, own_name
from circuitkit.storage.native import save_circuit
from circuitkit.workflow.plans.discovery import Discovery, ask_the_same, read_discovery
from circuitkit.workflow.plans.tasks import UNNAMED, get_task, list_tasks
from circuitkit.workflow.rendering import inline_page, write_page

if TYPE_CHECKING:
    from circuitkit.workflow.tracing import CircuitModel


@attrs.frozen
class LiveInputs:
    """What a circuit was found on, for as long as the process lasts. No file can hold these."""

    request: Discovery
    stock: Any = None
    """The model, if the user gave a loaded one."""
    tokenizer: Any = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Circuit(ScoredGraph):
    """A score for every component of a model, and the components that are kept.

    A circuit never changes: `select`, `keep_top` and `save` each return another.
    """

    live: LiveInputs | None = None

    def save(self, path: str | os.PathLike[str]) -> Self:
        """Write the `.pt` file and `<stem>_scores.json`, and return the circuit with its path."""
        save_circuit(self, Path(path))
        return attrs.evolve(self, artifact_path=Path(path))

    def attach(self, model: Any = None, tokenizer: Any = None) -> "CircuitModel":
        """Put a model under this circuit, for traces. It is a name, a model, or else its own."""
        from circuitkit.workflow.tracing import CircuitModel

        return CircuitModel(self, *self.model_or(model, tokenizer))

    def model_or(self, model: Any, tokenizer: Any) -> tuple[Any, Any]:
        """Return these two if a model is given, and else the loaded ones that it was found on."""
        if model is None and self.live:
            return self.live.stock, tokenizer or self.live.tokenizer
        return model, tokenizer

    @cached_property
    def _attached(self) -> "CircuitModel":
        return self.attach()

    def trace(self, prompt: str, corrupted_prompt: str | None = None, **settings: Any) -> Any:
        """Start an nnsight trace of the circuit's own model under it; see `CircuitModel.trace`."""
        return self._attached.trace(prompt, corrupted_prompt, **settings)

    def plot(self, output_path: str | os.PathLike[str]) -> None:
        """Write the report page, without an evaluation."""
        write_page(Path(output_path), self, None)

    def _repr_html_(self) -> str:
        return inline_page(self, None)


def load_circuit(circuit_path: str | os.PathLike[str]) -> Circuit:
    """Open a circuit in any installed format, such as ours or MIB's. No code in it is ever run."""
    stored = read_circuit(Path(circuit_path))
    return Circuit(**attrs.asdict(stored, recurse=False))


def task_for(circuit: Circuit, task: Task | None) -> Task:
    """Return `task` or else the circuit's own, posed as in discovery unless it says otherwise."""
    found = circuit.provenance.found_with
    if task is not None:
        if found.chat_template_mode and task.chat_template_mode == "auto":
            return attrs.evolve(task, chat_template_mode=found.chat_template_mode)
        return task
    if circuit.live:
        return circuit.live.request.task
    if not (name := found.task or circuit.task):
        raise InputError("This circuit does not say which task it is for; give one with `task=`")
    if name == UNNAMED and name not in list_tasks():
        raise InputError("A list of rows is not stored with its circuit; give it again as `task=`")
    try:
        own = get_task(name)
    except InputError as error:
        raise InputError(
            f"The circuit's own task cannot be used, so give one with `task=`. {error}"
        ) from None
    return attrs.evolve(own, **circuit.provenance.prompt_format)  # its file may have been edited


def request_for(circuit: Circuit) -> Discovery:
    """Return the request that found the circuit."""
    if circuit.live:
        return circuit.live.request
    request = read_discovery(circuit.provenance.config)
    return attrs.evolve(request, task=task_for(circuit, None))


def _answers(circuit: ScoredGraph, request: Discovery) -> bool:
    origin = circuit.provenance
    return origin.repeatable and ask_the_same(origin.config, request.resolved())


def save_result(request: Discovery, circuit: Circuit) -> Circuit:
    """Write a request's circuit. By default, other settings or weights get a name of their own.

    The same request takes the same name again. If its data or a plugin has changed meanwhile, the
    earlier circuit is set aside.
    """

    def is_same_request(path: Path) -> bool:
        stored = read_circuit(path)
        weights = stored.provenance.model_fingerprint
        return _answers(stored, request) and weights == circuit.provenance.model_fingerprint

    path = request.output_path
    if not request.is_named:
        path = own_name(path, is_same_request)
    processes().all(True)  # each has chosen before the first one writes
    save_circuit(circuit, path, keep_earlier=not request.is_named)
    return attrs.evolve(circuit, artifact_path=path)


def result_path(request: Discovery) -> Path:
    """Return where `save_result` last wrote this request's circuit."""
    path = request.output_path
    if request.is_named:
        return path
    if found := holding(path, lambda file: _answers(read_circuit(file), request)):
        return found[0]
    raise InputError(f"No circuit like {path} was found with this config; discover it first")
