"""Launches both passes of attention on Hopper. Emitted files hold a copy of what they use of this.

Tensors are [batch, heads, length, size], with any strides. Results are contiguous, and where `by_position` says so
they are [batch, length, heads, size]. `dropout` is its probability and the generator's state, a seed and an offset.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelwright.cuda_launch import CudaTiles, cuda_aligned, cuda_count


class AttentionPass(NamedTuple):
    kernels: Sequence[Callable[..., None]]  # in the order that they run
    rows: int  # in a step
    cores: int


def attention_steps(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its strides from row to row, head to head and batch to batch. That of an axis of one may be anything."""
    shape, strides = tensor.shape, tensor.stride()
    return tuple([strides[axis] if shape[axis] > 1 else 8 for axis in (2, 1, 0)])


def attention_rows(tensor: torch.Tensor) -> torch.Tensor:
    """As TMA and vector loads need it, which is nearly always as it is."""
    row, head, batch = attention_steps(tensor)
    is_fit = tensor.stride(3) == 1 and row and head and batch and not (row | head | batch) % 8
    return cuda_aligned(tensor)[0] if is_fit else tensor.clone(memory_format=torch.contiguous_format)


def attention_tiles(tensor: torch.Tensor, rows: int) -> CudaTiles:
    return CudaTiles(tensor, rows, tuple(tensor.shape)[::-1], attention_steps(tensor))


def attention_result(like: torch.Tensor, heads: int, by_position: bool) -> tuple[torch.Tensor, int, int, int]:
    """A new tensor, and how far apart its batches, heads and rows are."""
    batches, _, length, size = like.shape
    if by_position:
        return like.new_empty((batches, length, heads, size)), length * heads * size, size, heads * size
    return like.new_empty((batches, heads, length, size)), length * heads * size, length * size, size


def attention_mask(map_kernel: Callable[..., None], mask: torch.Tensor, q: torch.Tensor, keys: int) -> tuple[Any, ...]:
    """Maps its blocks, and gives the fields of a MaskTensor."""
    mask = mask.expand(*mask.shape[:-1], keys)
    mask = (mask if mask.stride(-1) == 1 else mask.contiguous()).expand(*q.shape[:3], keys)
    sizes = (q.shape[0], q.shape[1], -(-q.shape[2] // 64))
    shape = [size if stride else 1 for size, stride in zip(sizes, mask.stride(), strict=False)]
    blocks = mask.new_empty((*shape, -(-keys // 128)), dtype=torch.uint8)
    hidden = mask.new_empty((blocks.numel(), 256), dtype=torch.int32)
    biases = None if mask.dtype == torch.bool else mask.new_empty((blocks.numel(), 64, 128))
    fields = (
        mask,
        *mask.stride()[:3],
        blocks,
        *blocks.expand(*sizes, -1).stride()[:3],
        hidden,
        biases,
        q.shape[2],
        keys,
    )
    map_kernel(blocks.numel(), *fields, *shape[1:])
    return fields


def attention_dropout(dropout: tuple[float, torch.Tensor] | None) -> tuple[Any, ...]:
    return () if dropout is None else (dropout[1], math.floor((1 - dropout[0]) * 255), 1.0 - dropout[0])


def attention_forward(
    how: AttentionPass,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    dropout: tuple[float, torch.Tensor] | None,
    by_position: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and each query's log-sum-exp."""
    q, k, v = attention_rows(q), attention_rows(k), attention_rows(v)
    (batches, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    out, *strides = attention_result(q, heads, by_position)
    log_sum_exp = q.new_empty((batches, heads, queries), dtype=torch.float32)
    masking: tuple[Any, ...] = ()
    if mask is not None:
        fields = attention_mask(how.kernels[0], mask, q, keys)
        spoilt = q.new_empty((batches * key_heads * -(-keys // 128),), dtype=torch.bool)
        rows = (k, *k.stride()[:3], v, *v.stride()[:3])
        how.kernels[1](spoilt.numel(), *fields, *rows, spoilt, key_heads, heads // key_heads)
        masking = (*fields, spoilt)
    tiles = attention_tiles(q, 128), attention_tiles(k, how.rows), attention_tiles(v, how.rows)
    sizes = (batches, heads, queries, keys, heads // key_heads, scale, *strides)
    blocks = min(cuda_count(batches * heads * -(-queries // 128)), how.cores)
    how.kernels[-1](blocks, *tiles, out, log_sum_exp, *sizes, *masking, *attention_dropout(dropout))
    return out, log_sum_exp


def attention_backward(
    how: AttentionPass,
    gradient: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sum_exp: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    dropout: tuple[float, torch.Tensor] | None,
    by_position: Sequence[bool],
    heads_per_tile: int,
    its_gradient: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of q, k and v, the last two with a head for every `heads_per_tile` of q's.

    `its_gradient` is that of the log-sum-exp.
    """
    gradient, q, k, v, out = map(attention_rows, (gradient, q, k, v, out))
    (batches, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    prepare, backward, finish = how.kernels[-3:]
    groups = -(-queries // how.rows)
    lines = cuda_count(5 * batches * heads * groups) // 5
    notes = q.new_empty((lines, 128), dtype=torch.float32)
    sums = q.new_empty((lines, 64, -(-size // 64) * 64), dtype=torch.float32)
    counters = q.new_empty((1 + 5 * lines,), dtype=torch.int32)
    work = (notes, sums, counters, batches, heads, queries, groups, scale, *attention_dropout(dropout))
    its_gradient = None if its_gradient is None else its_gradient.contiguous()
    rows = (out, *out.stride()[:3], gradient, *gradient.stride()[:3])
    prepare(lines, *work, *rows, log_sum_exp.contiguous(), its_gradient)
    masking = () if mask is None else attention_mask(how.kernels[0], mask, q, keys)
    for_k, for_v = (attention_result(k, heads // heads_per_tile, it) for it in by_position[1:])
    tiles = map(attention_tiles, (q, k, v, gradient), (how.rows, 128, 128, how.rows))
    sizes = (keys, heads // key_heads, heads_per_tile, int(torch.are_deterministic_algorithms_enabled()))
    blocks = min(cuda_count(batches * heads // heads_per_tile * -(-keys // 128)), how.cores)
    backward(blocks, *tiles, *work, *sizes, *for_k, *for_v, *masking)
    for_q = attention_result(q, heads, by_position[0])
    finish(lines, *work, *for_q)
    return for_q[0], for_k[0], for_v[0]
