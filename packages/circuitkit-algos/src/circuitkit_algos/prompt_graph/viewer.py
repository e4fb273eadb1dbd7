"""A prompt's graph in the JSON format of circuit-tracer's viewer, which Neuronpedia takes too."""

import re
from typing import Any

import torch

from circuitkit_algos.prompt_graph.result import GraphNode, PrunedGraph

FEATURE_TYPES = {
    "unit": "cross layer transcoder",
    "error": "mlp reconstruction error",
    "token": "embedding",
    "logit": "logit",
}


def _ids(node: GraphNode) -> tuple[str, str, str, int]:
    """Its `node_id`, `jsNodeId`, `layer` and `feature`."""
    layer, index, position = node.layer, node.index, node.position
    if node.kind == "unit":
        paired = (layer + index) * (layer + index + 1) // 2 + index
        return f"{layer}_{index}_{position}", f"{layer}_{index}-0", str(layer), paired
    if node.kind == "error":  # the viewer's own id for an error can be that of a feature
        return f"{layer}_-1_{position}", f"{layer}_-1_{position}-0", str(layer), -1
    if node.kind == "token":
        return f"E_{index}_{position}", f"E_{index}-{position}", "E", position
    return f"{layer + 1}_{index}_{position}", f"L_{index}-{position}", str(layer + 1), index


def _node(node: GraphNode, cumulative: float) -> dict[str, Any]:
    node_id, js_id, layer, feature = _ids(node)
    is_logit = node.kind == "logit"
    label = f'Output "{node.label}" (p={node.influence:.3f})' if is_logit else node.label
    return {
        "node_id": node_id,
        "feature": feature,
        "layer": layer,
        "ctx_idx": node.position,
        "feature_type": FEATURE_TYPES[node.kind],
        "token_prob": node.influence if is_logit else 0.0,
        "is_target_logit": node.name == "logit 0",
        "jsNodeId": js_id,
        "clerp": label,
        "influence": None if is_logit else cumulative,
        "activation": node.activation,
    }


def viewer_json(graph: PrunedGraph, own: dict[str, Any]) -> dict[str, Any]:
    """Return the file's contents. What only we write goes under `metadata.circuitkit`."""
    ids = {name: _ids(node)[0] for name, node in graph.nodes.items()}
    influence = graph.matrix.influence.double().sort().values
    # The share of all the influence that a node and those above it hold.
    held = influence.flip(0).cumsum(0).flip(0) / influence.sum()
    values = influence.new_tensor([node.influence for node in graph.nodes.values()])
    cumulative = held[torch.searchsorted(influence, values).clamp(max=len(held) - 1)].tolist()
    groups = [
        [f"{name} {graph.nodes[members[0]].label}".strip(), *(ids[member] for member in members)]
        for name, members in graph.groups.items()
    ]
    return {
        "metadata": {
            "slug": "-".join(re.findall(r"[a-z\d]+", graph.prompt.lower()))[:60] or "graph",
            "scan": graph.model,
            "transcoder_list": graph.transcoders,
            "prompt_tokens": graph.tokens,
            "prompt": graph.prompt,
            "node_threshold": graph.node_threshold,
            "schema_version": 1,
            "circuitkit": own,
        },
        "qParams": {
            "pinnedIds": [member for _, *members in groups for member in members],
            "supernodes": groups,
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": list(map(_node, graph.nodes.values(), cumulative)),
        "links": [
            {"source": ids[source], "target": ids[target], "weight": weight}
            for source, target, weight in graph.edges
        ],
    }
