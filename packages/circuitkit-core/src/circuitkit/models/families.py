"""The built-in model families, offered through the same hook as anyone else's."""

import attrs

from circuitkit.plugins.hookspecs import hookimpl
from circuitkit.plugins.offers import Family

GPT2 = Family(
    "gpt2",
    summary="GPT-2",
    blocks="h",
    final_norm="ln_f",
    position_embedding="wpe",
    attention_norm="ln_1",
    attention="attn",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_out="mlp.c_proj",
    mlp_width_key="n_inner",
    explicit_head_dim=False,
    depth_scaling_key="scale_attn_by_inverse_layer_idx",
)
NEOX = Family(
    "gpt_neox",
    summary="GPT-NeoX and Pythia",
    final_norm="final_layer_norm",
    attention="attention",
    qkv=("attention.query_key_value",),
    interleaved=True,
    attention_out="attention.dense",
    mlp_out="mlp.dense_4h_to_h",
    explicit_head_dim=False,
    parallel_key="use_parallel_residual",
)
GEMMA2 = Family(
    "gemma2",
    summary="Gemma-2",
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    logit_cap_key="final_logit_softcapping",
)


@hookimpl
def circuitkit_families() -> list[Family]:
    """Offer the families that are built in."""
    return [
        GPT2,
        NEOX,
        Family("llama", summary="Llama and SmolLM2"),
        Family("mistral", summary="Mistral"),
        Family("qwen2", summary="Qwen2 and Qwen2.5"),
        Family("qwen3", summary="Qwen3"),
        GEMMA2,
        attrs.evolve(GEMMA2, name="gemma3_text", summary="Gemma-3, text only"),
        Family("phi3", summary="Phi-3", qkv=("self_attn.qkv_proj",)),
    ]
