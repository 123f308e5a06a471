"""Attention over a KV cache, on one named kernel. torch's math backend is never among them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from roofcal.kernels.kv_cache import KvCache

PAGED = "paged"  # the one kernel that takes a paged cache; the others take a contiguous one
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "cudnn_gqa": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attend(queries: Tensor, kv: KvCache, context: int, kernel: str) -> Tensor:
    """Attend from [batch, tokens, heads, width] over the cache's first `context` tokens.

    There is one new token (decode), or all are new (a causal prefill). The result is [batch x tokens, width].
    """
    if kernel == PAGED:
        from roofcal.kernels.triton_attention import attend_paged

        return attend_paged(queries.squeeze(1), kv, context)
    keys, values = kv.keys[:, :, :context], kv.values[:, :, :context]
    if kernel == "matmul":
        return _latent_decode(queries.squeeze(1), keys.squeeze(1), values.squeeze(1), kv.score_scale)
    with sdpa_kernel(_BACKENDS[kernel]):
        return (_decode if queries.shape[1] == 1 else _prefill)(queries, keys, values, kernel)


def _latent_decode(queries: Tensor, keys: Tensor, values: Tensor, score_scale: float) -> Tensor:
    """Two products, as a latent head is too wide for torch's fused kernels. In bf16, scores would round by 1%."""
    if queries.is_cuda and queries.dtype != torch.float32:
        scores = torch.bmm(queries, keys.transpose(1, 2), out_dtype=torch.float32)
    else:
        scores = queries @ keys.transpose(1, 2)
    return ((scores * score_scale).softmax(2).to(values.dtype) @ values).flatten(1)


def _decode(queries: Tensor, keys: Tensor, values: Tensor, kernel: str) -> Tensor:
    """Attend from one new token. A causal flag would hide all keys but the first, so there is none."""
    batch, _, heads, width = queries.shape
    if kernel == "cudnn_gqa":  # cuDNN has a decode kernel, but only for a query length of 1
        mixed = F.scaled_dot_product_attention(queries.view(batch, heads, 1, width), keys, values, enable_gqa=True)
    else:  # a KV head's queries become its rows, so that its cache is read once
        mixed = F.scaled_dot_product_attention(queries.view(batch, keys.shape[1], -1, width), keys, values)
    return mixed.reshape(batch, -1)


def _prefill(queries: Tensor, keys: Tensor, values: Tensor, kernel: str) -> Tensor:
    batch, tokens, heads, key_width = queries.shape
    group, width = heads // keys.shape[1], values.shape[3]
    if kernel == "efficient" and group > 1:  # it has no grouped queries in torch 2.11
        keys, values = (torch.repeat_interleave(cache, group, dim=1) for cache in (keys, values))
    if kernel == "flash" and width < key_width:  # latent attention's values are narrower than its keys
        values = F.pad(values, (0, key_width - width))
    grouped = heads > keys.shape[1]
    mixed = F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, is_causal=True, enable_gqa=grouped)
    return mixed[..., :width].transpose(1, 2).reshape(batch * tokens, -1)
