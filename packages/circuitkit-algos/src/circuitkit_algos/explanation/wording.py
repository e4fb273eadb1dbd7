"""The phrases that sentences about nodes are made of."""

from circuitkit.data.positions import END, START
from circuitkit_algos import places
from circuitkit_algos.explanation.study import Node, Study

NEGLIGIBLE = 0.002
"""A score below this share of the gap is not said to be an effect."""
LEAST_ATTENTION = 0.1
_IN_WORDS = {
    END: "the scored token",
    START: "the prompt's opening",
    places.FIRST: "the first token",
    places.ANSWER: "the answer's token",
    places.FOIL: "the foil's token",
    places.DIFFERING: "the tokens that differ",
    places.OTHER: "tokens that vary from row to row",
}


def in_words(place: str) -> str:
    """Return a place's name as it reads in a sentence."""
    return _IN_WORDS.get(place) or place.replace("after_", "the tokens after ")


def role_phrase(role: str, is_head: bool) -> str:
    """Return a role's name as it follows "is", such as "an induction head"."""
    words = role.replace("_", " ") + " head" * (is_head and not role.endswith(("er", "or")))
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


def is_idle(study: Study, score: float) -> bool:
    """Say whether a score is too small to speak of."""
    return study.experiment.paired and abs(score) < NEGLIGIBLE * abs(study.gap)


def acting(study: Study, score: float, place: str) -> str:
    """Say what a score at a place comes to. Without pairs, its sign is too rough to state."""
    verb = "helps" if score > 0 else "works against the answer"
    return f"{verb if study.experiment.paired else 'acts'} at {in_words(place)}"


def attending(study: Study, node: Node) -> list[str]:
    """Say what a head attends to most. It rests on the first token when it has nothing to do."""
    if not (attention := study.attention(node)):
        return []
    target = max(attention, key=lambda name: (name != places.FIRST) * attention[name])
    if attention[target] < LEAST_ATTENTION:
        target = max(attention, key=attention.__getitem__)
    return [f"gives {in_words(target)} {attention[target]:.0%} of its attention"]


def writing(share: float) -> str:
    """Say what a direct share comes to."""
    verb = "writes" if share > 0 else "takes away"
    return f"{verb} {abs(share):.0%} of the answer's gain straight at the output"
