"""Turn a config's raw values into attrs classes, and report all of its faults together."""

import contextlib
import copy
import math
import numbers
import os
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from circuitkit.config.yaml_file import KeyPath, read_yaml
from circuitkit.data.task import Strategy, Task, resolve
from circuitkit.errors import InputError, suggest
from circuitkit.hookspecs import Corruption, Offer, Provider
from circuitkit.plugins import registry

T = TypeVar("T")
Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]

_origin: Callable[[Any], Any] = typing.get_origin
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def at_least(minimum: float) -> Validator:
    def check(_: Any, __: Any, value: float | None) -> None:
        if value is not None and value < minimum:
            raise ValueError(f"must be at least {minimum:g}, got {value:g}")

    return check


def is_fraction(_: Any, __: Any, value: float | None) -> None:
    if value is not None and not 0 <= value <= 1:
        raise ValueError(f"must be from 0 to 1, got {value:g}; write 30% as 0.3")


def is_offered(kind: type[Offer]) -> Validator:
    def check(_: Any, __: Any, name: str) -> None:
        registry().find(kind, name)

    return check


def _shown(value: Any) -> str:
    kinds: dict[type, str] = {dict: "a section of keys", list: "a list", types.NoneType: "nothing"}
    return kinds.get(type(value)) or f"'{str(value)[:60]}'"


def _text(value: Any, _: type) -> str:
    if isinstance(value, str | os.PathLike | numbers.Real):
        return str(value)
    raise ValueError(f"expected text, got {_shown(value)}")


def _number(value: Any, kind: type) -> float:
    with contextlib.suppress(TypeError, ValueError):
        number = float(value)
        if not isinstance(value, bool) and abs(number) < 2**53 and kind(number) == number:
            return kind(number)
    raise ValueError(f"expected a {'whole ' * (kind is int)}number, got {_shown(value)}")


def _truth(value: Any, _: type) -> bool:
    if str(value).lower() in _TRUTH:
        return _TRUTH[str(value).lower()]
    raise ValueError(f"expected true or false, got {_shown(value)}")


def _choice(value: Any, kind: type) -> Any:
    choices = {str(choice).lower(): choice for choice in typing.get_args(kind)}
    typed = str(value).lower()
    if typed not in choices and typed in _TRUTH:  # other YAML readers turn `off` into False
        typed = "on" if _TRUTH[typed] else "off"
    if typed in choices:
        return choices[typed]
    raise ValueError(f"got {_shown(value)}; choose from: {', '.join(choices)}")


def _sequence(value: Any, kind: type) -> Any:
    """A list, or one text with commas, which is what a command line gives."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    items = value if isinstance(value, list | tuple | range) else [value]
    return _origin(kind)(converter.structure(item, typing.get_args(kind)[0]) for item in items)


def _mapping(value: Any, kind: type) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a section of keys, got {_shown(value)}")
    return {
        str(key): converter.structure(item, typing.get_args(kind)[1]) for key, item in value.items()
    }


def _field_hook(field: "attrs.Attribute[Any]") -> Callable[[Any, Any], Any]:
    """attrs stops at a class's first failing validator; run per field, they all get a say."""

    def structure(value: Any, _: Any) -> Any:
        result: Any = converter.structure(value, typing.cast(type, field.type))
        if field.validator:
            with contextlib.suppress(AttributeError):  # it reads other fields, so it waits
                field.validator(None, field, result)
        return result

    return structure


def _section(cls: type) -> Callable[[Any, type], Any]:
    fields = attrs.fields(attrs.resolve_types(cls))
    hooks: dict[str, Any] = {f.name: override(struct_hook=_field_hook(f)) for f in fields}
    build: Any = make_dict_structure_fn(cls, converter, _cattrs_forbid_extra_keys=True, **hooks)

    def structure(value: Any, _: type) -> Any:
        if not isinstance(value, Mapping):
            keys = ", ".join(field.name for field in fields)
            raise ValueError(f"expected a section with keys under it ({keys}), got {_shown(value)}")
        given = {str(key): item for key, item in value.items() if item not in (None, "")}
        return build(given, cls)

    return structure


