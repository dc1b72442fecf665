"""Loads a task in any dialect, and builds its model and inputs where they are needed."""

import ast
import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelwright.compat.torch.fakes import FakeTensorMode, is_faking
from kernelwright.compat.torch.modes import is_factory
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.worker.loading import gradients, paritybench, repeatable, sources
from kernelwright.worker.tensors import layouts, variation

MODEL_SEED = 42
_CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TaskError(Exception):
    """A fault of the task. The message is "file:line: cause"."""


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class OnDevice(TorchFunctionMode):
    """Makes new tensors on `device`, and sends there those that ask for CUDA."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)

    def _redirect(self, value: Any) -> Any:
        asks_for_cuda = isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"
        return self.device if asks_for_cuda else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if func is torch.Tensor.to:
            args = [self._redirect(argument) for argument in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self.device if isinstance(kwargs["device"], int) else self._redirect(kwargs["device"])
        elif is_factory(func):
            kwargs["device"] = self.device
        return func(*args, **kwargs)


@dataclass
class Task:
    """Under a FakeTensorMode, `build_model` and `draw_inputs` allocate nothing."""

    name: str
    module: ModuleType
    entry_point: str
    precision: str
    tree: ast.Module  # the source, with the overrides in it
    is_eval: bool = False
    input_shapes: list[list[int]] | None = None  # in place of those that the task draws
    generators: dict[str, Any] = field(default_factory=dict)  # the module's own, as they were when it had loaded
    # With `--train`, the shape and dtype of each float result.
    gradient_types: list[tuple[torch.Size, torch.dtype]] | None = None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns what the task's code raises into a TaskError."""
        with blamed(self.name):
            yield

    def init_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The same at every call, in every worker and on every device, even if the task draws them at random."""
        seed_all(MODEL_SEED)
        names = vars(self.module)
        now = {name: names[name] for name in self.generators}
        names.update(repeatable.generators_in(self.generators))
        try:
            with self.blamed(), repeatable.fixed_entropy(MODEL_SEED):
                values: Any = names.get("get_init_inputs", list)()
                values = [] if values is None else list(values)
        finally:
            names.update(now)
        if len(values) == 2 and isinstance(values[0], list | tuple) and isinstance(values[1], dict):
            return list(values[0]), values[1]
        return values, {}

    def construct(self, model_class: Callable[..., Any], device: str, seed: int = MODEL_SEED, mode: Any = None) -> Any:
        """Builds the reference's class or a candidate's from the task's constructor arguments, under `mode`."""

        def build() -> Any:
            has_own_generator = device not in ("cpu", "meta") and not is_faking()
            with repeatable.DrawingOnHost() if has_own_generator else contextlib.nullcontext():
                args, kwargs = self.init_arguments()
            seed_all(seed)
            with mode or contextlib.nullcontext():
                return model_class(*args, **kwargs)

        model = _make_on(device, seed, build)
        if isinstance(model, torch.nn.Module):
            for tensor in (*model.parameters(), *model.buffers()):
                if (placed := self._place(tensor, device)) is not tensor:
                    tensor.data = placed.detach()
            if self.is_eval:
                model.eval()
            if self.gradient_types is not None:
                gradients.add_backward_pass(model)
        return model

    def build_model(self, device: str = "cpu", seed: int = MODEL_SEED) -> torch.nn.Module:
        with self.blamed():
            model: torch.nn.Module = self.construct(getattr(self.module, self.entry_point), device, seed)
        return model

    def draw_inputs(self, device: str = "cpu", seed: int = 0) -> list[Any]:
        with self.blamed():
            drawn = _make_on(device, seed, self.module.get_inputs)
            inputs = list(drawn) if isinstance(drawn, list | tuple) else [drawn]
            if self.input_shapes:
                inputs = _resized(inputs, self.input_shapes)
            inputs = list(layouts.remade(inputs, lambda storage: self._place(storage, device)))
        if self.gradient_types is not None:
            inputs.append([torch.randn(shape, device=device).to(dtype) for shape, dtype in self.gradient_types])
        return inputs

    def take_gradients(self) -> None:
        """From here on, its models run their backward pass too."""

        def float_results(device: str) -> list[torch.Tensor]:
            with self.blamed(), OnDevice(device), torch.no_grad():
                return gradients.floats_in(self.build_model(device)(*self.draw_inputs(device)))

        try:
            with FakeTensorMode(allow_non_fake_inputs=True):
                results = float_results("cuda" if torch.cuda.is_available() else "cpu")
        except TaskError:
            results = float_results("cpu")
        self.gradient_types = [(result.shape, result.dtype) for result in results]

    def _place(self, tensor: torch.Tensor, device: str) -> torch.Tensor:
        dtype = _CASTS.get(self.precision, tensor.dtype) if tensor.dtype == torch.float32 else tensor.dtype
        return tensor.to(device=device, dtype=dtype)


