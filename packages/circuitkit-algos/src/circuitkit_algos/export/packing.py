"""Write rounded weights as compressed-tensors, which transformers and vLLM load."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from circuitkit.models.kernels.experts import is_experts
from circuitkit_algos.export.shrink import Shrunk

GRIDS = "grids"
"""The key in `Outcome.for_export` of each rounded layer's `Grid`, by its module's name."""


@attrs.frozen
class Grid:
    """A linear layer's weight as whole numbers, and a step for each group of its inputs."""

    bits: int
    levels: Tensor
    """[out, column] in int8."""
    scales: Tensor
    """[out, group] in the weight's dtype."""
    columns: Tensor
    """[column] The inputs that the export keeps, whose groups these are."""
    is_read: Tensor
    """[in] False for what was pruned. Rounding may zero more, and that must stay in its place."""

    @property
    def group_size(self) -> int:
        """How many neighbouring columns share a step."""
        return len(self.columns) // self.scales.shape[1]

    def weight(self) -> Tensor:
        """Return the [out, in] weight that it stands for."""
        whole = self.scales.new_zeros(len(self.levels), len(self.is_read))
        whole[:, self.columns] = self.levels * self.scales.repeat_interleave(self.group_size, 1)
        return whole


def can_pack(stock: Any) -> bool:
    """Say whether it has no experts, which transformers would look for in packed form too."""
    return not any(map(is_experts, stock.modules()))


def packable(stock: Any, grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """Return the grids of plain linear layers whose weights nothing has changed since."""
    if not can_pack(stock):
        return {}
    layers = {name: stock.get_submodule(name) for name in grids}
    return {
        name: grid
        for name, grid in grids.items()
        if type(layer := layers[name]) is nn.Linear
        and torch.equal(layer.weight.to(grid.scales.device), grid.weight())
    }


def _config(names_by_scheme: Mapping[tuple[int, int | None], list[str]], plain: list[str]) -> Any:
    import compressed_tensors.quantization as formats

    groups = {
        f"group_{number}": formats.QuantizationScheme(
            targets=names,
            weights=formats.QuantizationArgs(
                num_bits=bits, strategy="group" if size else "channel", group_size=size
            ),
            format="pack-quantized",
        )
        for number, ((bits, size), names) in enumerate(names_by_scheme.items())
    }
    config = formats.QuantizationConfig(
        config_groups=groups,
        format="pack-quantized",
        quantization_status="compressed",
        ignore=plain,
    )
    return config.model_dump(mode="json")


def packed(shrunk: Shrunk, grids: Mapping[str, Grid]) -> tuple[dict[str, Tensor], Any]:
    """Return the checkpoint's state dict, and its `quantization_config` if anything is packed."""
    state, plain = dict(shrunk.state), []
    names_by_scheme: dict[tuple[int, int | None], list[str]] = {}
    for name, layer in shrunk.model.stock.named_modules():
        if not isinstance(layer, nn.Linear) or (key := shrunk.renamed(name)) is None:
            continue
        rows, columns = shrunk.kept(name, layer.out_features, layer.in_features)
        if not ((grid := grids.get(name)) and torch.equal(columns, grid.columns.cpu())):
            plain.append(key)
            continue
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        state[f"{key}.weight_shape"] = torch.tensor(state.pop(f"{key}.weight").shape)
        state[f"{key}.weight_packed"] = pack_to_int32(grid.levels[rows], grid.bits).contiguous()
        state[f"{key}.weight_scale"] = grid.scales[rows]
        size = grid.group_size if grid.scales.shape[1] > 1 else None
        names_by_scheme.setdefault((grid.bits, size), []).append(key)
    return state, _config(names_by_scheme, plain) if names_by_scheme else None
