"""A level whose components are whole layers."""

from torch import Tensor

from circuitkit import UnitSpace


class Layers(UnitSpace):
    """`input`, and then each layer's heads and MLP together."""

    noun = "layers"

    def component_of_unit(self) -> Tensor:
        """Group the nodes by their layer."""
        # Each node is one unit. `input` is in layer -1, and so becomes component 0.
        return self.nodes.layer + 1

    def names_at(self, indices: Tensor) -> list[str]:
        """Name a component after its layer."""
        return [f"Layer {index - 1}" if index else "input" for index in indices.tolist()]
