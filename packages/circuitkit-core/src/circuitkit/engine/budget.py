"""How much goes into one pass. Memory is bounded by this, not by the size of the data."""

from collections.abc import Iterator, Sequence

import attrs
import torch

from circuitkit.data.example import Example, common_length
from circuitkit.engine.model import Model
from circuitkit.graph import Graph

SATURATING_TOKENS = {"cpu": 512, "cuda": 16384, "mps": 2048}
HOST_BYTES = 2**30
SHARED_TOKEN_COST = 1 / 8
"""A token of a shared start keeps only its keys and values."""


def _bytes_per_token(graph: Graph) -> int:
    """Roughly what a differentiated pass and the two recorded runs hold for one token."""
    shape = graph.shape
    per_layer = 16 * shape.d_model + (6 if graph.level == "neuron" else 3) * shape.d_mlp
    if graph.level == "edge":
        per_layer += (shape.heads + 8) * shape.d_model
    return 4 * shape.layers * per_layer


@attrs.frozen
class Budget:
    tokens: int
    reads: int
    """Bounds the logits of a metric that reads the whole vocabulary."""
    examples: int

    @classmethod
    def of(cls, model: Model, graph: Graph, batch_size: int | None) -> "Budget":
        memory = HOST_BYTES
        if model.device.type == "cuda":
            cached = torch.cuda.memory_reserved(model.device)
            cached -= torch.cuda.memory_allocated(model.device)
            memory = (torch.cuda.mem_get_info(model.device)[0] + cached) // 2
        tokens = max(
            64, min(SATURATING_TOKENS[model.device.type], memory // _bytes_per_token(graph))
        )
        reads = max(1, memory // (32 * model.unembedding.vocabulary))
        return cls(tokens, reads, batch_size or tokens)

    def split(self, examples: Sequence[Example], starts: Sequence[int]) -> Iterator[list[int]]:
        """Indices of each batch. Like lengths go together, to keep attention tiles full."""
        live = [example.length - start for example, start in zip(examples, starts, strict=True)]
        batch: list[int] = []
        tokens, reads, previous = 0.0, 0, examples[0].clean[:0]
        for index in sorted(range(len(examples)), key=lambda i: (live[i], examples[i].clean)):
            example, start = examples[index], examples[index].clean[: starts[index]]
            cost = live[index] + SHARED_TOKEN_COST * (len(start) - common_length(start, previous))
            overfull = tokens + cost > self.tokens or reads + len(example.targets) > self.reads
            if batch and (overfull or len(batch) == self.examples):
                yield batch
                batch, tokens, reads = [], 0.0, 0
            batch.append(index)
            tokens, reads, previous = tokens + cost, reads + len(example.targets), start
        yield batch

    def copies(self, tokens: int, reads: int, examples: int) -> int:
        """How many masks can be stacked on a batch of this size."""
        return max(1, min(self.tokens // tokens, self.reads // reads, self.examples // examples))
