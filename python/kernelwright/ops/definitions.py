"""What each operator computes, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from kernelwright.compat.torch.operators import scaled_mm

LARGEST_FP8 = 448.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def log_sum_exp(q: Tensor, k: Tensor, causal: bool, scale: float) -> Tensor:
    scores = _wide(q).unflatten(1, (k.shape[1], -1)) @ _wide(k)[:, :, None].mT * scale
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.masked_fill(~seen, -torch.inf)
    return scores.logsumexp(-1).flatten(1, 2)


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
