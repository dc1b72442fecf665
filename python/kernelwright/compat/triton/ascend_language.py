"""Makes Triton take what Triton-Ascend takes, and refuse what it refuses, so that the interpreter can run it."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import triton._utils
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice as portable_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import driver
from triton.runtime import interpreter as stock

from kernelwright.compat.triton.front_end import DOT_PRECISIONS
from kernelwright.compat.triton.interpreter_ops import Unsupported

_IN_LIBDEVICE = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh cyl_bessel_i0 div_rn div_rz erf
    erfinv exp exp2 expm1 fast_dividef fast_expf finitef float_as_int floor fma fmod hypot ilogb isinf isnan ldexp
    lgamma log log10 log1p log2 nearbyint nextafter pow round rsqrt signbit sin sinh sqrt sqrt_rn tan tanh trunc"""
_ALSO_IN_MATH = "atan atan2 finitef ilogb isinf isnan ldexp log1p pow rint round tan tanh"
_ONLY_ON_DEVICE = """extract_slice flip gamma gather_out_to_ub get_element index_put index_select index_select_simd
    insert_slice isfinited parallel reciprocal relu sync_block_all sync_block_set sync_block_wait"""

_stock_dot, _stock_load = tl.dot, tl.load
_stock_precision = TritonSemantic._str_to_dot_input_precision


@tl.core.builtin
def dot(*args: Any, allow_tf32: Any = None, _semantic: Any = None, **kwargs: Any) -> Any:
    assert not allow_tf32, "allow_tf32 is not supported: use input_precision='hf32' on Ascend"
    return _stock_dot(*args, _semantic=_semantic, **kwargs)


@tl.core.builtin
def load(*args: Any, care_padding: Any = True, _semantic: Any = None, **kwargs: Any) -> Any:
    return _stock_load(*args, _semantic=_semantic, **kwargs)


@tl.core.builtin
def hint(*_: Any, _semantic: Any = None, **__: Any) -> None:
    """Advice to the compiler, which changes no value."""


def _dot_precision(semantic: Any, name: str) -> Any:
    """HF32 has at least TF32's bits."""
    assert name in DOT_PRECISIONS, f"input_precision {name!r} is invalid: use 'ieee' or 'hf32' on Ascend"
    return stock._ir.INPUT_PRECISION.TF32 if name == "hf32" else _stock_precision(semantic, name)


def _arange(semantic: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
    if not isinstance(start, int) or not isinstance(end, int):
        raise ValueError("arange's arguments must be of type tl.constexpr")
    if not 0 <= start < end < 2**31:
        raise ValueError("arange's end must be greater than its start, and fit in int32")
    block = tl.block_type(tl.int32, [end - start])
    return semantic.tensor(semantic.builder.create_make_range(block.to_ir(semantic.builder), start, end), block)


def _lookup(module: str, known: str) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name in known.split():
            return getattr(cuda_libdevice, name)
        if name in _ONLY_ON_DEVICE.split():
            raise Unsupported(f"the interpreter has no {module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _extension(name: str) -> Any:
    if name in ("compile_hint", "multibuffer"):
        return getattr(tl, name)
    raise AttributeError(name) if name.startswith("_") else Unsupported(f"the interpreter has no extension.{name}")


def _add_module(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    parent, _, last = name.rpartition(".")
    setattr(sys.modules[parent], last, module)


@tl.core.builtin
def _elsewhere(*_: Any, _semantic: Any = None, **__: Any) -> None:
    raise ImportError("triton.language.extra.libdevice is empty on Ascend")


def install() -> None:
    """Before the interpreter's own `install`."""
    for package in ("triton.language.extra.ascend", "triton.language.extra.cann"):
        _add_module(package)
        _add_module(f"{package}.libdevice", __getattr__=_lookup(f"{package}.libdevice", _IN_LIBDEVICE))
    _add_module("triton.language.extra.cann.extension", __getattr__=_extension)
    vars(tl).update(dot=dot, load=load, compile_hint=hint, multibuffer=hint, tanh=cuda_libdevice.tanh)
    vars(tl).update(__getattr__=_lookup(tl.__name__, ""))
    vars(tl.math).update(__getattr__=_lookup(tl.math.__name__, _ALSO_IN_MATH))
    for name, function in list(vars(portable_libdevice).items()):
        if inspect.isfunction(function):
            setattr(portable_libdevice, name, _elsewhere)
    TritonSemantic.arange = _arange
    TritonSemantic._str_to_dot_input_precision = _dot_precision
    triton._utils.is_power_of_two = lambda extent: extent > 0


def set_device(soc: str, cube_cores: int, vector_cores: int) -> None:
    """After the interpreter's `install`."""
    builder = stock.interpreter_builder
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=DOT_PRECISIONS)
    cores = {"num_aicore": cube_cores, "num_vectorcore": vector_cores}
    driver.active.utils = SimpleNamespace(get_device_properties=lambda device: cores)
    driver.active.get_current_target = lambda: GPUTarget("npu", soc, 0)
