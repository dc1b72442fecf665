"""Keeps on the device the sizes and conditions that depend on data, and makes one graph of a loop's iterations.

Where `forward` reads a tensor's values, it is handed a stand-in (`values`). A function that branches or loops on one is
run statement by statement (`statements`). What comes of it is ordinary operators on tensors that are padded to a bound.
If any of that fails, a loop is unrolled, and in the end `forward` is traced as it is.
"""

import ast
import collections
import contextlib
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelwright.capture import frames, geometry
from kernelwright.capture.misreadings import CaughtError, overwrites
from kernelwright.capture.spelling import CaptureError, ControlFlowError
from kernelwright.capture.staging import effects, indexing, rowwise, rules, statements, terms, writes
from kernelwright.capture.staging.definitions import definition_of
from kernelwright.capture.staging.statements import Interpreter, Plan
from kernelwright.capture.staging.terms import Unstageable, workspace
from kernelwright.capture.staging.values import Items, Listed, Staged, settled, staged
from kernelwright.compat.torch.functional import FunctionalTensor
from kernelwright.compat.torch.modes import no_function_modes
from kernelwright.compat.torch.tensors import version_of
from kernelwright.compat.torch.tracing import graph_so_far
from kernelwright.plain_values import PlainValues
from kernelwright.worker.tensors.operators import ALLOCATORS, FILLED_ALLOCATORS

__all__ = ["Plan", "Unstageable", "settle", "staging", "traced"]

Result = TypeVar("Result")

_FEWEST_STAGED = 24  # iterations of a loop that depends on no data
_MOST_TRIES = 24
_ON_THE_HOST = {"__bool__", "__int__", "__index__", "__float__"}
_TO_PYTHON = {"item", "tolist", "equal", "allclose", *_ON_THE_HOST}
_SELECTING = {"nonzero", "argwhere", "masked_select", "bincount"}
_INDEXING = {"__getitem__", "__setitem__", "index_select", "embedding", "index_add_", "index_copy_", "index_put_"}
_TAKING_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # from their second tensor


