"""`circuitkit.attribution_graph`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from circuitkit import Example, Experiment, InputError, Model, Monitor, Readout, Runs, write_files
from circuitkit.config.conversion import to_plain
from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ModelConfig
from circuitkit.engine.checks import check_experiment, check_level, refusing
from circuitkit.models.kernels.products import default_torch_modes
from circuitkit.storage.files import shareable
from circuitkit.workflow.loading import load_model, name_and_stock
from circuitkit.workflow.one_prompt import prompt_example
from circuitkit.workflow.plans.flat import MODEL_KEYS
from circuitkit.workflow.rendering import framed
from circuitkit_algos.dictionaries.dictionary import Dictionary
from circuitkit_algos.dictionaries.fit import check_places, check_variance, clean_activation, errors
from circuitkit_algos.dictionaries.loading import load_dictionaries, on_device
from circuitkit_algos.options import PromptGraphOptions
from circuitkit_algos.prompt_graph import page
from circuitkit_algos.prompt_graph.edges import Edges, strongest_nodes
from circuitkit_algos.prompt_graph.features import Features
from circuitkit_algos.prompt_graph.frozen import FrozenRun
from circuitkit_algos.prompt_graph.influence import Matrix
from circuitkit_algos.prompt_graph.interventions import Interventions
from circuitkit_algos.prompt_graph.neurons import Neurons
from circuitkit_algos.prompt_graph.result import PrunedGraph
from circuitkit_algos.prompt_graph.units import Units
from circuitkit_algos.prompt_graph.viewer import viewer_json

MOST_TOKENS = 2048
MOST_LOGITS, LOGIT_PROBABILITY = 10, 0.95
MOST_NODES = {"neuron": 2000, "feature": 7500}
NODE_TOKENS, FEWEST_NODES = 200_000, 200
"""The work goes by nodes times tokens, so a long prompt gets fewer by default."""
MATRIX_FLOATS = 2**28
PROSE = (
    "When the river froze in March, the town's two bakers shared one oven, and nobody went hungry."
)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class PromptGraph(PrunedGraph):
    """What `attribution_graph` returns. It keeps the model, for `intervene`."""

    check: dict[str, Any] | None
    """What ablating the strongest nodes did, `each` alone and together, and as many at random."""
    asked: list[dict[str, Any]] = attrs.Factory(list)
    """Outcomes of `intervene` that its files are to show."""

    def _outcome(self, outcome: dict[str, Any]) -> str:
        return (
            f"predicted {outcome['predicted']:+.2f}, real {outcome['real']:+.2f}; its probability "
            f"is then {outcome['probability']:.1%}, and {outcome['top_token']!r} is on top"
        )

    @property
    def lines(self) -> dict[str, str]:
        """Labelled results for people."""
        first, units = self.logits[0], sum(node.kind == "unit" for node in self.nodes.values())
        lines = {
            "Next tokens explained": ", ".join(
                f"{each.label!r} {each.influence:.1%}" for each in self.logits
            ),
            "Size": f"{units:,} {self.noun}s and {len(self.edges):,} edges, pruned from "
            f"{len(self.matrix.nodes):,} of the {self.active:,} that are active",
            "Replacement score": f"{self.scores['replacement']:.3f} of the influence starts at the "
            "tokens, not at errors (1 is best)",
            "Completeness": f"{self.scores['completeness']:.3f} of what nodes read is not from "
            "errors (1 is best)",
        }
        if check := self.check:
            change = f"the logit of {first.label!r} changes by: "
            for key in ("strongest", "random"):
                label = f"Without {len(check[key]['nodes'])} {key} {self.noun}s"
                lines[label] = change * (key == "strongest") + self._outcome(check[key])
            if check["correlation"] is not None:
                lines["Each of the strongest alone"] = (
                    f"predicted and real changes correlate at {check['correlation']:.2f}"
                )
        for each in self.asked:
            lines[f"{', '.join(each['nodes'])} × {each['factor']:g}"] = self._outcome(each)
        return lines

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the viewer's .json file, or the .html page."""
        if (path := Path(path)).suffix == ".html":
            text = page.render(self, self.lines, self.check)
        elif path.suffix == ".json":
            own = {
                "units": f"{self.noun}s",
                **self.scores,
                "check": self.check,
                "asked": self.asked,
            }
            text = json.dumps(viewer_json(self, to_plain(own)), ensure_ascii=False, allow_nan=False)
        else:
            raise InputError(f"Cannot write {path}: its name must end in .json or .html")
        write_files({path: text.encode()})

    def __repr__(self) -> str:
        return "\n".join(f"{label}: {text}" for label, text in self.lines.items())

    def _repr_html_(self) -> str:
        return framed(page.render(self, self.lines, self.check))


def _logit_tokens(runs: Runs, target: str | None) -> tuple[Tensor, Tensor]:
    """The next tokens to explain, and their probabilities."""
    model = runs.model
    chances = model.unembedding(runs.clean.hidden)[0, 0].softmax(-1)
    if target is None:
        likeliest, tokens = chances.topk(min(MOST_LOGITS, len(chances)))
        tokens = tokens[: 1 + int((likeliest.cumsum(0) < LOGIT_PROBABILITY).sum())]
    else:
        encoded = model.tokenizer.encode(target, add_special_tokens=False)
        if len(encoded) != 1:
            parts = [model.tokenizer.decode([token]) for token in encoded]
            raise InputError(f"The target must be one token, and {target!r} is {parts}")
        tokens = torch.tensor(encoded, device=chances.device)
    return tokens, chances[tokens]


