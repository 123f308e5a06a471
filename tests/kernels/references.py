"""Attention and the decoder in float64, sharing no code with the kernels."""

import math

import torch

from roofcal.kernels.linear import widened


def naive_attention(queries, keys, values, head_dim=None):
    """[tokens, heads, D] over [context, KV heads, D]. The queries are the last tokens of the context."""
    group = queries.shape[1] // keys.shape[1]
    out = queries.new_empty(*queries.shape[:2], values.shape[2])
    hidden = torch.arange(len(keys))[None, :] > torch.arange(len(keys) - len(queries), len(keys))[:, None]
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group].T / math.sqrt(head_dim or queries.shape[2])
        out[:, head] = scores.masked_fill(hidden, -math.inf).softmax(1) @ values[:, head // group]
    return out.flatten(1)


def naive_logits(decoder, tokens, chosen=None):
    """Llama from its description: no cache, nothing fused, and rotation as complex multiplication.

    `chosen` has each token's experts.
    """
    shape, half = decoder.shape, decoder.shape.head_dim // 2
    angles = torch.arange(len(tokens))[:, None, None] * 500_000.0 ** (-torch.arange(half).double() / half)

    def exact(operand):
        return widened(operand).cpu()

    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight.cpu()

    def rotate(x):
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def mlp(x, gate_up, down):
        gate, up = (x @ exact(gate_up).T).chunk(2, -1)
        return (gate / (1 + (-gate).exp()) * up) @ exact(down).T

    def routed(x, layer, experts):
        shares = (layer.router.cpu().double()[experts] @ x).softmax(0)
        pairs = ([layer.weights[name].expert(e) for name in ("expert_gate_up", "expert_down")] for e in experts)
        return sum(share * mlp(x, *pair) for share, pair in zip(shares, pairs, strict=True))

    x = exact(decoder.head)[tokens.cpu()]
    for layer in decoder.layers:
        qkv = (norm(x, layer.attention_norm) @ exact(layer.weights["qkv"]).T).view(len(tokens), -1, shape.head_dim)
        queries, keys, values = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        x = x + naive_attention(rotate(queries), rotate(keys), values) @ exact(layer.weights["out"]).T
        normed = norm(x, layer.mlp_norm)
        for prefix in ("", "shared_"):
            if f"{prefix}down" in layer.weights:
                x = x + mlp(normed, layer.weights[f"{prefix}gate_up"], layer.weights[f"{prefix}down"])
        if layer.router is not None:
            x = x + torch.stack([routed(row, layer, experts) for row, experts in zip(normed, chosen, strict=True)])
    return norm(x[-1], decoder.last_norm) @ exact(decoder.head).T
