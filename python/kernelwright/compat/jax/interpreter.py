"""Without the device, runs every kernel in Pallas's interpret mode, mended to compute as the device does."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.pallas import pallas_call, primitives
from jax._src.state import discharge, indexing

_TF32_BITS, _BFLOAT16_BITS = 10, 7
_PRESET_BITS = {"TF32_TF32_F32": _TF32_BITS, "F16_F16_F32": _TF32_BITS, "F16_F16_F16": _TF32_BITS}
_PRESET_BITS.update(BF16_BF16_F32=_BFLOAT16_BITS, BF16_BF16_BF16=_BFLOAT16_BITS, BF16_BF16_F32_X3=15)


def _lower_kernel(context: Any, *operands: Any, interpret: Any, **parameters: Any) -> Any:
    """Whatever the kernel says, it is interpreted for the CPU, and really lowered for any other platform."""
    interpret = (interpret or True) if "cpu" in context.module_context.platforms else False
    return pallas_call._pallas_call_lowering(context, *operands, interpret=interpret, **parameters)


def _store(context: Any, *flat: Any, args_tree: Any, **parameters: Any) -> Any:
    """JAX writes a masked element's old value back, which may undo another element's store to the same place."""
    _, transforms, _, mask = args_tree.unflatten(flat)
    places = transforms[-1].indices if transforms and mask is not None else ()
    if places and all(not isinstance(place, indexing.Slice) for place in places) and jnp.ndim(places[0]):
        moved = jnp.where(mask, places[0], transforms[-1].shape[0])
        flat = tuple(moved if leaf is places[0] else leaf for leaf in flat)
    return primitives._swap_discharge_rule(context, *flat, args_tree=args_tree, **parameters)


def _significand_bits(precision: Any, is_for_tpu: bool) -> int | None:
    """What a matrix unit keeps of a float32 operand; None if it is as good as all."""
    if isinstance(precision, lax.DotAlgorithmPreset) and precision != lax.DotAlgorithmPreset.DEFAULT:
        return _PRESET_BITS.get(precision.name)
    asked = precision[0] if isinstance(precision, tuple) else lax.Precision.DEFAULT
    if asked == lax.Precision.HIGHEST:
        return None
    return _TF32_BITS if not is_for_tpu else 15 if asked == lax.Precision.HIGH else _BFLOAT16_BITS


def _lower_dot(plain: Any, is_for_tpu: bool, context: Any, *operands: Any, precision: Any, **parameters: Any) -> Any:
    bits = _significand_bits(precision, is_for_tpu)
    if bits is not None and all(aval.dtype == jnp.float32 for aval in context.avals_in):
        rounding = mlir.lower_fun(lambda *both: [lax.reduce_precision(x, 8, bits) for x in both])
        operands = tuple(rounding(context.replace(avals_out=context.avals_in), *operands))
    return plain(context, *operands, precision=None, **parameters)


@functools.cache
def install(is_for_tpu: bool) -> None:
    mlir.register_lowering(pallas_call.pallas_call_p, _lower_kernel)
    discharge.register_discharge_rule(primitives.swap_p)(_store)
    plain = mlir._platform_specific_lowerings["cpu"][lax.dot_general_p].rule
    mlir.register_lowering(lax.dot_general_p, functools.partial(_lower_dot, plain, is_for_tpu), platform="cpu")
