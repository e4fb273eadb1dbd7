"""Where heads look: on a task's prompts, and on random tokens that come twice."""

import random
from collections.abc import Iterable, Mapping, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuitkit import Model
from circuitkit.data.example import Tokens
from circuitkit.models.patterns import visit_patterns

Head = tuple[int, int]
Queries = Sequence[Sequence[int]]
"""For each prompt, the positions whose attention is wanted."""

TOKENS_AT_ONCE = 1024
MOST_TOKENS = 2048
"""A layer's whole pattern is held for a moment, so longer prompts are left out."""
REPEATED_PROMPTS, REPEATED_TOKENS = 6, 24


@attrs.frozen
class Gaze:
    """One head's attention from some queries, each being one token of one prompt."""

    weights: Tensor
    """[query, key]"""
    tokens: Tensor
    """[query, key] The ids of the query's prompt, padded with -1."""
    rows: Tensor
    """[query] Which prompt each is in."""
    positions: Tensor
    """[query] Where it is in that prompt."""

    @property
    def distances(self) -> Tensor:
        """[query, key] How many tokens earlier each key is."""
        return self.positions[:, None] - torch.arange(self.tokens.shape[1])

    @property
    def copies(self) -> Tensor:
        """[query, key] True for the earlier tokens that are the same as the query's."""
        return (self.tokens == self.tokens.gather(1, self.positions[:, None])) & (
            self.distances > 0
        )

    def on(self, keys: Tensor) -> float | None:
        """Return the mean weight on a [query, key] mask, or None if most queries have none."""
        has_any = (keys & (self.distances >= 0)).any(1)
        if not 2 * has_any.sum() >= max(1, len(has_any)):
            return None
        return float((self.weights * keys).sum(1)[has_any].mean())


def gazes(
    model: Model, prompts: Sequence[Tokens], wanted: Iterable[Mapping[Head, Queries]]
) -> list[dict[Head, Gaze]]:
    """Measure several sets of heads' queries in one run. A head with no pattern is left out."""
    tokens = pad_sequence([torch.tensor(p) for p in prompts], batch_first=True, padding_value=-1)
    found: list[dict[Head, Gaze]] = []
    for queries_by_head in wanted:
        found.append({})
        for head, queries in queries_by_head.items():
            pairs = [(row, position) for row, own in enumerate(queries) for position in own]
            rows, positions = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
            weights = torch.zeros(len(rows), tokens.shape[1])
            found[-1][head] = Gaze(weights, tokens[rows], rows, positions)
    step, layers = max(1, TOKENS_AT_ONCE // tokens.shape[1]), set()
    for first in range(0, len(prompts), step):

        def fill(layer: int, pattern: Tensor, first: int = first) -> None:
            layers.add(layer)
            for (own_layer, head), gaze in (item for each in found for item in each.items()):
                if own_layer == layer:
                    here = (gaze.rows >= first) & (gaze.rows < first + step)
                    picked = pattern[gaze.rows[here] - first, head, gaze.positions[here]]
                    gaze.weights[here, : picked.shape[1]] = picked.float().cpu()

        visit_patterns(model, prompts[first : first + step], fill)
    return [
        {head: gaze for head, gaze in each.items() if head[0] in layers and len(gaze.rows)}
        for each in found
    ]


def gazes_on_repeats(model: Model, heads: Iterable[Head], seed: int) -> dict[Head, Gaze]:
    """Measure attention from the second copy of some random tokens (Olsson et al., 2022)."""
    tokenizer, draws = model.tokenizer, random.Random(seed)
    known = set(range(min(len(tokenizer), model.unembedding.vocabulary)))
    ordinary = sorted(known - set(tokenizer.all_special_ids) - set(tokenizer.added_tokens_decoder))
    start = () if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)
    count = min(REPEATED_TOKENS, (model.context - 1) // 2, len(ordinary))
    prompts = [(*start, *2 * draws.sample(ordinary, count)) for _ in range(REPEATED_PROMPTS)]
    queries = [range(len(start) + count, len(prompt)) for prompt in prompts]
    return gazes(model, prompts, [dict.fromkeys(heads, queries)])[0]
