"""Pallas's insides."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.interpreters import mlir
from jax._src.lib import cuda_path
from jax._src.pallas import core, utils

HAS_TRITON = jax.__version_info__ < (0, 12)
# What a lowered kernel for a GPU calls.
CUSTOM_CALLS = ["mosaic_gpu_v2"]

if HAS_TRITON:
    from jax._src.pallas.triton import lowering as triton_lowering
    from jax.experimental.pallas import triton as plgpu

    CUSTOM_CALLS.append(plgpu.CUSTOM_CALL_TARGET_NAME)


def ptxas_of_xla() -> str:
    return f"{cuda_path}/bin/ptxas"


def block_shape(mapping: Any) -> list[int]:
    return [int(size) for size in core._get_block_shape(mapping.block_shape)]


def is_counted(loop: Any) -> bool:
    """Whether a `while` equation is a `fori_loop`."""
    given = loop.params
    condition, body = given["cond_jaxpr"].jaxpr, given["body_jaxpr"].jaxpr
    matched, _ = utils.pattern_match_while_to_fori_loop(condition, given["cond_nconsts"], body, given["body_nconsts"])
    return matched is not None


def kernel_name(function_name: str) -> str:
    return str(mlir.sanitize_name(function_name))


@contextlib.contextmanager
def keeping_triton_ir(kept: dict[str, str]) -> Iterator[None]:
    """The IR of each kernel that is lowered to Triton meanwhile is verified, and kept under its name."""
    if not HAS_TRITON:
        yield
        return
    lower = triton_lowering.lower_jaxpr_to_triton_module

    def recorded(*args: Any, **kwargs: Any) -> Any:
        result: Any = lower(*args, **kwargs)
        result.module.operation.verify()
        kept[result.module.operation.attributes["sym_name"].value] = str(result.module)
        return result

    with mock.patch.object(triton_lowering, "lower_jaxpr_to_triton_module", recorded):
        yield
