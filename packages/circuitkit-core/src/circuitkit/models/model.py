"""A loaded model, ready to run many prompts at once."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal

import attrs
import nnsight
import torch
from torch import Tensor

from circuitkit.errors import InputError
from circuitkit.graph.graph import Graph
from circuitkit.graph.nodes import INPUT_SITE, heads_site
from circuitkit.models import identity
from circuitkit.models.anatomy.layout import Layout
from circuitkit.models.arrangement import Arrangement, seat_attention, thin_out
from circuitkit.models.kernels.attention import IMPLEMENTATION, AttentionPlan, CurrentPass
from circuitkit.models.kernels.experts import Experts
from circuitkit.models.kernels.memory import MemoryPressure, free_bytes
from circuitkit.models.kernels.products import Needed, Projection, Weight, narrows
from circuitkit.models.kernels.recomputing import MlpForward
from circuitkit.models.overrides import Overrides, changes, changes_rules, overriding
from circuitkit.models.own_forward import configs_of, whole_attention
from circuitkit.models.parts.block import Block
from circuitkit.models.parts.entrance import Entrance
from circuitkit.models.parts.norm import Norm
from circuitkit.models.parts.sites import Site
from circuitkit.models.parts.sublayer import Modules
from circuitkit.models.parts.unembedding import Unembedding
from circuitkit.models.twin import Copies, attachments, is_norm, is_spread, make_twin, place_of
from circuitkit.models.walk import Route, Values, Walk
from circuitkit.plugins.offers import Family

MAX_PROMPT_TOKENS = 8192
PACKED_BYTES = 2**30
"""The largest weights that are held twice over, for speed."""
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

Ability = Literal["skipping", "stream", "attention", "rules"]
"""What some models cannot do.

