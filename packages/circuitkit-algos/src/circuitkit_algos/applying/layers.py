"""Which layers an application is to leave alone."""

from collections.abc import Sequence

from circuitkit import InputError, Model


def protected_layers(model: Model, layers: Sequence[int]) -> frozenset[int]:
    """Return the layers as numbers from 0, having checked that the model has them."""
    count = model.shape.layers
    if outside := [layer for layer in layers if not -count <= layer < count]:
        raise InputError(f"protect_layers has {outside[0]}, and the layers are 0 to {count - 1}")
    return frozenset(layer % count for layer in layers)
