"""Describe each node from a study: its figures, its roles, and one sentence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Role
from circuitkit.data.positions import END, START
from circuitkit.plugins.registry import registry
from circuitkit_algos import places
from circuitkit_algos.explanation.gaze import Gaze
from circuitkit_algos.explanation.lead import favoured_tokens
from circuitkit_algos.explanation.study import LEAST_SHARE, Evidence, Node, Study

EXAMPLES = 3
NEGLIGIBLE = 0.002
"""A score below this share of the gap is not said to be an effect."""
_IN_WORDS = {
    END: "the scored token",
    START: "the prompt's opening",
    places.FIRST: "the first token",
    places.ANSWER: "the answer's token",
    places.FOIL: "the foil's token",
    places.DIFFERING: "the tokens that differ",
    places.OTHER: "other tokens",
}


def in_words(place: str) -> str:
    """Return a place's name as it reads in a sentence."""
    return _IN_WORDS.get(place) or place.replace("after_", "the tokens after ")


def by_name(names: list[str], values: Tensor) -> dict[str, float]:
    """Return [place] values by their places' names, without those that are zero."""
    return {name: value for name, value in zip(names, values.tolist(), strict=True) if value}


def role_phrase(role: str, is_head: bool) -> str:
    """Return a role's name as it follows "is", such as "an induction head"."""
    words = role.replace("_", " ") + " head" * (is_head and not role.endswith(("er", "or")))
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


def _attention(study: Study, gaze: Gaze) -> dict[str, float]:
    rows = [torch.tensor(row) for row in study.places.of_tokens]
    place_of = pad_sequence(rows, batch_first=True)[gaze.rows, : gaze.weights.shape[1]]
    sums = place_of.flatten().bincount(gaze.weights.flatten(), len(study.places.names))
    return by_name(study.places.names, sums / len(gaze.rows))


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
    place, score = in_words(entry["acts_at"]), entry["score"]
    verb = "helps" if score > 0 else "works against the answer"
    is_idle = abs(score) < NEGLIGIBLE * abs(study.gap)
    acting = "hardly acts on this task" if is_idle else f"{verb} at {place}"
    role, evidence = next(iter(held.items()), (None, None))
    if role and evidence and (evidence.on_this_task or is_idle):
        phrase = role_phrase(role, node.head is not None)
        acting = acting if is_idle else f"acts at {place}"
        return f"{node.name} {acting}, and is {phrase}: it {evidence.text}."
    parts = [f"{node.name} {acting}"]
    if attention := entry["attention"]:
        # Attention rests on the first token when a head has nothing to do.
        target = max(attention, key=lambda name: (name != places.FIRST) * attention[name])
        parts.append(f"gives {in_words(target)} {attention[target]:.0%} of its attention")
    if (share := entry["direct_share"]) is not None and not is_idle:
        is_direct = abs(share) >= LEAST_SHARE
        direct = f"writes {share:.0%} of the answer's gain directly"
        parts.append(direct if is_direct else "acts through later nodes")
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
        "positions": by_name(study.places.names, scores),
        "direct_effect": None if study.lead_fault else float(study.means["direct"][node.index]),
        "direct_share": study.direct_share(node),
        "attention": gaze and _attention(study, gaze),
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
