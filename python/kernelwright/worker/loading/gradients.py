"""For `--train`: makes a call of a model its forward and backward pass, so that gradients are judged as outputs are.

The call takes one more argument, a gradient for each float result. The task draws those with its other inputs, so they
are varied as the inputs are, and no candidate can know them.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from kernelwright.compat.torch.trees import tree_leaves, tree_map_only


def floats_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _trained(model: Any) -> dict[str, torch.Tensor]:
    own = dict(model.named_parameters())
    names = vars(model).get("judged_weights") or {name: name for name in own}
    return {name: own[it] for name, it in names.items() if it in own and own[it].requires_grad}


@functools.cache
def _class_with_gradients(base: Any) -> type:
    def call(self: Any, *arguments: Any) -> dict[str, Any]:
        *given, gradients = arguments
        given = tree_map_only(torch.Tensor, lambda it: it.detach().requires_grad_(it.is_floating_point()), given)
        inputs, weights = floats_in(given), _trained(self)
        sources = [*inputs, *weights.values()]
        # In this thread, where the judge watches the launches.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            result = base.__call__(self, *given)
            pairs = [pair for pair in zip(floats_in(result), gradients, strict=False) if pair[0].requires_grad]
            if not pairs:
                raise RuntimeError("no result of forward has a gradient: give it a backward pass")
            outputs, gradients = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, sources, gradients, materialize_grads=True)
        return {
            "forward": tree_map_only(torch.Tensor, torch.Tensor.detach, result),
            "input gradients": dict(enumerate(found[: len(inputs)])),
            "weight gradients": dict(zip(weights, found[len(inputs) :], strict=True)),
        }

    return type(base)(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def add_backward_pass(model: torch.nn.Module) -> None:
    base: type = type(model)
    model.__class__ = _class_with_gradients(base)


def name_weights(model: torch.nn.Module, own_names: Mapping[str, str]) -> None:
    """A candidate gives its gradients under the reference's names."""
    vars(model)["judged_weights"] = dict(own_names)
