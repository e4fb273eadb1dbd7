"""A loaded model, ready to run packed tokens."""

import contextlib
import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import attrs
import nnsight
import torch
from torch import Tensor

from circuitkit.graph.graph import Graph
from circuitkit.graph.nodes import Shape
from circuitkit.models.block import Block
from circuitkit.models.kernels.attention import IMPLEMENTATION, AttentionPlan
from circuitkit.models.kernels.memory import MemoryPressure, free_bytes
from circuitkit.models.kernels.products import Projection, Weight
from circuitkit.models.kernels.recomputing import MlpForward
from circuitkit.models.norm import Norm
from circuitkit.models.overrides import Overrides, overriding
from circuitkit.models.twin import attachments, is_norm, is_spread, make_twin, own_weights
from circuitkit.models.unembedding import Unembedding
from circuitkit.models.walk import Activations, Walk
from circuitkit.plugins.offers import Family

MAX_PROMPT_TOKENS = 8192
PACKED_BYTES = 2**30
"""The largest weights that are held twice over, for speed."""
_INERT_KEYS = re.compile(
    r"^_|^(output|summary|return)_|(dropout|pdrop|dtype|_token_id|_version|_range|_map)$"
    r"|^(use_cache|architectures|id2label|label2id|problem_type|task_specific_params)$"
    r"|^transformers"
)
"""The keys of a config that do not bear on a forward pass."""


def _code_digest(functions: list[Any]) -> str:
    """Tells most hooks apart, though not by the variables that they read."""
    codes = filter(None, (getattr(function, "__code__", None) for function in functions))
    parts = [
        (code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)])
        for code in codes
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


