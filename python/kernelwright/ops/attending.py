"""Attention, with its gradients."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kernelwright import _core
from kernelwright.cuda_attention import AttentionPass, attention_backward, attention_forward
from kernelwright.ops import definitions, running
from kernelwright.ops.running import require

_WIDEST_FORWARD, _WIDEST_BACKWARD = 256, 128


@functools.cache
def _pass(is_backward: bool, dtype: torch.dtype, size: int, causal: bool, mask: Any, drops: bool, cores: int) -> Any:
    element = running.ELEMENTS[dtype]
    masks = "" if mask is None else "bool" if mask == torch.bool else element
    launches = _core.attention_launches(is_backward, element, size, causal, masks, drops)
    return AttentionPass(list(map(running.kernel_of, launches)), launches[0].tile_rows, cores)


def _by_position(tensor: Tensor) -> bool:
    """A view of [batch, position, head] gets a result that can be viewed so again."""
    return bool(tensor.stride(1) < tensor.stride(2))


def _by_head(result: Tensor, like: Tensor) -> Tensor:
    return result.transpose(1, 2) if _by_position(like) else result


def _empty_like(tensor: Tensor) -> Tensor:
    return _by_head(tensor.new_empty(_by_head(tensor, tensor).shape), tensor)


def _results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("kernelwright::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    wants_lse: bool,
) -> tuple[Tensor, Tensor]:
    if q.numel() and (cores := running.hopper_cores(q.device)):
        how = _pass(False, q.dtype, q.shape[3], causal, getattr(mask, "dtype", None), state is not None, cores)
        with running.on_device_of(q):
            drops = None if state is None else (dropout, state)
            out, lse = attention_forward(how, q, k, v, mask, scale, drops, _by_position(q))
        return _by_head(out, q), lse
    out, lse = _results(q)
    if q.numel() and wants_lse:
        lse.copy_(running.in_triton(definitions.log_sum_exp, q, k, causal, scale, mask))
    if q.numel() and state is None:
        out.copy_(running.in_triton(definitions.attention, q, k, v, causal, scale, mask))
    elif q.numel():
        out.copy_(definitions.attention(q, k, v, causal, scale, mask, dropout, state))
    return out, lse


@torch.library.custom_op("kernelwright::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    out: Tensor,
    lse: Tensor,
    gradient: Tensor,
    lse_gradient: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    cores, (batches, key_heads, keys, size) = running.hopper_cores(q.device), k.shape
    how = _pass(True, q.dtype, size, causal, getattr(mask, "dtype", None), state is not None, cores)
    together = _core.heads_in_a_tile(q.shape[1] // key_heads, batches * key_heads, keys, causal, cores)
    drops, orders = None if state is None else (dropout, state), list(map(_by_position, (q, k, v)))
    with running.on_device_of(q):
        found = attention_backward(how, gradient, q, k, v, out, lse, mask, scale, drops, orders, together, lse_gradient)

    def whole(parts: Tensor, like: Tensor) -> Tensor:
        axis = 1 + _by_position(like)
        is_whole = parts.shape[axis] == like.shape[1]
        return _by_head(parts if is_whole else parts.unflatten(axis, (key_heads, -1)).sum(axis + 1), like)

    return whole(found[0], q), whole(found[1], k), whole(found[2], v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:8]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, gradient: Tensor | None, lse_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, mask, state, out, _ = saved = ctx.saved_tensors
    gradient, has_lse = torch.zeros_like(out) if gradient is None else gradient, lse_gradient is not None
    causal, scale, dropout = ctx.settings
    if q.numel() and q.shape[3] <= _WIDEST_BACKWARD and running.hopper_cores(q.device):
        found = _attention_backward(*saved, gradient, lse_gradient, *ctx.settings)
        return *found, *[None] * 6

    def again(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        out = definitions.attention(q, k, v, causal, scale, mask, dropout, state)
        return [out, definitions.log_sum_exp(q, k, causal, scale, mask)] if has_lse else [out]

    return *torch.func.vjp(again, q, k, v)[1]([gradient, lse_gradient][: 1 + has_lse]), *[None] * 6


_attention.register_fake(_results)
_attention.register_autograd(_gradients, setup_context=_save)
_attention_backward.register_fake(lambda q, k, v, *_: tuple(map(_empty_like, (q, k, v))))


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    scores = (*q.shape[:3], k.shape[2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    require(
        2 <= mask.dim() <= 4 and all(own in (1, whole) for own, whole in pairs),
        "attention: the mask must have two to four axes, and broadcast to [batch, heads, queries, keys]",
    )
    require(mask.dtype in (torch.bool, q.dtype), f"attention: the mask must be bool or {q.dtype}, not {mask.dtype}")
    require(
        not (mask.requires_grad and torch.is_grad_enabled()), "attention: the mask gets no gradient, so detach it first"
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale · q kᵀ + mask) v, as `scaled_dot_product_attention` with `enable_gqa` computes it, with gradients.

    `q` is [batch, heads, queries, size]; `k` and `v` are [batch, a divisor of heads, keys, size]. They are float16 or
    bfloat16, with a size that 8 divides, up to 256. With `causal`, query i sees keys 0 to i. `mask` is true where a
    key is seen, or is a bias in q's dtype. `dropout` is the probability that a weight is left out, by PyTorch's
    generator. `return_lse` adds the float32 log-sum-exp of each query's scores, [batch, heads, queries].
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
    require(
        q.shape[3] % 8 == 0 and 0 < q.shape[3] <= _WIDEST_FORWARD,
        f"attention: the head size must be a multiple of 8 up to {_WIDEST_FORWARD} in {shapes}",
    )
    require(
        q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16),
        f"attention: q, k and v must all be float16 or bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}",
    )
    require(scale is None or 0 < scale < math.inf, "attention: the scale must be positive and finite")
    require(0 <= dropout < 1, "attention: the probability of dropout must be at least 0 and below 1")
    running.require_one_device("attention", q, k, v, mask)
    if mask is not None:
        _check_mask(mask, q, k)
    state = torch.randint(2**62, (2,), device=q.device) if dropout else None
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    out, lse = _attention(q, k, v, mask, state, causal, scale, float(dropout), return_lse)
    return (out, lse) if return_lse else out
