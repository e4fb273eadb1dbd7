"""Turn a config's raw values into attrs classes, and report all of its faults together."""

import contextlib
import copy
import os
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import cattrs

from circuitkit.config.conversion import converter
from circuitkit.config.yaml_file import KeyPath, read_yaml
from circuitkit.errors import InputError, suggest
from circuitkit.plugins.offers import Provider
from circuitkit.plugins.registry import registry


def _unknown(key: str, section: type, known: Iterable[str]) -> str:
    """A section's `unsupported` keys are the other CircuitKit's, so they are no misspellings."""
    if key in getattr(section, "unsupported", ()):
        return "not supported; remove it"
    for field in attrs.fields(section):
        if (
            isinstance(field.type, type)
            and attrs.has(field.type)
            and key in attrs.fields_dict(field.type)
        ):
            return f"unknown key; did you mean '{field.name}.{key}'?"
    return f"unknown key; {suggest(key, known)}"


def resolve(folder: Path, name: str) -> Path:
    """Return the path that `name` means when it is typed in a file in `folder`."""
    return folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on `~name`)


def option_keys(offers: Iterable[Provider]) -> set[str]:
    """Return the keys that any of these offers takes."""
    return {key for offer in offers for key in attrs.fields_dict(offer.options)}


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _copied(v) if isinstance(v, Mapping) else v for k, v in values.items()}


class Document:
    """A config file or dict that is being checked."""

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any], noun: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.faults: list[str] = []
        self.notes: list[str] = []
        self.is_call = noun.endswith("()")
        """Whether the values are a Python call's arguments. `noun` is then its name."""
        self._overridden: set[KeyPath] = set()
        self._typed_as: Mapping[KeyPath, KeyPath] = {}
        if isinstance(source, Mapping):
            self.values, self.origin, self.folder = _copied(source), noun, Path()
        else:
            self.values, self.lines = read_yaml(Path(source))
            self.origin, self.folder = str(source), Path(source).parent

    def translated(self, values: dict[str, Any], typed_as: Mapping[KeyPath, KeyPath]) -> "Document":
        """Return these settings in another layout. Its faults go here, under the keys typed."""
        view = copy.copy(self)
        view.values, view._typed_as = values, typed_as
        return view

    def override(self, changes: Mapping[str, Any]) -> None:
        """Set dotted keys, as flags do."""
        for key, value in changes.items():
            *parents, last = path = tuple(key.split("."))
            section = self.values
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[last] = value
            self._overridden.add(path)

    def locate(self, name: str, *path: str) -> Path:
        """Return the input path at a key: from the file's folder, or the shell's for a flag."""
        return resolve(Path() if path in self._overridden else self.folder, name)

    def _place(self, path: KeyPath) -> str:
        """A key as its user typed it. The arguments of a call have no sections."""
        return ".".join(self._typed_as.get(path, path)[-1 if self.is_call else 0 :])

    def fault(self, path: KeyPath, message: str) -> None:
        """Record what is wrong at a key, to be raised by `finish` with the other faults."""
        typed = self._typed_as.get(path, path)
        line = None if typed in self._overridden else self.lines.get(typed)
        place = self._place(path) + (f" (line {line})" if line else "")
        self.faults.append(f"{place}: {message}" if place else message)

    @contextlib.contextmanager
    def at(self, *path: str) -> Iterator[None]:
        """Record an InputError raised here as a fault at this key, and go on."""
        try:
            yield
        except InputError as error:
            self.fault(path, str(error))

    def read[T](self, cls: type[T], values: Any, *path: str) -> T | None:
        """Return `values` as a `cls`, or None after recording why not."""
        try:
            return converter.structure(values, cls)
        except (ValueError, cattrs.BaseValidationError) as error:
            self._record(error, path)
            return None

    def read_own[T](self, cls: type[T], values: Mapping[str, Any], *path: str) -> T | None:
        """Read only a `cls`'s own keys from a section that it shares with others.

        A field of type `Path` is an input file, which must exist. In a list of them, what is not
        found is left as typed, for it may be a hub id.
        """
        own = attrs.fields_dict(attrs.resolve_types(cls))  # type: ignore[arg-type, type-var]
        given = {key: value for key, value in values.items() if key in own}
        for key, value in given.items():
            if value and own[key].type == tuple[Path, ...]:
                typed = self.read(tuple[str, ...], value, *path, key) or ()
                found = ((name, self.locate(name, *path, key).absolute()) for name in typed)
                given[key] = [file if file.exists() else name for name, file in found]
            elif value and Path in (own[key].type, *typing.get_args(own[key].type)):
                given[key] = self.locate(str(value), *path, key).absolute()
                if not given[key].is_file():
                    self.fault((*path, key), f"there is no file at {given[key]}")
        return self.read(cls, given, *path)

    def read_options(
        self,
        chosen: Mapping[type[Provider], Sequence[Provider]],
        section: type,
        values: Mapping[str, Any],
        path: KeyPath,
    ) -> list[Any]:
        """Read each chosen plugin's options from the keys of a section that are not its own.

        The key of a plugin that is not chosen gets a note, and any other unknown key a fault.
        """
        offers = [offer for of_kind in chosen.values() for offer in of_kind]
        known = {*attrs.fields_dict(section), *option_keys(offers)}
        for key in (str(key) for key in values if key not in known):
            kind = next((kind for kind in chosen if key in option_keys(registry().all(kind))), None)
            if kind is None:
                self.fault((*path, key), _unknown(key, section, known))
                continue
            users = " or ".join(f"'{offer.name}'" for offer in chosen[kind])
            self.notes.append(
                f"{self._place((*path, key))} is ignored: it is not an option of {users}."
            )
        return [self.read_own(offer.options, values, *path) for offer in offers]

    def _record(self, error: BaseException, path: KeyPath) -> None:
        if isinstance(error, cattrs.ClassValidationError):
            named, unnamed = error.group_exceptions()
            for inner, note in named:
                self._record(inner, (*path, note.name))
            for inner in unnamed:
                self._record(inner, path)
        elif isinstance(error, cattrs.ForbiddenExtraKeysError):
            for key in sorted(error.extra_fields):
                self.fault((*path, key), _unknown(key, error.cl, attrs.fields_dict(error.cl)))
        elif isinstance(error, KeyError):
            self.fault(path, "required, but missing")
        else:
            self.fault(path, str(error.args[0] if error.args else error))

    def finish(self) -> None:
        """Raise all the faults found."""
        if len(self.faults) == 1:
            raise InputError(f"{self.origin}: {self.faults[0]}")
        if self.faults:
            listed = textwrap.indent("\n".join(self.faults), "  ")
            raise InputError(f"{self.origin} has {len(self.faults)} faults:\n{listed}")


def from_keywords[T](cls: type[T], **values: Any) -> T:
    """Build a `cls` from a Python call's arguments, checked as a file's keys are."""
    document = Document({}, "The call")
    result = document.read(cls, values)
    document.finish()
    return typing.cast(T, result)
