"""Runs Triton kernels on the CPU with a GPU's semantics.

Triton's own interpreter does the work. This module and `interpreter_ops` mend its gaps, and every kernel first goes
through the real compiler's front end, so that what a GPU would refuse is refused here too.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import driver
from triton.runtime import interpreter as stock
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.compat.torch.modes import no_dispatch_modes, no_function_modes
from kernelwright.compat.triton import interpreter_ops, interpreter_types, offline
from kernelwright.compat.triton.interpreter_ops import FailedAssertion, IllegalAddress, Unsupported
from kernelwright.compat.triton.kernels import line_of

__all__ = ["IllegalAddress", "Unsupported", "install", "installed", "note_progress", "on_progress"]

_builder = stock.interpreter_builder
_semantic = stock.interpreter_semantic
_GRID_LIMITS = (2**31 - 1, 65535, 65535)

on_progress: set[Callable[[], None]] = set()


def note_progress() -> None:
    """After each program, each step of a `for` loop, and each launch that is only traced."""
    for notify in on_progress:
        notify()


@dataclasses.dataclass
class _Pace:
    """How the launch under way is doing against its budget."""

    kernel: str = ""
    programs: int = 1
    budget_s: float = math.inf
    start_s: float = dataclasses.field(default_factory=time.process_time)
    begun: int = 1

    def advance(self) -> None:
        note_progress()
        spent = time.process_time() - self.start_s
        if spent > 1 and (total := spent * self.programs / self.begun) > self.budget_s:
            raise Unsupported(f"one launch of {self.kernel} would take over {total:.0f} s to interpret")


_pace = _Pace()


def install(
    capability: int = 90,
    shared_bytes: int | None = None,
    launch_budget_s: float = math.inf,
    front_end: Callable[..., None] | None = None,
) -> None:
    """From now on every `@triton.jit` kernel of this process runs on CPU tensors. TRITON_INTERPRET must not be set.

    With `shared_bytes`, kernels are also compiled to machine code and must fit in that much shared memory. A launch
    that is on course to outlast `launch_budget_s` raises Unsupported. `front_end` replaces the GPU's compiler.
    """
    offline.install(capability)
    _patches.cache_clear()
    _builder.__class__ = interpreter_ops.Builder
    precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    _builder.options = dataclasses.replace(
        _builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions
    )

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if front_end:
            front_end(kernel, grid, args, kwargs)
        compiled = None if front_end else offline.compile_kernel(kernel, args, kwargs, shared_bytes)
        if not warmup:
            _launch(kernel, grid, args, kwargs, launch_budget_s)
        return compiled

    JITFunction.run = run
    JITFunction.__call__ = lambda function, *args, **kwargs: _rewritten(function)(*args, **kwargs)
    Autotuner._bench = _rank_first_that_compiles


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """For a process that is not a worker: afterwards Triton is as it was."""
    patched = (JITFunction, "run"), (JITFunction, "__call__"), (Autotuner, "_bench"), (driver, "_active")
    with contextlib.ExitStack() as restorer:
        for owner, name in patched:
            restorer.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        install()
        yield


def _rank_first_that_compiles(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    if not hasattr(tuner, "first_config"):
        try:
            tuner.fn.run(*args, **{**kwargs, **config.all_kwargs(), "warmup": True})
            tuner.first_config = config
        except offline.SKIPPED_BY_AUTOTUNING:
            return [math.inf] * 3
    return [0.0 if config is tuner.first_config else 1.0] * 3


def _launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], budget_s: float) -> None:
    global _pace
    if kernel.is_gluon():
        raise Unsupported("the Gluon kernel compiles, but running it needs a GPU")
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    extents = (*(int(extent) for extent in (grid(bound.arguments) if callable(grid) else grid)), 1, 1)[:3]
    if any(extent > limit for extent, limit in zip(extents, _GRID_LIMITS, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument: the grid {extents} is past {_GRID_LIMITS}")
    _builder.allowed = {span: name for name, value in bound.arguments.items() for span in _address_ranges(value)}
    _builder.set_grid_dim(*extents)
    if (debug := bool(kwargs.get("debug", kernel.debug))) != _builder.options.debug:
        _builder.options = dataclasses.replace(_builder.options, debug=debug)
    scope = stock._LangPatchScope()
    try:
        for patch in _patches():
            scope.set_attr(*patch)
        with np.errstate(all="ignore"), no_dispatch_modes(), no_function_modes():
            values = [_argument(bound.arguments[p.name], p) for p in kernel.params]
            function, _pace = _rewritten(kernel), _Pace(kernel.__name__, math.prod(extents), budget_s)
            for z, y, x in itertools.product(*map(range, reversed(extents))):
                _builder.set_grid_idx(x, y, z)
                function(*values)
                _pace.advance()
                _pace.begun += 1
    except FailedAssertion as failure:
        raise IndexError(str(failure)).with_traceback(failure.__traceback__) from None
    except (Unsupported, IllegalAddress, AssertionError, MemoryError):
        raise
    except Exception as error:
        # The compiler has accepted this kernel.
        raise Unsupported(f"the interpreter cannot run {kernel.__name__}: {error!r}").with_traceback(
            error.__traceback__
        ) from None
    finally:
        scope.restore()


def _address_ranges(value: Any) -> Iterator[tuple[int, int]]:
    if isinstance(value, tuple):
        for item in value:
            yield from _address_ranges(item)
    elif isinstance(value, TensorWrapper | TensorDescriptor):
        yield from _address_ranges(value.base)
    elif isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _argument(value: Any, parameter: Any) -> Any:
    if parameter.is_constexpr:
        return tl.core._unwrap_if_constexpr(value)
    if parameter.annotation_type and isinstance(value, int | float):
        dtype = tl.str_to_ty(parameter.annotation_type, None)
        if not dtype.is_ptr():
            return _semantic.scalar_constant(value, dtype)
        _builder.allowed = None
        return tl.tensor(stock.TensorHandle(np.array([value], dtype=np.uint64), dtype), dtype)
    if type(value) is int and 2**31 <= value < 2**32:
        return _semantic.scalar_constant(value, tl.int64)
    if isinstance(value, float):
        return _semantic.scalar_constant(value, tl.float32)
    return _semantic.to_tensor(value) if isinstance(value, bool) else stock._implicit_cvt(value)


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """The attributes that a launch replaces, with their new values."""
    scope = stock._patch_lang(install)  # it looks for `tl` among a function's globals
    stock._patch_builtin(tl.core, _builder, scope)
    stock._patch_builtin(cuda_libdevice, _builder, scope)
    for name, function in vars(cuda_libdevice).items():
        if inspect.isfunction(getattr(libdevice, name, None)):
            scope.set_attr(libdevice, name, function)
    for owner in (tl.extra.cuda, gdc):  # here no launch starts before the last has ended
        scope.set_attr(owner, "gdc_wait", lambda: None)
        scope.set_attr(owner, "gdc_launch_dependents", lambda: None)
    for language in (tl, tl.core):
        scope.set_attr(language, "reduce", interpreter_ops.reduce)
        scope.set_attr(language, "associative_scan", interpreter_ops.associative_scan)
        scope.set_attr(language, "static_range", tl.static_range)
        scope.set_attr(language, "static_assert", tl.static_assert)
        scope.set_attr(language, "range", _run_time_range)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            scope.set_attr(tl.tensor, name, functools.partialmethod(member))
    scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    interpreter_types.remember_within(scope)
    patches = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return patches


def _run_time_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """The loop's variable is a tensor, as it is when compiled: it has `.to`, and divides and overflows as one."""
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    tensors = [_semantic.to_tensor(bound) for bound in (*bounds, 1 if step is None else step)]
    dtype = functools.reduce(_semantic.integer_promote_impl, (tensor.dtype for tensor in tensors))
    for index in range(*tensors):
        yield _semantic.scalar_constant(index, dtype)
        _pace.advance()


