"""Runs Triton's front end as Triton-Ascend does, and lists the operations that it makes."""

from collections import defaultdict
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from kernelwright.compat.triton.interpreter_ops import Unsupported

DOT_PRECISIONS = ("ieee", "hf32")
_MOST_OPERATIONS = 20_000


class Listing:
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


def is_launch_option(name: str) -> bool:
    return hasattr(CUDAOptions, name)


def signature_of(kernel: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each parameter's type, and the values of those that are constants."""
    signature, constants = {}, {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None or isinstance(value, JITFunction | tl.constexpr):
            signature[parameter.name], constants[parameter.name] = "constexpr", tl.core._unwrap_if_constexpr(value)
        else:
            mocked = MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value
            signature[parameter.name] = parameter.annotation_type or mangle_type(mocked)
    return signature, constants


def listing_of(kernel: Any, signature: dict[str, Any], constants: dict[str, Any]) -> Listing:
    options = CUDAOptions(arch="sm90", sanitize_overflow=False, allowed_dot_input_precisions=DOT_PRECISIONS)
    vars(options).update(supported_fp8_dtypes=("fp8e5", "fp8e4nv"), max_num_imprecise_acc_default=0)
    context = ir.context()
    ir.load_dialects(context)
    # The verifiers would insist on powers of two.
    with (
        mock.patch.object(ir.module, "verify", lambda _: True),
        mock.patch.object(ir.OpState, "verify", lambda _: True),
    ):
        source = ASTSource(kernel, signature, constants)
        module = source.make_ir(None, options, {"min_dot_size": lambda *_: (1, 1, 1)}, {}, context)
    listing = Listing(module)
    listing.call(module.get_entry_func_name(), [])
    return listing
