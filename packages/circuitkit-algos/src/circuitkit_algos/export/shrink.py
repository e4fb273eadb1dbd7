"""Drop the zeroed parts of a model wherever a stock config can describe what is left.

A config has one MLP width and one head count for all layers, so each layer keeps some zeroed
parts to match the fullest. What is zeroed is read from the weights, whatever changed them. Each
cut is kept only if a model that is built from the new config has weights of just those shapes.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from circuitkit import Block, Model
from circuitkit.models.kernels.products import Projection
from circuitkit.models.parts.mixer import Mixer
from circuitkit_algos.applying.weight_parts import alive

WIDTH_KEYS = "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim dff".split()
MUST_SHRINK = "must shrink"
"""In an outcome's `for_export`: a budget counts on every cut that the config can describe."""
BLOCK_SIZES = (256, 128, 64, 32)
"""Runtimes quantize a row in blocks. llama.cpp's K-quants need the first, and Q8_0 the last."""


def padded_width(needed: int, full: int) -> int:
    """Round an MLP's width up to a multiple that runtimes like, if that costs little of the saving.

    The smallest block is worth up to half of it, and a larger one a tenth.
    """
    for size in BLOCK_SIZES:
        padding, share = -needed % size, 2 if size == BLOCK_SIZES[-1] else 10
        if padding * share <= full - needed:
            return needed + padding
    return needed


def _first(used: Tensor, count: int) -> Tensor:
    """Indices along the last axis of all that is used, made up to `count`, in their order."""
    return (~used).int().argsort(dim=-1, stable=True)[..., :count].sort().values


def is_empty(block: Block) -> bool:
    """Say whether a block adds nothing to the stream."""
    for part in block.sublayers:
        if part.out is None:
            return False
        tensors = part.out.source, part.out.bias, part.post_norm.bias if part.post_norm else None
        if any(tensor is not None and tensor.any() for tensor in tensors):
            return False
    return True


