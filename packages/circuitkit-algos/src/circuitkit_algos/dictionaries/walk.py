"""A pass that shows every activation that a dictionary may read, and lets one be added to."""

from collections.abc import Collection

from torch import Tensor

from circuitkit import Block, Model
from circuitkit.graph.nodes import INPUT_SITE
from circuitkit.models.parts.sites import Site, Value
from circuitkit.models.parts.sublayer import Sublayer
from circuitkit.models.walk import SiteWalk
from circuitkit_algos.dictionaries.hooks import Hook, norm_for, outlet, site_before


class HookWalk(SiteWalk):
    """Subclass it. Activations are [copy, token, width], and are shown in forward order."""

    def __init__(self, model: Model, hooks: Collection[Hook]) -> None:
        super().__init__(neurons=False)
        self.model, self.hooks = model, hooks
        self.norms = {h: norm_for(model, h) for h in hooks if h.kind in ("normalized", "normed")}
        self.streams: dict[int, Tensor] = {}
        """After the latest sites. It is followed here, as a block does not show it midway."""

    def visit(self, site: int, value: Value) -> Value:
        """Return what to go on with in place of a site's value."""
        return value

    def addition(self, hook: Hook, live: Tensor) -> Tensor | None:
        """Be shown one of `hooks`, and return what to add to it. An MLP's input takes nothing."""
        raise NotImplementedError

    def _plus(self, hook: Hook, live: Tensor) -> Tensor:
        addition = self.addition(hook, live) if hook in self.hooks else None
        return live if addition is None else live + addition

    def enter(self, entrance: Site) -> None:
        """Visit `input`, which is also the first stream."""
        live = entrance.read()
        self.streams[INPUT_SITE] = self._plus(
            Hook(INPUT_SITE, "stream"), self.visit(INPUT_SITE, live)
        )
        entrance.write(self.streams[INPUT_SITE], live)

    def block(self, block: Block) -> None:
        """Visit each sublayer."""
        self.streams = dict.fromkeys(
            range(block.heads_site - 1, block.mlp_site), block.whole.read()
        )
        for part in block.sublayers:
            self._sublayer(part)

    def _sublayer(self, part: Sublayer) -> None:
        site, number = part.site, part.site.number
        for hook in (Hook(number, "normalized"), Hook(number, "normed")):
            if hook in self.norms:
                stream = self.streams[site_before(self.model, number)]
                self.addition(hook, self.norms[hook](stream))
        live = site.read()
        value = self._plus(Hook(number, "heads"), self.visit(number, live))
        site.write(value, live)
        tap = outlet(part)
        # Where several modules' outputs make up the sublayer's, the tap has only the last.
        whole = site.summed(value) if len(site.taps) > 1 and not site.post_norm else tap.read()
        before = self.streams[number - 1]
        output = self._plus(Hook(number, "output"), site.scaled(whole))
        self.streams[number] = after = self._plus(Hook(number, "stream"), before + output)
        if Hook(number, "output") in self.hooks or Hook(number, "stream") in self.hooks:
            tap.write(tap.read() - whole + (after - before) / site.scale)
