"""The two sets of texts that a steering vector leads from and to."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path

import attrs

from circuitkit import InputError, Request
from circuitkit.data.records import source_by_suffix
from circuitkit_algos.applying.options import Steer

FEWEST, MOST = 4, 10_000
MOST_HELD_OUT = 128
MOST_CHARACTERS = 2**20
"""More than any model's context holds, so a line that is cut here is refused as too long."""


@attrs.frozen
class Texts:
    """One set, in the part that the vector is built on and the part that it is judged on."""

    fitting: list[str]
    held_out: list[str]


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MOST_CHARACTERS), "")
            texts = (line.removesuffix("\n") for line in lines if line.strip())
            return list(itertools.islice(texts, MOST + 1))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None


def _from_file(path: Path) -> list[str]:
    if path.suffix.lower() == ".txt":
        return _lines(path)
    source = source_by_suffix(path)
    records = source.load()(source.options(path=path.name), Request(path.parent, ("text",)))
    texts = []
    for record in itertools.islice(records, MOST + 1):
        if not isinstance(text := record.cells["text"], str):
            raise InputError(f"{path.name}, line {record.line}: `text` holds a list or an object")
        texts.append(text)
    return texts


def _distinct(side: str, path: Path | None, given: Sequence[str]) -> list[str]:
    texts = _from_file(path) if path else given
    name = path.name if path else f"{side}_texts"
    if len(texts) > MOST:
        raise InputError(f"{name} is over the limit of {MOST:,} texts; take a part of it")
    # A space at the end would be a token of its own, and the one whose activations are read.
    distinct = list(dict.fromkeys(text.rstrip(" \t\xa0") for text in texts if text.strip()))
    if len(distinct) < FEWEST:
        raise InputError(f"{name} has {len(distinct)} different texts, and needs {FEWEST} or more")
    return distinct


def _split(texts: list[str]) -> Texts:
    """Sets of one length are split alike, so that paired texts stay in the same part."""
    order = random.Random(0).sample(texts, len(texts))
    held_out = min(len(texts) // 4, MOST_HELD_OUT)
    return Texts(order[held_out:], order[:held_out])


def read_texts(options: Steer) -> tuple[Texts, Texts]:
    """Return the source's texts and the target's."""
    source = _distinct("source", options.source, options.source_texts)
    target = _distinct("target", options.target, options.target_texts)
    if set(source) == set(target):
        raise InputError("The source and the target hold the same texts, so there is no direction")
    return _split(source), _split(target)