def _resized(inputs: list[Any], shapes: list[list[int]]) -> list[Any]:
    remaining = iter(shapes)
    made: dict[tuple[int, ...], torch.Tensor] = {}

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if (shape := next(remaining)) == list(tensor.shape):
            return tensor
        return made.setdefault((id(tensor), *shape), layouts.ordered_like(tensor, variation.resized(tensor, shape)))

    return list(tree_map_only(torch.Tensor, resized, inputs))


def _make_on(device: str, seed: int, make: Callable[[], Any]) -> Any:
    """Code that only works on the CPU, with NumPy or a generator of its own, gets a second try there."""
    seed_all(seed)
    try:
        with OnDevice(device):
            return make()
    except (RuntimeError, TypeError) as error:
        if device == "cpu" or isinstance(error, torch.OutOfMemoryError):
            raise
    seed_all(seed)
    return make()


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    try:
        yield
    except (TaskError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        message = sources.describe(error)
        if inner := sources.locate_in_imported(error):
            message += f" (at {inner})"
        raise TaskError(message if sources.locate(error) else f"{name}: {message}") from error


def override(tree: ast.Module, overrides: Mapping[str, str], name: str) -> None:
    """Assigns each override right after the task does, so that constants derived from it follow."""
    constants: set[str] = set()
    body: list[ast.stmt] = []
    for statement in tree.body:
        body.append(statement)
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        assigned = {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        constants |= assigned
        for constant in sorted(assigned & overrides.keys()):
            try:
                value = ast.literal_eval(overrides[constant])
            except (ValueError, SyntaxError):
                raise TaskError(f"{name}: --set {constant}: {overrides[constant]!r} is not a Python literal") from None
            body.append(ast.increment_lineno(ast.parse(f"{constant} = {value!r}").body[0], statement.lineno - 1))
    if unknown := sorted(overrides.keys() - constants):
        known = ", ".join(sorted(constants)) or "none"
        raise TaskError(f"{name}: --set {unknown[0]}: the task has no such constant (it has: {known})")
    tree.body = body


def _find_entry_point(module: ModuleType, wanted: str, name: str) -> str:
    if callable(getattr(module, wanted or "Model", None)):
        return wanted or "Model"
    own = [
        key
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module) and value.__module__ == module.__name__
    ]
    if wanted or not own:
        raise TaskError(f"{name}:1: the task defines no class {wanted or 'Model'}")
    return own[-1]


def load_task(spec: Mapping[str, Any]) -> Task:
    """`spec` has `name` and `text`, and may have `overrides` and Task's other settings. Raises TaskError."""
    name, text = spec["name"], spec["text"]
    precision = spec.get("precision", "fp32")
    sys.modules.setdefault("_paritybench_helpers", paritybench)
    with blamed(name):
        tree = sources.parse(text, name)
        override(tree, spec.get("overrides", {}), name)
        seed_all(MODEL_SEED)
        placing = contextlib.nullcontext() if torch.cuda.is_available() else OnDevice("cpu")
        with placing, repeatable.fixed_entropy(MODEL_SEED):
            module = sources.execute_task(copy.deepcopy(tree), text, name)
    entry_point = _find_entry_point(module, spec.get("entry_point", ""), name)
    if not callable(getattr(module, "get_inputs", None)):
        raise TaskError(f"{name}:1: the task defines no function get_inputs")
    if precision == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    settings = spec.get("eval", False), spec.get("input_shapes"), repeatable.generators_in(vars(module))
    task = Task(name, module, entry_point, precision, tree, *settings)
    if spec.get("train"):
        task.take_gradients()
    return task
