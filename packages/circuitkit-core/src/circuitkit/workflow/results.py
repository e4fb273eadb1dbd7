"""What is found about a circuit, as a mapping with its JSON file's keys."""

import os
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, ClassVar, Self

from circuitkit.errors import InputError
from circuitkit.storage.files import read_json
from circuitkit.workflow.circuit import Circuit


class Results(Mapping[str, Any]):
    """The base of evaluations and explanations."""

    _required: ClassVar[Set[str]]
    _if_another_kind: ClassVar[str]
    _if_another_circuit: ClassVar[str]
    """These two follow a file's name in its refusal."""

    def __init__(self, circuit: Circuit, results: dict[str, Any]) -> None:
        self.circuit, self._results = circuit, results

    @classmethod
    def load(cls, path: str | os.PathLike[str], circuit: Circuit) -> Self:
        """Read a JSON file, which must be of this circuit."""
        results = read_json(Path(path))
        if not isinstance(results, dict) or not results.keys() >= cls._required:
            raise InputError(f"{path} {cls._if_another_kind}")
        if results["circuit"] != circuit.fingerprint:
            raise InputError(f"{path} {cls._if_another_circuit}")
        return cls(circuit, results)

    def __getitem__(self, key: str) -> Any:
        return self._results[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)
