"""A steering vector, and its file."""

import os
from pathlib import Path
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from circuitkit import InputError, Model, Walk
from circuitkit.models.walk import Recording
from circuitkit.storage.tensor_file import read_stored, tensor_bytes

KIND, FORMAT_VERSION = "steering vector", 1


@attrs.frozen(kw_only=True, eq=False)
class SteeringVector:
    """What is added to some heads' outputs, before W_O, at every token."""

    pushes: dict[int, Tensor]
    """By site, [head × d_head] with zeros at the heads that are left alone."""
    heads: list[str]
    coefficient: float
    """What the pushes are multiplied by, unless another is asked for."""
    model: dict[str, Any]
    """Its `name`, and any `revision` and `adapter`."""
    model_fingerprint: str | None
    """None if earlier applications had changed that model."""
    prompt_format: dict[str, Any]
    """How its texts were posed."""

    def edit(self, site: int, value: Any) -> Any:
        """Return a site's [..., width] value with its push added."""
        if site not in self.pushes:
            return value
        return value + self.coefficient * self.pushes[site].to(value)

    def walk(self) -> Walk:
        """Return a walk that steers one pass."""
        return Recording(False, self.edit)

    def length(self, model: Model) -> float:
        """Return the norm of all that it writes to the stream, at a coefficient of 1."""
        written = [
            block.w_o.matrix() @ self.pushes[block.heads_site].to(model.device)
            for block in model.blocks
            if block.heads_site in self.pushes
        ]
        return float(torch.cat(written).norm())

    def check_fit(self, model: Model, allow_other_weights: bool) -> None:
        """Refuse another model than the one that it was built on."""
        widths = {block.heads_site: block.w_o.in_features for block in model.blocks if block.mixer}
        if any(push.shape != (widths.get(site),) for site, push in self.pushes.items()):
            raise InputError(
                f"The steering vector is for {self.model['name']}, which has other heads"
            )
        if self.model_fingerprint != model.fingerprint and not allow_other_weights:
            changed = "" if self.model_fingerprint else ", as earlier applications had left them"
            raise InputError(
                f"The steering vector was built on other weights than those of {model.name}"
                f"{changed}. Give the model that is meant, with `allow_other_weights=True`."
            )

    def as_bytes(self) -> bytes:
        """Return its file's contents."""
        own = attrs.asdict(self, recurse=False)
        return tensor_bytes({"kind": KIND, "format_version": FORMAT_VERSION, **own})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a file that `steer` wrote."""
        with read_stored(Path(path), KIND, FORMAT_VERSION) as stored:
            vector = cls(**{name: stored[name] for name in attrs.fields_dict(cls)})
            pushes = {int(site): push.float() for site, push in vector.pushes.items()}
            model = {key: vector.model.get(key) for key in ("revision", "adapter")}
            model["name"], coefficient = str(vector.model["name"]), float(vector.coefficient)
            return attrs.evolve(vector, pushes=pushes, coefficient=coefficient, model=model)
