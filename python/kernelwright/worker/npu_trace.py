"""Traces each kernel that is launched on a pretended NPU. The supervisor holds the traces against the chip's limits."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource, CompilationError
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from kernelwright.worker import kernel_source, launches, offline, sources
from kernelwright.worker.interpreter_ops import Unsupported

DOT_PRECISIONS = ("ieee", "hf32")
# Triton-Ascend's own launch options have these names or prefixes.
_OPTIONS = ["num_", "enable_", "disable_", "limit_auto_", "inject_", "tile_mix_", "force_simt_", "set_workspace_"]
_OPTIONS += ["multibuffer", "debug", "unit_flag", "sync_solver", "compile_mode", "auto_", "optimize_", "sanitize_"]
_MOST_OPERATIONS = 20_000

_traces: dict[Any, dict[str, Any]] = {}
_tuned: set[Any] = set()
_unreported: dict[Any, dict[str, Any]] = {}
_reported: set[Any] = set()


class _Flattener:
    """Lists a module's operations in order, with calls inlined and values numbered. A loop's body ends with "end"."""

    def __init__(self, module: Any) -> None:
        self.regions: dict[int, list[Any]] = defaultdict(list)
        everything: list[Any] = []
        module.walk(everything.append)
        for op in everything[:-1]:  # the last is the module itself
            self.regions[op.get_block().get_parent().id()].append(op)
        self.functions = {op.get_str_attr("sym_name"): op for op in everything if op.get_name() == "tt.func"}
        self.types: list[str] = []
        self.operations: list[tuple[str, list[int], list[int]]] = []

    def _define(self, values: list[Any], numbers: dict[int, int]) -> list[int]:
        for value in values:
            numbers[value.id()] = len(self.types)
            self.types.append(str(value.get_type()))
        return [numbers[value.id()] for value in values]

    def _body(self, op: Any, region: int) -> tuple[list[Any], list[Any]]:
        body = self.regions[op.get_region(region).id()]
        blocks = {inner.get_block().id(): inner.get_block() for inner in body}.values()
        return body, [block.arg(i) for block in blocks for i in range(block.get_num_arguments())]

    def call(self, name: str, arguments: list[int]) -> list[int]:
        body, parameters = self._body(self.functions[name], 0)
        numbers = {value.id(): number for value, number in zip(parameters, arguments, strict=False)}
        self._define(parameters[len(arguments) :], numbers)
        return self._list(body, numbers)

    def _list(self, body: list[Any], numbers: dict[int, int]) -> list[int]:
        returned: list[int] = []
        for op in body:
            name = op.get_name()
            operands = [numbers[op.get_operand(i).id()] for i in range(op.get_num_operands())]
            results = [op.get_result(i) for i in range(op.get_num_results())]
            if len(self.operations) > _MOST_OPERATIONS:
                raise Unsupported(f"a kernel of more than {_MOST_OPERATIONS} operations cannot be checked for an NPU")
            if name == "tt.call":
                made = self.call(op.get_flat_symbol_ref_attr("callee"), operands)
                numbers.update(zip((value.id() for value in results), made, strict=True))
            elif name in ("tt.return", "scf.yield", "scf.condition"):
                returned = returned or operands
            elif name.startswith("scf."):
                bodies = [self._body(op, region) for region in range(op.get_num_regions())]
                self.operations.append((name, operands, self._define([v for _, some in bodies for v in some], numbers)))
                yielded = [number for inner, _ in bodies for number in self._list(inner, numbers)]
                self.operations.append(("end", yielded, self._define(results, numbers)))
            else:
                self.operations.append((name, operands, self._define(results, numbers)))
        return returned


def _trace(kernel: Any, signature: dict[str, Any], constants: dict[str, Any]) -> dict[str, Any]:
    options = CUDAOptions(arch="sm90", sanitize_overflow=False, allowed_dot_input_precisions=DOT_PRECISIONS)
    vars(options).update(supported_fp8_dtypes=("fp8e5", "fp8e4nv"), max_num_imprecise_acc_default=0)
    context = ir.context()
    ir.load_dialects(context)
    # The verifiers would insist on powers of two.
    with (
        mock.patch.object(ir.module, "verify", lambda _: True),
        mock.patch.object(ir.OpState, "verify", lambda _: True),
    ):
        try:
            source = ASTSource(kernel, signature, constants)
            module = source.make_ir(None, options, {"min_dot_size": lambda *_: (1, 1, 1)}, {}, context)
        except CompilationError as error:
            hidden = sources.causes(error)[-1].__context__
            if isinstance(hidden, Unsupported):
                raise hidden from None
            raise
    flat = _Flattener(module)
    flat.call(module.get_entry_func_name(), [])
    return {
        "name": kernel.__name__,
        "line": launches.line_of(kernel),
        "types": flat.types,
        "operations": flat.operations,
        "settings": {name: v for name, v in constants.items() if type(v) is int and abs(v) < 2**62},
        "pointers": [spelling for spelling in signature.values() if str(spelling).startswith("*")],
        "standalone": kernel_source.standalone(kernel, signature, constants),
    }


def record(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises what the compiler's front end raises. Needs no tensor's contents."""
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    for name in options:
        if not name.startswith(tuple(_OPTIONS)) and not hasattr(CUDAOptions, name):
            raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() - options.keys()})
    bound.apply_defaults()
    signature, constants = {}, {}
    for parameter in kernel.params:
        value = bound.arguments[parameter.name]
        if parameter.is_constexpr or value is None or isinstance(value, JITFunction | tl.constexpr):
            signature[parameter.name], constants[parameter.name] = "constexpr", tl.core._unwrap_if_constexpr(value)
        else:
            mocked = MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value
            signature[parameter.name] = parameter.annotation_type or mangle_type(mocked)
    key = (kernel.cache_key, repr(signature), repr(constants))
    if key not in _traces:
        _traces[key] = _trace(kernel, signature, constants)
    extents = grid(bound.arguments) if callable(grid) else grid
    programs = min(math.prod(map(int, (1,) if extents is None else extents)), 2**62)
    launch = {"programs": programs, "multibuffer": bool(options.get("multibuffer", True))}
    if (identity := (key, *launch.values())) not in _reported:
        _unreported[identity] = {**_traces[key], **launch, "is_tuned": kernel.cache_key in _tuned}


def new_launches() -> list[dict[str, Any]]:
    """Those that differ from all that were returned before."""
    found = list(_unreported.values())
    _reported.update(_unreported)
    _unreported.clear()
    return found


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Inside, a launch is recorded and not run, and an autotuner records every configuration that compiles."""

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        record(kernel, grid, args, kwargs)

    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        kernel = tuner.fn
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        _tuned.add(kernel.cache_key)
        try:
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except offline.SKIPPED_BY_AUTOTUNING:
            return [math.inf] * 3
        return [0.0] * 3

    with mock.patch.object(JITFunction, "run", run), mock.patch.object(Autotuner, "_bench", bench):
        yield
