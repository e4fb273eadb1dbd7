"""Lay many prompts out as one sequence with no padding, and plan who attends to whom.

Every module but attention treats tokens one by one, so it can take all the prompts end to end. For
attention:

1. Neighbouring prompts are grouped into *tiles* of about equal size.
2. A tile's queries are its prompts' tokens, each in a *slot*. Its keys are those of the shared
   starts that its prompts continue, and then the same tokens again.
3. A bias hides from each query the other prompts in its tile, and its own future.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from circuitkit.data.example import Tokens

# Short prompts share an attention tile, since the kernel's cost for each tile outweighs the
# masked work up to about these sizes.
TILE_QUERIES = 16
TILE_SPARE_CONTEXT = 48


@attrs.frozen
class Span:
    """The tokens of one prompt that a pass computes."""

    tokens: Tokens
    context: Sequence[int] = ()
    """Where the prompt's earlier tokens are, in the pass that ran the shared starts."""
    reads: int = 0
    """How many of its last tokens a metric reads."""


def share_starts(starts: Sequence[Tokens]) -> tuple[list[Span], list[list[int]]]:
    """Return spans that hold each distinct beginning once, and where each start's tokens lie."""
    index: dict[tuple[int, int], int] = {}  # (previous token's place, token) -> place
    spans, paths = [], []
    for start in starts:
        known, path, place = len(index), [], -1
        for token in start:
            place = index.setdefault((place, token), len(index))
            path.append(place)
        if new := len(index) - known:
            spans.append(Span(start[-new:], path[:-new]))
        paths.append(path)
    return spans, paths


def whole_starts(starts: Sequence[Tokens]) -> tuple[list[Span], list[list[int]]]:
    """Do the same for padded rows, in which a span cannot go on from another."""
    firsts, count = {}, 0
    for start in dict.fromkeys(filter(None, starts)):
        firsts[start], count = count, count + len(start)
    paths = [[firsts[start] + step for step in range(len(start))] for start in starts]
    return [Span(start) for start in firsts], paths


def _tiles(spans: Sequence[Span]) -> list[tuple[list[Span], dict[int, int]]]:
    """Runs of spans that attend together, with a column for each context token that they need."""
    longest_context = max(len(span.context) for span in spans)
    capacity = max(TILE_QUERIES, longest_context // 2, *(len(span.tokens) for span in spans))
    tiles: list[tuple[list[Span], dict[int, int]]] = []
    members: list[Span] = []
    columns: dict[int, int] = {}
    filled = capacity
    for span in spans:
        context = len(columns) + sum(place not in columns for place in span.context)
        if filled + len(span.tokens) > capacity or context > longest_context + TILE_SPARE_CONTEXT:
            members, columns, filled = [], {}, 0
            tiles.append((members, columns))
        members.append(span)
        filled += len(span.tokens)
        for place in span.context:
            columns.setdefault(place, len(columns))
    return tiles


class Packing:
    """The inputs of one pass, and the indices that its attention gathers by."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        tiles = _tiles(spans)
        height = max(sum(len(span.tokens) for span in members) for members, _ in tiles)
        width = max(len(columns) for _, columns in tiles)
        own = np.zeros((len(tiles), height), np.int64)
        context = np.zeros((len(tiles), width), np.int64)
        key_positions = np.zeros((len(tiles), width + height), np.int64)
        visible = np.zeros((len(tiles), height, width + height), bool)
        visible[:, :, width:] = np.eye(height, dtype=bool)  # padding sees itself, to stay finite
        slots: list[int] = []
        positions: list[int] = []
        reads: list[int] = []
        for tile, (members, columns) in enumerate(tiles):
            context[tile, : len(columns)] = list(columns)
            top = 0
            for span in members:
                length, earlier = len(span.tokens), len(span.context)
                rows, keys = slice(top, top + length), slice(width + top, width + top + length)
                seen = [columns[place] for place in span.context]
                own[tile, rows] = range(len(slots), len(slots) + length)
                key_positions[tile, seen] = range(earlier)
                key_positions[tile, keys] = range(earlier, earlier + length)
                visible[tile, rows, seen] = True
                visible[tile, rows, keys] = np.tri(length, dtype=bool)
                slots += range(tile * height + top, tile * height + top + length)
                positions += range(earlier, earlier + length)
                reads += range(len(slots) - span.reads, len(slots))
                top += length

        def indices(values: Sequence[int] | np.ndarray) -> Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=device)

        self.tokens = indices([token for span in spans for token in span.tokens])
        self.positions = indices(positions)
        self.reads = indices(reads)
        self.prompt_of = indices(np.repeat(range(len(spans)), [len(s.tokens) for s in spans]))
        """[token] The span that each token belongs to."""
        self.queries = indices(own)
        """[tile, slot] The token in each slot."""
        self.keys = indices(np.hstack([context + len(slots), own]))
        """[tile, slot] The same, with the shared starts' tokens numbered after this pass's."""
        self.query_slots = indices(slots)
        """[token] Each token's slot, counting through the tiles."""
        self.key_slots = self.query_slots + (self.query_slots // height + 1) * width
        self._key_positions = indices(key_positions)
        self._visible = torch.as_tensor(visible, device=device)
        self._biases: dict[tuple[Any, ...], Tensor] = {}
        self._is_one_span_each = all(
            len(members) == 1 and len(members[0].context) == width for members, _ in tiles
        )

    def is_causal(self, window: int | None) -> bool:
        """Say whether each query sees just the keys up to its own, so that no bias is needed."""
        return self._is_one_span_each and (window is None or window >= self.keys.shape[1])

    def bias(
        self,
        window: int | None,
        dtype: torch.dtype = torch.float32,
        copies: int = 1,
        groups: int = 1,
    ) -> Tensor:
        """Return [copy × tile, 1, group × query, key]: 0 where a query may look, or else -inf."""
        if (key := (window, dtype, copies, groups)) not in self._biases:
            visible, keys = self._visible, self.keys.shape[1]
            if window is not None:
                queries = self._key_positions[:, -self.queries.shape[1] :]
                visible = visible & (queries[:, :, None] - self._key_positions[:, None] < window)
            bias = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
            # A GPU's kernel would copy a bias whose rows are not aligned.
            padded = torch.nn.functional.pad(bias, (0, -keys % 16 * bias.is_cuda))
            self._biases[key] = padded.repeat(copies, 1, groups, 1)[..., :keys]
        return self._biases[key]
