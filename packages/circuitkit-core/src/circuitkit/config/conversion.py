"""Turn YAML's text into typed values by their fields' annotations, and back into plain ones."""

import contextlib
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from circuitkit.plugins.offers import Offer
from circuitkit.plugins.registry import registry

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]

_origin: Callable[[Any], Any] = typing.get_origin

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def at_least(minimum: float) -> Validator:
    """Return an attrs validator that refuses a number below `minimum`."""

    def check(_: Any, __: Any, value: float | None) -> None:
        if value is not None and value < minimum:
            raise ValueError(f"must be at least {minimum:g}, got {value:g}")

    return check


def is_fraction(_: Any, __: Any, value: Any) -> None:
    """Refuse a number that is not from 0 to 1. This is an attrs validator."""
    if value is not None and not 0 <= value <= 1:
        raise ValueError(f"must be from 0 to 1, got {value:g}; write 30% as 0.3")


def is_offered(kind: type[Offer]) -> Validator:
    """Return an attrs validator that refuses a name which no plugin offers."""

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


@functools.singledispatch
def to_plain(value: Any) -> Any:
    """Return settings as JSON values, for storing. Any other object becomes its text."""
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (str, int, bool) else str(value)
