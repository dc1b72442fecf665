"""Compiles a task, runs the emitted file on the GPU or in the interpreter, and compares it with PyTorch."""

import ast
import contextlib
import copy
import itertools
import json
import warnings

import hopper_model
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright import _core
from kernelwright.capture import capture_task
from kernelwright.compat.triton import interpreter
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import load_task

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {
    torch.float64: 1e-5,
    torch.float32: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0,
}
_numbers = itertools.count()


@contextlib.contextmanager
def _poisoned_memory():
    """New tensors start as NaN, so that an element which no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _run(model, inputs):
    """The results, then the inputs and buffers as the call left them."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(1)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=False):
        return [torch.as_tensor(leaf) for leaf in tree_leaves([model(*inputs), inputs, list(model.buffers())])]


def small_chip(cores):
    """A chip so slow that small tensors are planned as large ones are on a real one."""
    chip = _core.Chip("h100")
    chip.cores = cores
    chip.memory_bytes_per_s /= 1e4
    chip.float32_flops, chip.tf32_flops, chip.half_flops = (
        rate / (1e5 * cores) for rate in (chip.float32_flops, chip.tf32_flops, chip.half_flops)
    )
    return chip


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


class Compiled:
    """A task with its reference results. `precision` is given to every contraction."""

    def __init__(self, text, precision="float32", dynamic_axes=(), frozen=False):
        if DEVICE == "cpu":
            interpreter.install()
        self.task = load_task({"name": "task.py", "text": text, "eval": frozen})
        captured = json.loads(capture_task(self.task, dynamic_axes, frozen))
        self.other_shapes = captured.get("other_shapes", [])
        for operator in captured["operators"]:
            operator["precision"] = precision
        self.capture = json.dumps(captured)
        self.least_tolerance = 0 if precision == "float32" else 5e-3
        self.model = self.task.build_model(DEVICE)
        self.source = ""

    def use_inputs(self, inputs, exact=True):
        """With `exact`, PyTorch's own error against float64 widens the tolerance."""
        self.inputs = inputs
        self.eager = self.truth = _run(copy.deepcopy(self.model), inputs)
        if exact:
            self.truth = _run(copy.deepcopy(self.model).double(), tree_map_only(torch.Tensor, _widened, inputs))
        return self

    def use_shapes(self, shapes):
        self.task.input_shapes = shapes
        return self.use_inputs(self.task.draw_inputs(DEVICE))

    def compile(self, decisions=None, schedules=None, chip=None, target="triton"):
        return _core.compile_capture(self.capture, chip or _core.Chip("h100"), decisions or {}, schedules or {}, target)

    def random_variant(self, rng, target="triton"):
        """With any option for each decision but the whole module's, and any schedule for each step."""
        chip = rng.choice(
            [_core.Chip("h100"), _core.Chip("a100" if target == "triton" else "h200"), *map(small_chip, [1, 2, 8])]
        )
        decisions = {"module": "kernels"}
        while open_ones := [
            item
            for item in self.compile(decisions, None, chip, target)["decisions"].items()
            if item[0] not in decisions
        ]:
            for name, options in open_ones:
                own = [option for option in options if option != "library"]
                decisions[name] = rng.choice(options if rng.random() < 0.2 else own)
        steps = self.compile(decisions, None, chip, target)["schedules"]
        return self.compile(decisions, {key: rng.choice(names) for key, names in steps.items()}, chip, target)

    def load(self, compilation):
        self.source = compilation["source"]
        name = f"emitted_{next(_numbers)}"
        module = sources.execute(ast.parse(self.source), self.source, name + ".py", name + ".py", name, {})
        if DEVICE == "cpu" and hasattr(module, "CudaKernel"):
            hopper_model.install(module)
        model = self.task.construct(module.ModelNew, DEVICE)
        model.load_state_dict(self.model.state_dict())
        return model

    def faults(self, compilation, elementwise=False, where_finite=False, any_value=False, calls=1):
        """How each tensor differs. Errors count against a tensor's largest element, or else against each one.

        `where_finite` leaves out the elements that are not finite in eager or in float64. With `any_value`, the others
        need only be finite. The last of the `calls` counts.
        """
        model = self.load(compilation)
        with _poisoned_memory():
            results = [_run(model, self.inputs) for _ in range(calls)][-1]
        found = []
        for position, (got, eager, truth) in enumerate(zip(results, self.eager, self.truth, strict=True)):
            if (got.shape, got.dtype) != (eager.shape, eager.dtype):
                found.append((position, f"{got.dtype}{list(got.shape)} instead of {eager.dtype}{list(eager.shape)}"))
                continue
            wrong = ~got.isfinite() if any_value else self._wrong(got, eager, truth, elementwise)
            if where_finite:
                wrong &= eager.isfinite() & truth.isfinite()
            if wrong.any():
                first = wrong.nonzero()[0].tolist()
                text = f"{got[wrong][:4].tolist()} instead of {eager[wrong][:4].tolist()}"
                found.append((position, f"{int(wrong.sum())} of {wrong.numel()} wrong from {first}: {text}"))
        return found

    def _wrong(self, got, eager, truth, elementwise):
        if not got.is_floating_point() or got.numel() == 0:
            return (got != eager) & (got != truth)
        truth = truth.double()
        tolerance = max(TOLERANCES[got.dtype], self.least_tolerance)
        finite = truth.nan_to_num(0, 0, 0).abs()
        own_error = (eager.double() - truth).nan_to_num(0, 0, 0).abs().max()
        limit = tolerance * ((finite if elementwise else finite.max()) + 0.1) + 4 * own_error
        same = (got.double() == eager.double()) | (got.isnan() & eager.isnan())
        return ~(same | ((got.double() - truth).abs() <= limit))
