"""Parts of speech for English, from the Brill tagger and word lists that ship with TextBlob."""

import functools
import re
from collections import defaultdict

import attrs

UNIVERSAL = {
    "PROPN": "NNP",
    "NOUN": "NN",
    "VERB": "VB",
    "ADJ": "JJ",
    "ADV": "RB",
    "NUM": "CD",
    "PRON": "PRP",
    "ADP": "IN",
    "DET": "DT",
}
TITLES = "Mr|Mrs|Ms|Dr|Prof|St|Sir"
LABEL = re.compile(rf"(?m)^(?:[A-Z][.)]|[A-Z]\w*:)|(?:{TITLES})\b")
"""An option's letter, a cue such as `Answer:`, or a title: a prompt's frame, and not its words."""
AUXILIARIES = frozenset("am is are was were be been being has have had do does did".split())


@attrs.frozen
class Word:
    """A word or a punctuation mark, with its place in the text and its part of speech."""

    text: str
    start: int
    tag: str
    """Penn Treebank."""

    @property
    def end(self) -> int:
        """Where it ends in the text."""
        return self.start + len(self.text)

    @property
    def kind(self) -> str:
        """Its universal part of speech, as spaCy has it."""
        if self.text.lower() in AUXILIARIES:
            return "AUX"
        return next((name for name, start in UNIVERSAL.items() if self.tag.startswith(start)), "X")


def tagged(text: str) -> list[Word]:
    """Return a text's words and punctuation."""
    from textblob.en import lexicon, parser  # it imports nltk, which is slow

    matches = list(re.finditer(r"\w+(?:-\w+)*|['’]\w+|\S", text))
    words: list[Word] = []
    for match, (_, tag) in zip(matches, parser.find_tags([m[0] for m in matches]), strict=True):
        before = words[-1] if words else None
        if LABEL.match(text, match.start()):
            tag = "LS"
        elif match[0].isdecimal():
            tag = "CD"
        elif (not before or before.text in ".?!:") and match[0].lower() in _plain_nouns():
            tag = lexicon[match[0].lower()]  # a capital at the start of a sentence makes no name
        elif before and before.text.lower() in ("a", "an", "the") and tag in ("VB", "VBP"):
            tag = "NN"
        words.append(Word(match[0], match.start(), tag))
    return words


@functools.cache
def common_words() -> dict[str, list[str]]:
    """Return for each tag its 300 commonest words."""
    from textblob.en import lexicon, spelling

    by_tag = defaultdict(list)
    for lower, _ in sorted(spelling.items(), key=lambda item: -item[1]):
        word = lower if lower in lexicon else lower.capitalize()
        if len(word) > 2 and word in lexicon and word not in AUXILIARIES:
            by_tag[lexicon[word]].append(word)
    return {tag: words[:300] for tag, words in by_tag.items()}


@functools.cache
def _plain_nouns() -> frozenset[str]:
    return frozenset(common_words()["NN"] + common_words()["NNS"])