converter = cattrs.Converter()
converter.register_structure_hook(str, _text)
converter.register_structure_hook(int, _number)
converter.register_structure_hook(float, _number)
converter.register_structure_hook(bool, _truth)
converter.register_structure_hook_func(lambda t: _origin(t) is Literal, _choice)
converter.register_structure_hook_func(lambda t: _origin(t) in (list, tuple), _sequence)
converter.register_structure_hook_func(lambda t: _origin(t) is dict, _mapping)
converter.register_structure_hook_factory(attrs.has, _section)
converter.register_structure_hook_func(
    lambda t: t is Task, lambda task, _: task
)  # found by `find_task`


def plain(value: Any) -> Any:
    """Settings as JSON values, for storing. An object given in Python is stored as its repr."""
    if isinstance(value, Task):
        value = value.spec or value.name
    elif attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (str, int, bool) else str(value)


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


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _copied(v) if isinstance(v, Mapping) else v for k, v in values.items()}


class Document:
    """A config file or dict that is being checked."""

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any], noun: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.faults: list[str] = []
        self._overridden: set[KeyPath] = set()
        self._typed_as: Mapping[KeyPath, KeyPath] = {}
        if isinstance(source, Mapping):
            self.values, self.origin, self.folder = _copied(source), noun, Path()
        else:
            self.values, self.lines = read_yaml(Path(source))
            self.origin, self.folder = str(source), Path(source).parent

    def translated(self, values: dict[str, Any], typed_as: Mapping[KeyPath, KeyPath]) -> "Document":
        """The same settings in another layout. Its faults are this one's, under the keys typed."""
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
        """The input path at a key: relative to the file, or to the shell if a flag gave it."""
        return resolve(Path() if path in self._overridden else self.folder, name)

    def fault(self, path: KeyPath, message: str) -> None:
        path = self._typed_as.get(path, path)
        line = None if path in self._overridden else self.lines.get(path)
        place = ".".join(path) + (f" (line {line})" if line else "")
        self.faults.append(f"{place}: {message}" if place else message)

    @contextlib.contextmanager
    def at(self, *path: str) -> Iterator[None]:
        """Record an InputError raised here as a fault at this key, and go on."""
        try:
            yield
        except InputError as error:
            self.fault(path, str(error))

    def read(self, cls: type[T], values: Any, *path: str) -> T | None:
        """`values` as a `cls`, or None after recording why not."""
        try:
            return converter.structure(values, cls)
        except (ValueError, cattrs.BaseValidationError) as error:
            self._record(error, path)
            return None

    def read_own(self, cls: type[T], values: Mapping[str, Any], *path: str) -> T | None:
        """Like `read`, for a section in which other keys are someone else's.

        A field of type `Path` is an input file.
        """
        own = attrs.fields_dict(attrs.resolve_types(cls))  # type: ignore[arg-type, type-var]
        given = {key: value for key, value in values.items() if key in own}
        for key, value in given.items():
            if value and Path in (own[key].type, *typing.get_args(own[key].type)):
                given[key] = self.locate(str(value), *path, key).absolute()
                if not given[key].is_file():
                    self.fault((*path, key), f"there is no file at {given[key]}")
        return self.read(cls, given, *path)

    def read_options(
        self,
        kind: type[Provider],
        chosen: Sequence[Provider],
        section: type,
        values: Mapping[str, Any],
        path: KeyPath,
        notes: list[str],
    ) -> list[Any]:
        """Each chosen plugin's options, from the keys of a section that are not its own."""
        known = {
            key for cls in (section, *(c.options for c in chosen)) for key in attrs.fields_dict(cls)
        }
        others = {key for offer in registry().all(kind) for key in attrs.fields_dict(offer.options)}
        for key in (str(key) for key in values if key not in known):
            if key in others:
                users = " or ".join(f"'{offer.name}'" for offer in chosen)
                notes.append(
                    f"{'.'.join((*path, key))} is ignored: it is not an option of {users}."
                )
            else:
                self.fault((*path, key), _unknown(key, section, known))
        return [self.read_own(offer.options, values, *path) for offer in chosen]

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


def checked(cls: type[T], **values: Any) -> T:
    """A `cls` from a Python call's arguments, checked as a file's keys are."""
    document = Document({}, "The call")
    result = document.read(cls, values)
    document.finish()
    return typing.cast(T, result)


def strategy(name: str, **config: Any) -> Strategy:
    """A corruption strategy, with its options checked."""
    return Strategy(name, checked(registry().find(Corruption, name).options, **config))
