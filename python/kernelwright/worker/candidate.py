"""The candidate's worker. Nothing that it says about the outputs' values is believed: it only publishes them."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton

from kernelwright.compat.torch import extensions
from kernelwright.compat.triton import ahead, autotuning, interpreter, launchers, startup
from kernelwright.compat.triton.kernels import KernelInterface, is_tuned
from kernelwright.worker.calling import calls, sizing, stopwatch
from kernelwright.worker.calling.exchange import Exchange, spec_of
from kernelwright.worker.compiling import inline_cuda, rehearsal
from kernelwright.worker.diagnosis import landmarks
from kernelwright.worker.loading import candidate_file, gradients, sources
from kernelwright.worker.loading.task import load_task, seed_all
from kernelwright.worker.pretending import npu_trace, pretend_cuda, pretend_driver, pretend_npu
from kernelwright.worker.process import channel
from kernelwright.worker.tensors import comparison, layouts
from kernelwright.worker.watching import baking, idling, launches, nvrtc_programs
from kernelwright.worker.watching.watch import Watch

_LONGEST_RERUN_S = 3


def _fresh() -> dict[str, Any]:
    unset = dict.fromkeys(("counterparts", "model", "exchange"))
    return {**unset, "launches": launches.TritonLaunches(), "labels": {}, "run_s": 0.0}


_own = SimpleNamespace(**_fresh())


def start(one_queue: bool = False) -> None:
    _own.device = calls.start_device(one_queue)
    interpreter.on_progress.add(channel.report_progress)
    nvrtc_programs.install()
    extensions.around_builds(inline_cuda.checked)


def warm_up() -> None:
    if _own.device == "cuda":
        stopwatch.stopwatch()
        startup.start_driver()
        launchers.use_header()
        channel.beside_compiler.append(launchers.build_launcher)


def start_profiler() -> None:
    if _own.device == "cuda":
        launches.trace(lambda: torch.zeros(1, device="cuda"))


def forget() -> None:
    nvrtc_programs.forget()
    calls.forget(_own, _fresh())


@functools.cache
def simulate(capability: int, cores: int, shared_bytes: int | None, launch_budget_s: float) -> None:
    """Stands in for a GPU. With `shared_bytes`, kernels are compiled for it as well."""
    interpreter.install(capability, shared_bytes, launch_budget_s)
    pretend_cuda.install(capability, cores)
    pretend_driver.install()
    os.environ["TORCH_CUDA_ARCH_LIST"] = f"{capability / 10}"

    def build_only(build: extensions.Build) -> None:
        if shared_bytes is None or extensions.nvcc() is None:
            raise interpreter.Unsupported("CUDA C++ needs a GPU")
        build.run()
        raise interpreter.Unsupported("the CUDA C++ compiles, but running it needs a GPU")

    extensions.around_builds(build_only)


def _load_class() -> Any:
    task = _own.task = load_task(_own.task_spec)
    names = {name: value for name, value in vars(task.module).items() if not name.startswith("__")}
    module = _own.module = candidate_file.load(_own.text, _own.name, names)
    _own.tunes = any(map(is_tuned, vars(module).values()))
    return candidate_file.find_class(module, task.entry_point, names, _own.name)


def load(task: dict[str, Any], text: str, name: str) -> dict[str, int]:
    _own.task_spec, _own.text, _own.name = task, text, name
    _own.model_class = _load_class()
    kernels = sum(isinstance(value, KernelInterface) for value in vars(_own.module).values())
    return {"autotunes": _own.tunes, "kernels": kernels + len(rehearsal.templates_in(vars(_own.module)))}


def load_alone(task: dict[str, Any], text: str, name: str) -> Callable[[], Any]:
    """A call of the candidate on inputs of its own, for a profiler."""
    load(task, text, name)
    return functools.partial(_own.task.construct(_own.model_class, _own.device), *_own.task.draw_inputs(_own.device))


def rehearse(on_all_cores: bool) -> None:
    """Compiles what a call on fake tensors reaches. That call may leave anything behind, so the file is loaded anew."""
    with ThreadPoolExecutor() as threads:  # in this process, which keeps NVRTC's reports
        for job in rehearsal.take_templates(vars(_own.module)):
            threads.submit(job)
    skipping = rehearsal.without_native_launches(vars(_own.module))
    compiling = rehearsal.compiling_on_all_cores() if on_all_cores else ahead.compiling_only()
    with compiling, contextlib.suppress(Exception), skipping:
        mode, device = sizing.fake_mode(), _own.device
        try:
            with mode:
                model = _own.task.construct(_own.model_class, device)
        except Exception:  # the constructor needs values, and the GPU's memory is not yet ours
            model, device = _own.task.construct(_own.model_class, "cpu"), "cpu"
        with mode:
            model(*_own.task.draw_inputs(device))
    _own.model_class = _load_class()


simulate_npu, npu_launches = pretend_npu.install, npu_trace.new_launches


def trace_for_npu(task: dict[str, Any], text: str, name: str) -> str | None:
    """Records the launches that a call on fake tensors reaches; says why, if it does not reach its end."""
    try:
        with sizing.fake_mode(), npu_trace.tracing_only():
            load_alone(task, text, name)()
    except triton.CompilationError:
        raise
    except Exception as error:
        return sources.describe(error)
    return None


def attach(layout: dict[str, Any], most_bytes: int, free_memory: bool) -> None:
    calls.limit_memory(most_bytes)
    _own.free_memory = free_memory
    _own.exchange = Exchange(layout, _own.device, channel.received.pop())
    _own.arguments = calls.arguments_in(_own.exchange)


def _find_counterparts(state: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> dict[str, str]:
    """Pairs the reference's state with the candidate's: by name, then by what the seed made of them, then by shape."""
    pairs: dict[str, str] = {}

    def fits(name: str, own: str) -> bool:
        ours, other = state[own], theirs[name]
        if torch.nn.parameter.is_lazy(ours):
            return name == own
        return ours.shape == other.shape and ours.is_floating_point() == other.is_floating_point()

    def equal(name: str, own: str) -> bool:
        return comparison.are_equal(state[own], theirs[name].to(state[own].dtype))

    def same_word(name: str, own: str) -> bool:
        return own.endswith(name.rpartition(".")[2])

    def only_choice(name: str, own: str) -> bool:
        rivals = [other for other in theirs if other not in pairs and fits(other, own)]
        return len(rivals) == 1 and sum(fits(name, other) for other in state if other not in pairs.values()) == 1

    rules = [
        lambda name, own: own == name,
        lambda name, own: own.replace(".", "_").endswith(name.replace(".", "_")),
        lambda name, own: same_word(name, own) and equal(name, own),
        equal,
        only_choice,
    ]
    for rule in rules:
        for name in theirs:
            free = (own for own in state if name not in pairs and own not in pairs.values())
            if match := next((own for own in free if fits(name, own) and rule(name, own)), None):
                pairs[name] = match
    return pairs


def build(keeps_baked: bool) -> dict[str, Any]:
    """A new model with the reference's state. Gives the names in that state for which it has a place, and those that
    its constructor bakes into other tensors. With `keeps_baked`, these stay as the seed made them.
    """
    _own.model = None
    theirs = {spec["name"]: _own.exchange.tensor(spec) for spec in _own.exchange.layout["state"]}
    watch = baking.Baking(theirs) if _own.counterparts is None and theirs else None
    model = _own.model = _own.task.construct(_own.model_class, _own.device, mode=watch)
    calls.store_attributes_as_a_copy_does(model)
    state = dict(calls.named_state(model))
    if _own.counterparts is None:
        _own.counterparts, _own.baked = _find_counterparts(state, theirs), watch.baked() if watch else {}
    if _own.task.gradient_types is not None:
        gradients.name_weights(model, _own.counterparts)
    for name, own in _own.counterparts.items():
        if (tensor := state.get(own)) is not None and not (keeps_baked and name in _own.baked):
            if torch.nn.parameter.is_lazy(tensor):
                tensor.materialize(tuple(theirs[name].shape))
            tensor.copy_(theirs[name])
    calls.settle()
    return {"shared": list(_own.counterparts), "baked": _own.baked}


def _publish_buffers() -> None:
    state = dict(calls.named_state(_own.model))
    for spec in _own.exchange.layout["buffers"]:
        if (tensor := state.get(_own.counterparts.get(spec["name"]))) is not None:
            calls.publish([(spec["name"], tensor)], [spec], _own.exchange, 0)


def _held_tensors() -> list[torch.Tensor]:
    modules = _own.model.modules() if isinstance(_own.model, torch.nn.Module) else []
    holders = [vars(_own.module), *(vars(module) for module in modules)]
    return calls.tensors_in([value for holder in holders for key, value in holder.items() if not key.startswith("__")])


def _label_storages(outputs: calls.Named, state: dict[str, torch.Tensor], origins: dict[int, int]) -> None:
    arguments = zip(_own.exchange.layout["argument_names"], calls.tensors_in(_own.arguments[0]), strict=True)
    weights = ((name, state[own]) for name, own in _own.counterparts.items() if own in state)
    _own.labels = {}
    for name, tensor in (*outputs, *arguments, *weights):
        _own.labels.setdefault(tensor.untyped_storage().data_ptr(), set()).add(name)
    _own.labels = {**{at: _own.labels.get(origin, set()) for at, origin in origins.items()}, **_own.labels}


def run(seed: int, replay: bool, sees_copies: bool = False, configuration: int | None = None) -> dict[str, Any]:
    """`configuration` is the one that each autotuned kernel is to take."""
    arguments, layout = _own.arguments[0], _own.exchange.layout
    state = dict(calls.named_state(_own.model))
    storages = layouts.storages_in(arguments)
    changed = [storages[index] for index in layout["changed"]]
    fixed = {own for name, own in _own.counterparts.items() if name not in layout["updated"]}
    given = [it for index, it in enumerate(storages) if index not in layout["changed"]]
    given += [it for name, it in state.items() if name in fixed]
    watch = Watch(given, [*changed, *state.values(), *_held_tensors()] if replay else None, _own.device)
    _own.launches, _own.labels = launches.TritonLaunches(), {}
    seed_all(seed)
    start_s = time.process_time()
    with (
        pretend_driver.refusing_launches(),
        autotuning.taking(configuration) as tuned,
        _own.launches.recording(),
        watch,
    ):
        result = _own.model(*arguments)
    calls.settle()
    _own.run_s = time.process_time() - start_s
    outputs = calls.outputs_of(result)
    calls.publish(outputs, layout["outputs"], _own.exchange, 0)
    _publish_buffers()
    _label_storages(outputs, state, watch.origins)
    found: dict[str, Any] = {
        "outputs": [spec_of(*output) for output in outputs],
        "written_bytes": sum(min(tensor.untyped_storage().nbytes(), tensor.nbytes) for _, tensor in outputs),
        "overrun_bytes": watch.overrun_bytes(),
        "operators": list(watch.operators),
        "configurations": max((count for count, _ in tuned), default=0),
        "configuration": "; ".join(dict.fromkeys(settings for count, settings in tuned if count > 1)),
        "replay_gaps": [],
    }
    answer = [tensor for _, tensor in outputs + calls.outputs_of(changed)]
    for zeroed, copies in [(False, False), (True, False), *[(False, True)] * sees_copies] if replay else ():
        seed_all(seed)
        found["replay_gaps"].append(watch.replay_gap(answer, zeroed, copies))
    del result, outputs, answer, watch
    calls.settle(_own.free_memory)
    return found


def find_landmarks() -> dict[str, dict[str, Any]]:
    found = landmarks.landmarks(list(_own.launches.latest), _own.labels, _own.text)
    with contextlib.suppress(Exception):  # the call has failed once, and may fail in another way now
        found.update(_landmarks_of_unwritten_intermediates())
    return found


def _landmarks_of_unwritten_intermediates() -> dict[str, dict[str, Any]]:
    """What is read before it is written is NaN here, as an overflow is. Another call tells them apart."""
    published = (_own.exchange.tensor(spec) for spec in _own.exchange.layout["outputs"])
    if len(_own.launches.latest) < 2 or _own.run_s > _LONGEST_RERUN_S or not any(it.isnan().any() for it in published):
        return {}
    again, watch = launches.TritonLaunches(), Watch([], None, _own.device, keeps_floats=True)
    with pretend_driver.refusing_launches(), again.recording(), watch:
        outputs = calls.outputs_of(_own.model(*_own.arguments[0]))
    addresses = watch.partly_unwritten() - {tensor.untyped_storage().data_ptr() for _, tensor in outputs}
    found = landmarks.landmarks(list(again.latest), {at: {"intermediate"} for at in addresses}, _own.text)
    return {name: place for name, place in found.items() if name.endswith(" intermediate")}


def idle() -> None:
    idling.idle(lambda: _own.model(*_own.arguments[0]))


def publish_timed(slot: int, result: Any) -> None:
    outputs, specs = calls.outputs_of(result), _own.exchange.layout["outputs"]
    if len(outputs) != len(specs):
        raise calls.OutputError(f"a timed call returned {len(outputs)} outputs instead of {len(specs)}")
    calls.publish(outputs, specs, _own.exchange, slot)


def _updated() -> list[str]:
    """Its own names for the buffers that the reference updates."""
    return [own for name, own in _own.counterparts.items() if name in _own.exchange.layout["updated"]]


def time_round(count: int, seed: int | None) -> list[float]:
    counters = calls.counters_of(_own.model, _updated(), _own.exchange)
    return calls.time_round(_own.model, _own.arguments[:count], seed, publish_timed, counters)


def device_ms(repeats: int) -> list[float]:
    return calls.device_ms(_own.model, _updated(), _own.exchange, _own.arguments[0], repeats)


def triton_kernels(listings: bool) -> list[dict[str, Any]]:
    return list(_own.launches.report(listings))


def nvrtc_listings(listings: bool) -> list[dict[str, str]]:
    return nvrtc_programs.report(listings)


def trace_task() -> list[dict[str, Any]]:
    model, arguments = _own.task.build_model(_own.device), layouts.remade(_own.arguments[0], torch.clone)
    model(*arguments)
    return launches.trace(lambda: model(*arguments))


def trace() -> list[dict[str, Any]]:
    return calls.trace(_own.model, _updated(), _own.exchange, _own.arguments[0])
