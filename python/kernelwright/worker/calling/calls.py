"""How both workers call a model, so that the reference and the candidate are treated alike."""

import base64
import gc
import os
import pickle
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelwright.compat.torch import trees
from kernelwright.host.watching import inner_tensors
from kernelwright.worker.calling.counters import Counters
from kernelwright.worker.calling.exchange import Exchange, Spec
from kernelwright.worker.calling.stopwatch import stopwatch
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import seed_all
from kernelwright.worker.tensors import layouts
from kernelwright.worker.watching import launches

Named = list[tuple[str, torch.Tensor]]

_WAKER = torch.nn.ReLU()
_USUAL_STACK_BYTES = 1024


def start_device(one_queue: bool) -> str:
    """With `one_queue`, all of CUDA's streams share one of the hardware's queues."""
    torch.set_grad_enabled(False)
    if one_queue:
        os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", CUDA_DEVICE_MAX_COPY_CONNECTIONS="1")
    if not torch.cuda.is_available():
        return "cpu"
    _WAKER(torch.zeros(1, device="cuda"))
    return "cuda"


def limit_memory(most_bytes: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, most_bytes / torch.cuda.get_device_properties().total_memory)
        )


def settle(free_memory: bool = False) -> None:
    """The other worker may read what this one wrote only after this."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        if free_memory:
            torch.cuda.empty_cache()


def forget(own: SimpleNamespace, fresh: dict[str, Any]) -> None:
    """Puts a worker's state back to `fresh`, and frees the memory that it held."""
    settle()
    exchange, device = own.exchange, own.device
    vars(own).clear()
    vars(own).update(fresh, device=device)
    sources.forget()
    gc.collect()
    gc.freeze()  # keeps the next collection short
    if exchange is not None:
        exchange.close()
    if device == "cuda":  # the driver keeps the local memory of the worst spill so far, for every thread of the GPU
        cuda.cuCtxSetLimit(cuda.CUlimit.CU_LIMIT_STACK_SIZE, _USUAL_STACK_BYTES)
    settle(free_memory=True)


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in trees.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def with_tensors(arguments: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    remaining = iter(tensors)
    return tuple(trees.tree_map_only(torch.Tensor, lambda _: next(remaining), arguments))


def encode_form(arguments: list[Any]) -> str:
    """The arguments without their tensors' contents."""
    return base64.b64encode(
        pickle.dumps(with_tensors(arguments, [torch.empty(0)] * len(tensors_in(arguments))))
    ).decode()


def arguments_in(exchange: Exchange) -> list[tuple[Any, ...]]:
    layout = exchange.layout
    form = pickle.loads(base64.b64decode(layout["form"]))
    slots = ([exchange.tensor(spec, slot) for spec in layout["inputs"]] for slot in range(layout["slots"]))
    return [with_tensors(form, layouts.tensors_on(storages, layout["views"])) for storages in slots]


def outputs_of(result: Any, name: str = "output") -> Named:
    """Flattens a result. Anything but plain tensors and numbers could put off its work until it is read."""
    if type(result) in (torch.Tensor, torch.nn.Parameter):
        dense = result if result.layout == torch.strided else result.to_dense()
        return [(name, torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense)]
    if type(result) in (bool, int, float):
        return [(name, torch.tensor(result))]
    if isinstance(result, tuple | list):
        items = list(tuple.__iter__(result) if isinstance(result, tuple) else list.__iter__(result))
        if len(items) == 1:
            return outputs_of(items[0], name)
        return [pair for index, item in enumerate(items) for pair in outputs_of(item, f"{name}[{index}]")]
    if isinstance(result, dict):
        return [pair for key, item in sorted(dict.items(result)) for pair in outputs_of(item, f"{name}[{key!r}]")]
    if result is None:
        return []
    raise OutputError(f"{name} is a {type(result).__name__}, not a plain tensor")


class OutputError(Exception):
    pass


def named_weights(model: torch.nn.Module) -> Named:
    """Its parameters, with the levels and scales of a quantised one in its place."""
    parameters = model.named_parameters()
    return [(name + rest, inner) for name, tensor in parameters for rest, inner in inner_tensors(tensor).items()]


def named_state(model: Any) -> Named:
    if not isinstance(model, torch.nn.Module):
        return []
    return [*named_weights(model), *model.named_buffers()]


def store_attributes_as_a_copy_does(model: Any) -> None:
    """The timed reference is a copy, and CPython reads a copy's attributes faster than a constructed object's."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else []:
        attributes = dict(vars(module))
        vars(module).clear()
        vars(module).update(attributes)


def publish(outputs: Named, specs: list[Spec], exchange: Exchange, slot: int) -> None:
    """Copies the outputs that fit. The supervisor sees their shapes, and judges the rest by those."""
    for (_, tensor), spec in zip(outputs, specs, strict=False):
        if tensor.numel() * getattr(torch, spec["dtype"]).itemsize <= spec["capacity"]:
            exchange.shaped(spec, tensor.shape, slot).copy_(tensor)


def time_round(
    model: Callable[..., Any],
    arguments: list[tuple[Any, ...]],
    seed: int | None,
    keep: Callable[[int, Any], None],
    counters: Counters | None = None,
) -> list[float]:
    """Milliseconds for each call. `keep` gets each slot's result; `seed` is for models that draw random numbers."""
    timed = stopwatch().whole_ms if torch.cuda.is_available() else _host_ms
    if torch.cuda.is_available():
        # The side that has just been woken would otherwise pay for cold host caches.
        for _ in range(4):
            timed(_WAKER, (torch.empty(64, device="cuda"),))
    times = []
    for slot, values in enumerate(arguments):
        if seed is not None:
            seed_all(seed + slot)
        ms, result = timed(model, values)
        times.append(ms)
        keep(slot, result)
        del result
        if counters:
            counters.rewind()
    settle()
    return times


def counters_of(model: Any, updated: list[str], exchange: Exchange, arguments: Any = None) -> Counters:
    """`updated` has the model's own names. `arguments` are those that nothing restores between calls."""
    storages = layouts.storages_in(arguments) if arguments else []
    changed = [storages[index] for index in exchange.layout["changed"]] if storages else []
    return Counters(model, updated, changed, exchange.layout["counts"])


def device_ms(model: Any, updated: list[str], exchange: Exchange, arguments: Any, repeats: int) -> list[float]:
    rewind = counters_of(model, updated, exchange, arguments).rewind
    return stopwatch().device_ms(lambda: model(*arguments), repeats, rewind)


def trace(model: Any, updated: list[str], exchange: Exchange, arguments: Any) -> list[dict[str, Any]]:
    counters = counters_of(model, updated, exchange, arguments)
    events = launches.trace(lambda: model(*arguments))
    counters.rewind()
    return events


def _host_ms(model: Callable[..., Any], values: tuple[Any, ...]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = model(*values)
    return 1e3 * (time.perf_counter() - start), result
