"""Text that has nothing to do with the task: ours, the model's own, or the user's."""

import inspect
import itertools
import math
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import transformers

from circuitkit import Example, Experiment, InputError, Job, Model, Monitor, Readout, Target, Walk

PASSAGE_TOKENS = 128
HELD_OUT_PASSAGES = 16
SAMPLED_TOGETHER = {"cpu": 128, "cuda": 256, "mps": 128}
OPENING_TOKENS = 6
MOST_OF_ONE_TOKEN = 0.15
"""No token is nearly this common in prose. In distilgpt2's samples, line breaks are over half."""
TEXT_TO_FIT = Path(__file__).with_name("text_to_fit.txt")
TEXT_TO_MEASURE = Path(__file__).with_name("text_to_measure.txt")
"""Both were written for this project by a language model, on topics that they do not share."""

CACHE_KEYS = {"cache", "past_key_values", "cache_params"}

Passage = tuple[int, ...]


def start_of(model: Model) -> Passage:
    """Return the tokens that a passage starts with."""
    bos = model.tokenizer.bos_token_id
    return () if bos is None else (bos,)


def _openings(model: Model, seed: int) -> Iterator[Passage]:
    """The first tokens of our prose's sentences. Given nothing, a model writes lists and code."""
    sentences = re.split(r"(?<=[.?!])\s+", TEXT_TO_FIT.read_text(encoding="utf-8"))
    encoded = model.tokenizer(sentences, add_special_tokens=False)["input_ids"]
    openings = [
        (*start_of(model), *own[:OPENING_TOKENS]) for own in encoded if own[OPENING_TOKENS:]
    ]
    return itertools.cycle(random.Random(seed).sample(openings, len(openings)))


def sample_passages(
    model: Model, count: int, length: int, seed: int, monitor: Monitor, deadline: float = math.inf
) -> list[Passage]:
    """Sample the model's own text, and begin no more of it once the `deadline` has passed."""
    banned, draws = list(model.tokenizer.all_special_ids), torch.Generator().manual_seed(seed)
    passages: list[Passage] = []
    openings, retries = _openings(model, seed), 3
    while len(passages) < count and time.monotonic() < deadline:
        monitor.progress("Writing text", len(passages) / count)
        rows = min(SAMPLED_TOGETHER[model.device.type], count - len(passages))
        written = _sample(model, list(itertools.islice(openings, rows)), length, draws, banned)
        tokens = Counter(token for passage in written for token in passage[2:])
        token, uses = tokens.most_common(1)[0]
        if retries and uses > MOST_OF_ONE_TOKEN * tokens.total():  # write again without it
            banned, retries = [*banned, token], retries - 1
        else:
            passages += written
    monitor.progress("Writing text", 1)
    return passages


@torch.no_grad()
def _sample(
    model: Model,
    openings: list[Passage],
    length: int,
    draws: torch.Generator,
    banned: Sequence[int],
) -> list[Passage]:
    banned = [token for token in banned if token < model.unembedding.vocabulary]
    renamed = "cache" in inspect.signature(type(model.stock).forward).parameters
    cache_key = "cache" if renamed else "past_key_values"  # within transformers 5
    tokens, rows = torch.tensor(openings, device=model.device), len(openings)
    # A cache that grows would be copied whole for every token, but recurrences need theirs.
    step, cache = tokens, {}
    with model.unpacked() as twin:
        if model.can("attention"):
            cache = {cache_key: transformers.StaticCache(model.config, length)}
        while tokens.shape[1] < length:
            output = twin(input_ids=step, use_cache=True, logits_to_keep=1, **cache)
            logits = output.logits[:, -1]
            cache = cache or {key: output[key] for key in CACHE_KEYS & output.keys()}
            logits[:, banned] = -torch.inf
            # Inverting the cumulative sum is several times faster than torch.multinomial.
            totals = logits.softmax(-1).cumsum_(-1)
            chance = torch.rand(rows, 1, generator=draws).to(model.device) * totals[:, -1:]
            step = torch.searchsorted(totals, chance)
            tokens = torch.cat([tokens, step], 1)
            step = step if cache else tokens
    return list(map(tuple, tokens.tolist()))


def passages_from(path: Path, model: Model, count: int) -> list[Passage]:
    """Cut the start of a text file into passages of tokens."""
    start, length = start_of(model), min(PASSAGE_TOKENS, model.context)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(16 * max(count, 4) * length)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None
    tokens = model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    size = length - len(start)
    if len(tokens) < 4 * size:
        raise InputError(
            f"{path} has {len(tokens)} tokens, and needs {4 * size} or more; give more text, or "
            "none"
        )
    return [(*start, *tokens[i : i + size]) for i in range(0, len(tokens) - size + 1, size)][:count]


def general_text(
    job: Job, path: Path | None, tokens: int, deadline: float = math.inf
) -> tuple[list[Passage], list[Passage]]:
    """About `tokens` tokens to fit on, and further passages to measure on."""
    model, length = job.original, min(PASSAGE_TOKENS, job.model.context)
    count = tokens // length
    if path:
        passages = passages_from(path, model, count + HELD_OUT_PASSAGES)
        held_out = min(HELD_OUT_PASSAGES, len(passages) // 4)
        return passages[:-held_out], passages[-held_out:]
    fitting = passages_from(TEXT_TO_FIT, model, count) if count else []
    if len(fitting) < count:
        fitting += sample_passages(
            model, count - len(fitting), length, job.seed, job.monitor, deadline
        )
    return fitting, passages_from(TEXT_TO_MEASURE, model, HELD_OUT_PASSAGES)


@torch.no_grad()
def loss(model: Model, passages: list[Passage], walk: Callable[[], Walk] = Walk) -> float:
    """Mean cross-entropy in nats for each token after a passage's second."""
    examples = [
        Example(p[:-1], None, tuple(Target((token,), ()) for token in p[2:])) for p in passages
    ]
    experiment = Experiment(model, examples, Readout.log_probability)
    total = experiment.per_example(lambda batch: batch.metric(batch.walk(walk()))).sum()
    return -float(total) / sum(len(example.targets) for example in examples)


def check_text(model: Model, path: Path | None) -> None:
    """Refuse now a file that could not be used."""
    if path:
        passages_from(path, model, 4)


def name_of(path: Path | None) -> str:
    """Say which general text is used."""
    return path.name if path else "built-in prose"


def effects_of(
    job: Job, changed: Model, held_out: list[Passage], path: Path | None
) -> dict[str, tuple[float, float]]:
    """Measure the task and the general text, before and after."""
    losses = loss(job.model, held_out), loss(changed, held_out)
    return job.effects(changed) | {f"Loss on general text (held out from {name_of(path)})": losses}
