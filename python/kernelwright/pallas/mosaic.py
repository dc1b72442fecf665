"""Runs Mosaic GPU kernels without a GPU, in JAX's interpreter for them."""

import math
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernelwright.compat.triton.interpreter_ops import Unsupported
from kernelwright.pallas import jaxprs, kernels

# Each access to memory is a call into Python, of about a millisecond.
_MOST_PROGRAMS = 2048


def _run(jaxpr: Any, *arguments: Any) -> list[Any]:
    def apply(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name not in jaxprs.KERNELS:
            return jaxprs.bind(equation, operands, **jaxprs.rebuilt(equation, _run, lambda dtype: dtype))
        return jaxprs.bind(equation, operands, interpret=plgpu.InterpretGPUParams())

    return jaxprs.interpret(jaxpr, arguments, apply, lambda value, _: value)


def interpreted(jaxpr: Any, tree: Any, arrays: list[Any]) -> Any:
    """Compiled for the CPU. The kernels have been lowered for a GPU by now, so a failure here is the interpreter's."""
    if any(equation.primitive.name.startswith("inline_mgpu") for equation in jaxprs.all_equations(jaxpr)):
        raise Unsupported("a Mosaic GPU kernel with inline_mgpu needs a GPU")
    if (programs := sum(math.prod(kernel["grid"]) for kernel in kernels.described(jaxpr))) > _MOST_PROGRAMS:
        raise Unsupported(f"{programs} Mosaic GPU programs are too many to interpret: shrink the task with --set")
    try:
        return jax.jit(lambda *given: jax.tree.unflatten(tree, _run(jaxpr, *given))).lower(*arrays).compile()
    except Exception as error:
        raise Unsupported(f"JAX cannot interpret this Mosaic GPU kernel, so it needs a GPU: {error}") from None
