"""A plain function as a module, whose attributes are the variables that the function reads from outside itself."""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from kernelwright import _core
from kernelwright.compat.torch.trees import tree_leaves
from kernelwright.stand_in import is_users


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in filter(inspect.iscode, code.co_consts):
        yield from instructions_in(constant)


def _outer_names(function: FunctionType) -> list[str]:
    code, instructions = function.__code__, list(instructions_in(function.__code__))
    for it in instructions:
        if it.opname == "STORE_GLOBAL" or (it.opname == "STORE_DEREF" and it.argval in code.co_freevars):
            raise _core.UserError(f"{function.__name__} assigns to {it.argval}; keep such state in a module's buffer")
    read = {it.argval for it in instructions if it.opname == "LOAD_GLOBAL"}
    return [*code.co_freevars, *sorted(read & function.__globals__.keys())]


def _outer_value(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else function.__globals__[name]


def _is_followed(value: Any) -> bool:
    """The user's own functions, and the decorators around them."""
    if not isinstance(value, FunctionType):
        return False
    home = inspect.getmodule(inspect.unwrap(value))
    return home is None or home.__name__ == "__main__" or is_users(home)


class Function(torch.nn.Module):
    """So a tensor or a layer in a closure is a weight, and a number there is a setting that each call checks."""

    def __init__(self, function: Callable[..., Any], callers: tuple[Any, ...] = ()) -> None:
        super().__init__()
        self.owner = function.__self__ if inspect.ismethod(function) else None
        self.function = function.__func__ if inspect.ismethod(function) else function
        self.outer = torch.nn.Module()
        self.names: list[str] = []
        for name in _outer_names(self.function) if _is_followed(self.function) else ():  # type: ignore[arg-type]
            value = _outer_value(self.function, name)
            is_code = isinstance(value, ModuleType | type) or (inspect.isroutine(value) and not _is_followed(value))
            is_decorators = not is_users(inspect.getmodule(self.function.__code__)) and hasattr(function, "__wrapped__")
            if not is_code and not any(value is it for it in (*callers, function)):
                self.names += [name] if _is_followed(value) or not is_decorators else []
        self.follow((*callers, function))
        if not callers:
            self.register_forward_pre_hook(_following)

    def follow(self, callers: tuple[Any, ...]) -> None:
        """Takes each variable's present value."""
        for name in self.names:
            value, key = _outer_value(self.function, name), f"{name}_"  # which no module has a use of its own for
            held = getattr(self.outer, key, ...)
            if isinstance(held, Function) and held.function is value:
                held.follow((*callers, value))
            elif held is not value:
                if held is not ...:
                    delattr(self.outer, key)
                if type(value) is torch.Tensor:
                    self.outer.register_buffer(key, value)
                else:
                    setattr(self.outer, key, Function(value, callers) if _is_followed(value) else value)

    def _rebound(self) -> Callable[..., Any]:
        """The function, reading this module's attributes in the place of its variables."""
        function: Any = self.function
        if not self.names:
            return function
        held = {name: getattr(self.outer, f"{name}_") for name in self.names}
        values = {name: value._rebound() if isinstance(value, Function) else value for name, value in held.items()}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(CellType(values.pop(name)) if name in values else cell for name, cell in cells)
        names = {**function.__globals__, **values}
        rebound = FunctionType(function.__code__, names, None, function.__defaults__, closure)
        rebound.__kwdefaults__ = function.__kwdefaults__
        return rebound

    def _held_items(self) -> list[int]:
        held = [getattr(it.outer, f"{name}_") for it in self.modules() if isinstance(it, Function) for name in it.names]
        return list(map(id, tree_leaves(held)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args = args if self.owner is None else (self.owner, *args)
        if not torch.compiler.is_exporting():
            return self.function(*args, **kwargs)
        before, result = self._held_items(), self._rebound()(*args, **kwargs)
        if before != self._held_items():
            raise ValueError("the function changes a list or dict outside itself; pass that as an argument")
        return result

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function if self.owner is None else self.function.__get__(self.owner))


def _following(module: Function, arguments: Any) -> None:
    module.follow((module.function,))
