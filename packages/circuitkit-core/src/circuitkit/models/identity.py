"""What tells one model from another, and shows that a loaded one has changed."""

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from circuitkit.models.twin import attachments, own_weights

WORDS = 2**15
"""How many pairs of weights go into one checksum."""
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


def _weights(stock: Any) -> Iterator[Tensor]:
    for name, _ in stock.named_parameters():
        owner, _, key = name.rpartition(".")
        yield own_weights(stock.get_submodule(owner))[key].detach()


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    """Odd numbers that no version of any library changes."""
    noise = bytearray(hashlib.shake_128(b"circuitkit").digest(8 * WORDS))
    return (torch.frombuffer(noise, dtype=torch.long) | 1).to(device)


def _checksums(weight: Tensor) -> Iterator[Tensor]:
    """Sums that wrap around, and so are the same in any order and on any device."""
    runs = 2**10 if weight.is_cuda else 4
    for part in weight.flatten().split(2 * WORDS * runs):
        bits = part.bfloat16()
        if len(bits) % (2 * WORDS) or bits.storage_offset() % 2:
            bits = torch.cat([bits, bits.new_zeros(-len(bits) % (2 * WORDS))])
        yield (bits.view(torch.int32).view(-1, WORDS) * _multipliers(weight.device)).sum(1)


def fingerprint(stock: Any) -> str:
    """Return a hash of every weight's leading bits, so the same in float32 and bfloat16."""
    sums = [torch.cat(list(_checksums(weight))) for weight in _weights(stock)]
    return hashlib.sha256(torch.cat([own.cpu() for own in sums]).numpy()).hexdigest()[:20]


def has_fingerprint(stock: Any, own: str, stored: str) -> bool:
    """Say whether a stored fingerprint is this model's. Format 1 hashed the weights themselves."""
    if len(stored) == len(own):
        return stored == own
    digest = hashlib.sha256()
    for weight in _weights(stock):
        for part in weight.flatten().split(2**20):
            digest.update(part.bfloat16().view(torch.int16).cpu().numpy())
    return digest.hexdigest()[:16] == stored


def settings(stock: Any) -> dict[str, Any]:
    """Return what decides a model's function besides its weights: its config, and any hooks."""
    config = json.loads(stock.config.get_text_config(decoder=True).to_json_string(use_diff=False))
    bearing = {key: value for key, value in config.items() if not _INERT_KEYS.search(key)}
    hooks = attachments(stock).items()
    return bearing | {"hooks": [f"{name}: {_code_digest(own)}" for name, own in hooks]}


def module_types(stock: Any) -> list[str]:
    """Return a list that changes when one of a model's modules is replaced by another kind."""
    return [f"{type(module).__name__}({module.extra_repr()})" for module in stock.modules()]


def state(stock: Any) -> tuple[Any, ...]:
    """Return a value that changes when a model's weights, config, adapters or hooks do."""
    sums = [weight.data.sum(dtype=torch.float32) for weight in _weights(stock)]
    totals = list(map(float, sums))  # only now does the host wait for a device
    switches = ("_active_adapter", "_disable_adapters", "scaling")
    adapters = [repr(vars(m)[key]) for m in stock.modules() for key in switches if key in vars(m)]
    return totals, stock.config.to_dict(), module_types(stock), attachments(stock), adapters
