"""The `prune` application."""

from circuitkit import Job, Model, Outcome
from circuitkit_algos.options import Prune
from circuitkit_algos.pruning.general_text import general_text, loss, passages_from
from circuitkit_algos.pruning.repair import repaired, zeroed
from circuitkit_algos.pruning.selection import choose, protected_layers


def check(model: Model, options: Prune) -> None:
    protected_layers(model, options)
    if options.text:
        passages_from(options.text, model, 4)


def prune(job: Job, options: Prune) -> Outcome:
    removal = choose(job, options)
    if removal.graph.level != job.circuit.graph.level:
        job.monitor.note(
            f"Weights have no {job.circuit.graph.noun}, so heads and MLPs are pruned by their "
            "summed scores."
        )
    rows, repairs = len(job.fitting_rows.rows), options.repair != "none" and bool(removal.names)
    fitting, held_out = general_text(job, options.text, options.text_tokens if repairs else 0)
    weights = repaired(job, removal, fitting) if repairs else zeroed(job.model.blocks, removal)
    pruned = job.changed(weights)
    text = options.text.name if options.text else "built-in prose"
    lines = {"Removed": str(removal), "Repair": "none"}
    if repairs:
        lines["Repair"] = (
            f"least squares, on {rows} rows of the task and {sum(map(len, fitting)):,} tokens of "
            f"{text}"
        )
    if removal.protected:
        lines["Protected layers"] = ", ".join(map(str, sorted(removal.protected)))
    losses = loss(job.model, held_out), loss(pruned, held_out)
    effects = job.effects(pruned) | {f"Loss on general text (held out from {text})": losses}
    return Outcome(model=pruned, lines=lines, effects=effects, values={"removed": removal.names})
