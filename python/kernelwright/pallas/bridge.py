"""A JAX model as a PyTorch module, so that the judge varies, exchanges and compares its arrays as it does tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch

from kernelwright.capture.spelling import Names
from kernelwright.pallas import device
from kernelwright.pallas.leaves import arrays_in, is_array, leaves_of, with_arrays
from kernelwright.worker.calling import calls


@dataclass
class Outline:
    """A call with shapes in the place of its arrays: first a model's own, then the arguments'."""

    callee: Any
    arguments: list[Any]

    @property
    def arrays(self) -> list[Any]:
        return arrays_in([self.callee, self.arguments])

    def bound(self, arrays: Sequence[Any]) -> Callable[[], Any]:
        callee, arguments = with_arrays([self.callee, self.arguments], arrays)
        return functools.partial(callee, *arguments)

    def trace(self) -> Any:
        def forward(*arrays: Any) -> Any:
            return self.bound(arrays)()

        return jax.jit(forward).trace(*self.arrays)


class Bridge(torch.nn.Module):
    """Its parameters are the arrays among the model's attributes. `run` takes them, and then the arguments' arrays."""

    run: Callable[..., Any]

    def __init__(self, callee: Any) -> None:
        super().__init__()
        names = Names(dir(self))
        for path, leaf in leaves_of(callee):
            if is_array(leaf):
                self.register_parameter(names.fresh(path), torch.nn.Parameter(device.to_torch(leaf), False))

    def arrays_for(self, arguments: Any) -> list[jax.Array]:
        return [device.to_jax(tensor) for tensor in (*self.parameters(), *arrays_in(arguments))]

    def forward(self, *arguments: Any) -> Any:
        with device.memory_errors():
            return jax.tree.map(device.to_torch, self.run(*self.arrays_for(arguments)))

    def time_round(
        self,
        bind: Callable[[list[jax.Array]], Callable[[], Any]],
        arguments: list[Any],
        keep: Callable[[int, Any], None],
    ) -> list[float]:
        """Times `bind(arrays)()` until its results are ready. Handing arrays over is not part of that."""
        bound = [(bind(self.arrays_for(each)),) for each in arguments]
        with device.memory_errors():
            device.wake()
            return calls.time_round(
                finished, bound, None, lambda slot, result: keep(slot, jax.tree.map(device.to_torch, result))
            )


def finished(call: Callable[[], Any]) -> Any:
    return jax.block_until_ready(call())
