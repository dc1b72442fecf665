"""Attention's forward pass."""

import math

import torch
from torch import Tensor

from kernelwright import _core
from kernelwright.cuda_launch import CudaTiles, cuda_aligned
from kernelwright.ops import definitions, running
from kernelwright.ops.running import require


def _tiles(tensor: Tensor, rows: int) -> CudaTiles:
    if tensor.stride(3) != 1 or any(stride % 8 or stride == 0 for stride in tensor.stride()[:3]):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    [tensor] = cuda_aligned(tensor)
    return CudaTiles(tensor, rows, tuple(tensor.shape[::-1]), tensor.stride()[2::-1])


def _results(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, wants_lse: bool) -> tuple[Tensor, Tensor]:
    batches, heads, queries, head = q.shape
    # Queries that are a view of [batch, position, head] get a result that can be viewed so again.
    if q.stride(1) < q.stride(2):
        out = q.new_empty((batches, queries, heads, head)).transpose(1, 2)
    else:
        out = q.new_empty(q.shape)
    return out, q.new_empty((batches, heads, queries) if wants_lse else (0,), dtype=torch.float32)


@torch.library.custom_op("kernelwright::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, wants_lse: bool) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v, causal, scale, wants_lse)
    batches, heads, queries, head = q.shape
    if out.numel() == 0:
        return out, lse
    if not (cores := running.hopper_cores(q.device)):
        if wants_lse:
            lse = running.in_triton(definitions.log_sum_exp, q, k, causal, scale)
        return out.copy_(running.in_triton(definitions.attention, q, k, v, causal, scale)), lse
    element = running.ELEMENTS[q.dtype]
    kernel, keys = running.planned(_core.attention_launches, element, head, causal, batches * heads, queries, cores)
    sizes = (batches, heads, queries, k.shape[2], heads // k.shape[1], scale, *out.stride()[:3])
    with running.on_device_of(q):
        kernel(_tiles(q, 128), _tiles(k, keys), _tiles(v, keys), out, lse if wants_lse else None, *sizes)
    return out, lse


_attention.register_fake(_results)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale · q kᵀ) v, as `scaled_dot_product_attention` with `enable_gqa` computes it.

    `q` is [batch, heads, queries, size]; `k` and `v` are [batch, a divisor of heads, keys, size]. They are float16 or
    bfloat16, with a size of 64, 128 or 256. With `causal`, query i sees keys 0 to i. `return_lse` adds the float32
    log-sum-exp of each query's scores, [batch, heads, queries].
    """
    shapes = (
        f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}" if not torch.compiler.is_compiling() else "these"
    )
    require(
        q.dim() == k.dim() == 4 and k.shape == v.shape,
        f"attention: q, k and v need four axes, k's as v's, not {shapes}",
    )
    require(q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3], f"attention: batch and head size differ in {shapes}")
    require(k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, f"attention: k's heads must divide q's in {shapes}")
    require(k.shape[2] > 0, "attention: there must be at least one key")
    require(q.shape[3] in (64, 128, 256), f"attention: the head size must be 64, 128 or 256 in {shapes}")
    require(
        q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16),
        f"attention: q, k and v must all be float16 or bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}",
    )
    require(scale is None or 0 < scale < math.inf, "attention: the scale must be positive and finite")
    running.require_one_device("attention", q, k, v)
    out, lse = _attention(q, k, v, causal, q.shape[3] ** -0.5 if scale is None else float(scale), return_lse)
    return (out, lse) if return_lse else out
