"""Read each library's files. They hold only arrays and plain text, so nothing is unpickled."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from circuitkit import InputError
from circuitkit.config.yaml_file import read_yaml
from circuitkit.graph.nodes import layer_of, mlp_site
from circuitkit.storage.files import read_json
from circuitkit_algos.dictionaries.dictionary import Dictionary
from circuitkit_algos.dictionaries.hooks import Hook, hook_named

SAELENS_KINDS = re.compile(r"standard|gated|topk|jumprelu|(topk_|jumprelu_)?(skip_)?transcoder")
SAELENS_OLDER_KEYS = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
GEMMA_SCOPE_SITES = {
    "res": "hook_resid_post",
    "resid": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "att": "attn.hook_z",
    "attn": "attn.hook_z",
}


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _site(given: str | None, own: str | None, path: Path) -> str:
    if not (given or own):
        raise InputError(f"{path} does not say where in the model it is; set dictionary_sites")
    return str(given or own)


def _placed(name: str, transcodes: bool) -> dict[str, Any]:
    """A transcoder that is named after its input writes the output of that layer's MLP."""
    hook = hook_named(name)
    # The stream that enters a layer is at the site of the one before.
    layer = layer_of(hook.site + name.endswith("hook_resid_pre"))
    written = Hook(mlp_site(layer), "output") if transcodes else hook
    if transcodes and hook == attrs.evolve(written, kind="stream"):
        raise InputError(f"The transcoder at '{name}' does not stand for an MLP")
    if transcodes and hook.kind in ("output", "heads"):
        if hook.site != written.site:
            raise InputError(f"The transcoder at '{name}' does not stand for an MLP")
        hook, written = Hook(hook.site, "normed"), hook
    return {"name": name, "reads": hook, "writes": (written,)}


def _saelens_config(path: Path) -> dict[str, Any]:
    """The config beside these weights, in the keys of SAELens 6."""
    stored = read_json(path.with_name("cfg.json"))
    merged = stored | (stored.get("metadata") or {})
    config = {SAELENS_OLDER_KEYS.get(key, key): value for key, value in merged.items()}
    if (config.get("activation_fn_kwargs") or {}).get("signed"):
        config["architecture"] = "abstopk"
    # That kind of normalization is folded into the weights before they are saved.
    if config.get("normalize_activations") in (None, False, True, "expected_average_only_in"):
        config["normalize_activations"] = "none"
    return config


def _saelens(path: Path, site: str | None) -> Dictionary:
    config, weights = _saelens_config(path), load_file(path)
    kind, activation = config.get("architecture", "standard"), config.get("activation_fn")
    if not SAELENS_KINDS.fullmatch(kind) or activation not in (None, "relu", "topk"):
        unread = activation if SAELENS_KINDS.fullmatch(kind) else kind
        raise InputError(f"{path} has the architecture '{unread}', which is not read")
    if config.get("hook_head_index") is not None:
        raise InputError(f"{path} is a dictionary of one head; only whole sites are read")
    transcodes, encoder, decoder = "transcoder" in kind, weights["W_enc"].T, weights["W_dec"]
    bias = weights["b_gate" if kind == "gated" else "b_enc"].float()
    if config.get("rescale_acts_by_decoder_norm"):
        norms = decoder.float().norm(dim=1, keepdim=True)
        encoder, bias, decoder = encoder * norms, bias * norms[:, 0], decoder / norms
    top_k = None
    if "topk" in (activation, kind.partition("_")[0]):
        top_k = int(config.get("k") or config["activation_fn_kwargs"]["k"])
    normalization = config["normalize_activations"]
    if normalization not in ("none", "layer_norm", "constant_norm_rescale"):
        raise InputError(f"{path} normalizes its input by '{normalization}', which is not read")
    gate = kind == "gated" and (weights["r_mag"].float().exp(), weights["b_mag"].float())
    subtracts = config.get("apply_b_dec_to_input", True) and not transcodes
    loaded_with = config.get("model_from_pretrained_kwargs") or {}
    placed = _placed(_site(site, config.get("hook_name"), path), transcodes)
    written = transcodes and not site and config.get("hook_name_out")
    if written and (hook_named(written),) != placed["writes"]:
        raise InputError(f"{path} writes '{written}', and not the output of its own layer's MLP")
    has_threshold = "jumprelu" in kind or "threshold" in weights
    return Dictionary(
        **placed,
        encoder=_floats(encoder),
        encoder_bias=bias,
        decoder=decoder[:, None],
        decoder_bias=weights["b_dec"].float(),
        threshold=weights["threshold"].float().relu() if has_threshold else 0.0,
        top_k=top_k,
        magnitude=gate or None,
        input_bias=weights["b_dec"].float() if subtracts else 0.0,
        skip=_floats(weights["W_skip"]) if "W_skip" in weights else None,
        normalization=normalization,
        centred=bool(loaded_with.get("center_writing_weights")),
    )


