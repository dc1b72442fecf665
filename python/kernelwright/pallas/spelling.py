"""Spells a primitive's call as Python, for the operators that are left to JAX."""

import enum
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernelwright.capture.spelling import CaptureError, sequence

_SCATTERS = {"scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max", "scatter-sub"}


def spelled(value: Any) -> str:
    """Raises CaptureError for what has no spelling that needs only `jnp` and `lax`."""
    if isinstance(value, np.generic | np.ndarray):
        return spelled(value.tolist())
    if isinstance(value, enum.Enum) and hasattr(lax, type(value).__name__):
        return f"lax.{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return f'jnp.dtype("{value.name}")'
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, bool | str | complex) or value is None:
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))
    if isinstance(value, tuple | list):
        text = sequence([spelled(item) for item in value], isinstance(value, tuple))
        return f"lax.{type(value).__name__}{text}" if hasattr(lax, type(value).__name__) else text
    raise CaptureError(f"a {type(value).__name__} cannot be written down")


def spelled_array(value: Any, dtype: Any) -> str:
    return f'jnp.array({spelled(np.asarray(value, dtype).tolist())}, "{jnp.dtype(dtype).name}")'


def spelled_call(equation: Any, operands: list[str]) -> str:
    name, parameters = equation.primitive.name, dict(equation.params)
    if name in _SCATTERS:
        function = name.replace("-", "_")
        del parameters["update_jaxpr"], parameters["update_consts"]
    elif getattr(lax, f"{name}_p", None) is equation.primitive and not equation.effects:
        function = f"{name}_p.bind"
    else:
        raise CaptureError(f"{name} is not in jax.lax")
    return (
        f"lax.{function}({', '.join([*operands, *(f'{key}={spelled(value)}' for key, value in parameters.items())])})"
    )
