"""Write api.md from the docstrings of the names that `circuitkit` exports."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import circuitkit

PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

`python docs/generate_api.py` writes this page from the docstrings. Import each name from
`circuitkit`. The [glossary](glossary.md) explains the terms and the tensors' axes.
"""
SHARED_BASES = ("Provider", "Offer")
"""What all offers have is listed once, under the first."""
SECTIONS = {
    "workflow": "Finding, judging and using circuits",
    "explanation": "Explaining",
    "patching": "Patching",
    "prompt_graph": "The graph of one prompt",
    "pipeline": "Pipelines",
    "data": "Tasks",
    "graph": "Components and scores",
    "plugins": "Plugins",
    "engine": "Writing algorithms, metrics and levels",
    "models": "Inside a model",
    "": "Helpers",
}


def _section(item: Any) -> str:
    folder = item.__module__.split(".")[1]
    return folder if folder in SECTIONS else ""


def _signature(name: str, function: Any) -> str:
    """Names and defaults only. The types are in the source, and would bury these."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        is_plain = isinstance(parameter.default, str | int | float | None)
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"`{name}{inspect.Signature(parameters)}`".replace("Ellipsis", "...")


def _text(docstring: str | None) -> str:
    text, _, arguments = (docstring or "").partition("\nArgs:\n")
    arguments, _, returned = arguments.partition("\nReturns:\n")
    listed = re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(arguments))
    ending = returned and f"Returns {returned.strip()}"
    return "\n\n".join(part.strip() for part in (text, listed, ending) if part)


def _members(cls: type) -> Iterator[tuple[str, str]]:
    """Its own, and those of the bases that have no entry of their own."""
    members = {}
    for owner in cls.__mro__:
        is_listed = owner is not cls and owner.__name__ in circuitkit.__all__
        is_shared = owner.__name__ in SHARED_BASES and cls.__name__ != "Algorithm"
        if is_listed or is_shared or not owner.__module__.startswith("circuitkit"):
            break
        # Python keeps no docstring for a field, nor attrs for a cached property; the source does.
        body = ast.parse(inspect.getsource(owner)).body[0].body
        for field, after in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                name = field.target.id
                members.setdefault(name, (f"`{name}`", inspect.cleandoc(after.value.value)))
        for node in body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                is_property = any("property" in ast.unparse(d) for d in node.decorator_list)
                name, text = node.name, _text(ast.get_docstring(node))
                title = f"`{name}`" if is_property else _signature(name, getattr(owner, name))
                members.setdefault(name, (title, text))
    return (entry for name, entry in members.items() if not name.startswith("_"))


def _entry(name: str, item: Any) -> str:
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    parts = [f"### {name}", "" if is_error else _signature(name, item), _text(inspect.getdoc(item))]
    if inspect.isclass(item):
        entries = (f"{title}: {text}" for title, text in _members(item))
        parts.append("\n".join("- " + textwrap.indent(text, "  ").lstrip() for text in entries))
    return "\n\n".join(filter(None, parts))


def render() -> str:
    items = {name: getattr(circuitkit, name) for name in (*circuitkit.__all__, "Pipeline")}
    del items["hookimpl"]  # it is pluggy's, and the plugin guide shows it
    order = sorted(
        items, key=lambda name: (list(SECTIONS).index(_section(items[name])), name[0].isupper())
    )
    parts = [HEADER.strip()]
    for section, names in groupby(order, lambda name: _section(items[name])):
        parts += [f"## {SECTIONS[section]}", *(_entry(name, items[name]) for name in names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
