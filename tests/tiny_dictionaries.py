"""Small random dictionaries, written in each library's format."""

import json

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

WIDTH = 48


def weights(seed, reads=24, writes=24):
    draws = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.randn(shape, generator=draws)

    return {
        "W_enc": drawn(reads, WIDTH) / 4,
        "b_enc": drawn(WIDTH) / 4 - 0.5,
        "W_dec": drawn(WIDTH, writes) / 8,
        "b_dec": drawn(writes) / 8,
        "threshold": drawn(WIDTH).abs() / 4,
        "W_skip": drawn(writes, reads) / 16,
    }


def saelens(folder, hook, seed=0, width=24, tensors=None, **config):
    own = weights(seed, width, width)
    kind = config.setdefault("architecture", "standard")
    used = ["W_enc", "b_enc", "W_dec", "b_dec"]
    used += ["threshold"] * ("jumprelu" in kind) + ["W_skip"] * ("skip" in kind)
    folder.mkdir(parents=True)
    save_file(tensors or {key: own[key] for key in used}, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(config | {"metadata": {"hook_name": hook}}))
    return folder


def sparsify(folder, seed=0, **config):
    own = weights(seed)
    tensors = {"encoder.weight": own["W_enc"].T.contiguous(), "encoder.bias": own["b_enc"]}
    folder.mkdir(parents=True)
    save_file(tensors | {key: own[key] for key in ("W_dec", "b_dec")}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"k": 6} | config))
    return folder


def gemma_scope(folder, seed=0):
    own = weights(seed)
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", **{k: v.numpy() for k, v in own.items() if k != "W_skip"})
    return folder


def tracer(folder, cross_layer=False, skip=False, layers=3, width=24, reads="mlp.hook_in"):
    folder.mkdir(parents=True)
    for layer in range(layers):
        own = weights(layer, width, width)
        own["W_enc"] = own["W_enc"].T.contiguous()
        if not skip:
            del own["W_skip"]
        if cross_layer:
            del own["W_dec"]
            later = [
                weights(10 * layer + step, width, width)["W_dec"] for step in range(layers - layer)
            ]
            save_file(
                {f"W_dec_{layer}": torch.stack(later, 1)}, folder / f"W_dec_{layer}.safetensors"
            )
            named = {f"{key}_{layer}": value for key, value in own.items()}
            save_file(named, folder / f"W_enc_{layer}.safetensors")
        else:
            own["activation_function.threshold"] = own.pop("threshold")
            save_file(own, folder / f"layer_{layer}.safetensors")
    config = {
        "model_kind": "cross_layer_transcoder" if cross_layer else "transcoder_set",
        "feature_input_hook": reads,
        "feature_output_hook": "hook_mlp_out",
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder
