"""SAELens and sparsify write dictionaries, and say what those give. Runs in their environment."""

import json
import sys
from pathlib import Path

import sae_lens
import torch
from safetensors.torch import load_file, save_file
from sparsify import SparseCoder, SparseCoderConfig

WIDTH, FEATURES = 32, 96
SAELENS = {
    "standard": ("StandardSAE", {}),
    "standard, no b_dec": ("StandardSAE", {"apply_b_dec_to_input": False}),
    "layer norm": ("StandardSAE", {"normalize_activations": "layer_norm"}),
    "constant norm": ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("GatedSAE", {}),
    "jumprelu": ("JumpReLUSAE", {}),
    "topk": ("TopKSAE", {"k": 7}),
    "topk, rescaled": ("TopKSAE", {"k": 7, "rescale_acts_by_decoder_norm": True}),
    "transcoder": ("Transcoder", {}),
    "skip transcoder": ("SkipTranscoder", {}),
    "jumprelu transcoder": ("JumpReLUTranscoder", {}),
    "topk skip transcoder": ("TopKSkipTranscoder", {"k": 7}),
}
SPARSIFY = {
    "topk": {},
    "groupmax": {"activation": "groupmax"},
    "skip transcoder": {"transcode": True, "skip_connection": True},
}


def randomised(module: torch.nn.Module) -> torch.nn.Module:
    for weight in module.parameters():
        weight.data.normal_(0, 0.3)
    return module.eval()


@torch.no_grad()
def samples(folder: str) -> dict[str, str]:
    """Each folder also gets `expected.safetensors`."""
    inputs, written = torch.randn(40, WIDTH) + 0.5, {}

    def note(name: str, path: Path, features: torch.Tensor, outputs: torch.Tensor) -> None:
        expected = {"inputs": inputs, "features": features, "outputs": outputs.contiguous()}
        save_file(expected, path / "expected.safetensors")
        written[name] = str(path)

    for name, (kind, keys) in SAELENS.items():
        if "Transcoder" in kind:
            keys |= {"d_out": WIDTH, "apply_b_dec_to_input": False}
        config = getattr(sae_lens, f"{kind}Config")(d_in=WIDTH, d_sae=FEATURES, **keys)
        site = "ln2.hook_normalized" if "Transcoder" in kind else "hook_resid_pre"
        config.metadata.hook_name = f"blocks.1.{site}"
        dictionary = randomised(getattr(sae_lens, kind)(config))
        dictionary.save_model(path := Path(folder, f"saelens {name}"))
        note(f"SAELens, {name}", path, dictionary.encode(inputs), dictionary(inputs))
    for name, keys in SPARSIFY.items():
        config = SparseCoderConfig(num_latents=FEATURES, k=8, **keys)
        coder = randomised(SparseCoder(WIDTH, config))
        coder.save_to_disk(path := Path(folder, f"sparsify {name}", "layers.1.mlp"))
        found = coder(inputs)
        features = torch.zeros(len(inputs), FEATURES).scatter(
            1, found.latent_indices, found.latent_acts
        )
        note(f"sparsify, {name}", path, features, found.sae_out)
    return written


def train(activations: str, folder: str, features: int, k: int, steps: int) -> dict[str, str]:
    """Train an autoencoder on each site's [token, width] activations."""
    for site, values in load_file(activations).items():
        coder = SparseCoder(values.shape[1], SparseCoderConfig(num_latents=features, k=k))
        scale = values.std()
        coder.b_dec.data = (values := values / scale).mean(0)
        optimizer = torch.optim.Adam(coder.parameters(), 2e-3)
        for _ in range(steps):
            coder.set_decoder_norm_to_unit_norm()
            optimizer.zero_grad()
            coder(values[torch.randint(len(values), (512,))]).fvu.backward()
            optimizer.step()
        for bias in (coder.b_dec, coder.encoder.bias):
            bias.data *= scale
        coder.save_to_disk(Path(folder, site))
    return {"folder": folder}


torch.manual_seed(0)
settings = json.loads(sys.argv[1])
print(json.dumps({"samples": samples, "train": train}[settings.pop("case")](**settings)))
