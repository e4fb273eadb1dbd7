"""The `prune` application."""

from circuitkit import InputError, Job, Model, Outcome
from circuitkit_algos.applying.baselines import with_baselines
from circuitkit_algos.applying.general_text import check_text, effects_of, general_text, name_of
from circuitkit_algos.options import Prune
from circuitkit_algos.pruning.even import protected_layers
from circuitkit_algos.pruning.removal import choose, is_in_weights
from circuitkit_algos.pruning.repair import repaired, zeroed


def check(model: Model, options: Prune) -> None:
    """Refuse now the options that would fail after the work."""
    protected_layers(model, options.protect_layers)
    if options.repair != "none":
        model.require("stream", "a repair, so prune it with `repair: none`")
    check_text(model, options.text)


@with_baselines
def prune(job: Job, options: Prune) -> Outcome:
    """Choose what to remove, take it out of the weights, repair the rest, and measure."""
    if job.model.shape != job.original.shape:
        raise InputError("The checkpoint is smaller than the circuit's model; discover on it anew")
    if not job.circuit.graph.tells_nodes_apart:
        raise InputError(
            "Some of this circuit's components stand for several nodes, so it cannot say which of "
            "them to prune. Discover one at node or neuron level."
        )
    removal = choose(job, options)
    if not is_in_weights(job.circuit.graph):
        job.monitor.note(
            f"Weights have no {job.circuit.graph.noun}, so heads and MLPs are pruned by their "
            "summed scores."
        )
    repairs = options.repair != "none" and bool(removal.names)
    fitting, held_out = general_text(job, options.text, options.text_tokens if repairs else 0)
    weights = repaired(job, removal, fitting) if repairs else zeroed(job.model.blocks, removal)
    pruned = job.changed(weights)
    text = name_of(options.text)
    lines = {"Removed": str(removal), "Repair": "none"}
    if repairs:
        lines["Repair"] = (
            f"least squares, on the task's prompts and {sum(map(len, fitting)):,} tokens of {text}"
        )
    if removal.protected:
        lines["Protected layers"] = ", ".join(map(str, sorted(removal.protected)))
    effects = effects_of(job, pruned, held_out, options.text)
    return Outcome(model=pruned, lines=lines, effects=effects, values={"removed": removal.names})
