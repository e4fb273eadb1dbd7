"""circuit-tracer's transcoders and graphs, on a Llama. Runs in that tool's own environment."""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from circuit_tracer import attribute
from circuit_tracer.graph import compute_graph_scores, prune_graph
from circuit_tracer.replacement_model.replacement_model_transformerlens import (
    TransformerLensReplacementModel,
)
from circuit_tracer.transcoder import single_layer_transcoder as per_layer
from circuit_tracer.transcoder.activation_functions import JumpReLU
from circuit_tracer.transcoder.cross_layer_transcoder import CrossLayerTranscoder, load_clt
from safetensors.torch import save_file
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_llama_weights

CPU = {"device": torch.device("cpu"), "dtype": torch.float32}
EAGER = CPU | {"lazy_encoder": False, "lazy_decoder": False}
HOOKS = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
WIDTH, FEATURES, LAYERS = 32, 48, 3


def randomised(module: torch.nn.Module) -> torch.nn.Module:
    for name, weight in module.named_parameters():
        weight.data.normal_(0, 0.2)
        if "threshold" in name:
            weight.data.abs_().add_(0.5)
    return module


@torch.no_grad()
def samples(folder: str) -> dict[str, str]:
    """Each folder also gets `expected.safetensors`, for its first layer."""
    inputs, written = torch.randn(40, WIDTH), {}

    def note(name: str, path: Path, features: torch.Tensor, outputs: torch.Tensor) -> None:
        expected = {"inputs": inputs, "features": features, "outputs": outputs}
        save_file(expected, path / "expected.safetensors")
        written[name] = str(path)

    def configured(name: str, kind: str) -> Path:
        (path := Path(folder, name)).mkdir()
        (path / "config.yaml").write_text(json.dumps({"model_kind": kind, **HOOKS}))
        return path

    path = configured("per-layer", "transcoder_set")
    for layer in reversed(range(LAYERS)):
        jump = JumpReLU(torch.zeros(FEATURES), 0.1)
        own = per_layer.SingleLayerTranscoder(WIDTH, FEATURES, jump, layer, True, **CPU)
        randomised(own).to_safetensors(str(path / f"layer_{layer}.safetensors"))
    note("circuit-tracer, per layer", path, own.encode(inputs), own(inputs))

    path = configured("cross-layer", "cross_layer_transcoder")
    cross = CrossLayerTranscoder(LAYERS, FEATURES, WIDTH, activation_function="jump_relu", **EAGER)
    randomised(cross).to_safetensors(str(path))
    outputs = cross(inputs.expand(LAYERS, -1, -1))[0]
    note("circuit-tracer, cross-layer", path, cross.encode_layer(inputs, 0), outputs)

    # Gemma Scope has no library of its own, so this one's readers stand in.
    arrays = {"W_enc": own.W_enc.T.contiguous(), "W_dec": own.W_dec, "b_enc": own.b_enc}
    arrays |= {"b_dec": own.b_dec, "threshold": jump.threshold}
    (path := Path(folder, "gemma-scope-transcoders/layer_0")).mkdir(parents=True)
    np.savez(path / "params.npz", **{key: value.numpy() for key, value in arrays.items()})
    read = per_layer.load_gemma_scope_transcoder(str(path / "params.npz"), 0, **CPU)
    note("Gemma Scope", path, read.encode(inputs), read(inputs))
    (path := Path(folder, "gemma-scope-2/transcoder/layer_0_width_16k")).mkdir(parents=True)
    arrays["affine_skip_connection"] = own.W_skip
    save_file({key.lower(): value for key, value in arrays.items()}, path / "params.safetensors")
    read = per_layer.load_gemma_scope_2_transcoder(str(path / "params.safetensors"), 0, **CPU)
    note("Gemma Scope 2", path, read.encode(inputs), read(inputs))
    return written


def replacement_model(
    name: str, folder: Path, rotary_base: float
) -> TransformerLensReplacementModel:
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    own = stock.config
    config = HookedTransformerConfig(
        n_layers=own.num_hidden_layers,
        d_model=own.hidden_size,
        n_heads=own.num_attention_heads,
        n_key_value_heads=own.num_key_value_heads,
        d_head=own.head_dim,
        rotary_dim=own.head_dim,
        rotary_base=rotary_base,
        d_mlp=own.intermediate_size,
        d_vocab=own.vocab_size,
        eps=own.rms_norm_eps,
        n_ctx=128,
        act_fn="silu",
        gated_mlp=True,
        normalization_type="RMS",
        final_rms=True,
        positional_embedding_type="rotary",
        device="cpu",
    )
    if (folder / "layer_0.safetensors").exists():
        paths = {n: str(folder / f"layer_{n}.safetensors") for n in range(config.n_layers)}
        transcoders = per_layer.load_transcoder_set(paths, "", **HOOKS, **EAGER)
    else:
        transcoders = load_clt(str(folder), **HOOKS, **EAGER)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = TransformerLensReplacementModel(config, tokenizer=tokenizer)
    model.load_state_dict(convert_llama_weights(stock, config), strict=False)
    model._configure_replacement_model(transcoders)
    return model


def graph(
    model: str,
    folder: str,
    rotary_base: float,
    tokens: list[int],
    cap: int,
    batch: int,
    output: str,
) -> dict[str, float]:
    loaded = replacement_model(model, Path(folder), rotary_base)
    start = time.perf_counter()
    found = attribute(tokens, loaded, max_feature_nodes=cap, batch_size=batch)
    nodes, edges, _ = prune_graph(found)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    features = found.active_features[found.selected_features]
    tensors = {"edges": found.adjacency_matrix, "features": features, "kept": nodes, "links": edges}
    save_file({key: value.contiguous() for key, value in tensors.items()}, output)
    scores = dict(zip(("replacement", "completeness"), compute_graph_scores(found), strict=True))
    return {"seconds": seconds, "peak": 1024 * peak, **scores}


torch.manual_seed(0)
settings = json.loads(sys.argv[1])
print(json.dumps({"samples": samples, "graph": graph}[settings.pop("case")](**settings)))