- `skipping`: leave out a sublayer whose output is known.
- `stream`: have a stream that is the sum of the nodes' outputs, and all that joins the blocks.
- `attention`: run on the engine's attention function, which shows its scores and patterns.
- `rules`: take other rules for norms, activations and gates.
"""


class Model:
    """A stock causal language model and its tokenizer. The stock model is only ever read."""

    def __init__(
        self,
        name: str,
        stock: Any,
        tokenizer: Any,
        family: Family,
        device: torch.device,
        layout: Layout,
        like: "Model | None" = None,
    ) -> None:
        self.name, self.stock, self.tokenizer = name, stock, tokenizer
        self.family, self.device, self.layout, self.shape = family, device, layout, layout.shape
        self.given = stock
        """The model as it came, before any adapter was merged or weight dequantized."""
        self.weight_copies: Copies = Copies(device, like.weight_copies if like else None)
        self.twin = make_twin(stock, self.weight_copies, layout.linears)
        self._mlps = self._make_mlps_recomputable()
        # It warns of a submodule named `output`, as BERT's blocks have, and then copes with it.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.envoy = nnsight.NNsight(self.twin)
        self._current = CurrentPass()
        envoys = {id(envoy._module): envoy for envoy in self.envoy.modules()}
        self.modules = modules = Modules(
            lambda path: envoys[id(self.twin.get_submodule(path))],
            self._current,
            self.shape.d_model,
            device,
            layout.in_place,
        )
        self.blocks = [Block(index, block, modules) for index, block in enumerate(layout.blocks)]
        final_norm = modules.tap(layout.final_norm, "input") if layout.final_norm else None
        self._entrance = Entrance(self.twin, layout, modules)
        self.route = Route(
            self._entrance.site, self.blocks, final_norm, modules.tap(layout.head, "input")
        )
        self.unembedding = Unembedding(
            modules[layout.head], layout.vocabulary, layout.logit_scale, layout.logit_cap
        )
        for block in self.blocks:
            seat_attention(block, self._current)
        self._projections = self._large_products()
        self._inner = [] if attachments(stock) else self._inner_products()
        self._own_attention = [(c, whole_attention(c)) for c in configs_of(self.twin)]
        self._thinning = contextlib.ExitStack()
        self._fuse_norms()
        self.arrange("packed")

        self.lacks: dict[Ability, str] = {}
        """Why it does not have each ability that it lacks. The checks at load fill this in."""
        self.memory_pressure = MemoryPressure()
        self.precision = self.asked_precision = torch.float32
        self.checked_length = 0
        """The longest prompt on which the engine has matched the model's own forward pass."""
        self.checked_levels: list[Graph] = []
        """The component spaces whose own checks have passed on this model."""

    def _make_mlps_recomputable(self) -> list[MlpForward]:
        """Not the last block's: what its projections compute changes from pass to pass."""
        forwards = []
        for part in filter(None, (block.feed_forward for block in self.layout.blocks[:-1])):
            if part.whole and part.out and part.activation and not part.whole.returns:
                mlp, out = map(self.twin.get_submodule, (part.whole.path, part.out))
                if part.ends_at_out and out in mlp.children():
                    mlp.forward = MlpForward(mlp, out)
                    forwards.append(mlp.forward)
        return forwards

    def _inner_products(self) -> list[Projection]:
        """Those that only an activation with no weights, and an output projection, follow."""
        mlps = (block.feed_forward for block in self.blocks[:-1] if block.feed_forward)
        return [
            projection
            for mlp in mlps
            if mlp.out and mlp.layout.activation and mlp.layout.ends_at_out
            if not self.modules[mlp.layout.activation].state_dict()
            for projection in mlp.projections
        ]

    def _large_products(self) -> list[Projection]:
        """Those that run at the chosen precision. Rounding a router's would change its choice."""
        experts = [module for module in self.twin.modules() if isinstance(module, Experts)]
        counts = {module.num_experts for module in experts}
        called = (self.modules[path] for path in self.layout.linears - {self.layout.head})
        return [
            *(projection for projection in called if len(projection.source) not in counts),
            *(projection for module in experts for projection in (*module.up, *module.down)),
        ]

    # What it is.

    @property
    def config(self) -> Any:
        """The config of the stock model or, in a multimodal one, of its text tower."""
        return self.stock.config.get_text_config(decoder=True)

    def state(self) -> tuple[Any, ...]:
        """Return a value that changes when the given model's weights, config or hooks do."""
        return identity.state(self.given)

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the model's function besides its weights: its config, and any hooks."""
        return identity.settings(self.stock)

    @property
    def module_types(self) -> list[str]:
        """A list that changes when one of the stock model's modules is replaced by another kind."""
        return identity.module_types(self.stock)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every weight's leading bits, so the same in float32 and bfloat16."""
        return identity.fingerprint(self.stock)

    def has_fingerprint(self, stored: str) -> bool:
        """Say whether a circuit's stored fingerprint is of these weights."""
        return identity.has_fingerprint(self.stock, self.fingerprint, stored)

    @cached_property
    def context(self) -> int:
        """The most tokens that a prompt may have."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        # Past this length LongRoPE rescales a whole pass, so a row would depend on its batch.
        if rope.get("rope_type") == "longrope":
            return min(rope["original_max_position_embeddings"], MAX_PROMPT_TOKENS)
        limits = filter(None, (getattr(self.config, key, None) for key in CONTEXT_KEYS))
        return min((*limits, MAX_PROMPT_TOKENS))

    @property
    def embedding(self) -> Tensor:
        """[token, width] The token embeddings."""
        return self.modules[self.layout.embedding].weight

    def weights_by_node(self) -> Iterator[Tensor]:
        """Yield for each node after `input` the [width, d_model] weights that write it."""
        for sublayer in (part for block in self.blocks for part in block.sublayers):
            yield from sublayer.weights_by_node()

    def can(self, ability: Ability) -> bool:
        """Say whether the model has proved to have this ability."""
        return ability not in self.lacks

    def require(self, ability: Ability, purpose: str) -> None:
        """Refuse a model that lacks an ability, and say what needed it."""
        if ability in self.lacks:
            raise self.refusal(purpose, self.lacks[ability])

    def refusal(self, purpose: str, reason: str) -> InputError:
        """Return the error that says what the model cannot be used for, and why."""
        return InputError(f"{self.name} cannot be used for {purpose}: {reason}.")

    # Precision.

    def set_precision(
        self, precision: torch.dtype, frugal: bool = False, like: "Model | None" = None
    ) -> None:
        """Choose the dtype of the blocks' large products. The stream stays float32.

        Unless `frugal`, the weights are cast once and held, where they fit. A model that is `like`
        another takes that one's casts of the weights that they share, and casts its own only if
        they are small.
        """
        self.precision = precision
        size = precision.itemsize * sum(part.source.numel() for part in self._projections)
        self.cast_lazily(precision)  # which frees the earlier casts
        shared = {place_of(part.source): part.ready for part in like._projections} if like else {}
        frugal |= is_spread(self.stock) or (like is not None and size > PACKED_BYTES)
        casts = not frugal and size <= free_bytes(self.device) // 2
        pack = size <= min(PACKED_BYTES, free_bytes(self.device) // 4)
        for projection in self._projections:
            if (known := shared.get(place_of(projection.source))) and known.dtype == precision:
                projection.ready = known
            elif casts:
                projection.ready = Weight.cast(projection.source, precision, pack)

    def cast_lazily(self, precision: torch.dtype) -> None:
        """Set the products' dtype without holding a copy of the weights."""
        for projection in self._projections:
            projection.ready = Weight.lazy(projection.source, precision)
        self._narrow_the_rest(precision)

    def _narrow_the_rest(self, precision: torch.dtype) -> None:
        """On a GPU, attention and edges take the precision, and so does a head that came in it."""
        dtype = precision if narrows(precision, self.device) else torch.float32
        self._current.dtype, head = dtype, self.unembedding.projection
        own = self.stock.get_output_embeddings()
        is_native = dtype != torch.float32 and not is_spread(self.stock)
        if is_native and type(own) is torch.nn.Linear and own.weight.dtype == dtype:
            head.ready = Weight.lazy(self.weight_copies.of(own.weight, dtype), dtype)
        else:
            head.ready = Weight.lazy(head.source, torch.float32)

    @property
    def inner_dtype(self) -> torch.dtype:
        """What attention and the edges' products run in."""
        return self._current.dtype

    def reset(self) -> None:
        """Undo what an earlier job needed: a move to float32, or smaller passes."""
        self.memory_pressure = MemoryPressure()
        if self.precision != self.asked_precision:
            self.set_precision(self.asked_precision)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """Run in float32 for a moment, without holding a float32 copy of the weights."""
        earlier = [projection.ready for projection in self._projections]
        if self.precision != torch.float32:
            self.cast_lazily(torch.float32)
        try:
            yield
        finally:
            for projection, weight in zip(self._projections, earlier, strict=True):
                projection.ready = weight
            self._narrow_the_rest(earlier[0].dtype)

    # Passes.

    def arrange(self, arrangement: Arrangement, patterns: bool = False) -> None:
        """Set the twin up to take prompts in this way.

        With `patterns`, a model that is not packed runs the attention code that returns them.
        """
        self.arrangement = arrangement
        for config, own in self._own_attention:
            unpacked = "eager" if patterns else own
            config._attn_implementation_internal = (
                IMPLEMENTATION if arrangement == "packed" else unpacked
            )
        self._thinning.close()
        for block in self.blocks if arrangement == "padded" else ():
            for handle in thin_out(block, self._current):
                self._thinning.enter_context(handle)

    @contextlib.contextmanager
    def unpacked(self, patterns: bool = False) -> Iterator[Any]:
        """Give the twin as an ordinary transformers model, with its own attention."""
        self._set_modules(Walk(), needed=None, recompute=False)
        arrangement = self.arrangement
        self.arrange("plain", patterns)
        try:
            yield self.twin
        finally:
            self.arrange(arrangement)

    def _set_modules(
        self, walk: Walk, needed: Needed | None, recompute: bool, is_private: bool = False
    ) -> None:
        for mixer in filter(None, (block.mixer for block in self.blocks)):
            mixer.expect_kv_heads(mixer.heads if walk.ungroups_keys else mixer.kv_heads)
        for part in self.blocks[-1].positionwise:
            part.needed = needed
        for mlp in self._mlps:
            mlp.recompute = recompute
        for projection in self._inner:
            projection.is_inner = is_private and self.arrangement == "packed"

    def inputs(self, plan: AttentionPlan, copies: int = 1) -> dict[str, Any]:
        """Return the keywords for the model's forward, with the tokens repeated for each copy."""
        if plan.rows:
            tokens = plan.rows.tokens.repeat(copies, 1)
            return {"input_ids": tokens, "use_cache": False, **plan.keywords}
        tokens, positions = plan.packing.tokens.expand(copies, -1), plan.packing.positions[None]
        return {"input_ids": tokens, "position_ids": positions, "use_cache": False}

    def prepare(
        self,
        walk: Walk,
        plan: AttentionPlan,
        copies: int = 1,
        everywhere: bool = True,
        is_private: bool = False,
    ) -> Callable[[], None]:
        """Return what sets the twin up for one pass. It is called as that pass begins.

        In a pass that `is_private`, nothing but the walk looks inside an MLP.
        """
        needed = Needed(plan.packing.reads, len(plan.packing.tokens))
        is_whole = everywhere or self.arrangement == "plain"
        looked_up: list[Tensor] = []

        def begin() -> None:
            self._current.plan, self._current.copies = plan, copies
            self._set_modules(
                walk, None if is_whole else needed, plan.recompute and is_private, is_private
            )
            self._entrance.outputs[:] = looked_up

        if self.layout.lookups:
            begin()
            self._set_modules(Walk(), None, recompute=False)
            looked_up += self._entrance.look_up(self.inputs(plan, copies))
        return begin

    def run(
        self,
        walk: Walk,
        plan: AttentionPlan,
        copies: int = 1,
        everywhere: bool = False,
        overrides: Overrides | None = None,
    ) -> Tensor:
        """Make one pass with `walk` alongside, and return [copy, read, d_model] after the norm.

        Unless `everywhere`, the last layer's activations are right only at the tokens read.
        """
        with contextlib.ExitStack() as stack:
            if overrides and changes(overrides, "attention"):
                self.require("attention", "methods that read or change attention patterns")
                plan = attrs.evolve(plan, attend=overrides.attention)
            if overrides and changes_rules(overrides):
                self.require("rules", "methods with rules of their own for norms and activations")
                stack.enter_context(overriding(overrides, self.blocks, self.formula_norms()))
            # Overrides act inside an MLP, and are gone by the time of the backward pass.
            self.prepare(walk, plan, copies, everywhere, is_private=not overrides)()
            stack.callback(self._forget_pass)
            with self.envoy.trace(**self.inputs(plan, copies)):
                walk(self.route)
                self._skip_logits()
        return walk.output.index_select(1, plan.packing.reads)

    def _skip_logits(self) -> None:
        """Give the head an empty output. Stopping the trace would leave a reference cycle."""
        head = self.route.head.envoy
        head.skip(head.input.new_zeros(len(head.input), 0, len(self.unembedding.projection.source)))

    def _forget_pass(self) -> None:
        del self._current.plan
        self._entrance.outputs.clear()

    def _has_formula(self, path: str, width: int) -> bool:
        """Give a norm its formula, if that does what the module does."""
        if (norm := self.modules[path]).formula is None:
            formula, draws = Norm.of(norm, width, self.device), torch.Generator().manual_seed(0)
            probe = (torch.randn(formula.gain.shape, generator=draws) + 1).to(self.device)
            if torch.allclose(formula(probe), norm(probe), rtol=1e-3, atol=1e-3):
                norm.formula = formula
        return norm.formula is not None

    def _fuse_norms(self) -> None:
        """On a GPU the formula is one kernel, where a stock RMSNorm is six."""
        if self.device.type != "cuda" or attachments(self.stock):
            return
        usual = (block for block in self.blocks if block.mixer and block.mixer.qkv)
        for part in (part for block in usual for part in block.sublayers):
            norm = self.modules[path] if (path := part.layout.norm or "") else None
            if norm and is_norm(norm) and self._has_formula(path, self.shape.d_model):
                norm.stand_in = norm.formula

    def formula_norms(self) -> list[Any]:
        """Return the twin's norms, each with a formula that gives what the module does."""
        for path, width in self.layout.norms:
            if not self._has_formula(path, width):
                raise self.refusal("other backward rules", f"{path} is no LayerNorm or RMSNorm")
        return [self.modules[path] for path, _ in self.layout.norms]

    # The stream.

    def position_embedding(self, positions: Tensor) -> Tensor:
        """Return the part of `input` that belongs to no node, at each position."""
        if self.family.position_embedding:
            return self.twin.base_model.get_submodule(self.family.position_embedding)(positions)
        return self._entrance.without_tokens(positions)

    def sites(self, neurons: bool = False) -> list[Site]:
        """Return the sites that are not empty, in forward order."""
        return [self.route.entrance, *(s for block in self.blocks for s in block.sites(neurons))]

    def streams(self, values: Values, neurons: bool) -> list[Tensor]:
        """Return the [token, d_model] residual stream after each site, from the sites' values."""
        sites, streams = {site.number: site for site in self.sites(neurons)}, [values[INPUT_SITE]]
        for number in range(1, heads_site(self.shape.layers)):
            site = sites.get(number)
            streams.append(streams[-1] + site.written(values[number]) if site else streams[-1])
        return streams
