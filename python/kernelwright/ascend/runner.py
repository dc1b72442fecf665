"""Holds a model on the NPU, and calls it for a worker.

    runner.py FOLDER

Each byte from FOLDER's pipe `requests` says that the file `message` holds a request. The reply takes its place, and
a byte goes to `replies`. Tensors travel on the host.
"""

import contextlib
import importlib
import math
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl

# The package's own __init__ needs the native extension, which was built for another Python.
sys.modules["kernelwright"] = ModuleType("kernelwright")
sys.modules["kernelwright"].__path__ = [str(Path(__file__).parents[1])]
from kernelwright.compat.torch.modes import TorchDispatchMode  # noqa: E402
from kernelwright.compat.torch.trees import tree_leaves  # noqa: E402
from kernelwright.compat.triton.kernels import around_launches  # noqa: E402
from kernelwright.worker.loading import candidate_file, npu_names, sources  # noqa: E402
from kernelwright.worker.loading.task import load_task, seed_all  # noqa: E402
from kernelwright.worker.tensors import layouts  # noqa: E402

npu = importlib.import_module("torch_npu").npu


@triton.jit
def kernelwright_call_begins(flag):  # type: ignore[no-untyped-def]
    """Its rows part the calls in msprof's table."""
    tl.store(flag, 1)


class _Operators(TorchDispatchMode):
    """Notes PyTorch's operators, and poisons new memory so that an earlier answer cannot show through."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view:
            self.names[name] = None
        return result.fill_(math.nan if result.is_floating_point() else 0) if "empty" in name else result


@contextlib.contextmanager
def _launches(are_skipped: bool) -> Iterator[dict[str, dict[str, Any]]]:
    found: dict[str, dict[str, Any]] = {}

    def recorded(run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        blank = {"name": kernel.__name__, "line": kernel.fn.__code__.co_firstlineno, "launches": 0}
        found.setdefault(kernel.__name__, blank)["launches"] += not kwargs.get("warmup")
        return None if are_skipped else run(kernel, *args, **kwargs)

    with around_launches(recorded):
        yield found


def _moved(values: Any, device: str) -> Any:
    return layouts.remade(values, lambda storage: storage.to(device, copy=True))


def _same(first: Any, second: Any) -> bool:
    return bool(torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second)


class Runner:
    def load(self, task: dict[str, Any], text: str | None, name: str) -> None:
        """Without a candidate's `text`, the model is the task's own."""
        self.task = load_task(task)
        self.flag = torch.zeros(1, dtype=torch.int32, device="npu")
        self.model_class = getattr(self.task.module, self.task.entry_point)
        if text is not None:
            names = {name: value for name, value in vars(self.task.module).items() if not name.startswith("__")}
            module = candidate_file.load(text, name, names)
            self.model_class = candidate_file.find_class(module, self.task.entry_point, names, name)

    def _state(self) -> dict[str, torch.Tensor]:
        is_module = isinstance(self.model, torch.nn.Module)
        return dict([*self.model.named_parameters(), *self.model.named_buffers()]) if is_module else {}

    def build(self) -> tuple[dict[str, torch.Tensor], list[str]]:
        """A new model's state, and the names of its parameters."""
        self.model = self.task.construct(self.model_class, "npu")
        state = self._state()
        return _moved(state, "cpu"), [name for name, value in state.items() if isinstance(value, torch.nn.Parameter)]

    def _call(self, arguments: Any, state: Any, seed: int, scope: Any, skips_kernels: bool) -> dict[str, Any]:
        for name, tensor in self._state().items() if state is not None else ():
            tensor.copy_(state[name])
        arguments = _moved(arguments, "npu")
        seed_all(seed)
        npu.manual_seed(seed)
        kernelwright_call_begins[(1,)](self.flag)
        with _launches(skips_kernels) as launches, scope:
            result = self.model(*arguments)
        npu.synchronize()
        found = _moved({"result": result, "arguments": arguments, "state": self._state()}, "cpu")
        return {**found, "kernels": list(launches.values())}

    def call(self, arguments: Any, state: Any, seed: int, is_watched: bool, replays: bool) -> dict[str, Any]:
        """With `replays`, also whether the result is the same when Triton's launches are skipped."""
        operators = _Operators()
        found = self._call(arguments, state, seed, operators if is_watched else contextlib.nullcontext(), False)
        found.update(operators=list(operators.names), survives=False)
        with contextlib.suppress(Exception):  # without its kernels it may do anything
            if replays:
                bare = tree_leaves(self._call(arguments, state, seed, _Operators(), True)["result"])
                found["survives"] = all(map(_same, bare, tree_leaves(found["result"])))
        return found

    def repeat_reference(self, calls: int) -> None:
        self.build()
        for seed in range(calls):
            self._call(self.task.draw_inputs("cpu", seed), None, seed, contextlib.nullcontext(), False)


def main(folder: Path) -> None:
    npu_names.has_npu = True
    torch.set_grad_enabled(False)
    runner = Runner()
    with open(folder / "requests", "rb", 0) as requests, open(folder / "replies", "wb", 0) as replies:
        while requests.read(1):
            handler, arguments = torch.load(folder / "message", weights_only=False)
            try:
                torch.save({"result": getattr(runner, handler)(**arguments)}, folder / "message")
            except Exception as error:
                failure = (type(sources.causes(error)[-1]).__name__, sources.describe(error), traceback.format_exc())
                torch.save({"failure": failure}, folder / "message")
            replies.write(b".")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
