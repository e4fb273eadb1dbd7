"""Drop the zeroed parts of a model wherever a stock config can describe what is left.

A config has one MLP width and one head count for all layers, so each layer keeps some zeroed
parts to match the fullest. What is zeroed is read from the weights, whatever changed them.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from circuitkit import Block, Model


def _first(used: Tensor, count: int) -> Tensor:
    """Indices along the last axis of all that is used, made up to `count`, in their order."""
    return (~used).int().argsort(dim=-1, stable=True)[..., :count].sort().values


def _is_empty(block: Block) -> bool:
    ends = ((block.w_o, block.heads_post_norm), (block.w_down, block.mlp_post_norm))
    tensors = [
        t for part, norm in ends for t in (part.source, part.bias, norm.bias if norm else None)
    ]
    return not any(tensor is not None and tensor.any() for tensor in tensors)


class Shrunk:
    """A smaller config and the state dict that goes with it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.state: dict[str, Tensor] = dict(model.stock.state_dict())
        self.changes: dict[str, Any] = {}
        self._names = {module: name for name, module in model.twin.named_modules()}
        family, config = model.family, model.stock.config
        by_depth = family.depth_scaling_key and getattr(config, family.depth_scaling_key)
        self.blocks = [
            block for block in model.blocks if by_depth or not _is_empty(block)
        ] or model.blocks[:1]
        self.width, self.heads = self._narrow_mlps(), self._drop_heads()
        self._drop_blocks()

    def config(self, **more: Any) -> Any:
        """Return the config of the smaller model, with any further changes."""
        config = self.model.stock.config
        renamed = {
            config.attribute_map.get(key, key): value
            for key, value in (self.changes | more).items()
        }
        return type(config).from_dict(copy.deepcopy(config.to_dict()) | renamed)

    def zeroed(self) -> tuple[int, int]:
        """Return how many heads and MLP neurons of the checkpoint are only zeros."""
        shape = self.model.shape
        heads = sum(self.heads - int(block.w_o.reads(shape.heads).sum()) for block in self.blocks)
        return heads, sum(
            self.width - int(block.w_down.reads(shape.d_mlp).sum()) for block in self.blocks
        )

    def _keep(self, projection: Any, index: Tensor, outputs: bool) -> None:
        """Keep only these outputs, or these inputs, of a projection."""
        name, index = self._names[projection], index.flatten()
        transposed = isinstance(self.model.stock.get_submodule(name), Conv1D)
        for key, axis in ((f"{name}.weight", int(outputs == transposed)), (f"{name}.bias", 0)):
            if key in self.state and (outputs or key.endswith("weight")):
                self.state[key] = self.state[key].index_select(
                    axis, index.to(self.state[key].device)
                )

    def _narrow_mlps(self) -> int:
        full = self.model.shape.d_mlp
        used = torch.stack([block.w_down.reads(full) for block in self.blocks])
        width = max(1, int(used.sum(1).max()))
        if width < full:
            self.changes[self.model.family.mlp_width_key] = width
            for block, kept in zip(self.blocks, _first(used, width), strict=True):
                self._keep(block.w_down, kept, outputs=False)
                for part in block.w_up:  # a fused gate and up projection holds each neuron twice
                    self._keep(
                        part, torch.arange(len(part.source)).view(-1, full)[:, kept], outputs=True
                    )
        return width

    def _allows(self, **keys: int) -> bool:
        try:
            self.config(**keys)
        except Exception:  # each family checks its own config, with its own errors
            return False
        return True

    def _drop_heads(self) -> int:
        """Fewer key-value groups, fewer queries in each, or both."""
        heads, groups, d_head = self.blocks[0].heads, self.blocks[0].kv_heads, self.blocks[0].d_head
        if not self.model.family.explicit_head_dim:
            return heads
        used = torch.stack([block.w_o.reads(heads).view(groups, -1) for block in self.blocks])
        sizes = sorted(
            (count * size, count)
            for count in range(max(1, int(used.any(2).sum(1).max())), groups + 1)
            for size in range(max(1, int(used.sum(2).max())), heads // groups + 1)
        )
        for total, count in sizes[:-1]:
            keys = {"num_attention_heads": total, "num_key_value_heads": count, "head_dim": d_head}
            if not self._allows(**keys):
                continue
            self.changes |= keys
            for block, layer in zip(self.blocks, used, strict=True):
                kept_groups = _first(layer.any(1), count)
                queries = kept_groups[:, None] * (heads // groups) + _first(
                    layer[kept_groups], total // count
                )
                self._keep(
                    block.w_o, torch.arange(heads * d_head).view(heads, -1)[queries], outputs=False
                )
                q, k, v = block.split([torch.arange(len(part.source)) for part in block.w_qkv])
                rows = [q[queries].flatten(), k[kept_groups].flatten(), v[kept_groups].flatten()]
                for part, index in zip(
                    block.w_qkv, rows if len(block.w_qkv) == 3 else [torch.cat(rows)], strict=True
                ):
                    self._keep(part, index, outputs=True)
            return total
        return heads

    def _drop_blocks(self) -> None:
        kept, layers = [block.index for block in self.blocks], self.model.shape.layers
        if len(kept) == layers:
            return
        self.changes["num_hidden_layers"] = len(kept)
        for key, value in self.model.stock.config.to_dict().items():
            if "layer" in key and isinstance(value, list) and len(value) == layers:
                self.changes[key] = [value[index] for index in kept]
        prefix = f"{self.model.stock.base_model_prefix}.{self.model.family.blocks}."
        in_blocks = {key: self.state.pop(key) for key in list(self.state) if key.startswith(prefix)}
        for key, tensor in in_blocks.items():
            index, _, rest = key.removeprefix(prefix).partition(".")
            if int(index) in kept:
                self.state[f"{prefix}{kept.index(int(index))}.{rest}"] = tensor
