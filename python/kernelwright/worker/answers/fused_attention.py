"""The operators that autograd takes attention as, written out, since none of them has float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelwright.compat.torch import attention
from kernelwright.compat.torch.operators import arguments_by_name

_MOST_SCORES = 1 << 25  # at a time


class _Call:
    """Its tensors are widened a few heads at a time."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.given = given = arguments_by_name(operator, args, kwargs)
        self.q, self.k, self.v = given["query"], given["key"], given["value"]
        self.scale = self.q.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        self.mask = given.get("attn_bias", given.get("attn_mask"))
        if self.mask is not None and self.mask.is_cuda:
            self.mask = attention.as_fused_kernels_read(self.mask)
        self.is_flash = operator in attention.FLASH
        if given["dropout_p"] and not self.is_flash:
            raise TypeError(f"what {operator} drops out is known only to itself")
        if given.get("grad_input_mask", [False])[-1] and self.mask is not None:
            raise TypeError(f"{operator} gives the gradient of its bias")

    def parts(self, state: Tensor | None) -> Iterator[tuple[Any, Any, Tensor, Tensor | float]]:
        """Where some heads are in q and in k, their scores, and what dropout multiplies their weights by."""
        (batches, heads, queries, _), keys = self.q.shape, self.k.shape[2]
        device, probability, count = self.q.device, self.given["dropout_p"], max(1, _MOST_SCORES // (queries * keys))
        diagonal = keys - queries if self.is_flash else 0
        is_future = torch.arange(queries, device=device)[:, None] + diagonal < torch.arange(keys, device=device)
        for lines in torch.arange(batches * heads, device=device).split(count):
            in_q = lines // heads, lines % heads
            in_k = in_q[0], in_q[1] // (heads // self.k.shape[1])
            scores = self.q[in_q].double() @ self.k[in_k].double().mT * self.scale
            if self.mask is not None:
                scores += self.mask.expand(batches, heads, queries, keys)[in_q]
            if self.given["is_causal"]:
                scores.masked_fill_(is_future, -torch.inf)
            boost: Tensor | float = 1.0
            if probability and state is not None:
                kept = attention.kept_by_dropout(state.view(torch.int64), lines, queries, keys, probability)
                boost = kept.double() / (1 - probability)
            yield in_q, in_k, scores, boost


def _weights(scores: Tensor, log_sum_exp: Tensor) -> Tensor:
    return (scores - log_sum_exp.masked_fill(log_sum_exp == -torch.inf, torch.inf)[..., None]).exp_()


def forward(operator: Any, args: Any, kwargs: dict[str, Any], own: Any) -> tuple[Any, ...]:
    """`own` is what the operator gave in its own dtype. That stays where a query sees no key, or is only padding."""
    call, out, sums = _Call(operator, args, kwargs), own[0].double(), own[1].double()
    by_query = sums.flatten(2)[..., : out.shape[2]]
    for in_q, in_k, scores, boost in call.parts(own[attention.FLASH_STATE] if call.is_flash else None):
        found = scores.logsumexp(-1)
        out[in_q] = (_weights(scores, found) * boost) @ call.v[in_k].double()
        by_query[in_q] = torch.where(found == -torch.inf, by_query[in_q], found)
    return out, sums, *own[2:]


def backward(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """From the result and the log-sum-exp that it is given, as the operator itself."""
    call = _Call(operator, args, kwargs)
    gradients, sums = args[0], call.given["logsumexp"].flatten(2)[..., : call.q.shape[2]]
    for_q, for_k, for_v = (torch.zeros_like(it, dtype=torch.float64) for it in (call.q, call.k, call.v))
    for in_q, in_k, scores, boost in call.parts(call.given.get("philox_seed")):
        gradient, weights = gradients[in_q].double(), _weights(scores, sums[in_q].double())
        mean = (gradient * call.given["out"][in_q]).sum(-1, keepdim=True)
        slopes = (gradient @ call.v[in_k].double().mT).mul_(boost).sub_(mean).mul_(weights)
        for_q[in_q] = slopes @ call.k[in_k].double() * call.scale
        for_k.index_put_(in_k, slopes.mT @ call.q[in_q].double() * call.scale, accumulate=True)
        for_v.index_put_(in_k, weights.mul_(boost).mT @ gradient, accumulate=True)
    return (for_q, for_k, for_v, None)[: 3 + ("grad_input_mask" in call.given)]