class Shrunk:
    """A smaller config and the state dict that goes with it."""

    def __init__(
        self,
        model: Model,
        narrows: bool = True,
        drops_blocks: bool = True,
        is_read: Mapping[str, Tensor] | None = None,
        dropped: Collection[int] = (),
        shapes_only: bool = False,
    ) -> None:
        """Cut all that can be cut.

        Args:
            is_read: by a layer's name, which [in] inputs count as used, whatever their weights.
            dropped: blocks that count as empty.
            shapes_only: leave the cut tensors of `state` on the meta device.
        """
        self._dropped, self._shapes_only = dropped, shapes_only
        self.model, self.blocks, self._is_read = model, model.blocks, is_read or {}
        self._cuts: dict[tuple[str, bool], Tensor] = {}
        """By a layer's name, and whether they are its outputs, the indices that it keeps."""
        self.width, self.heads = model.shape.d_mlp, model.shape.heads
        self.state: dict[str, Tensor] = dict(model.stock.state_dict())
        self.changes: dict[str, Any] = {}
        self._names = {module: name for name, module in model.twin.named_modules()}
        self._paths = [block.whole.path for block in model.layout.blocks]
        """Where each block's weights are in `state`."""
        by_depth = model.family.depth_scaling_key
        if drops_blocks and model.can("stream") and not getattr(model.config, by_depth or "", 0):
            self._attempt(self._drop_blocks)
        if narrows:
            any(map(self._attempt, self._ways_to_narrow()))
            any(map(self._attempt, self._ways_to_drop_heads()))

    def config(self, **more: Any) -> Any:
        """Return the config of the smaller model, with any further changes."""
        whole, text = self.model.stock.config, self.model.config
        values = copy.deepcopy(whole.to_dict())
        towers = (key for key in whole.sub_configs if getattr(whole, key, None) is text)
        own = next((values[key] for key in towers), values)
        own |= {text.attribute_map.get(key, key): v for key, v in (self.changes | more).items()}
        return type(whole).from_dict(values)

    def _fits(self) -> bool:
        try:
            with torch.device("meta"):
                built = type(self.model.stock)(self.config()).state_dict()
        except Exception:  # each type checks its own config, with its own errors
            return False
        return {k: v.shape for k, v in built.items()} == {k: v.shape for k, v in self.state.items()}

    def _attempt(self, cut: Callable[[], None]) -> bool:
        """Make a cut, and undo it unless the config can describe the result."""
        before = vars(self) | {key: dict(vars(self)[key]) for key in ("state", "changes", "_cuts")}
        cut()
        if self.changes == before["changes"] or not self._fits():
            vars(self).update(before)
            return False
        return True

    @property
    def nbytes(self) -> int:
        """The size of the checkpoint's tensors. Tied ones count once."""
        unique = {id(t) if t.is_meta else t.data_ptr(): t.nbytes for t in self.state.values()}
        return sum(unique.values())

    def zeroed(self) -> dict[str, int]:
        """Count by kind the parts of the checkpoint that are only zeros."""
        shape, counts = self.model.shape, dict.fromkeys(["heads", "MLP neurons", "experts"], 0)
        for block in self.blocks:
            layer = shape.by_layer[block.index]
            counts["heads"] += int((~alive(block.mixer, layer.heads)).sum()) - (
                shape.heads - self.heads
            )
            if layer.experts:
                counts["experts"] += int((~alive(block.feed_forward, 1)).sum())
            elif layer.d_mlp:
                unused = int((~alive(block.feed_forward, layer.d_mlp)).sum())
                counts["MLP neurons"] += unused - (shape.d_mlp - self.width)
        return counts

    def renamed(self, name: str) -> str | None:
        """Return a module's name in the checkpoint, or None if its block is dropped."""
        for block, path in zip(self.model.layout.blocks, self._paths, strict=True):
            if name.startswith(f"{block.whole.path}."):
                return name.replace(block.whole.path, path, 1) if path else None
        return name

    def kept(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        """Return the indices of the outputs and the inputs that a linear layer keeps."""
        return (
            self._cuts.get((name, True), torch.arange(outputs)),
            self._cuts.get((name, False), torch.arange(inputs)),
        )

    def _reads(self, projection: Projection, units: int) -> Tensor:
        given = self._is_read.get(self._names[projection])
        return projection.reads(units) if given is None else given.view(units, -1).any(1).cpu()

    def _keep(self, projection: Projection, index: Tensor, outputs: bool) -> None:
        """Keep only these outputs, or these inputs, of a projection."""
        name, index = self._names[projection], index.flatten()
        transposed = isinstance(self.model.stock.get_submodule(name), Conv1D)
        self._cuts[name, outputs], path = index, self.renamed(name)
        for key, axis in ((f"{path}.weight", int(outputs == transposed)), (f"{path}.bias", 0)):
            if key in self.state and (outputs or key.endswith("weight")):
                whole = self.state[key].to("meta") if self._shapes_only else self.state[key]
                self.state[key] = whole.index_select(axis, index.to(whole.device))

    def _ways_to_narrow(self) -> Iterator[Callable[[], None]]:
        full, family = self.model.shape.d_mlp, self.model.family
        if not full or any(layer.d_mlp != full for layer in self.model.shape.by_layer):
            return
        used = torch.stack([self._reads(block.w_down, full) for block in self.blocks])
        if (width := padded_width(max(1, int(used.sum(1).max())), full)) < full:
            for key in [family.mlp_width_key] if family.mlp_width_key else WIDTH_KEYS:
                if hasattr(self.model.config, key):
                    yield partial(self._narrow, key, _first(used, width))

    def _narrow(self, key: str, kept_by_block: Tensor) -> None:
        self.changes[key] = self.width = kept_by_block.shape[1]
        for block, kept in zip(self.blocks, kept_by_block, strict=True):
            assert block.feed_forward
            self._keep(block.w_down, kept, outputs=False)
            for part, rows in block.feed_forward.rows_of(kept).items():
                self._keep(part, rows, outputs=True)

    def _ways_to_drop_heads(self) -> Iterator[Callable[[], None]]:
        """Fewer key-value groups, fewer queries in each, or both. The smallest comes first."""
        mixers = [block.mixer for block in self.blocks if block.mixer and block.mixer.qkv]
        sizes = {(mixer.heads, mixer.kv_heads, mixer.d_head) for mixer in mixers}
        is_alike = len(mixers) == len(self.blocks) and len(sizes) == 1
        # Where the config has no such key, other runtimes divide the width by the count of heads.
        has_key = "head_dim" in inspect.signature(type(self.model.config)).parameters
        if not (is_alike and has_key and self.model.family.explicit_head_dim):
            return
        ((heads, groups, d_head),) = sizes
        used = torch.stack(
            [self._reads(block.w_o, heads).view(groups, -1) for block in self.blocks]
        )
        smaller = sorted(
            (count * size, count)
            for count in range(max(1, int(used.any(2).sum(1).max())), groups + 1)
            for size in range(max(1, int(used.sum(2).max())), heads // groups + 1)
        )
        for total, count in smaller[:-1]:
            keys = {"num_attention_heads": total, "num_key_value_heads": count, "head_dim": d_head}
            try:
                self.config(**keys)
            except Exception:  # a count that this type's config refuses
                continue
            yield partial(self._drop_heads, mixers, used, keys)
            return

    def _drop_heads(self, mixers: list[Mixer], used: Tensor, keys: dict[str, int]) -> None:
        self.changes |= keys
        self.heads, count = keys["num_attention_heads"], keys["num_key_value_heads"]
        for block, mixer, layer in zip(self.blocks, mixers, used, strict=True):
            groups = _first(layer.any(1), count)
            queries = groups[:, None] * layer.shape[1] + _first(layer[groups], self.heads // count)
            columns = torch.arange(mixer.heads * mixer.d_head).view(mixer.heads, -1)
            self._keep(block.w_o, columns[queries], outputs=False)
            for part, index in zip(mixer.w_qkv, mixer.rows_of(queries, groups), strict=True):
                self._keep(part, index, outputs=True)

    def _drop_blocks(self) -> None:
        live = (block for block in self.blocks if block.index not in self._dropped)
        blocks = [block for block in live if not is_empty(block)] or self.blocks[:1]
        kept, layers = [block.index for block in blocks], self.model.shape.layers
        if len(kept) == layers:
            return
        self.blocks, self.changes["num_hidden_layers"] = blocks, len(kept)
        for key, value in self.model.config.to_dict().items():
            if "layer" in key and isinstance(value, list) and len(value) == layers:
                self.changes[key] = [value[index] for index in kept]
        prefix = self._paths[0].rpartition(".")[0] + "."
        in_blocks = {key: self.state.pop(key) for key in list(self.state) if key.startswith(prefix)}
        for key, tensor in in_blocks.items():
            index, _, rest = key.removeprefix(prefix).partition(".")
            if int(index) in kept:
                self.state[f"{prefix}{kept.index(int(index))}.{rest}"] = tensor
        self._paths = [f"{prefix}{kept.index(i)}" if i in kept else "" for i in range(layers)]
