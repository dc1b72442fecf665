"""Rotary position embedding."""

import math

import torch
from torch import Tensor

from kernelwright import _core
from kernelwright.cuda_launch import cuda_aligned
from kernelwright.ops import definitions, running
from kernelwright.ops.running import require


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x) if x.stride(3) == 1 else x.new_empty(x.shape)


def _results(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return _like(q), _like(k)


@torch.library.custom_op("kernelwright::rope", mutates_args=())
def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    q_out, k_out = _results(q, k, cos, sin, positions, interleaved)
    if q.numel() == 0:
        return q_out, k_out
    if not running.hopper_cores(q.device):
        for x, out in ((q, q_out), (k, k_out)):
            out.copy_(running.in_triton(definitions.rope, x, cos, sin, positions, interleaved))
        return q_out, k_out
    q, k, cos, sin = cuda_aligned(*(it if it.stride(-1) == 1 else it.contiguous() for it in (q, k, cos, sin)))
    batches, heads, length, size = q.shape
    alignment = math.gcd(*(stride for it in (q, k, q_out, k_out, cos, sin) for stride in it.stride()[:-1]))
    elements = running.ELEMENTS[q.dtype], running.ELEMENTS[cos.dtype]
    problem = (batches, heads, k.shape[1], length, size, cos.shape[1], alignment)
    kernel, _ = running.planned(_core.rope_launches, *elements, interleaved, *problem)
    tensors = [
        it for x, out in ((q, q_out), (k, k_out)) for it in (x, out, x.shape[1], *x.stride()[:3], *out.stride()[:3])
    ]
    ids = None if positions is None else positions.long().contiguous()
    angles = (cos, sin, ids, len(cos), cos.stride(0), sin.stride(0), length if ids is not None and len(ids) > 1 else 0)
    with running.on_device_of(q):
        kernel(*tensors, *angles, length, size, cos.shape[1])
    return q_out, k_out


_rope.register_fake(_results)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """`q` and `k`, each [batch, heads, length, size], with pairs of their first values rotated.

    `cos` and `sin` are [positions, pairs]. Pair i is the values i and i + pairs, or with `interleaved` 2i and 2i + 1.
    `position_ids`, [length] or [batch, length], picks the tables' rows; one outside them is an error, as in
    an embedding: on a GPU, a device-side assertion.
    """
    require(
        q.dim() == k.dim() == 4 and q.shape[0] == k.shape[0] and q.shape[2:] == k.shape[2:],
        "rope: q and k must be [batch, heads, length, size], and differ only in their heads",
    )
    require(
        q.dtype == k.dtype and q.dtype in running.ELEMENTS, "rope: q and k must both be float16, bfloat16 or float32"
    )
    require(
        cos.dtype == sin.dtype and cos.dtype in running.ELEMENTS,
        "rope: cos and sin must both be float16, bfloat16 or float32",
    )
    require(
        cos.dim() == 2 and cos.shape == sin.shape and cos.shape[0] > 0 and 0 < 2 * cos.shape[1] <= q.shape[3],
        "rope: cos and sin must be [positions, pairs], with at most half as many pairs as a head has values",
    )
    require(
        (q.shape[1] + k.shape[1]) * q.shape[2] * q.shape[3] < 2**32 - 512, "rope: a sequence may have up to 2^32 values"
    )
    require(q.shape[1] > 0 and k.shape[1] > 0, "rope: q and k need at least one head each")
    if position_ids is None:
        require(cos.shape[0] >= q.shape[2], "rope: cos and sin have fewer positions than q")
    else:
        position_ids = position_ids[None] if position_ids.dim() == 1 else position_ids
        require(
            position_ids.dtype in (torch.int32, torch.int64)
            and position_ids.dim() == 2
            and (position_ids.shape[0] == 1 or position_ids.shape[0] == q.shape[0])
            and position_ids.shape[1] == q.shape[2],
            "rope: position_ids must be int32 or int64, [length] or [batch, length]",
        )
    running.require_one_device("rope", q, k, cos, sin, position_ids)
    return _rope(q, k, cos, sin, position_ids, interleaved)
