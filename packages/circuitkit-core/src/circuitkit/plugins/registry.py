"""Find the installed plugins, take further offers from a running program, and look them up."""

import functools
import hashlib
import inspect
import itertools
import secrets
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from circuitkit.errors import InputError, first_line, suggest
from circuitkit.plugins import defaults, hookspecs
from circuitkit.plugins.offers import KINDS, Algorithm, Offer, Provider

REGISTERED = "this program"
"""The origin of the offers that came through `register`."""


class Registry:
    """The offers of every plugin that loads, and the names of those that do not."""

    def __init__(self, entries: Iterable[EntryPoint]) -> None:
        self.offers: list[tuple[str, Offer]] = []
        """Each offer, after the module that made it."""
        self.broken: dict[str, str] = {}
        """For each module that failed, why it did."""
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
            needed = max(self._manager.hook.circuitkit_interface(), default=1)
            if needed > hookspecs.INTERFACE:
                raise ImportError(
                    f"it needs version {needed} of the plugin interface, and this CircuitKit has "
                    f"{hookspecs.INTERFACE}; upgrade CircuitKit"
                )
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

    def all[OfferT: Offer](self, kind: type[OfferT]) -> list[OfferT]:
        """Return every offer of one kind."""
        return [offer for _, offer in self.offers if isinstance(offer, kind)]

    def names(self, kind: type[Offer]) -> list[str]:
        """Return the names and aliases of one kind's offers, sorted."""
        return sorted({name for offer in self.all(kind) for name in (offer.name, *offer.aliases)})

    def named[OfferT: Offer](self, kind: type[OfferT], name: Any) -> list[tuple[str, OfferT]]:
        """Return each offer that answers to this name, after its origin."""
        return [
            (origin, offer)
            for origin, offer in self.offers
            if isinstance(offer, kind) and name in (offer.name, *offer.aliases)
        ]

    def find[OfferT: Offer](self, kind: type[OfferT], name: str) -> OfferT:
        """Return the one offer with this name, or raise an error that says why there is none."""
        found = self.named(kind, name)
        if len(found) > 1:
            modules = " and ".join(module for module, _ in found)
            raise InputError(f"The {kind.noun} '{name}' is offered by {modules}; uninstall one")
        if found:
            return found[0][1]
        hint = suggest(name, self.names(kind))
        package = defaults.PACKAGES.get(name, "")
        if package and all(origin != package.replace("-", "_") for origin, _ in self.offers):
            hint = f"it comes with {package}, which is not installed"
        elif str(name).startswith(("lambda_", "function_")):
            hint = "it was a function in another program, so give it again"
        elif hint.startswith("choose"):
            hint += ". If it is a plugin's or a program's own, install or register it first"
        failures = "".join(f" (plugin {m} failed to load: {e})" for m, e in self.broken.items())
        raise InputError(f"Unknown {kind.noun} '{name}'; {hint}{failures}")


@functools.cache
def registry() -> Registry:
    """Return this process's registry, reading the entry points the first time."""
    return Registry(entry_points(group="circuitkit"))


def register[OfferT: Offer](offer: OfferT) -> OfferT:
    """Make an offer of any kind available by its name in this process, and return it.

    It replaces one that was registered under that name before, so a notebook's cell can be run
    again. The name of an installed plugin's offer is refused.
    """
    kind = next((kind for kind in KINDS if isinstance(offer, kind)), None)
    if kind is None:
        raise InputError(
            f"register takes an offer, such as Metric('mine', function); got {type(offer).__name__}"
        )
    known = registry()
    rivals = [rival for name in (offer.name, *offer.aliases) for rival in known.named(kind, name)]
    for origin, rival in rivals:
        if origin != REGISTERED:
            raise InputError(
                f"{origin} already offers the {kind.noun} '{rival.name}'; choose another name"
            )
    known.offers = [entry for entry in known.offers if entry not in rivals]
    known.offers.append((REGISTERED, offer))
    return offer


def name_of(kind: type[Provider], value: Any) -> Any:
    """Return the name of an offer or a plain function, registering it first. A name stays as it is.

    A function never takes over another's name, since a circuit may still refer to that one.
    """
    if isinstance(value, kind):
        return value.name if value in registry().all(kind) else register(value).name
    if not callable(value):
        return value
    for offer in registry().all(kind):
        if value in (offer.target, getattr(offer.target, "__wrapped__", None)):
            return offer.name
    # A stored circuit has only this name, so one that says nothing of the function gets its hash.
    own = getattr(value, "__name__", "")
    stem = f"{own.strip('<>') or 'function'}_{_function_digest(value)}"
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    candidates = itertools.chain([own] if own.isidentifier() else [], [stem], numbered)
    name = next(name for name in candidates if name not in registry().names(kind))
    return register(kind(name, _taking_options(value) if kind is Algorithm else value)).name


def _function_digest(function: Any) -> str:
    """The same in another process only for the same code, defaults and enclosed values."""
    if not (code := getattr(function, "__code__", None)):
        return secrets.token_hex(3)
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = code.co_code, code.co_names, code.co_consts, function.__defaults__, enclosed
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]


def _taking_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """An algorithm that is a plain function has no options, and need not ask for them."""
    try:
        inspect.signature(function).bind("experiment")
    except TypeError:
        return function
    return functools.wraps(function)(lambda experiment, options: function(experiment))
