"""Contextual decomposition with β and γ carried apart, in float64, for GPT-2 and Llama."""

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def with_bias(beta, gamma, bias):
    share = beta.abs() / (beta.abs() + gamma.abs()).clamp_min(1e-30)
    return beta + share * bias, gamma + (1 - share) * bias


def linear(module, beta, gamma):
    return with_bias(module(beta) - module.bias, module(gamma) - module.bias, module.bias)


def norm(module, beta, gamma):
    centred = isinstance(module, torch.nn.LayerNorm)
    if centred:
        beta, gamma = (part - part.mean(-1, keepdim=True) for part in (beta, gamma))
    eps = module.eps if centred else module.variance_epsilon
    scale = module.weight / ((beta + gamma).square().mean(-1, keepdim=True) + eps).sqrt()
    return with_bias(beta * scale, gamma * scale, module.bias if centred else 0)


def stabilized(beta, gamma):
    opposed, beta_wins = beta * gamma < 0, beta.abs() >= gamma.abs()
    return (
        torch.where(opposed, (beta + gamma) * beta_wins, beta),
        torch.where(opposed, (beta + gamma) * ~beta_wins, gamma),
    )


def activation(function, beta, gamma):
    return function(beta + gamma) - function(gamma), function(gamma)


def attend(naive, attention, qkv):
    q, k, v = qkv.unflatten(1, (3, naive.shape.heads, -1)).permute(1, 2, 0, 3)[:, None]
    if hasattr(naive.body, "rotary_emb"):
        q, k = apply_rotary_pos_emb(q, k, *naive.body.rotary_emb(v, torch.arange(len(qkv))[None]))
    future = torch.ones(len(qkv), len(qkv)).triu(1).bool()
    pattern = (q @ k.mT * attention.scaling).masked_fill(future, -torch.inf).softmax(-1)
    return (pattern @ v)[0].transpose(0, 1).flatten(1)


def heads(naive, block, stream):
    normed = norm(naive.part(block, "attention_norm"), *stream)
    parts = [linear(block.get_submodule(path), *normed) for path in naive.family.qkv]
    beta, gamma = (torch.cat(side, 1) for side in zip(*parts, strict=True))
    attention = naive.part(block, "attention")
    relevant = attend(naive, attention, beta)
    return relevant, attend(naive, attention, beta + gamma) - relevant


def mlp(naive, block, stream):
    normed, module = norm(naive.part(block, "mlp_norm"), *stream), block.mlp
    if hasattr(module, "c_fc"):
        hidden = activation(module.act, *stabilized(*linear(module.c_fc, *normed)))
    else:
        b1, g1 = activation(module.act_fn, *stabilized(*linear(module.gate_proj, *normed)))
        b2, g2 = stabilized(*linear(module.up_proj, *normed))
        mixed = (b1 * g2 + g1 * b2) / 2
        hidden = b1 * b2 + mixed, g1 * g2 + mixed
    return stabilized(*linear(naive.part(block, "mlp_out"), *hidden))


def follow_head(naive, example, head):
    """The effect on the logit difference of one head of layer 0, and its relevance to each node."""
    clean, corrupted = naive.run(example.clean)[1], naive.run(example.corrupted)[1]
    delta = [a - b for a, b in zip(clean, corrupted, strict=True)]
    count, stream = naive.shape.heads, (0 * clean[0], clean[0])
    relevances = [torch.zeros(1 + count)]
    for layer, block in enumerate(naive.blocks):
        if layer:
            mixed = heads(naive, block, stream)
            relevances.append((mixed[0] * delta[1 + 2 * layer]).sum(0).view(count, -1).sum(1))
        else:
            own = delta[1] * (torch.arange(delta[1].shape[1]) // naive.shape.d_head == head)
            mixed = own, clean[1] - own
        written = linear(naive.part(block, "attention_out"), *mixed)
        stream = stream[0] + written[0], stream[1] + written[1]
        written = mlp(naive, block, stream)
        relevances.append((written[0] * delta[2 + 2 * layer]).sum()[None])
        stream = stabilized(stream[0] + written[0], stream[1] + written[1])
    beta, _ = norm(naive.body.get_submodule(naive.family.final_norm), *stream)
    logits, (target,) = naive.model.lm_head(beta[-1]), example.targets
    return logits[target.right[0]] - logits[target.wrong[0]], torch.cat(relevances)
