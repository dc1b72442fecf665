"""The reference's worker for a JAX task. It is PyTorch's, but for how the reference is measured, run and timed."""

import contextlib
import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import torch

from kernelwright.pallas import device, jaxprs, truth
from kernelwright.pallas.bridge import Bridge
from kernelwright.pallas.leaves import arrays_in
from kernelwright.pallas.task import load_task
from kernelwright.worker import reference as shared

_own = SimpleNamespace()
_session = shared._own


def __getattr__(handler: str) -> Any:
    return getattr(shared, handler)


def start(on_gpu: bool, is_for_tpu: bool) -> None:
    _session.device = device.start(on_gpu, is_for_tpu)


def warm_up() -> None:
    if _session.device == "cuda":
        shared.warm_up()
        device.wake()


def describe(task: dict[str, Any]) -> dict[str, Any]:
    loaded = _session.task = load_task(task)
    with loaded.blamed():
        # What is timed as plain JAX is the function inside any jit around the whole.
        is_jitted = isinstance(loaded.entry, jax.stages.Wrapped)
        _own.outline = loaded.outline(loaded.entry.__wrapped__ if is_jitted else loaded.entry)
        _own.traced = _own.outline.trace()
    inputs = arrays_in(_own.outline.arguments)
    return {"shapes": [array.shape for array in inputs], "dtypes": [array.dtype.name for array in inputs]}


def _bytes(arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays if hasattr(array, "dtype"))


def prepare(task: dict[str, Any]) -> dict[str, Any]:
    equations = list(jaxprs.equations(_own.traced.jaxpr))
    sizes = sorted(_bytes(name.aval for name in equation.outvars) for equation in equations)
    names = {"dot_general": "mm", "conv_general_dilated": "convolution"}
    return {
        "input_bytes": _bytes(arrays_in(_own.outline.arguments)),
        "state_bytes": _bytes(arrays_in(_own.outline.callee)),
        "output_bytes": _bytes(_own.traced.jaxpr.out_avals),
        "peak_bytes": sum(sizes[-3:]),
        "complete": True,
        "keeps_batch": False,
        "operators": [names.get(equation.primitive.name, equation.primitive.name) for equation in equations],
    }


@functools.cache
def _jitted() -> Any:
    return _own.traced.lower().compile()


@functools.cache
def _in_float64() -> Any:
    arrays = [jax.ShapeDtypeStruct(array.shape, truth.wide(array.dtype)) for array in _own.outline.arrays]
    with jax.enable_x64(True):
        lowered = jax.jit(functools.partial(truth.in_float64, _own.traced.jaxpr)).lower(*arrays)
        return lowered.compile({"xla_gpu_autotune_level": 0})


def _run(*arrays: Any) -> Any:
    if torch.get_default_dtype() != torch.float64:  # which is how the float64 run is asked for
        return _own.outline.bound(arrays)()
    return jax.tree.unflatten(_own.traced.out_tree, _in_float64()(*arrays))


def compile_peers() -> None:
    """Nobody is waiting for the GPU now, so whatever compiles without it does."""
    with device.memory_errors():
        if not jaxprs.has_contraction(_own.traced.jaxpr):
            _jitted()
    with contextlib.suppress(Exception):  # the comparison meets the same error, and reports it
        _in_float64()


def _model() -> Bridge:
    model: Bridge = _session.task.build_model(_session.device)
    return model


def compile_on_device() -> None:
    with _session.task.blamed(), device.memory_errors():
        _jitted()


def open_exchange(**request: Any) -> dict[str, Any]:
    _model().run = _run
    return shared.open_exchange(**request)


def compare(truth_share: float, **request: Any) -> dict[str, Any] | None:
    """The truth covers the whole batch: each other size of it would be compiled anew."""
    with jax.enable_x64(True):
        return shared.compare(truth_share=math.ceil(truth_share), **request)


def time_round(count: int, seed: int | None) -> list[float]:
    with _session.task.blamed():
        return _model().time_round(_own.outline.bound, _session.arguments[:count], shared.keep_outputs)


def time_peer(name: str, count: int) -> list[float]:
    return _model().time_round(
        lambda arrays: functools.partial(_jitted(), *arrays), _session.arguments[:count], lambda *_: None
    )


def device_ms(repeats: int) -> list[float]:
    return [device.busy_ms(_own.outline.bound(_model().arrays_for(_session.arguments[0])))]


def peer_device_ms() -> float:
    return device.busy_ms(functools.partial(_jitted(), *_model().arrays_for(_session.arguments[0])))
