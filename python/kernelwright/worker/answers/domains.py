"""Checks indices and probabilities before an operator gets them: on a GPU a bad one would cost the CUDA context."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.tensors.operators import Enough, by_name, name_of

_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy"}
_ALONG_AN_AXIS |= {"index_fill", "index_reduce"}


def _bounded(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[torch.Tensor, float]]:
    """Each tensor that must lie between zero and some value, with that value."""
    name = name_of(operator).strip("_")
    if name in _ALONG_AN_AXIS and args[0].dim():
        yield args[2], args[0].shape[args[1]] - 1
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], len(args[0]) - 1
    elif name == "take":
        yield args[1], args[0].numel() - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        labels, ignored = args[1], by_name(operator, args, kwargs)["ignore_index"]
        yield labels.masked_fill(labels == ignored, 0), args[0].shape[min(1, args[0].dim() - 1)] - 1
    elif name == "binary_cross_entropy":
        yield from ((args[0], 1), (args[1], 1))
    elif name == "bernoulli":
        chances = by_name(operator, args, kwargs).get("p", args[0])
        yield from [(chances, 1)] if isinstance(chances, torch.Tensor) else []
    elif name in ("multinomial", "poisson"):
        yield args[0], torch.finfo(args[0].dtype).max
        yield from [((args[0].sum(-1) == 0).int(), 0)] if name == "multinomial" else []
    elif name == "assert_async":
        yield (args[0] == 0).int(), 0
    elif name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[axis] - 1
            axis += index.dim() if is_mask else 1


class DomainCheck(TorchDispatchMode):
    """Raises IndexError. A negative index counts from the end, but kernels need allow for one only if the task has any.

    `survey` is the check of a call on the task's own inputs. With it, the call ends after as many checks as that made.
    """

    def __init__(self, survey: "DomainCheck | None" = None) -> None:
        super().__init__()
        self.checks, self.saw_negative = 0, False
        self._allows_negative: bool = survey is None or survey.saw_negative
        self._last: int | None = survey.checks if survey is not None else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check(func, args, kwargs or {})
        if self.checks == self._last:
            raise Enough
        return func(*args, **(kwargs or {}))

    def check(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for values, most in _bounded(func, args, kwargs):
            low, high = torch.stack(values.aminmax()).tolist() if values.numel() else (0, most)
            may_wrap = self._allows_negative and name_of(func).strip("_") in (
                "index",
                "index_put",
                "take",
                "index_fill",
            )
            if not ((-most - 1 if may_wrap else 0) <= low and high <= most):
                raise IndexError(f"{name_of(func)} takes values from 0 to {most}, and gets {low:g} to {high:g}")
            self.saw_negative |= low < 0
            self.checks += 1
