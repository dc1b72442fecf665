"""Keeps autograd from passing over the kernels in silence."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch


class NoGradients(torch.autograd.Function):
    """Ties a result to its sources, so that backpropagation fails here instead of leaving them out."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("these kernels are for inference and compute no gradients")


def inference_only(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_any_autocast_enabled():
            dtype = torch.get_autocast_dtype("cuda" if torch.is_autocast_enabled("cuda") else "cpu")
            if dtype != getattr(self, "built_under_autocast", None):
                raise ValueError(f"these kernels were not built under autocast to {dtype}: compile them again")
            with torch._C._DisableAutocast():  # the kernels have the casts in them
                return call(self, *args, **kwargs)
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        with torch.no_grad():
            results = forward(self, *args, **kwargs)
        tree = torch.utils._pytree
        is_flat = not kwargs and all(map(torch.is_tensor, args))
        given = args if is_flat else list(filter(torch.is_tensor, tree.tree_leaves([args, kwargs])))
        trained = itertools.islice((weight for weight in self.parameters() if weight.requires_grad), 1)
        sources = [*(tensor for tensor in given if tensor.requires_grad), *trained]
        tied = {id(tensor): tensor for tensor in given}

        def tie(result: torch.Tensor) -> Any:
            if id(result) not in tied:
                tied[id(result)] = NoGradients.apply(result, *sources)
            return tied[id(result)]

        if not sources:
            return results
        return tie(results) if isinstance(results, torch.Tensor) else tree.tree_map_only(torch.Tensor, tie, results)

    return call