def _assigned(value: Any) -> Any:
    if isinstance(value, tuple):
        return stock._tuple_create(value, map(_assigned, value))
    return _semantic.to_tensor(tl.core._unwrap_if_constexpr(value), False)


def _logical(is_and: bool, *operands: Any) -> Any:
    """`and` and `or` stop early on constants, and work element by element on tensors."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return functools.reduce(_semantic.logical_and if is_and else _semantic.logical_or, tensors) if tensors else value


def _extreme(constant: Any, elementwise: str) -> Any:
    def apply(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, elementwise), values)
        return constant(*values)

    return apply


_BUILTINS = {
    "range": _run_time_range,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "_kw_assert": lambda *arguments: tl.device_assert(*arguments),
    "_kw_assigned": _assigned,
    "_kw_logical": _logical,
    "_kw_not": lambda value: _semantic.not_(value) if isinstance(value, tl.tensor) else not value,
}


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class _AsCompiled(ast.NodeTransformer):
    """Gives Python's syntax the meaning that Triton's compiler gives it."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("_kw_assigned", self.visit(node.value))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(
            ast.Expr(_call("_kw_assert", self.visit(node.test), node.msg or ast.Constant(""))), node
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, self.visit(value)) for value in node.values)
        return _call("_kw_logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_kw_not", node.operand) if isinstance(node.op, ast.Not) else node


def _as_interpreted(value: Any) -> Any:
    """What a name imported with `from ... import` stands for while the language is patched."""
    if inspect.isfunction(value) and value.__module__.startswith("triton.language"):
        return getattr(sys.modules[value.__module__], value.__name__, value)
    return value


def _rewritten(function: Any) -> Any:
    if "interpreted" not in vars(function):
        tree = ast.parse(function.src)
        definition = tree.body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
        for parameter in definition.args.args:
            parameter.annotation = None
        path, line = function.fn.__code__.co_filename, line_of(function)
        tree = ast.increment_lineno(ast.fix_missing_locations(_AsCompiled().visit(tree)), line - 1)
        names = {**_BUILTINS, **{name: _as_interpreted(v) for name, v in function.get_capture_scope().items()}}
        made: dict[str, Any] = {}
        exec(compile(tree, path, "exec"), names, made)
        function.interpreted = made[definition.name]
        function.interpreted.__defaults__ = function.fn.__defaults__
    return function.interpreted
