"""The `prune` application."""

from circuitkit import Job, Model, Outcome
from circuitkit_algos.applying.baselines import with_baselines
from circuitkit_algos.applying.general_text import check_text, effects_of, general_text, name_of
from circuitkit_algos.applying.layers import protected_layers
from circuitkit_algos.applying.options import Prune
from circuitkit_algos.applying.weight_parts import check_circuit, is_in_weights
from circuitkit_algos.export.shrink import MUST_SHRINK
from circuitkit_algos.pruning.budget import within_budget
from circuitkit_algos.pruning.removal import choose
from circuitkit_algos.pruning.repair import repaired, zeroed


def check(model: Model, options: Prune) -> None:
    """Refuse now the options that would fail after the work."""
    protected_layers(model, options.protect_layers)
    if options.repair != "none":
        model.require("stream", "a repair, so prune it with `repair: none`")
    check_text(model, options.text)


@with_baselines
def _prune(job: Job, options: Prune) -> Outcome:
    repairs, tried = options.repair != "none", ""
    # A selection that fails does so before any text is written.
    removal = None if options.has_budget else choose(job, options)
    tokens = options.text_tokens if removal is None or (repairs and removal.names) else 0
    fitting, held_out = general_text(job, options.text, tokens)
    if removal is None:
        removal, tried = within_budget(job, options, fitting)
    repairs &= bool(removal.names)
    weights = repaired(job, removal, fitting) if repairs else zeroed(job.model.blocks, removal)
    pruned = job.changed(weights)
    lines = {"Removed": str(removal), "Repair": "none"}
    if repairs:
        text = f"{sum(map(len, fitting)):,} tokens of {name_of(options.text)}"
        lines["Repair"] = f"least squares, on the task's prompts and {text}"
    for label, layers in (("Protected", removal.protected), ("Dropped", removal.dropped)):
        if layers:
            lines[f"{label} layers"] = ", ".join(map(str, sorted(layers)))
    if tried:
        lines["Blocks against width"] = tried
    effects = effects_of(job, pruned, held_out, options.text) if options.measure else {}
    values, promise = {"removed": removal.names}, {MUST_SHRINK: options.has_budget}
    return Outcome(model=pruned, lines=lines, effects=effects, values=values, for_export=promise)


def prune(job: Job, options: Prune) -> Outcome:
    """Choose what to remove, take it out of the weights, repair the rest, and measure."""
    check_circuit(job, "prune")
    if not (is_in_weights(job.circuit.graph) or options.has_budget):
        job.monitor.note(
            f"Weights have no {job.circuit.graph.noun}, so heads and MLPs are pruned by their "
            "summed scores."
        )
    return _prune(job, options)