class Model:
    """A stock causal language model and its tokenizer. The stock model is only ever read."""

    def __init__(
        self, name: str, stock: Any, tokenizer: Any, family: Family, device: torch.device
    ) -> None:
        self.name, self.stock, self.tokenizer = name, stock, tokenizer
        self.family, self.device = family, device
        self.twin = make_twin(stock, device)
        config = self.twin.config
        config._attn_implementation = IMPLEMENTATION
        self._mlps = []
        # Not the last block's: what its projections compute changes from pass to pass.
        for block in self.twin.base_model.get_submodule(family.blocks)[:-1]:
            mlp, out = block.get_submodule(family.mlp), block.get_submodule(family.mlp_out)
            mlp.forward = MlpForward(mlp, out)
            self._mlps.append(mlp.forward)
        self.memory_pressure = MemoryPressure()
        self.envoy = nnsight.NNsight(self.twin)
        self._body = self.envoy.get(stock.base_model_prefix)
        self.blocks = [
            Block(index, envoy, family, config.num_attention_heads)
            for index, envoy in enumerate(self._body.get(family.blocks))
        ]
        self.final_norm = self._body.get(family.final_norm)
        cap = getattr(config, family.logit_cap_key) if family.logit_cap_key else None
        self.unembedding = Unembedding(self.twin.get_output_embeddings(), cap)
        first = self.blocks[0]
        self.shape = Shape(
            layers=len(self.blocks),
            heads=first.heads,
            d_model=first.d_model,
            d_head=first.d_head,
            d_mlp=first.w_down.source.shape[1],
            parallel=bool(family.parallel_key and getattr(config, family.parallel_key)),
        )
        self._projections = [
            module for module in self._body._module.modules() if isinstance(module, Projection)
        ]
        self.precision = self.asked_precision = torch.float32
        self.checked_length = 0
        """The longest prompt on which the engine has matched the model's own forward pass."""
        self.checked_levels: list[Graph] = []
        """The component spaces whose own checks have passed on this model."""

    def _weights(self) -> Iterator[Tensor]:
        for name, _ in self.stock.named_parameters():
            owner, _, key = name.rpartition(".")
            yield own_weights(self.stock.get_submodule(owner))[key].detach()

    def state(self) -> tuple[Any, ...]:
        """Return a value that changes when the stock model's weights, config or hooks do."""
        sums = [float(weight.sum(dtype=torch.float32)) for weight in self._weights()]
        return sums, self.stock.config.to_dict(), self.module_types, attachments(self.stock)

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the model's function besides its weights: its config, and any hooks."""
        config = json.loads(self.stock.config.to_json_string(use_diff=False))
        bearing = {key: value for key, value in config.items() if not _INERT_KEYS.search(key)}
        hooks = attachments(self.stock).items()
        return bearing | {"hooks": [f"{name}: {_code_digest(own)}" for name, own in hooks]}

    @property
    def module_types(self) -> list[str]:
        """A list that changes when one of the stock model's modules is replaced by another kind."""
        return [
            f"{type(module).__name__}({module.extra_repr()})" for module in self.stock.modules()
        ]

    @cached_property
    def context(self) -> int:
        """The most tokens that a prompt may have."""
        config = self.twin.config
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this length LongRoPE rescales a whole pass, so a row would depend on its batch.
        if rope.get("rope_type") == "longrope":
            return min(rope["original_max_position_embeddings"], MAX_PROMPT_TOKENS)
        return min(config.max_position_embeddings, MAX_PROMPT_TOKENS)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every weight's leading bits, so the same in float32 and bfloat16."""
        digest = hashlib.sha256()
        for weight in self._weights():
            for part in weight.flatten().split(2**20):
                digest.update(part.bfloat16().view(torch.int16).cpu().numpy())
        return digest.hexdigest()[:16]

    def set_precision(self, precision: torch.dtype) -> None:
        """Choose the dtype of the blocks' large products. All else stays float32."""
        self.precision = precision
        size = precision.itemsize * sum(part.source.numel() for part in self._projections)
        self.cast_lazily(precision)  # which frees the earlier casts
        # Copies are made once only where they fit.
        if not is_spread(self.stock) and size <= free_bytes(self.device) // 2:
            pack = size <= min(PACKED_BYTES, free_bytes(self.device) // 4)
            for projection in self._projections:
                projection.ready = Weight.cast(projection.source, precision, pack)

    def cast_lazily(self, precision: torch.dtype) -> None:
        """Set the products' dtype without holding a copy of the weights."""
        for projection in self._projections:
            projection.ready = Weight.lazy(projection.source, precision)

    def reset(self) -> None:
        """Undo what an earlier job needed: a move to float32, or smaller passes."""
        self.memory_pressure = MemoryPressure()
        if self.precision != self.asked_precision:
            self.set_precision(self.asked_precision)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """Run in float32 for a moment, without holding a float32 copy of the weights."""
        earlier = [projection.ready for projection in self._projections]
        if self.precision != torch.float32:
            self.cast_lazily(torch.float32)
        try:
            yield
        finally:
            for projection, weight in zip(self._projections, earlier, strict=True):
                projection.ready = weight

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Give the twin as an ordinary transformers model, with its own eager attention."""
        self.prepare(Walk(), needed=None)
        self.twin.config._attn_implementation = "eager"
        try:
            yield self.twin
        finally:
            self.twin.config._attn_implementation = IMPLEMENTATION

    def prepare(self, walk: Walk, needed: Tensor | None, recompute: bool = False) -> None:
        """Set the twin's modules up for one pass. In the last block, only `needed` tokens run."""
        for block in self.blocks:
            block.expect_kv_heads(block.heads if walk.ungroups_keys else block.kv_heads)
        for projection in self.blocks[-1].positionwise:
            projection.needed = needed
        for mlp in self._mlps:
            mlp.recompute = recompute

    def inputs(self, plan: AttentionPlan, copies: int = 1) -> dict[str, Any]:
        """Return the keywords for the model's forward, with the tokens repeated for each copy."""
        tokens, positions = plan.packing.tokens.expand(copies, -1), plan.packing.positions[None]
        return {"input_ids": tokens, "position_ids": positions, "use_cache": False, "plan": plan}

    def run(
        self,
        walk: Walk,
        plan: AttentionPlan,
        copies: int = 1,
        everywhere: bool = False,
        overrides: Overrides | None = None,
    ) -> Tensor:
        """Make one pass with `walk` alongside, and return [copy, read, d_model] after the norm.

        Unless `everywhere`, the last layer's activations are right only at the tokens read.
        """
        reads = plan.packing.reads
        # Overrides act inside an MLP, and are gone by the time of the backward pass.
        self.prepare(walk, None if everywhere else reads, plan.recompute and not overrides)
        plan = attrs.evolve(plan, attend=overrides.attention if overrides else None)
        norms = self._norms if overrides else {}
        with overriding(overrides, self.blocks, norms):  # noqa: SIM117 (nnsight reads its own block)
            with self._body.trace(**self.inputs(plan, copies)):
                walk(self.blocks, self.final_norm)
        return walk.output.index_select(1, reads)

    @cached_property
    def _norms(self) -> dict[Any, Norm]:
        norms = filter(is_norm, self.twin.modules())
        return {module: Norm.of(module, len(module.weight), self.device) for module in norms}

    def position_embedding(self, positions: Tensor) -> Tensor:
        """Return the part of the first block's input that belongs to no node, at each position."""
        if self.family.position_embedding is None:
            return torch.zeros((), device=self.device)
        return self._body.get(self.family.position_embedding)(positions)

    def streams(self, activations: Activations, neurons: bool) -> list[Tensor]:
        """Return the [token, d_model] residual stream after each site, from the sites' values."""
        streams = [activations[0]]
        for block in self.blocks:
            streams.append(streams[-1] + block.heads_write(activations[block.heads_site]))
            mlp = activations[block.mlp_site]
            streams.append(streams[-1] + (block.neurons_write(mlp) if neurons else mlp))
        return streams
