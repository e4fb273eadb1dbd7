"""Find installed plugins and look up what they offer."""

import functools
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

import pluggy

from circuitkit import hookspecs
from circuitkit.errors import InputError, first_line, suggest
from circuitkit.hookspecs import KINDS, Offer

OfferT = TypeVar("OfferT", bound=Offer)


class Registry:
    """The offers of every plugin that loads, and the names of those that do not."""

    def __init__(self, entries: Iterable[EntryPoint]) -> None:
        self.offers: list[tuple[str, Offer]] = []
        """Each offer, after the module that made it."""
        self.broken: dict[str, str] = {}
        self._manager = pluggy.PluginManager("circuitkit")
        self._manager.add_hookspecs(hookspecs)
        # The suite and a package installed beside it list the same modules.
        for module, entry in {entry.value: entry for entry in entries}.items():
            try:
                self.offers += [(module, offer) for offer in self._ask(entry)]
            except Exception as error:  # one plugin's fault must not take the others down
                self.broken[module] = f"{type(error).__name__}: {first_line(error)}"

    def _ask(self, entry: EntryPoint) -> list[Offer]:
        plugin = entry.load()
        self._manager.register(plugin, entry.value)
        offers: list[Offer] = []
        try:
            self._manager.check_pending()
            for kind in KINDS:
                for answer in getattr(self._manager.hook, kind.hook)():
                    if not all(isinstance(offer, kind) for offer in answer):
                        raise TypeError(f"{kind.hook} must return a list of {kind.__name__}")
                    offers += answer
        finally:
            # Asked one at a time, so that each offer and each fault has a known origin.
            self._manager.unregister(plugin)
        return offers

    def all(self, kind: type[OfferT]) -> list[OfferT]:
        return [offer for _, offer in self.offers if isinstance(offer, kind)]

    def names(self, kind: type[Offer]) -> list[str]:
        return sorted({name for offer in self.all(kind) for name in (offer.name, *offer.aliases)})

    def find(self, kind: type[OfferT], name: str, also: Iterable[str] = ()) -> OfferT:
        """The one offer with this name. `also` holds further names to suggest."""
        found = [
            (module, offer)
            for module, offer in self.offers
            if isinstance(offer, kind) and name in (offer.name, *offer.aliases)
        ]
        if len(found) > 1:
            modules = " and ".join(module for module, _ in found)
            raise InputError(f"The {kind.noun} '{name}' is offered by {modules}; uninstall one")
        if not found:
            failures = "".join(f" (plugin {m} failed to load: {e})" for m, e in self.broken.items())
            hint = suggest(name, [*self.names(kind), *also])
            raise InputError(f"Unknown {kind.noun} '{name}'; {hint}{failures}")
        return found[0][1]


@functools.cache
def registry() -> Registry:
    return Registry(entry_points(group="circuitkit"))