def _sparsify(path: Path, site: str | None) -> Dictionary:
    config, weights = read_json(path.with_name("cfg.json")), load_file(path)
    transcodes = bool(config.get("transcode"))
    name = site or re.sub(r"/?seed\d+$", "", path.parent.name) or path.parent.parent.name
    return Dictionary(
        **_placed(name, transcodes),
        encoder=_floats(weights["encoder.weight"]),
        encoder_bias=weights["encoder.bias"].float(),
        decoder=weights["W_dec"][:, None],
        decoder_bias=weights["b_dec"].float(),
        top_k=int(config["k"]),
        in_groups=config.get("activation") == "groupmax",
        input_bias=0.0 if transcodes else weights["b_dec"].float(),
        skip=_floats(weights["W_skip"]) if "W_skip" in weights else None,
    )


def _gemma_scope_site(path: Path) -> str | None:
    """These files have no config, but their published folders' names say where they are."""
    words = re.split(r"[^a-z\d]+", "/".join(path.parts[-8:]).lower())
    reads = "ln2.hook_normalized" if path.suffix == ".npz" else "mlp.hook_in"
    kinds = GEMMA_SCOPE_SITES | dict.fromkeys(("transcoder", "transcoders"), reads)
    layers, found = re.findall(r"layer_(\d+)", str(path)), [kinds[w] for w in words if w in kinds]
    return f"blocks.{layers[-1]}.{found[-1]}" if layers and found else None


def _gemma_scope(path: Path, site: str | None) -> Dictionary:
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            weights = {key.lower(): torch.from_numpy(arrays[key]) for key in arrays}
    else:
        weights = {key.lower(): value for key, value in load_file(path).items()}
    name, skip = _site(site, _gemma_scope_site(path), path), weights.get("affine_skip_connection")
    return Dictionary(
        **_placed(name, hook_named(name).kind in ("normalized", "normed")),
        encoder=_floats(weights["w_enc"].T),
        encoder_bias=weights["b_enc"].float(),
        decoder=weights["w_dec"][:, None],
        decoder_bias=weights["b_dec"].float(),
        threshold=weights["threshold"].float(),
        skip=None if skip is None else _floats(skip.T),
    )


READERS: dict[str, Callable[[Path, str | None], Dictionary]] = {
    "sae_weights.safetensors": _saelens,
    "sae.safetensors": _sparsify,
    "params.npz": _gemma_scope,
    "params.safetensors": _gemma_scope,
}
"""By the name of the file that holds one dictionary's weights."""
TRACER_CONFIG = "config.yaml"


def _tracer_layer(
    weights: Mapping[str, Tensor], layer: int, config: Mapping[str, Any]
) -> Dictionary:
    reads, written = (
        f"blocks.{layer}.{config[f'feature_{end}_hook']}" for end in ("input", "output")
    )
    if hook_named(written) != Hook(mlp_site(layer), "output"):
        raise InputError(f"Transcoders must write an MLP's output, and these write '{written}'")
    decoder = weights["W_dec"] if weights["W_dec"].ndim == 3 else weights["W_dec"][:, None]
    threshold = weights.get("threshold", weights.get("activation_function.threshold"))
    is_top_k = config.get("activation") == "topk"
    return Dictionary(
        name=written,
        reads=hook_named(reads),
        writes=tuple(Hook(mlp_site(layer + step), "output") for step in range(decoder.shape[1])),
        encoder=_floats(weights["W_enc"]),
        encoder_bias=weights["b_enc"].float(),
        decoder=decoder,
        decoder_bias=weights["b_dec"].float(),
        threshold=(-torch.inf if is_top_k else 0.0)
        if threshold is None
        else threshold.float().flatten().expand(len(decoder)),
        top_k=int(config["k"]) if is_top_k else None,
        skip=_floats(weights["W_skip"]) if "W_skip" in weights else None,
    )


def read_tracer_set(path: Path, locate: Callable[[str], Path]) -> list[Dictionary]:
    """Read circuit-tracer's config and its transcoders. `locate` finds a file that it lists."""
    config, folder, found = read_yaml(path)[0], path.parent, []
    is_cross_layer = config["model_kind"] == "cross_layer_transcoder"
    pattern = "W_enc_{}.safetensors" if is_cross_layer else "layer_{}.safetensors"
    files = [folder / pattern.format(n) for n in range(len(list(folder.glob(pattern.format("*")))))]
    for layer, file in enumerate(list(map(locate, config.get("transcoders", ()))) or files):
        if file.name.startswith("params."):
            placed = _gemma_scope(file, f"blocks.{layer}.mlp.hook_in")
            reads = hook_named(f"blocks.{layer}.{config['feature_input_hook']}")
            name = f"blocks.{layer}.{config['feature_output_hook']}"
            found.append(attrs.evolve(placed, name=name, reads=reads))
            continue
        weights = load_file(file)
        if is_cross_layer:
            weights |= load_file(file.with_name(f"W_dec_{layer}.safetensors"))
            weights = {key.removesuffix(f"_{layer}"): value for key, value in weights.items()}
        found.append(_tracer_layer(weights, layer, config))
    if not found:
        raise InputError(f"{folder} has a config but no {pattern.format(0)}")
    return found
