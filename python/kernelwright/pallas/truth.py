"""Runs a jaxpr in float64. Tracing the task again would keep the dtypes it names, and draw other random numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelwright.pallas import jaxprs

_DTYPE_PARAMETERS = ("new_dtype", "dtype", "preferred_element_type", "out_dtype")


def wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widened(value: Any) -> Any:
    return value if value.dtype == wide(value.dtype) else value.astype(wide(value.dtype))


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    name, parameters = equation.primitive.name, equation.params
    quantises = name == "convert_element_type" and parameters["new_dtype"].itemsize < 4
    if name == "bitcast_convert_type":
        operands = [operands[0].astype(equation.invars[0].aval.dtype)]
    if quantises or name == "bitcast_convert_type":
        return [_widened(value) for value in jaxprs.bind(equation, operands)]
    changes = {key: wide(parameters[key]) for key in _DTYPE_PARAMETERS if parameters.get(key) is not None}
    if "precision" in parameters:
        changes["precision"] = None
    changes.update(jaxprs.rebuilt(equation, in_float64, wide))
    return [_widened(value) for value in jaxprs.bind(equation, operands, **changes)]


def in_float64(jaxpr: Any, *arguments: Any) -> list[Any]:
    """Every equation is promoted, but for casts to types narrower than float32. 64-bit types must be on."""

    def constant(value: Any, aval: Any) -> Any:
        return jax.numpy.asarray(value, wide(aval.dtype))

    return jaxprs.interpret(jaxpr, arguments, _apply, constant)