class _Again(BaseException):
    """The plan has changed."""


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list | dict) and not isinstance(value, Listed):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def settle(value: Any) -> Any:
    """With a tensor or a number of the trace for each stand-in."""
    if isinstance(value, Staged):
        return settled(value)
    if isinstance(value, Items):
        return tuple(map(settle, value))
    if isinstance(value, Listed):
        return settled(value.rows).tolist() if value.has_numbers else list(map(settle, value))
    if not any(isinstance(it, Staged | Listed | Items) for it in _leaves(value)):
        return value
    if isinstance(value, slice):
        return slice(*settle((value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: settle(item) for key, item in value.items()}
    return (tuple if isinstance(value, tuple) else list)(map(settle, value))


def _plain(value: Any) -> Any:
    """A stand-in that stands for nothing but a tensor is that tensor."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    is_plain = type(value) is Staged and not value.axes and not value.term.free and not value.is_shared
    return settled(value) if is_plain and not value.term.is_static else value


def _selects(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name in ("__getitem__", "__setitem__"):
        items = args[1] if isinstance(args[1], tuple) else args[1:2]
        ends = [end for it in items if isinstance(it, slice) for end in _leaves(it)]
        masks = [it for it in items if indexing.is_mask(it) and it.dim()]
        return any(map(torch.is_tensor, ends)) or (name == "__getitem__" and bool(masks))
    if name in ("arange", "narrow"):
        return any(map(torch.is_tensor, args[name == "narrow" :]))
    return name in _SELECTING or (func is torch.where and len(args) + len(kwargs) == 1)


def _gains_by_statements(node: ast.AST) -> bool:
    return isinstance(node, ast.For) or (isinstance(node, ast.Name) and node.id in ("<type>", "<is>"))


def _storages(value: Any) -> set[int]:
    with no_function_modes():
        return {geometry.storage_of(it) for it in _leaves(value) if isinstance(it, torch.Tensor)}


class _Staging(TorchFunctionMode):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.subscripts: collections.Counter[tuple[FrameType, int]] = collections.Counter()
        self.frozen: list[tuple[torch.Tensor, int]] = []  # with the versions that they must keep

    def interpret(self, frame: FrameType | None, if_it_helps: bool) -> None:
        """Starts again with that function run by statements, if it can be and is not yet."""
        if frame is None or frames.MARK in frame.f_globals or frame.f_code in self.plan.functions:
            return
        if frame.f_code.co_name.startswith("<"):  # a comprehension
            return self.interpret(frame.f_back, if_it_helps)
        definition = definition_of(frame.f_code)
        if definition and (not if_it_helps or any(map(_gains_by_statements, ast.walk(definition)))):
            self.plan.functions.add(frame.f_code)
            raise _Again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaves = list(_leaves((args, kwargs)))
        if any(isinstance(it, Staged | Listed) for it in leaves):
            return self.on_staged(func, name, args, kwargs)
        tensors = [it for it in leaves if isinstance(it, torch.Tensor)]
        if (name in _TO_PYTHON or _selects(func, name, args, kwargs)) and all(map(terms.can_follow, tensors)):
            self.plan.is_used = True
            self.interpret(frames.caller(), if_it_helps=name not in _ON_THE_HOST)
            return func(*args) if name in _ON_THE_HOST else self.on_staged(func, name, args, kwargs)
        if name == "__getitem__" and any(type(it) is int for it in leaves):
            self.count_subscript()
        if workspace().guard is not None or workspace().loops:
            return self.conditionally(func, name, args, kwargs, tensors)
        result = func(*args, **kwargs)
        rules.note_result(func, args, kwargs, result)
        return result

    def count_subscript(self) -> None:
        if frame := frames.caller():
            self.subscripts[frame, frame.f_lasti] += 1
            if self.subscripts[frame, frame.f_lasti] == _FEWEST_STAGED:
                self.interpret(frame, if_it_helps=True)

    def conditionally(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        """A call on plain tensors, which eager may make any number of times."""
        if overwrites(name) or (name in _INDEXING and len(tensors) > 1):
            return self.on_staged(func, name, args, kwargs)
        graph = graph_so_far()
        with no_function_modes():
            last, versions = next(iter(reversed(graph.nodes))), list(map(version_of, tensors))
        result = func(*args, **kwargs)
        with no_function_modes():
            has_effect = versions != list(map(version_of, tensors))
        for node in reversed(graph.nodes):
            if node is last:
                break
            has_effect |= hasattr(node.target, "tags") and rowwise.may_fail(node.target)
        if has_effect:
            raise Unstageable(f"whether {name} runs depends on data")
        read = tensors[:1] if name in _TAKING_A_FORM else [] if name in ALLOCATORS | FILLED_ALLOCATORS else tensors
        for loop in workspace().loops if name in _TO_PYTHON or _storages(result) - _storages(read) else ():
            loop.read += read
        return result

    def on_staged(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        self.plan.is_used = True
        if name in _ON_THE_HOST:
            self.interpret(frames.caller(), if_it_helps=False)
            raise Unstageable("Python needs a number that depends on data")
        if overwrites(name):
            try:
                return _overwrite(func, name, args, kwargs)
            except TypeError as error:  # for which Python would try the operator that does not overwrite
                raise Unstageable(f"{name} is given what it has no rule for") from error
        if kwargs.get("inplace"):
            return _replace(args[0], name, func, args, {**kwargs, "inplace": False})
        if (out := kwargs.pop("out", None)) is not None:
            return _replace(out, name, func, args, kwargs)
        try:
            if name.startswith("index_") and f"{name}_" in writes.RULES and not workspace().loops:
                return writes.RULES[f"{name}_"](settle(args[0]).clone(), *args[1:], **kwargs)
            return _plain(rules.apply(func, args, kwargs))
        except (Unstageable, TypeError) as refusal:
            if workspace().guard is not None or workspace().loops:
                raise
            try:
                return self.on_copies(func, args, kwargs)
            except (IndexError, RuntimeError):
                raise refusal from None

    def on_copies(self, func: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch runs it. If that gives a view of a copy, a write to either side would not show on the other."""
        values = [it for it in _leaves((args, kwargs)) if isinstance(it, Staged)]
        plain = settle(args), settle(kwargs)
        originals = _storages((args, kwargs))
        result = func(*plain[0], **plain[1])
        if shared := _storages(result) & _storages(plain) - originals:
            sources = terms.beneath([it.term for it in values if it.is_shared])
            tensors = [it.tensor for it in sources if isinstance(it, terms.Given)]
            tensors += [it for it in _leaves(plain) if _storages(it) & shared]
            with no_function_modes():
                self.frozen += [(it, version_of(it)) for it in tensors]
            for value in values:
                value.is_shared = True
        return result


def _overwrite(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    target = args[0]
    if isinstance(target, torch.Tensor) and name in writes.RULES:
        return writes.RULES[name](*args, **kwargs)
    pure = getattr(torch.Tensor, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)
    return _replace(target, name, pure, args, kwargs)


def _replace(target: Any, name: str, pure: Any, args: Any, kwargs: Any) -> Any:
    """Gives it the values that `pure` returns."""
    if pure is None or not (target.may_change if isinstance(target, Staged) else isinstance(target, torch.Tensor)):
        raise Unstageable(f"{name} overwrites a tensor that depends on data")
    new = staged(rules.apply(pure, args, kwargs))
    if isinstance(target, torch.Tensor) and (new.axes or new.term.shape == target.shape):
        writes.write(target, ..., new)
    elif isinstance(target, Staged) and (new.axes, new.term.shape) == (target.axes, target.term.shape):
        target.term = terms.cast(new.term, target.dtype)
    else:
        raise Unstageable(f"{name} changes a tensor's shape")
    return target


@contextlib.contextmanager
def _interpreted(function: FunctionType, plan: Plan) -> Iterator[None]:
    """Whoever holds the function, its calls go to the interpreter."""
    code, signature = function.__code__, inspect.signature(function, follow_wrapped=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        return Interpreter(function, code, dict(bound.arguments), plan).call()

    cells = ", ".join(f"cell_{i}" for i in range(len(code.co_freevars)))
    names: dict[str, Any] = {}
    exec(f"def outer({cells}):\n return lambda *a, **k: (...).__call__(*a, **k) if True else [{cells}]", names)
    forwarding: CodeType = names["outer"](*code.co_freevars).__code__
    function.__code__ = forwarding.replace(
        co_consts=tuple(call if it is ... else it for it in forwarding.co_consts),
        co_names=(*forwarding.co_names, *effects.names_in(code)),
    )
    try:
        yield
    finally:
        function.__code__ = code


@contextlib.contextmanager
def staging(plan: Plan, device: str) -> Iterator[None]:
    assign, listed, encode = torch.nn.Module.__setattr__, FunctionalTensor.tolist, PlainValues.encoded

    def guarded_assign(layer: torch.nn.Module, name: str, value: Any) -> None:
        if (workspace().guard is not None or workspace().loops) and sys._getframe(1) is frames.caller():
            raise Unstageable("whether an attribute is assigned depends on data")
        assign(layer, name, settle(value))

    def to_list(tensor: Any) -> Any:  # a traced tensor's own would not ask the mode
        if terms.can_follow(tensor) and torch.overrides.has_torch_function_unary(tensor):
            return torch.overrides.handle_torch_function(torch.Tensor.tolist, [tensor], tensor)
        return listed(tensor)

    def encoded(values: PlainValues, value: Any, *args: Any) -> Any:  # what the Python API does with the results
        return encode(values, settle(value) if isinstance(value, Staged | Listed | Items) else value, *args)

    with contextlib.ExitStack() as scopes:
        for function in gc.get_referrers(*plan.functions) if plan.functions else ():
            if isinstance(function, FunctionType) and function.__code__ in plan.functions:
                scopes.enter_context(_interpreted(function, plan))
        scopes.enter_context(mock.patch.object(torch.nn.Module, "__setattr__", guarded_assign))
        scopes.enter_context(mock.patch.object(FunctionalTensor, "tolist", to_list))
        scopes.enter_context(mock.patch.object(PlainValues, "encoded", encoded))
        scopes.enter_context(terms.new_workspace(device))
        with (mode := _Staging(plan)):
            yield
        with no_function_modes():
            if any(version_of(tensor) != version for tensor, version in mode.frozen):
                raise Unstageable("a tensor is overwritten while a view whose size depends on data is in use")


def traced(trace: Callable[[Plan | None], Result], plan: Plan) -> Result:
    """`trace` enters `staging` with the plan that it is given, if any."""
    refusal = None
    for _ in range(_MOST_TRIES):
        plan.staged, plan.is_used = [], False
        try:
            return trace(plan)
        except _Again:
            continue
        except Exception as error:
            if (not plan.is_used and not plan.functions) or (isinstance(error, CaughtError) and not plan.staged):
                raise
            refusal = error if isinstance(error, Unstageable) else None
            if not plan.staged:
                break
            plan.loops[plan.staged[-1]] = plan.loops.get(plan.staged[-1], statements.WHOLE) + 1
    try:
        return trace(None)
    except Exception as error:
        if refusal is None or type(error) is CaptureError:
            raise
        message = f"what forward does depends on a tensor's values: {refusal}"
        raise ControlFlowError(message).with_traceback(refusal.__traceback__) from None
