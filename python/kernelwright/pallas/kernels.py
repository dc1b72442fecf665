"""Reads from a jaxpr which Pallas kernels it launches, with what grids and blocks, and what it leaves to XLA."""

import math
import re
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kernelwright.compat.jax.pallas import block_shape, is_counted, kernel_name
from kernelwright.pallas import jaxprs

_BACKENDS = {"triton": "triton", "mosaic": "mosaic_tpu", "mosaic_gpu": "mosaic_gpu"}
_FREE = {"reshape", "squeeze", "stop_gradient", "copy", "new_ref", "freeze", "empty", "empty_ref"}


def library_calls(jaxpr: Any) -> list[str]:
    """But for reshapes, and for arrays that are filled with a number."""

    def is_work(equation: Any) -> bool:
        fills = equation.primitive.name == "broadcast_in_dim" and isinstance(equation.invars[0], core.Literal)
        return equation.primitive.name not in jaxprs.KERNELS | _FREE and not fills

    return list(dict.fromkeys(equation.primitive.name for equation in jaxprs.equations(jaxpr) if is_work(equation)))


def primitives(jaxpr: Any) -> list[str]:
    def name_of(equation: Any) -> str:
        name: str = equation.primitive.name
        return "fori_loop" if name == "while" and is_counted(equation) else name

    return sorted(set(map(name_of, jaxprs.all_equations(jaxpr))))


def _stores_whole(jaxpr: Any, ref: Any) -> bool:
    """Whether all of `ref` is stored to, with no mask and under no condition."""
    return any(
        equation.primitive.name == "swap"
        and equation.invars[0] is ref
        and equation.outvars[0].aval.shape == ref.aval.shape
        for equation in jaxpr.eqns
    )


def _overhang(mapping: Any, grid: tuple[Any, ...], block: list[int]) -> int:
    """By how many positions the last program's block passes the array's end, on the axis where that is most."""
    if len(mapping.index_map_jaxpr.invars) != len(grid) or not all(isinstance(size, int) for size in grid):
        return 0
    if all(size and extent % size == 0 for extent, size in zip(mapping.array_aval.shape, block, strict=True)):
        return 0
    starts = mapping.compute_start_indices_interpret([np.int32(size - 1) for size in grid])
    return max(
        int(start) + size - end for start, size, end in zip(starts, block, mapping.array_aval.shape, strict=True)
    )


def _blocks(equation: Any) -> list[dict[str, Any]]:
    body, grid = equation.params["jaxpr"], equation.params["grid_mapping"]
    refs = body.invars[grid.slice_block_ops]
    aliased = {operand - grid.num_index_operands for operand, _ in equation.params["input_output_aliases"]}
    blocks = []
    for position, (mapping, ref) in enumerate(zip(grid.block_mappings, refs, strict=True)):
        block = block_shape(mapping)
        is_stored = _stores_whole(body, ref)
        blocks.append(
            {
                "shape": block,
                "array": mapping.array_aval.shape,
                "element_bytes": mapping.array_aval.dtype.itemsize,
                "in_vmem": _is_vmem(mapping.block_aval),
                "overwrites_operand": position < grid.num_inputs and position not in aliased and is_stored,
                "overhang_written": _overhang(mapping, grid.grid, block) if is_stored else 0,
            }
        )
    return blocks


def _is_vmem(aval: Any) -> bool:
    return aval.memory_space is None or str(aval.memory_space).lower().rpartition(".")[2] in ("vmem", "default")


def _line_of(body: Any) -> int | None:
    """`plgpu.kernel` wraps a kernel in a function of JAX's own."""
    is_wrapped = (body.debug_info.func_filename or "").startswith(jax.__path__[0])
    return None if is_wrapped else body.debug_info.func_lineno


def _described(equation: Any) -> dict[str, Any]:
    parameters = equation.params
    body, settings = next(iter(core.jaxprs_in_params(parameters))), parameters.get("compiler_params")
    package = type(
        settings if settings is not None else parameters.get("mesh") or parameters.get("meshes", [None])[0]
    ).__module__
    kernel: dict[str, Any] = {
        "name": kernel_name(body.debug_info.func_name),
        "line": _line_of(body),
        "backend": _BACKENDS.get(package.rpartition(".")[0].rpartition(".")[2], ""),
        "interpreted": bool(parameters.get("interpret")),
        "settings": {key: value for key, value in getattr(settings, "__dict__", {}).items() if type(value) is int},
        "argument_bytes": sum(
            math.prod(name.aval.shape) * name.aval.dtype.itemsize for name in (*equation.invars, *equation.outvars)
        ),
        "grid": [],
        "blocks": [],
        "scratch": [],
    }
    if equation.primitive.name == "pallas_call":
        grid = parameters["grid_mapping"]
        scratch = [name.aval for name in body.invars[grid.slice_scratch_ops]]
        kernel.update(
            grid=[size if isinstance(size, int) else 0 for size in grid.grid],
            blocks=_blocks(equation),
            scratch=[{"shape": aval.shape, "element_bytes": aval.dtype.itemsize} for aval in scratch if _is_vmem(aval)],
            backend=kernel["backend"] or ("mosaic_tpu" if scratch or grid.num_index_operands else ""),
        )
    elif meshes := parameters.get("meshes"):
        kernel["grid"] = list(getattr(meshes[0], "grid", ()))
    return kernel


def described(jaxpr: Any) -> list[dict[str, Any]]:
    """One entry for each place where a kernel is called."""
    with jax.ensure_compile_time_eval():
        return [
            _described(equation) for equation in jaxprs.equations(jaxpr) if equation.primitive.name in jaxprs.KERNELS
        ]


def own_name(launched: str, names: list[str]) -> str:
    """The kernel's name in the jaxpr: XLA numbers those that share one, and Mosaic adds to it."""
    fits = [name for name in names if re.fullmatch(rf"{re.escape(name)}(_mosaic_gpu_kernel)?(_+\d+)?", launched)]
    return max(fits, key=len, default=launched)
