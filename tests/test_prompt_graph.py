"""The graph of one prompt, against the stock model run with attention, norms and MLPs frozen."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface

from circuitkit import InputError, attribution_graph
from circuitkit_algos.prompt_graph import edges
from circuitkit_algos.prompt_graph.frozen import FrozenRun
from circuitkit_algos.prompt_graph.influence import Matrix
from circuitkit_algos.prompt_graph.neurons import Neurons

import tiny
import tiny_dictionaries as files
from helpers import assert_close, cli
from naive import Naive

PROMPT = "The capital of France is"
TOKENS = (0, *tiny.tokenizer().encode(PROMPT))


def graph_of(family, transcoders=(), **settings):
    stock, settings = tiny.engine(family).stock, {"least_variance_explained": -1e9} | settings
    return attribution_graph(stock, PROMPT, transcoders, tokenizer=tiny.tokenizer(), **settings)


class Frozen(Naive):
    """Adds vectors to MLPs' outputs, and shows how far each MLP's input and the logits move."""

    def __init__(self, model, skips=None):
        super().__init__(model)
        self.skips, self.held = skips, {}
        self.patterns = self.model(torch.tensor([TOKENS]), output_attentions=True).attentions
        AttentionInterface.register("frozen", self.attend)
        self.model.config._attn_implementation = "frozen"
        self.model.config.final_logit_softcapping = None
        self.base = self.inputs({})

    def attend(self, module, query, key, value, *_, **__):
        return (self.patterns[module.layer_idx].double() @ value).transpose(1, 2), None

    def frozen_norm(self, module, args, output):
        is_centred = isinstance(module, torch.nn.LayerNorm)
        centred = args[0] - args[0].mean(-1, keepdim=True) * is_centred
        scale = (centred.square().mean(-1, keepdim=True) + 1e-6 + 9e-6 * is_centred).rsqrt()
        gain = module.weight + self.model.config.model_type.startswith("gemma")
        first, scale = self.held.setdefault(module, (centred, scale))
        return self.held.setdefault((module, "out"), output) + (centred - first) * scale * gain

    def inputs(self, added):
        read = {}

        def mlp(layer, output):
            change = added.get(layer, 0)
            if self.skips and self.held.get(layer) is not None:
                change = change + (read[layer] - self.base[layer]) @ self.skips[layer].T
            return self.held.setdefault(layer, output) + change

        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if "Norm" in type(module).__name__ and len(module.weight) == self.shape.d_model:
                    stack.enter_context(module.register_forward_hook(self.frozen_norm))
            for n, block in enumerate(self.blocks):
                norm, end = self.part(block, "mlp_norm"), self.part(block, "mlp_post_norm")
                hooks = [
                    (norm, lambda _, __, out, n=n: read.update({n: out[0]})),
                    (end or self.part(block, "mlp"), lambda _, __, out, n=n: mlp(n, out)),
                ]
                for module, hook in hooks:
                    stack.enter_context(module.register_forward_hook(hook))
            logits = self.model(torch.tensor([TOKENS]), use_cache=False).logits[0, -1]
        return read | {"logits": logits - logits.mean()}

    def moved(self, position, vectors):
        at = torch.eye(len(TOKENS), dtype=torch.double)[position, :, None]
        after = self.inputs({layer: at * vector for layer, vector in vectors.items()})
        return {key: after[key] - self.base[key] for key in after}


def listed(nodes):
    columns = nodes.layers, nodes.positions, nodes.indices, nodes.activations
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("family", "cross_layer", "skip"),
    [
        ("llama", False, True),
        ("gemma2", True, False),
        ("gpt2", False, False),
        ("gpt_neox", True, False),
    ],
)
def test_doubling_a_feature_moves_every_input_by_its_column(family, cross_layer, skip, tmp_path):
    model = tiny.engine(family)
    width = model.shape.d_model
    graph = graph_of(family, files.tracer(tmp_path / "t", cross_layer, skip, width=width))
    own = [files.weights(layer, width, width) for layer in range(3)]
    frozen, nodes = (
        Frozen(model, skip and [w["W_skip"].double() for w in own]),
        listed(graph.matrix.nodes),
    )
    assert len(nodes) == graph.active > 40
    columns, wanted = range(0, len(nodes), 9), []
    for column in columns:
        layer, position, index, activation = nodes[column]
        rows = {layer: own[layer]["W_dec"][index]}
        if cross_layer:
            later = range(layer, 3)
            rows = {n: files.weights(9 * layer + n, width, width)["W_dec"][index] for n in later}
        moved = frozen.moved(position, {n: activation * row for n, row in rows.items()})
        inputs = [moved[n][p] @ own[n]["W_enc"][:, i].double() for n, p, i, _ in nodes]
        wanted.append(torch.cat([torch.stack(inputs), moved["logits"][graph.logit_tokens]]))
    assert_close(graph.matrix.values[:, : len(nodes)][:, columns].T, torch.stack(wanted), 1e-3)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gemma3_text"])
def test_with_no_biases_a_neurons_edges_sum_to_its_activation(family):
    stock = tiny.stock(family, **{"final_logit_softcapping": None} if "gemma" in family else {})
    for name, weight in stock.named_parameters():
        weight.data *= not name.endswith("bias")
    graph = attribution_graph(stock, PROMPT, tokenizer=tiny.tokenizer(), max_nodes=90)
    # The first token's MLP outputs have no node, so they are given one here.
    run = FrozenRun(graph.interventions.units.run.runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edges, "FIRST_POSITION", 0)
        own = edges.Edges(Neurons(run), graph.matrix.nodes)
    logits = run.logit_gradients(torch.tensor(graph.logit_tokens))
    matrix = Matrix.grown(own, logits, graph.matrix.weights, 60, lambda _: None)
    real = stock(torch.tensor([TOKENS])).logits[0, -1]
    wanted = torch.cat([matrix.nodes.activations, (real - real.mean())[graph.logit_tokens]])
    assert len(matrix.nodes) == 60
    assert_close(matrix.values.sum(1), wanted, 1e-3)


def test_a_neurons_column_is_its_frozen_effect_under_the_half_rule():
    model, graph = tiny.engine("llama"), graph_of("llama")
    frozen, nodes = Frozen(model), listed(graph.matrix.nodes)
    columns, wanted = [3, 250, 400, -1], []
    for column in columns:
        layer, position, index, activation = nodes[column]
        written = activation * frozen.blocks[layer].mlp.down_proj.weight[:, index]
        moved, inputs = frozen.moved(position, {layer: written}), []
        for n, p, i, own in nodes:
            parts = (frozen.blocks[n].mlp.gate_proj, frozen.blocks[n].mlp.up_proj)
            shares = (part.weight[i] @ moved[n][p] / part(frozen.base[n][p])[i] for part in parts)
            inputs.append(own * sum(shares) / 2)
        wanted.append(torch.cat([torch.stack(inputs), moved["logits"][graph.logit_tokens]]))
    assert_close(graph.matrix.values[:, : len(nodes)][:, columns].T, torch.stack(wanted), 2e-3)


def test_influence_and_scores_follow_their_definitions(tmp_path):
    graph = graph_of("llama", files.tracer(tmp_path / "t"))
    matrix, count, logits = graph.matrix, len(graph.matrix.nodes), len(graph.logit_tokens)
    size = matrix.values.shape[1] + logits
    square, weights = torch.zeros(size, size), torch.zeros(size)
    square[[*range(count), *range(size - logits, size)], :-logits] = matrix.values.abs()
    square /= square.sum(1, keepdim=True).clamp_min(1e-10)
    weights[-logits:] = matrix.weights
    influence = sum(weights @ square.matrix_power(steps) for steps in range(1, 6))
    assert_close(matrix.influence, influence[:-logits])
    tokens, errors = influence[:-logits][matrix.tokens].sum(), influence[matrix.errors].sum()
    explained = (influence + weights) @ (1 - square[:, matrix.errors].sum(1))
    wanted = [tokens / (tokens + errors), explained / (influence + weights).sum()]
    assert_close(list(graph.scores.values()), torch.stack(wanted))
    sources, targets = ({edge[end] for edge in graph.edges} for end in (0, 1))
    units = {name for name, node in graph.nodes.items() if node.kind == "unit"}
    assert units and units <= sources & targets and len(units) < count


def test_under_a_cap_the_rest_joins_the_errors(tmp_path):
    folder = files.tracer(tmp_path / "t")
    whole, capped = graph_of("llama", folder), graph_of("llama", folder, max_nodes=24)
    assert len(capped.unit_names) == 24
    assert capped.scores["replacement"] < whole.scores["replacement"]
    assert (
        whole.unit_names[int(whole.matrix.influence[: whole.active].argmax())] in capped.unit_names
    )
    assert_close(*(graph.matrix.values[-len(whole.logits) :].sum(1) for graph in (capped, whole)))


@pytest.mark.parametrize("transcodes", [False, True])
def test_an_intervention_is_made_in_the_real_model(tmp_path, transcodes):
    graph = graph_of("llama", files.tracer(tmp_path / "t") if transcodes else ())
    naive, name = Naive(tiny.engine("llama")), graph.check["strongest"]["nodes"][0]
    layer, position, index, activation = listed(graph.matrix.nodes)[graph.unit_names.index(name)]

    def edit(site, value):
        value = value.clone()
        if site == 2 + 2 * layer and transcodes:
            value[position] += 2 * activation * files.weights(layer)["W_dec"][index]
        elif site == 2 + 2 * layer:
            value[position, index] *= 3
        return value

    before, after = (naive.run(TOKENS, each, not transcodes)[0] for each in (None, edit))
    change, found = (after - before) - (after - before).mean(), graph.intervene(name, 3)
    assert found["real"] == pytest.approx(float(change[graph.logit_tokens[0]]), abs=1e-4)
    assert found["predicted"] == pytest.approx(-2 * graph.check["each"][name]["predicted"], 1e-3)
    assert graph.check["each"][name]["predicted"] == pytest.approx(-graph.nodes[name].effect, 1e-3)
    assert graph.check["strongest"]["real"] < min(0, graph.check["random"]["real"])


def test_the_command_writes_the_viewers_json_and_a_page(tiny_folder, browser):
    prompt = "</script><img src=x>" + PROMPT
    flags = "graph", "-m", tiny_folder, "--prompt", prompt, "-o", "g.json"
    output = cli(*flags, "-o", "g.html", "--scale", "G1=2").stdout
    assert "Replacement score" in output and "× 2" in output
    found = json.loads(Path("g.json").read_text())
    ids = [node["node_id"] for node in found["nodes"]]
    assert len(set(ids)) == len(ids) and "".join(found["metadata"]["prompt_tokens"][1:]) == prompt
    assert {link[end] for link in found["links"] for end in ("source", "target")} <= set(ids)
    assert {member for _, *own in found["qParams"]["supernodes"] for member in own} <= set(ids)
    shares = [node["influence"] for node in found["nodes"] if node["feature_type"] != "logit"]
    assert shares == sorted(shares) and shares[-1] <= 1 + 1e-6
    browser.get(Path("g.html").resolve().as_uri())
    browser.find_element("css selector", '.box[data-name^="L1/"]').click()
    assert "Is read by" in browser.find_element("css selector", ".inspector").text
    assert (
        browser.find_elements("css selector", ".arrow.faded") and browser.get_log("browser") == []
    )
    assert not browser.find_elements("tag name", "img")
    assert "none of this graph's neurons" in cli(*flags, "--ablate", "L9/9@9", status=2).stderr


def test_what_cannot_be_graphed_is_refused(tmp_path):
    with pytest.raises(InputError, match="one transcoder for each MLP"):
        graph_of("llama", files.tracer(tmp_path / "short", layers=2))
    with pytest.raises(InputError, match="is an autoencoder"):
        graph_of("llama", files.sparsify(tmp_path / "layers.0.mlp"))
    with pytest.raises(InputError, match="probably for another model"):
        graph_of("llama", files.tracer(tmp_path / "random"), least_variance_explained=0.2)
    with pytest.raises(InputError, match="must be one token"):
        graph_of("llama", target=" Paris is")
    with pytest.raises(InputError, match="other means than attention"):
        graph_of("mamba")
