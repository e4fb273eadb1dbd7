"""The components of the feature level (Marks et al., 2024), and their names.

A dictionary rewrites an activation as its decoded features plus an *error*, so the whole circuit is
still exactly the model. The nodes that no dictionary stands for come first. Then each dictionary
has its features, and its error.
"""

import re
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Graph, InputError, Shape
from circuitkit.config.names import pattern_of
from circuitkit.plugins.offers import Scope
from circuitkit_algos.dictionaries.dictionary import Dictionary
from circuitkit_algos.dictionaries.hooks import Hook
from circuitkit_algos.dictionaries.loading import load_dictionaries
from circuitkit_algos.options import Described, FeatureLevel

MOST_FEATURES = 2**26


def _described(dictionary: Dictionary) -> Described:
    own = dictionary.writes[0]
    return Described(dictionary.name, own.site, own.kind, dictionary.width, dictionary.fingerprint)


class FeatureGraph(Graph):
    """What a stored circuit knows of its dictionaries is enough here, so it opens without them."""

    noun = "components"
    is_sparse = True
    options: FeatureLevel

    def __init__(self, shape: Shape, level: str, options: FeatureLevel) -> None:
        if not options.dictionaries:
            raise InputError("The feature level needs `dictionaries`: folders, files or hub ids")
        if not options.described:
            sources = tuple(p.absolute() if Path(p).exists() else p for p in options.dictionaries)
            found = load_dictionaries(sources, options.dictionary_sites, options.centred)
            described = tuple(map(_described, found))
            options = attrs.evolve(options, dictionaries=sources, described=described)
        super().__init__(shape, level, options)
        self.described = described = options.described
        self.hooks = [Hook(each.site, each.kind) for each in described]
        """Where each dictionary's error is."""
        self._check()
        self.is_plain = torch.ones(len(self.nodes), dtype=torch.bool)
        """[node] True for those that no dictionary stands for."""
        for hook in self.hooks:
            self.is_plain &= (self.nodes.site != hook.site) | (hook.kind == "stream")
        self.firsts = list(
            accumulate([int(self.is_plain.sum()), *(d.width + 1 for d in described)])
        )
        """The index of each dictionary's first feature, and then the size."""
        self.tells_nodes_apart = bool(((self._shares > 0).sum(0) <= 1).all())

    def _check(self) -> None:
        taken: dict[tuple[int, bool], str] = {}
        for each in self.described:
            if not 0 <= each.site < len(self.nodes.per_site):
                raise InputError(
                    f"'{each.name}' does not fit the model: it has only {self.shape.layers} layers"
                )
            if (
                place := (each.site, each.kind == "stream")
            ) in taken or each.name in taken.values():
                other = taken.get(place, each.name)
                raise InputError(f"'{other}' and '{each.name}' are at the same site; give only one")
            taken[place] = each.name
        if not 0 <= sum(each.width for each in self.described) <= MOST_FEATURES:
            raise InputError(f"The dictionaries have over {MOST_FEATURES:,} features in all")

    def dictionaries(self) -> tuple[Dictionary, ...]:
        """Read the dictionaries, which must still be the ones described."""
        own = self.options
        found = load_dictionaries(own.dictionaries, own.dictionary_sites, own.centred)
        if tuple(map(_described, found)) != self.described:
            raise InputError(
                f"The dictionaries at {', '.join(map(str, own.dictionaries))} have changed since "
                "this circuit was found, so its features would be others"
            )
        return found

    @property
    def size(self) -> int:
        """How many components there are."""
        return self.firsts[-1]

    def _for_each(self, of_plain: Tensor, of_dictionaries: list[Any]) -> Tensor:
        """Join the plain nodes' values with one value for all of each dictionary's components."""
        counts = torch.tensor(self.firsts).diff()
        return torch.cat([of_plain, of_plain.new_tensor(of_dictionaries).repeat_interleave(counts)])

    @cached_property
    def node_of(self) -> Tensor:
        """[component] For a dictionary's, the first node at its site."""
        firsts = [int((self.nodes.site < hook.site).sum()) for hook in self.hooks]
        return self._for_each(self.is_plain.nonzero()[:, 0], firsts).clamp(max=len(self.nodes) - 1)

    @cached_property
    def _shares(self) -> Tensor:
        """[node, dictionary] Each one's equal part in the nodes that it stands for."""
        members = [(self.nodes.site == h.site) & (h.kind != "stream") for h in self.hooks]
        return torch.stack([own / own.sum().clamp(min=1) for own in members], 1)

    def per_node(self, values: Tensor) -> Tensor:
        """Sum [component] values into [node] ones. The stream's features are in no node."""
        plain, *parts = values.tensor_split(self.firsts[:-1])
        shared = self._shares.to(values.dtype) @ torch.stack([part.sum() for part in parts])
        return shared.masked_scatter(self.is_plain, plain)

    def from_nodes(self, values: Tensor) -> Tensor:
        """Give each component the mean of its nodes' values."""
        return self._for_each(values[self.is_plain], (values.float() @ self._shares).tolist())

    @cached_property
    def is_error(self) -> Tensor:
        """[component] True for the errors."""
        return torch.zeros(self.size, dtype=torch.bool).index_fill(
            0, torch.tensor(self.firsts[1:]) - 1, True
        )

    def kinds(self, scope: Scope) -> list[Tensor]:
        """Heads and MLPs are kinds, and so are features and errors."""
        is_plain = torch.arange(self.size) < self.firsts[0]
        inside = torch.stack(super().kinds(scope)).any(0) | (~is_plain & (scope == "both"))
        plain = [kind & is_plain for kind in super().kinds(scope)]
        return [*plain, inside & ~is_plain & ~self.is_error, inside & self.is_error]

    def owners(self, indices: Tensor) -> list[int]:
        """Return each component's dictionary, or -1 for a node."""
        return (torch.bucketize(indices, torch.tensor(self.firsts), right=True) - 1).tolist()

    def names_at(self, indices: Tensor) -> list[str]:
        """Name them like `blocks.8.hook_resid_pre:123` and `blocks.8.hook_resid_pre:error`."""
        names, plain = [], self.is_plain.nonzero()[:, 0].tolist()
        for index, owner in zip(indices.tolist(), self.owners(indices), strict=True):
            if owner < 0:
                names.append(self.nodes.names[plain[index]])
                continue
            own, feature = self.described[owner], index - self.firsts[owner]
            names.append(f"{own.name}:{'error' if feature == own.width else feature}")
        return names

    def depths_at(self, indices: Tensor) -> list[float]:
        """Return each one's site. The stream after a site comes half a step later."""
        sites = self.nodes.site[self.node_of[indices]].tolist()
        late = [hook.site + 0.5 * (hook.kind == "stream") for hook in self.hooks]
        return [late[o] if o >= 0 else s for o, s in zip(self.owners(indices), sites, strict=True)]

    def _of_nodes_named(self, name: str) -> Tensor:
        pattern = pattern_of(name)
        nodes = torch.tensor([bool(pattern.fullmatch(node.lower())) for node in self.nodes.names])
        for own, members in zip(self.described, self._shares.T > 0, strict=True):
            if nodes[members].any() and not nodes[members].all():
                raise InputError(
                    f"'{name}' is only part of what '{own.name}' stands for. Name its features, "
                    f"or all of them as '{own.name}:*'"
                )
        return self.from_nodes(nodes.float()).nonzero()[:, 0]

    def named(self, name: str) -> Tensor:
        """Return the indices that a typed name stands for, such as `*:error` or `h.3.mlp:*`."""
        site, colon, feature = name.lower().rpartition(":")
        if not colon:
            site, feature = feature, "*"
        found = [torch.zeros(0, dtype=torch.long) if colon else self._of_nodes_named(name)]
        for first, own in zip(self.firsts, self.described, strict=False):
            if re.fullmatch(".*".join(map(re.escape, site.split("*"))), own.name.lower()):
                every = torch.arange(first, first + own.width + 1)
                if feature.isdecimal():
                    found.append(every[:-1][min(int(feature), own.width) :][:1])
                else:
                    found.append({"*": every, "error": every[-1:]}.get(feature, every[:0]))
        return torch.cat(found).unique()
