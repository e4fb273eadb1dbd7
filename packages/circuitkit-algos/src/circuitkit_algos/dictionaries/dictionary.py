"""One dictionary, whatever its file, and the few of its features that are active."""

import hashlib
from functools import cached_property
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from circuitkit.models.kernels.products import product
from circuitkit_algos.dictionaries.hooks import Hook

FLOATS_AT_ONCE = 2**23
LAYER_NORM_EPS = 1e-5


@attrs.frozen
class Active:
    """A sparse [token, feature] matrix, as its entries in the order of their tokens."""

    tokens: Tensor
    features: Tensor
    values: Tensor
    count: int
    """How many tokens it has."""

    def where(self, chosen: Tensor) -> "Active":
        """Return some of the entries."""
        return Active(self.tokens[chosen], self.features[chosen], self.values[chosen], self.count)

    def times(self, factors: Tensor) -> "Active":
        """Multiply each entry by its own factor."""
        return attrs.evolve(self, values=self.values * factors)

    def spread(self, rows: Tensor) -> Tensor:
        """Return its [token, width] product with a [feature, width] matrix."""
        used, index = self.features.unique(return_inverse=True)
        if not len(used):
            return self.values.new_zeros(self.count, rows.shape[1])
        starts = torch.searchsorted(self.tokens, torch.arange(self.count, device=used.device))
        table = rows[used].float()
        return embedding_bag(index, table, starts, mode="sum", per_sample_weights=self.values)

    def dots(self, vectors: Tensor, rows: Tensor) -> Tensor:
        """Return for each entry its token's vector times its feature's row."""
        step = max(1, FLOATS_AT_ONCE // 8 // rows.shape[1])
        parts = zip(self.tokens.split(step), self.features.split(step), strict=True)
        return torch.cat([(vectors[tokens] * rows[features]).sum(1) for tokens, features in parts])


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Dictionary:
    """A sparse autoencoder, or a transcoder, which reads one place and writes others."""

    name: str
    """Its site, as its own library names it."""
    reads: Hook
    writes: tuple[Hook, ...]
    encoder: Tensor
    """[feature, width] in float32."""
    encoder_bias: Tensor
    decoder: Tensor
    """[feature, place written, width], as it was stored. Only active rows are ever read."""
    decoder_bias: Tensor
    """Of the first place written."""
    threshold: Tensor | float = 0.0
    """A feature is active where its pre-activation is above this."""
    top_k: int | None = None
    in_groups: bool = False
    """Whether the `top_k` are the largest of each of that many equal groups."""
    magnitude: tuple[Tensor, Tensor] | None = None
    """A gated dictionary's [feature] scale and bias, which give a value from its pre-activation."""
    input_bias: Tensor | float = 0.0
    skip: Tensor | None = None
    """[width written, width read]"""
    normalization: Literal["none", "layer_norm", "constant_norm_rescale"] = "none"
    centred: bool = False
    """Whether it was trained on a model whose stream had its mean taken out."""

    @property
    def width(self) -> int:
        """How many features it has."""
        return len(self.encoder)

    @property
    def is_transcoder(self) -> bool:
        """Whether it stands for an MLP."""
        return self.writes != (self.reads,)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its biases and of some of its weights."""
        step = max(1, self.width // 64)
        parts = self.encoder_bias, self.decoder_bias, self.encoder[::step], self.decoder[::step]
        data = b"".join(part.float().cpu().numpy().tobytes() for part in parts)
        return hashlib.sha256(data).hexdigest()[:16]

    def to(self, device: torch.device) -> "Dictionary":
        """Return it on a device."""
        fields: dict[str, Any] = attrs.asdict(self, recurse=False)
        moved: dict[str, Any] = {k: v.to(device) for k, v in fields.items() if torch.is_tensor(v)}
        if self.magnitude:
            moved["magnitude"] = tuple(part.to(device) for part in self.magnitude)
        return attrs.evolve(self, **moved)

    def _normalized(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the encoder reads, and the [token, 1] scale and shift that undo that."""
        shift, scale = torch.zeros_like(inputs[:, :1]), torch.ones_like(inputs[:, :1])
        is_centred = self.centred and self.reads.kind in ("stream", "output")
        if is_centred or self.normalization == "layer_norm":
            inputs = inputs - (shift := inputs.mean(1, keepdim=True))
        if self.normalization == "layer_norm":
            inputs = inputs / ((scale := inputs.std(1, keepdim=True)) + LAYER_NORM_EPS)
        elif self.normalization == "constant_norm_rescale":
            scale = inputs.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
            inputs = inputs / scale
        if self.is_transcoder:  # its output is not on its input's scale
            shift, scale = 0 * shift, torch.ones_like(scale)
        return inputs - self.input_bias, scale, shift

    def _largest(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The [token, k] largest values, and their features."""
        assert self.top_k
        if not self.in_groups:
            return values.topk(min(self.top_k, self.width), sorted=False)
        largest, places = values.unflatten(1, (self.top_k, -1)).max(2)
        firsts = torch.arange(0, self.width, self.width // self.top_k, device=places.device)
        return largest, places + firsts

    def _encode(self, inputs: Tensor, first: int, among: Tensor | None) -> tuple[Tensor, ...]:
        own = slice(None) if among is None else among
        values = product(inputs, self.encoder[own], self.encoder_bias[own])
        if self.top_k:
            values, features = self._largest(values)
            tokens, slots = (values > self.threshold).nonzero().T
            return tokens + first, features[tokens, slots], values[tokens, slots]
        least = self.threshold[own] if isinstance(self.threshold, Tensor) else self.threshold
        tokens, slots = (values > least).nonzero().T
        values, features = values[tokens, slots], slots if among is None else among[slots]
        if self.magnitude:
            scale, bias = (part[features] for part in self.magnitude)
            values = ((values - self.encoder_bias[features]) * scale + bias).relu()
        return tokens + first, features, values

    @torch.no_grad()
    def activations(self, inputs: Tensor, among: Tensor | None = None) -> Active:
        """Encode [token, width] inputs. Any feature that is not `among` these may be left out."""
        among = None if self.top_k else among  # all compete for the top places
        step = max(1, FLOATS_AT_ONCE // max(1, self.width if among is None else len(among)))
        chunks = enumerate(self._normalized(inputs)[0].split(step))
        parts = [self._encode(chunk, number * step, among) for number, chunk in chunks]
        tokens, features, values = (torch.cat(each) for each in zip(*parts, strict=True))
        return Active(tokens, features, values, len(inputs))

    @torch.no_grad()
    def amounts(self, inputs: Tensor, among: Tensor | None = None) -> Active:
        """Return how much of its decoder's row each feature writes: its activation, rescaled."""
        active = self.activations(inputs, among)
        if self.normalization == "none":
            return active
        return active.times(self._normalized(inputs)[1][active.tokens, 0])

    def rest(self, inputs: Tensor) -> Tensor:
        """Return all that it writes at its first place beside its features."""
        _, scale, shift = self._normalized(inputs)
        skipped = 0 if self.skip is None else product(inputs, self.skip)
        return scale * self.decoder_bias + shift + skipped