def _one_run(model: Model, example: Example) -> Experiment:
    return Experiment(model, [example], Readout.right, "node", "zero", everywhere=True)


def _check_on_prose(
    model: Model, transcoders: list[Dictionary], options: PromptGraphOptions, monitor: Monitor
) -> None:
    """A short or repetitive prompt has too little variance to judge them by."""
    prose = prompt_example(model, {"chat_template_mode": "off"}, PROSE)
    runs = _one_run(model, prose).batch([0])
    amounts = [each.amounts(clean_activation(runs, each.reads)) for each in transcoders]
    left, least = errors(runs, transcoders, amounts), options.least_variance_explained
    check_variance(runs, transcoders, left, least, monitor, "a sentence of prose")


def _units(
    runs: Runs, dictionaries: Sequence[Dictionary], options: PromptGraphOptions, monitor: Monitor
) -> Units:
    model = runs.model
    if dictionaries:
        check_places(model, dictionaries)
    with refusing(model.name, " for a prompt's graph", "the engine fails on it"):
        run = FrozenRun(runs)
        if not dictionaries:
            return Neurons(run)
    units = Features(run, on_device(tuple(dictionaries), model.device))
    _check_on_prose(model, list(units.dictionaries.values()), options, monitor)
    return units


def _matrix(
    units: Units, tokens: Tensor, chances: Tensor, cap: int | None, monitor: Monitor
) -> tuple[Matrix, int]:
    run, length = units.run, len(units.run.tokens)
    cap = cap or min(MOST_NODES[units.noun], max(FEWEST_NODES, NODE_TOKENS // length))
    # Features are few enough to be candidates one and all, unless the prompt is long.
    room = MATRIX_FLOATS // cap - (run.model.shape.layers + 1) * length
    if room < cap:
        raise InputError(f"{cap:,} nodes on {length:,} tokens are too many; lower max_nodes")
    logits, count = run.logit_gradients(tokens), room if units.is_sparse else cap
    nodes, active = strongest_nodes(units, logits, chances, count)

    def progress(fraction: float) -> None:
        monitor.progress("Finding edges", fraction)

    return Matrix.grown(Edges(units, nodes), logits, chances, cap, progress), active


@default_torch_modes()
@torch.no_grad()
def attribution_graph(
    model: Any,
    prompt: str,
    transcoders: Any = (),
    *,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> PromptGraph:
    """Find what leads from one prompt's tokens to its likeliest next ones.

    Args:
        model: a hub id, a folder, or a loaded transformers model.
        transcoders: a folder, file or hub id, or a list of them. Without any, nodes are neurons.
        settings: `target`, `max_nodes`, `node_threshold`, `edge_threshold`, `check`, `seed`,
            `least_variance_explained`, `centred`, `chat_template_mode`, `reply_prefix`, and the
            keys of a config's `model` section. The precision is always float32.
    """
    (name, stock), monitor = name_and_stock(model), monitor or Monitor()
    of_model = {key: settings.pop(key, None) for key in MODEL_KEYS}
    of_model["precision"] = "float32"  # an edge is far smaller than rounding in any other
    config = from_keywords(ModelConfig, name=name, **of_model)
    is_one = isinstance(transcoders, str | os.PathLike)
    sources: list[Any] = [transcoders] if is_one else list(transcoders or ())
    options = from_keywords(PromptGraphOptions, **settings)
    if options.reply_prefix and options.chat_template_mode == "off":
        raise InputError("A reply_prefix needs chat_template_mode: on")
    dictionaries = load_dictionaries(sources, centred=options.centred) if sources else ()
    engine = load_model(config, monitor, stock, tokenizer, frugal=True)
    posing = {
        "chat_template_mode": options.chat_template_mode,
        "reply_prefix": options.reply_prefix,
    }
    example = prompt_example(engine, posing, prompt)
    if example.length > MOST_TOKENS:
        raise InputError(f"A graph takes {MOST_TOKENS:,} tokens, and this has {example.length:,}")
    experiment = _one_run(engine, example)
    check_experiment(experiment)
    check_level(engine, "edge")
    runs = experiment.batch([0])
    tokens, chances = _logit_tokens(runs, options.target)
    units = _units(runs, dictionaries, options, monitor)
    matrix, active = _matrix(units, tokens, chances, options.max_nodes, monitor)
    units.run.attention.clear()  # the patterns are most of the memory
    interventions = Interventions(units, matrix, int(tokens[0]))
    graph = PromptGraph(
        model=shareable(engine.name),
        prompt=prompt,
        tokens=[engine.tokenizer.decode([token]) for token in example.clean],
        transcoders=shareable(list(map(str, sources))),
        active=active,
        matrix=matrix,
        node_threshold=options.node_threshold,
        edge_threshold=options.edge_threshold,
        logit_tokens=tokens.tolist(),
        interventions=interventions,
        check=None,
    )
    return attrs.evolve(
        graph, check=interventions.check(graph.unit_names, options.check, options.seed)
    )
