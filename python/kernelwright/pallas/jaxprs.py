"""Walks jaxprs, and runs them with some equations changed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

Apply = Callable[[Any, list[Any]], Sequence[Any]]

KERNELS = {"pallas_call", "core_map", "mpmd_map"}
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr", "checkpoint", "remat2"}
_CALLS |= {"custom_vmap_call"}  # `plgpu.kernel` makes one
_CONTRACTIONS = {"dot_general", "conv_general_dilated"}


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those inside calls, loops and branches too, but not inside kernels. A plain call is not listed itself."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _CALLS:
            yield equation
        if equation.primitive.name not in KERNELS:
            for inner in core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Those inside kernels too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from all_equations(inner)


def has_contraction(jaxpr: Any) -> bool:
    """XLA compiles one by timing several ways to run it, on the device."""
    return any(equation.primitive.name in _CONTRACTIONS for equation in equations(jaxpr))


def interpret(jaxpr: Any, arguments: Sequence[Any], apply: Apply, constant: Callable[[Any, Any], Any]) -> list[Any]:
    """Has `apply` run each equation, with calls written out. `constant` makes a value of a literal and its type."""
    values = {name: constant(value, name.aval) for name, value in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name in _CALLS:
            callee = next(equation.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in equation.params)
            results: Sequence[Any] = interpret(callee, operands, apply, constant)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(equation: Any, operands: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params({**equation.params, **changes}))
    return list(results) if primitive.multiple_results else [results]


def rebuilt(equation: Any, run: Callable[..., Any], dtype_for: Callable[[Any], Any]) -> dict[str, Any]:
    """The equation's own jaxprs, such as a loop's body, each traced again as `run(jaxpr, *arguments)`."""

    def again(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(again, value))
        if not isinstance(value, core.Jaxpr):
            return value
        kinds: list[Any] = [name.aval for name in value.invars]
        arguments = [jax.ShapeDtypeStruct(kind.shape, dtype_for(kind.dtype)) for kind in kinds]
        return jax.make_jaxpr(lambda *given: run(value, *given))(*arguments)

    return {name: again(value) for name, value in equation.params.items() if any(core.jaxprs_in_params({name: value}))}


def without_kernels(jaxpr: Any, fill: Any, *arguments: Any) -> list[Any]:
    """What the results would be if no kernel wrote anything, and fresh memory held `fill`."""

    def apply(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name not in KERNELS:
            return bind(
                equation,
                operands,
                **rebuilt(equation, lambda body, *given: without_kernels(body, fill, *given), lambda dtype: dtype),
            )
        kept = {
            result: operands[operand]
            for operand, result in dict(equation.params.get("input_output_aliases", ())).items()
        }
        fresh = [jnp.full(name.aval.shape, fill).astype(name.aval.dtype) for name in equation.outvars]
        return [kept.get(position, value) for position, value in enumerate(fresh)]

    return interpret(jaxpr, arguments, apply, lambda value, _: value)


def live(jaxpr: Any) -> Any:
    """Without the equations that no result needs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
