"""Read the `pruning` section, which chooses a selector."""

from collections.abc import Mapping
from typing import Any

import attrs

from circuitkit.config.conversion import to_plain
from circuitkit.config.document import Document
from circuitkit.config.sections import PruningSection
from circuitkit.plugins.offers import Scope, Selector
from circuitkit.plugins.registry import registry


@attrs.frozen
class Selection:
    """A selector by name, with its options and the scope that it may remove from."""

    selector: str | None = None
    """None asks for the default: the algorithm's own selection, or else the default sparsity."""
    options: dict[str, Any] = attrs.Factory(dict)
    """As plain values, so that a circuit opens even where its selector is not installed."""
    scope: Scope = "both"

    def as_section(self) -> dict[str, Any]:
        """Return the `pruning` section that asks for this selection."""
        return {"selector": self.selector, **self.options, "scope": self.scope}

    def __str__(self) -> str:
        parts = [] if self.options else [f"{self.selector} selection"]
        for key, value in self.options.items():
            if value not in ([], None) and value is not False:
                parts.append(key if value is True else f"{key.removeprefix('target_')} {value}")
        return ", ".join(parts + [f"scope {self.scope}"] * (self.scope != "both"))


def read_selection(document: Document, values: Mapping[str, Any]) -> Selection | None:
    """Check a `pruning` section, or record why it is wrong and return None.

    With no `selector` key, the selector is the one whose first option is there.
    """
    values = {key: value for key, value in values.items() if value not in (None, "")}
    section = document.read_own(PruningSection, values, "pruning")
    if section and section.selector:
        chosen = [registry().find(Selector, section.selector)]
    else:
        chosen = [offer for offer in registry().all(Selector) if _first_key(offer) in values]
    if len(chosen) > 1:
        keys = " and ".join(str(_first_key(offer)) for offer in chosen)
        document.fault(("pruning",), f"{keys} each select a circuit; give only one")
    options = document.read_options({Selector: chosen}, PruningSection, values, ("pruning",))
    if section is None or None in options:
        return None
    if not chosen:
        return Selection(scope=section.scope)
    return Selection(chosen[0].name, to_plain(options[0]), section.scope)


def _first_key(offer: Selector) -> str | None:
    return next(iter(attrs.fields_dict(offer.options)), None)
