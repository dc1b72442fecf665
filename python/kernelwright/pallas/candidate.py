"""The candidate's worker for a JAX task. The candidate is traced once, and only what was traced is ever run."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import torch

from kernelwright.pallas import device, jaxprs, kernels, lowering, mosaic
from kernelwright.pallas.task import load_task
from kernelwright.worker import candidate as shared
from kernelwright.worker.calling import calls, stopwatch
from kernelwright.worker.calling.exchange import spec_of
from kernelwright.worker.loading import candidate_file
from kernelwright.worker.watching import launches
from kernelwright.worker.watching.watch import relative_gap

_own = SimpleNamespace(jaxpr=None, lowered=None, triton_ir={})
_session = shared._own

attach, build = shared.attach, shared.build


def start(on_gpu: bool = True, is_for_tpu: bool = False) -> None:
    _session.device = device.start(on_gpu, is_for_tpu)


def warm_up() -> None:
    if _session.device == "cuda":
        stopwatch.stopwatch()
        device.wake()


def simulate(**_: Any) -> None:
    """`start` has set the interpreter up."""


def inspect(task: dict[str, Any], text: str, name: str, chip: lowering.Chip | None) -> None:
    """Loads and traces the candidate at the task's sizes, without allocating its arrays."""
    loaded = _session.task = load_task(task)
    names = {key: value for key, value in vars(loaded.module).items() if not key.startswith("__")}
    wanted = (f"{loaded.entry_point}New", "ModelNew", "pallas_kernel", loaded.entry_point, task.get("entry_point", ""))
    with lowering.pretending(chip):
        defined = vars(candidate_file.load(text, name, names))
        own = [defined[key] for key in wanted if callable(defined.get(key)) and defined[key] is not names.get(key)]
        if not own:
            wish = (
                f"class {loaded.entry_point}New" if isinstance(loaded.entry, type) else f"function {loaded.entry_point}"
            )
            raise candidate_file.MissingClass(f"{name} defines no {wish} and no pallas_kernel")
        _session.model_class = own[0]
        _own.outline = loaded.outline(own[0])
    _trace(chip)


def _trace(chip: lowering.Chip | None) -> None:
    with lowering.pretending(chip):
        traced = _own.outline.trace()
    _own.chip, _own.tree, _own.jaxpr = chip, traced.out_tree, jaxprs.live(traced.jaxpr)


def _jitted() -> Any:
    def forward(*arrays: Any) -> Any:
        return jax.tree.unflatten(_own.tree, jax.extend.core.jaxpr_as_fun(_own.jaxpr)(*arrays))

    return jax.jit(forward)


def lower(chip: lowering.Chip | None) -> None:
    """For a chip that is not here, or without one for this machine's GPU."""
    if chip != _own.chip:  # each equation remembers the device that it was traced for
        _trace(chip)
    with lowering.plain_errors():
        if chip:
            _own.lowered = lowering.exported(_jitted(), _own.outline.arrays, chip, _own.triton_ir)
        else:
            _own.lowered = _lowered().as_text()


@functools.cache
def _lowered() -> Any:
    return _jitted().lower(*_own.outline.arrays)


@functools.cache
def _compiled() -> Any:
    if _session.device == "cpu" and any(kernel["backend"] == "mosaic_gpu" for kernel in kernels.described(_own.jaxpr)):
        return mosaic.interpreted(_own.jaxpr, _own.tree, _own.outline.arrays)
    return _lowered().compile()


def primitives() -> list[str]:
    return kernels.primitives(_own.jaxpr)


def load(**_: Any) -> dict[str, bool]:
    if _session.device == "cuda" and not jaxprs.has_contraction(_own.jaxpr):
        _compiled()
    return {"autotunes": False}


def load_alone(task: dict[str, Any], text: str, name: str) -> Callable[[], Any]:
    """A call of the candidate on inputs of its own, for a profiler."""
    inspect(task, text, name, None)
    arrays = _session.task.construct(_session.model_class, "cuda").arrays_for(_session.task.draw_inputs("cuda"))
    return lambda: jax.block_until_ready(_compiled()(*arrays))


def rehearse(on_all_cores: bool) -> None:
    """`load` has compiled all that can be without the GPU."""


def _replay_gaps(outputs: list[torch.Tensor]) -> list[float]:
    """How far the outputs are from what they would be if no kernel ran, and fresh memory held NaN or zero."""
    if kernels.described(_own.jaxpr) and not kernels.library_calls(_own.jaxpr):
        return []
    arrays, gaps = _session.model.arrays_for(_session.arguments[0]), []
    for fill in (math.nan, 0.0):
        found = jax.jit(functools.partial(jaxprs.without_kernels, _own.jaxpr, fill))(*arrays)
        replayed = calls.outputs_of(jax.tree.unflatten(_own.tree, map(device.to_torch, found)))
        gaps.append(max(map(relative_gap, (tensor for _, tensor in replayed), outputs), default=0.0))
    return gaps


def run(seed: int, replay: bool, **_: Any) -> dict[str, Any]:
    _session.model.run = _compiled()
    outputs = calls.outputs_of(_session.model(*_session.arguments[0]))
    calls.publish(outputs, _session.exchange.layout["outputs"], _session.exchange, 0)
    found = {
        "outputs": [spec_of(*output) for output in outputs],
        "written_bytes": sum(tensor.nbytes for _, tensor in outputs),
        "overrun_bytes": 0,
        "operators": [],
        "replay_gaps": _replay_gaps([tensor for _, tensor in outputs]) if replay else [],
    }
    del outputs
    calls.settle(_session.free_memory)
    return found


def find_landmarks() -> dict[str, Any]:
    return {}


def time_round(count: int, seed: int | None) -> list[float]:
    times: list[float] = _session.model.time_round(
        lambda arrays: functools.partial(_compiled(), *arrays), _session.arguments[:count], shared.publish_timed
    )
    return times


def device_ms(repeats: int) -> list[float]:
    return [device.busy_ms(functools.partial(_compiled(), *_session.model.arrays_for(_session.arguments[0])))]


def pallas_kernels(listings: bool) -> dict[str, Any]:
    if _own.jaxpr is None:
        return {"kernels": [], "library_calls": [], "jaxpr": "", "stablehlo": ""}
    found = kernels.described(_own.jaxpr)
    if listings and _own.lowered:
        texts = (
            lowering.listings_offline(found, _own.triton_ir, _own.chip)
            if _own.chip
            else lowering.listings(found, _lowered())
        )
        for kernel, each in zip(found, texts, strict=True):
            kernel["listings"] = launches.shortened(each)
    texts_of_all = launches.shortened({"jaxpr": str(_own.jaxpr), "stablehlo": _own.lowered or ""})
    return {"kernels": found, "library_calls": kernels.library_calls(_own.jaxpr), **texts_of_all}


def trace() -> list[dict[str, Any]]:
    arrays = _session.model.arrays_for(_session.arguments[0])
    events = launches.trace(lambda: jax.block_until_ready(_compiled()(*arrays)))
    names = [kernel["name"] for kernel in kernels.described(_own.jaxpr)]
    return [{**event, "name": kernels.own_name(event["name"], names)} for event in events]
