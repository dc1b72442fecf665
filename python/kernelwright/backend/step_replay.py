"""Launches each pass of a training step as one CUDA graph, where the host would hold the device up.

What the forward pass saves stays in the graphs' memory. So either pass is replayed only if nothing else holds any of
that, and otherwise runs as it did before: as a second forward pass before the first one's backward pass does.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph

from kernelwright.backend.nodes import device_of, is_write
from kernelwright.backend.program import Program
from kernelwright.backend.recorded_pass import Pool, RecordedPass
from kernelwright.compat.torch import cuda, dynamo
from kernelwright.compat.torch.tensors import is_dense, is_ordinary
from kernelwright.host.quick_launches import is_observed

# Of a run with the same sizes. Before them the segments find their shortcuts, and at one the device may be another's.
_TIMED_STEPS = (3, 12, 48, 192)
_HOST_BOUND = 1.15  # a pass's time on the device is under this many times the host's
_LEAST_SHARE = 0.2  # of both passes' time, that such passes must take
_MOST_COPIED_BYTES = 1 << 28
_POOL_OVER_SAVED = 2
_ROOMY = 0.5  # the share of the GPU's memory that must stay free
_MOST_MISSES = 16  # steps in a row that were not replayed, after which the memory is given back
_MOST_RECORDINGS = 4


class _Timing:
    """Of one call, on the host and on the device."""

    def __init__(self, program: Program, arguments: list[Any], device: torch.device) -> None:
        self.start, self.end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream, began = torch.cuda.current_stream(device), time.perf_counter()
        self.start.record(stream)
        self.results = program(arguments)
        self.end.record(stream)
        self.host_ms = 1e3 * (time.perf_counter() - began)

    def device_ms(self) -> float:
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end))


class _Pass(dynamo.TakesOneList):
    def __init__(self, program: Program, graph: Graph, run: Callable[[list[Any]], Any], step: "StepReplay") -> None:
        super().__init__()
        self.program, self.run, self.step, self.device = program, run, step, device_of(graph)
        placeholders = graph.find_nodes(op="placeholder")
        self.overwritten = [placeholders.index(node.args[0]) for node in graph.nodes if is_write(node)]
        self.gradients = [i for i, node in enumerate(placeholders) if node.name.startswith("tangents")]
        self.own_results = dynamo.results_before_saved(graph)
        self.recorded: RecordedPass | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        if self.step.is_off or self.program.unbuilt or is_observed() or torch.cuda.is_current_stream_capturing():
            return self.program(arguments)
        with self.step.lock, torch.no_grad():
            return self.run(arguments)

    def serves(self, arguments: list[Any]) -> bool:
        return self.recorded is not None and self.recorded.key == self.recorded.key_of(arguments)


class StepReplay:
    """Of the two graphs that AOTAutograd makes of one. With `always`, only memory decides."""

    def __init__(self, always: bool) -> None:
        self.always, self.lock, self.is_off = always, threading.RLock(), False
        self.passes: list[_Pass] = []
        self.pool: Pool | None = None
        self.stream: torch.cuda.Stream | None = None  # of the last replay
        self.recordings = 0
        self._start_again(None)

    def _start_again(self, sizes: Any) -> None:
        self.sizes, self.steps, self.misses, self.saved_bytes = sizes, 0, 0, 0
        self.timing: _Timing | None = None  # of a forward pass, until its backward pass comes
        self.is_due, self.pool = False, None
        for it in self.passes:
            it.recorded = None

    def around(self, program: Program, graph: Graph, can_replay: bool) -> Program | _Pass:
        """For the forward graph, and then for the backward graph."""
        if self.is_off or not can_replay or len(self.passes) == 2 or not cuda.has_own_allocator():
            self.is_off = True
            self._start_again(None)
            return program
        self.passes.append(_Pass(program, graph, self._backward if self.passes else self._forward, self))
        return self.passes[-1]

    def _forward(self, arguments: list[Any]) -> Any:
        forward = self.passes[0]
        if dynamo.has_hooks_on_saved():  # which may read them on another stream, or keep them in another form
            return forward.program(arguments)
        if self.pool is None:
            return self._unrecorded(forward, arguments)
        self.misses += 1
        if self.misses > _MOST_MISSES:
            self._start_again(None)
        elif forward.serves(arguments) and self.pool.is_free:
            return self._replay(forward, arguments)
        return forward.program(arguments)

    def _unrecorded(self, forward: _Pass, arguments: list[Any]) -> Any:
        weights = (it.data_ptr() for it in arguments if isinstance(it, torch.nn.Parameter))
        sizes = *(it for it in arguments if not torch.is_tensor(it)), *weights
        if sizes != self.sizes:
            self._start_again(sizes)
        self.steps += 1
        if self.is_due:
            return self._record_forward(forward, arguments)
        if self.steps not in _TIMED_STEPS:
            return forward.program(arguments)
        given = {it.untyped_storage().data_ptr() for it in filter(torch.is_tensor, arguments)}
        self.timing = _Timing(forward.program, arguments, forward.device)
        results, self.timing.results = self.timing.results, None
        storages = {it.untyped_storage() for it in filter(torch.is_tensor, results)}
        self.saved_bytes = sum(it.nbytes() for it in storages if it.data_ptr() not in given)
        return results

    def _record_forward(self, forward: _Pass, arguments: list[Any]) -> Any:
        tensors = {i: it for i, it in enumerate(arguments) if torch.is_tensor(it)}
        stays = {i for i, it in tensors.items() if isinstance(it, torch.nn.Parameter) or not is_dense(it)}
        moving = sorted(tensors.keys() - stays - {*forward.overwritten})
        self.recordings += 1
        self.is_off = (
            self.recordings > _MOST_RECORDINGS
            or sum(tensors[i].nbytes for i in moving) > _MOST_COPIED_BYTES
            or not all(map(is_ordinary, tensors.values()))
        )
        if not self.is_off:
            torch.cuda.empty_cache()  # what the unrecorded steps took
            self.pool = Pool(cuda.new_stream(forward.device), self.saved_bytes)
            self._record(forward, list(arguments), moving)
        if self.pool is None:
            return forward.program(arguments)
        self.pool.own_uses = self.pool.uses()
        return self._replay(forward, arguments)

    def _record(self, which: _Pass, arguments: list[Any], moving: list[int]) -> None:
        assert self.pool is not None
        try:
            which.recorded = RecordedPass(which.program, arguments, moving, which.own_results, self.pool)
        except RuntimeError:  # an operator has waited for the device, or memory is short; nothing has run
            self.is_off = True
            self._start_again(None)

    def _backward(self, arguments: list[Any]) -> Any:
        backward, pool = self.passes[1], self.pool
        if pool is None:
            return backward.program(arguments) if self.timing is None else self._decide(backward, arguments)
        if not (backward.serves(arguments) if backward.recorded else pool.find_saved(arguments)):
            return backward.program(arguments)
        for place in pool.saved:
            arguments[place] = None
        if (is_last := pool.is_free) and backward.recorded is None:
            self._record(backward, pool.with_saved(arguments, pool.owners), backward.gradients)
        if is_last and backward.recorded:
            return self._replay(backward, arguments)
        arguments[:] = pool.with_saved(arguments, pool.lent)  # autograd keeps them, as under `retain_graph`
        return backward.program(arguments)

    def _decide(self, backward: _Pass, arguments: list[Any]) -> Any:
        assert self.timing is not None
        timings, self.timing = (self.timing, _Timing(backward.program, arguments, backward.device)), None
        held_up_ms = sum(it.host_ms for it in timings if it.device_ms() < _HOST_BOUND * it.host_ms)
        is_wanted = self.always or held_up_ms > _LEAST_SHARE * sum(it.device_ms() for it in timings)
        free, total = torch.cuda.mem_get_info(backward.device)
        self.is_due = is_wanted and free - _POOL_OVER_SAVED * self.saved_bytes >= _ROOMY * total
        self.is_off = not self.is_due and self.steps >= _TIMED_STEPS[-1]
        return timings[1].results

    def _replay(self, which: _Pass, arguments: list[Any]) -> Any:
        assert which.recorded is not None
        self.stream, self.misses = cuda.after(self.stream, which.device), 0
        results = which.recorded.replay(arguments)
        torch.autograd.graph.increment_version([arguments[place] for place in which.overwritten])
        return results
