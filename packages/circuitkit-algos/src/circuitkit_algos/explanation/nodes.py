"""Describe each node from a study: its figures, its roles, and one sentence."""

from typing import Any

from circuitkit import Role
from circuitkit.plugins.registry import registry
from circuitkit_algos.explanation import wording
from circuitkit_algos.explanation.gaze import Gaze
from circuitkit_algos.explanation.lead import favoured_tokens
from circuitkit_algos.explanation.study import LEAST_SHARE, Evidence, Node, Study

EXAMPLES = 3


def _on_examples(study: Study, gaze: Gaze) -> list[dict[str, Any] | None]:
    """For the first rows, the attention from the last token at which the head acts."""
    shown: list[dict[str, Any] | None] = []
    for row in range(min(EXAMPLES, len(study.experiment.examples))):
        if not len(own := (gaze.rows == row).nonzero()[:, 0]):
            shown.append(None)
            continue
        position = int(gaze.positions[own[-1]])
        weights = [round(weight, 3) for weight in gaze.weights[own[-1], : position + 1].tolist()]
        shown.append({"from": position, "weights": weights})
    return shown


def _sentence(study: Study, node: Node, entry: dict[str, Any], held: dict[str, Evidence]) -> str:
    is_idle = wording.is_idle(study, entry["score"])
    acting = wording.acting(study, entry["score"], entry["acts_at"])
    opening = f"{node.name} {'hardly acts on this task' if is_idle else acting}"
    role, evidence = next(iter(held.items()), (None, None))
    if role and evidence and (evidence.on_this_task or is_idle):
        phrase = wording.role_phrase(role, node.head is not None)
        return f"{opening}, and is {phrase}: it {evidence.text}."
    parts = [opening, *wording.attending(study, node)]
    if (share := entry["direct_share"]) is not None and not is_idle:
        is_direct = abs(share) >= LEAST_SHARE
        parts.append(wording.writing(share) if is_direct else "works through later nodes")
    *first, last = parts
    return (f"{', '.join(first)}{',' * (len(first) > 1)} and " if first else "") + f"{last}."


def _describe(study: Study, node: Node, tokens: dict[str, Any]) -> dict[str, Any]:
    tested = {role.name: study.evidence(role.name, node) for role in registry().all(Role)}
    found = {role: evidence for role, evidence in tested.items() if evidence}
    in_order = sorted(found.items(), key=lambda item: not item[1].on_this_task)
    held = {role: evidence for role, evidence in in_order if evidence.holds}
    gaze, scores = study.gaze(node), study.scores(node)
    entry = {
        "score": float(scores.sum()),
        "acts_at": study.places.names[study.acts_at(node)],
        "positions": study.places.by_name(scores),
        "direct_effect": None if study.lead_fault else float(study.means["direct"][node.index]),
        "direct_share": study.direct_share(node),
        "attention": study.attention(node),
        "attention_on_examples": gaze and _on_examples(study, gaze),
        **tokens,
        "roles": list(held),
        "evidence": {
            role: {"holds": each.holds, "on_this_task": each.on_this_task, "text": each.text}
            | each.values
            for role, each in found.items()
        },
    }
    return {"sentence": _sentence(study, node, entry, held)} | entry


def describe_nodes(study: Study) -> dict[str, dict[str, Any]]:
    """Return an entry for each wanted node, by its name."""
    tokens: list[dict[str, Any]] = [{"promotes": [], "suppresses": []}] * len(study.wanted)
    if not study.lead_fault:
        outputs = [(study.outputs(node), study.site_of(node)) for node in study.wanted]
        tokens = favoured_tokens(study.experiment.model, outputs)
    pairs = zip(study.wanted, tokens, strict=True)
    return {node.name: _describe(study, node, own) for node, own in pairs}
