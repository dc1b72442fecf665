"""What each operator computes, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from kernelwright.compat.torch.attention import as_fused_kernels_read, kept_by_dropout
from kernelwright.compat.torch.operators import scaled_mm

LARGEST_FP8 = 448.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _hides_future(q: Tensor, k: Tensor) -> Tensor:
    return torch.arange(q.shape[2], device=q.device)[:, None] < torch.arange(k.shape[2], device=q.device)


def _scores(q: Tensor, k: Tensor, causal: bool, scale: float, mask: Tensor | None) -> Tensor:
    scores = (_wide(q).unflatten(1, (k.shape[1], -1)) @ _wide(k)[:, :, None].mT * scale).flatten(1, 2)
    if mask is not None:
        scores = scores + (
            torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else as_fused_kernels_read(mask)
        )
    return scores.masked_fill(_hides_future(q, k), -torch.inf) if causal else scores


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    mask: Tensor | None = None,
    dropout: float = 0,
    state: Tensor | None = None,
) -> Tensor:
    if state is not None:
        scores = _scores(q, k, causal, scale, mask)
        sees_none = (scores == -torch.inf).all(-1, keepdim=True)
        heads = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
        kept = kept_by_dropout(state, heads, q.shape[2], k.shape[2], dropout) & ~sees_none
        weights = scores.masked_fill(sees_none, 0).softmax(-1) * kept / (1 - dropout)
        return (weights.unflatten(1, (k.shape[1], -1)) @ _wide(v)[:, :, None]).flatten(1, 2).to(q.dtype)
    if mask is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    hidden = False if mask.dtype == torch.bool else -torch.inf
    mask = mask if mask.dtype == torch.bool else as_fused_kernels_read(mask)
    mask = torch.where(_hides_future(q, k), hidden, mask) if causal else mask
    # cuDNN would let a query that sees no key see them all.
    sees_none = (mask == hidden).all(-1, keepdim=True)
    mask = mask.masked_fill(sees_none, mask.dtype == torch.bool)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True) * ~sees_none


def log_sum_exp(q: Tensor, k: Tensor, causal: bool, scale: float, mask: Tensor | None = None) -> Tensor:
    scores = _scores(q, k, causal, scale, mask)
    if mask is None:
        return scores.logsumexp(-1)
    sees_none = (scores == -torch.inf).all(-1)  # whose gradient would be NaN
    return scores.masked_fill(sees_none[..., None], 0).logsumexp(-1).masked_fill(sees_none, -torch.inf)


def quantize_fp8(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    sizes = x.float().abs()
    scale = ((sizes.amax(-1, keepdim=True) if per_row else sizes.amax()) * (1 / LARGEST_FP8)).clamp(min=1e-30)
    return (x.float() * (1 / scale)).to(torch.float8_e4m3fn), scale


def swiglu_fp8(
    x: Tensor, gate: Tensor, up: Tensor, x_scale: Tensor, gate_scale: Tensor, up_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    def product(weight: Tensor, scale: Tensor) -> Tensor:
        rows, columns = x_scale.reshape(-1, 1).expand(len(x), 1), scale.reshape(1, -1).expand(1, len(weight))
        return scaled_mm(x, weight.t(), rows.contiguous(), columns.contiguous(), out_dtype=torch.float32)

    return (functional.silu(product(gate, gate_scale)) * product(up, up_scale)).to(dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = (
        _wide(table[: x.shape[2]] if positions is None else functional.embedding(positions, table)[:, None])
        for table in (cos, sin)
    )
    wide = _wide(x[..., : 2 * pairs])
    a, b = (wide[..., 0::2], wide[..., 1::2]) if interleaved else (wide[..., :pairs], wide[..., pairs:])
    halves = [a * cos - b * sin, b * cos + a * sin]
    turned = (torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)).to(x.dtype)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: float, eps: float, centres: bool
) -> tuple[Tensor, Tensor]:
    total = (_wide(residual) + alpha * _wide(x)).to(x.dtype)
    norm = functional.layer_norm if centres else functional.rms_norm
    out = norm(_wide(total), total.shape[-1:], eps=eps)
    out = out if weight is None else out * _wide(weight)
    return (out if bias is None else out + _wide(bias)).to(x.dtype), total
