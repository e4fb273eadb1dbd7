"""The circuit as users hold it: scores and a selection that can be saved, drawn and run."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from circuitkit.config.document import from_keywords
from circuitkit.config.names import Names, split_names
from circuitkit.config.sections import ModelConfig
from circuitkit.config.selection import selection_from_call
from circuitkit.data.task import Task
from circuitkit.errors import InputError
from circuitkit.graph.scored import ScoredGraph
from circuitkit.monitor import Monitor
from circuitkit.plugins import defaults
from circuitkit.plugins.offers import Scope, Selector
from circuitkit.plugins.registry import registry
from circuitkit.processes import processes
from circuitkit.storage.formats import read_circuit
from circuitkit.storage.naming import holding, own_name
from circuitkit.storage.native import save_circuit
from circuitkit.workflow.by_hand import circuit_of_names
from circuitkit.workflow.loading import check_fit, load_model, model_config_for, name_and_stock
from circuitkit.workflow.plans.discovery import Discovery, ask_the_same, read_discovery
from circuitkit.workflow.plans.flat import MODEL_KEYS
from circuitkit.workflow.plans.tasks import UNNAMED, TaskLike, get_task, list_tasks
from circuitkit.workflow.rendering import inline_page, write_page
from circuitkit.workflow.selection import select_on_rows

if TYPE_CHECKING:
    from circuitkit.workflow.tracing import CircuitModel


@attrs.frozen
class LiveInputs:
    """What a circuit was found on, for as long as the process lasts. No file can hold these."""

    request: Discovery | None
    """None for a circuit that was made by hand."""
    task: Task | None
    stock: Any = None
    """The model, if the user gave a loaded one."""
    tokenizer: Any = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Circuit(ScoredGraph):
    """A score for every component of a model, and the components that are kept.

    A circuit never changes: `select`, `keep_top` and `save` each return another. It acts as the
    set of what it keeps: `in`, `len`, and `&`, `|` and `-` with a circuit or with names.
    """

    live: LiveInputs | None = None

    @classmethod
    def from_components(
        cls,
        model: Any,
        components: Names,
        task: TaskLike | None = None,
        *,
        drop: Names = (),
        level: str | None = None,
        tokenizer: Any = None,
        monitor: Monitor | None = None,
        **settings: Any,
    ) -> Self:
        """Make a circuit by hand. It has `input` too, unless that is dropped.

        Args:
            model: a hub id, a folder, or a loaded transformers model.
            components: names such as "A9.9", "MLP 0", "all MLPs", "A9.9->logits" or "A9.9@end".
            task: what it is evaluated on by default. Names with positions need one.
            level: by default, the one that has these names.
            settings: the keys of a config's `model` section, such as `revision`.
        """
        name, stock = name_and_stock(model)
        config, names = from_keywords(ModelConfig, name=name, **settings), split_names(components)
        if stock is None and Path(name).is_dir():
            config = attrs.evolve(config, name=str(Path(name).resolve()))
        own_task = None if task is None else get_task(task)
        loaded = load_model(config, monitor or Monitor(), stock, tokenizer)
        made = circuit_of_names(names, config, loaded, own_task, level).edited(drop=drop)
        live = LiveInputs(None, own_task, stock, tokenizer)
        return cls(**attrs.asdict(made, recurse=False), live=live)

    def select(
        self,
        sparsity: float | None = None,
        scope: Scope | None = None,
        *,
        task: TaskLike | None = None,
        model: Any = None,
        tokenizer: Any = None,
        monitor: Monitor | None = None,
        allow_other_weights: bool = False,
        **settings: Any,
    ) -> Self:
        """Return another selection from the same scores.

        Args:
            settings: `faithfulness`, `top`, or a `selector` with its options, in place of a
                `sparsity`; names to `keep` and to `drop`, which alone edit the present selection;
                and the keys of a config's `model` section. With no rule, it is the default one.
            model: for a rule that runs it, by default the circuit's own. It runs on discovery's
                rows, or on some of `task`.
        """
        of_model = {key: settings.pop(key, None) for key in MODEL_KEYS}
        selection = selection_from_call(
            "select()", sparsity=sparsity, scope=scope or self.selection.scope, **settings
        )
        if not (selection.selector or scope) and (selection.keep or selection.drop):
            return self.edited(selection.keep, selection.drop)
        name = selection.selector or (defaults.SELECTOR if self.own_mask is None else "own")
        if name != "own" and not self.has_scores:
            raise InputError("This circuit has no scores to select by; use keep and drop")
        if not registry().find(Selector, name).needs_model:
            return self.selected(selection)
        own_task, monitor = (
            task_for(self, None if task is None else get_task(task)),
            monitor or Monitor(),
        )
        model, tokenizer = self.model_or(model, tokenizer)
        _, stock = name_and_stock(model)
        loaded = load_model(model_config_for(self, model, **of_model), monitor, stock, tokenizer)
        check_fit(self, loaded, allow_other_weights)
        return select_on_rows(self, selection, own_task, loaded, monitor)

    def save(self, path: str | os.PathLike[str]) -> Self:
        """Write the `.pt` file and `<stem>_scores.json`, and return the circuit with its path."""
        save_circuit(self, Path(path))
        return attrs.evolve(self, artifact_path=Path(path))

    def attach(
        self, model: Any = None, tokenizer: Any = None, task: TaskLike | None = None
    ) -> "CircuitModel":
        """Put a model under this circuit, for traces. It is a name, a model, or else its own.

        Means are taken over `task`, which by default is the circuit's own too.
        """
        from circuitkit.workflow.tracing import CircuitModel

        own_task = partial(task_for, self, None if task is None else get_task(task))
        return CircuitModel(self, *self.model_or(model, tokenizer), own_task)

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

    def plot(self, output_path: str | os.PathLike[str], **extras: Any) -> None:
        """Write the page or a figure, as the suffix says, without running the model.

        `extras` are the renderer's: an `explanation`, which `figure`, or another circuit `beside`.
        """
        write_page(Path(output_path), self, None, **extras)

    def _repr_html_(self) -> str:
        return inline_page(self, None)


def load_circuit(
    circuit_path: str | os.PathLike[str], model: Any = None, **settings: Any
) -> Circuit:
    """Open a circuit in any installed format, such as ours or MIB's. No code in it is ever run.

    Only a list of names reads `model` and `settings`, which are those of `from_components`.
    """
    stored = read_circuit(Path(circuit_path), model, **settings)
    return Circuit(**attrs.asdict(stored, recurse=False))


def task_for(circuit: Circuit, task: Task | None) -> Task:
    """Return `task` or else the circuit's own, posed as in discovery unless it says otherwise."""
    found = circuit.provenance.found_with
    if task is not None:
        if found.chat_template_mode and task.chat_template_mode == "auto":
            return attrs.evolve(task, chat_template_mode=found.chat_template_mode)
        return task
    if circuit.live and circuit.live.task:
        return circuit.live.task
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
    if circuit.live and circuit.live.request:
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
