"""A learned map from one model's node scores to another's, and its file."""

import os
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch
from torch import Tensor

from circuitkit import (
    Circuit,
    Graph,
    InputError,
    Provenance,
    Shape,
    __version__,
    graph_at,
    write_files,
)
from circuitkit.storage.files import check_writable, shareable
from circuitkit.storage.tensor_file import read_stored, tensor_bytes
from circuitkit_algos.transfer.score_map import Correction, ScoreMap
from circuitkit_algos.transfer.settings import RecipeName

FORMAT_VERSION = 2


def ranking(predicted: Tensor, recipe: RecipeName) -> Tensor:
    """Turn [head or MLP] target scores into [node] ranks from 1 down to 0, with `input`."""
    # No circuit does anything without `input`. The paper scores it 0 all the same.
    first = torch.zeros(1) if recipe == "paper" else 2 * predicted.abs().max()[None]
    # Ranks, since a shift would round the many small scores into ties.
    ranks = torch.cat([first, predicted]).argsort(descending=True, stable=True).argsort()
    return 1 - ranks / (len(ranks) - 1)


@attrs.frozen
class Side:
    """One of the two models."""

    name: str
    shape: Shape
    fingerprint: str | None

    @classmethod
    def of(cls, circuit: Circuit) -> "Side":
        """Describe the model that a circuit was found on."""
        return cls(circuit.model_name, circuit.graph.shape, circuit.provenance.model_fingerprint)

    def is_like(self, other: "Side") -> bool:
        """Say whether both have the same weights. Fingerprints of two formats leave only names."""
        if (
            self.fingerprint
            and other.fingerprint
            and len(self.fingerprint) != len(other.fingerprint)
        ):
            return self.name == other.name
        return self.fingerprint == other.fingerprint

    @property
    def graph(self) -> Graph:
        """The model's nodes."""
        return graph_at("node", self.shape)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Alignment:
    """A map from one model's node scores to another's."""

    source: Side
    target: Side
    method: str
    """The algorithm whose scores it reads."""
    recipe: RecipeName
    tasks: list[str]
    row_keys: list[str]
    """Hashes of the prompts that it was trained on."""
    weights: Tensor
    """[source head or MLP, target head or MLP]"""
    correction: Correction | None = None

    def _check(self, circuit: Circuit, allow_other_weights: bool) -> None:
        found, source = Side.of(circuit), self.source
        other_weights = not (allow_other_weights or found.is_like(source))
        if found.shape != source.shape or other_weights:
            way_out = (
                " Pass `allow_other_weights=True` if that is meant."
                if found.shape == source.shape
                else ""
            )
            raise InputError(
                f"The alignment reads circuits of '{source.name}', and this one is of another "
                f"model, '{found.name or 'not recorded'}'.{way_out}"
            )
        if (circuit.level, circuit.algorithm) != ("node", self.method) or circuit.graph.positions:
            raise InputError(
                f"The alignment reads node scores from '{self.method}', and this circuit has "
                f"scores of {circuit.graph.noun} from '{circuit.algorithm}'"
            )
        ablation = circuit.provenance.found_with.intervention
        if ablation != "patching":
            raise InputError(
                f"The alignment reads scores found by patching, not by {ablation} ablation"
            )

    def apply(self, circuit: Circuit, *, allow_other_weights: bool = False) -> Circuit:
        """Return the target's circuit for the task of a source circuit. No model is loaded."""
        self._check(circuit, allow_other_weights)
        found = circuit.provenance
        posed = found.found_with
        problem = found.performance.get("problem")
        provenance = Provenance(
            model=self.target.name,
            task=found.task,
            algorithm="dfa",
            config={
                "discovery": {"task": posed.task, "chat_template_mode": posed.chat_template_mode}
            },
            prompt_format=found.prompt_format,
            model_fingerprint=self.target.fingerprint,
            row_keys=list(dict.fromkeys([*found.row_keys, *self.row_keys])),
            notes=[
                f"Transferred from the {self.method} scores of {shareable(found.model)}, by an "
                f"alignment trained on {', '.join(self.tasks)}.",
                *([f"On the source: {problem}"] if problem else []),
            ],
            versions={"circuitkit": __version__},
        )
        values = ranking(ScoreMap(self.weights, self.correction)(circuit.values[1:]), self.recipe)
        whole = attrs.evolve(
            circuit,
            graph=self.target.graph,
            values=values,
            mask=torch.ones(len(values), dtype=torch.bool),
            provenance=provenance,
            priority=None,
            own_mask=None,
            live=None,
            tables=(),
        )
        return whole.select(circuit.sparsity)

    def file_contents(self) -> bytes:
        """Return the bytes of its `.pt` file."""
        return tensor_bytes(
            {"kind": "alignment", "format_version": FORMAT_VERSION, **attrs.asdict(self)}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a `.pt` file."""
        check_writable(Path(path), suffixes=(".pt",))
        write_files({Path(path): self.file_contents()})

    def __repr__(self) -> str:
        return (
            f"<Alignment: {self.method} scores of {self.source.name} to {self.target.name}, "
            f"trained on {', '.join(self.tasks)}>"
        )


def _finite(value: Any, _: type) -> Tensor:
    if not value.isfinite().all():
        raise ValueError("some weights are not finite")
    return value.float()


def load_alignment(path: str | os.PathLike[str]) -> Alignment:
    """Open a file that `transfer` wrote. No code in it is ever run."""
    converter = cattrs.Converter(detailed_validation=False)
    converter.register_structure_hook(Tensor, _finite)
    with read_stored(Path(path), "alignment", FORMAT_VERSION) as stored:
        alignment = converter.structure(stored, Alignment)
        shapes = alignment.source.shape, alignment.target.shape
        if alignment.weights.shape != tuple(shape.layers * (shape.heads + 1) for shape in shapes):
            raise ValueError("its weights do not fit its models' shapes")
        if (own := alignment.correction) and not own.fits(alignment.weights):
            raise ValueError("its correction does not fit its weights")
        return alignment
