"""Launches all of a graph for inference as one CUDA graph, where the host would hold the device up.

A recording reads its arguments where they lie, so it serves the calls whose tensors have the same addresses. Weights
and caches do. A small argument that has been seen to move is copied to a place of the recording's own instead.
"""

import contextlib
import functools
import itertools
import operator
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from kernelwright.backend import linear_loss
from kernelwright.backend.nodes import aten, device_of, is_size, is_write, tensors_of, value_of
from kernelwright.backend.program import Program
from kernelwright.capture import geometry
from kernelwright.compat.torch import cuda, dynamo
from kernelwright.compat.torch.operators import OpOverload, is_mutable
from kernelwright.compat.torch.tensors import is_dense, storage_id

_MOST_COPIED_BYTES = 1 << 20
_MOST_RECORDINGS = 64
_REPLAYS_FOR_A_RECORDING = 4  # which costs about as much as that many direct calls
_FREE_RECORDINGS = 8
_FIRST_CREDIT = _FREE_RECORDINGS * _REPLAYS_FOR_A_RECORDING
_HOST_BOUND = 2  # the device's time is under this many times the host's
_WAITS_FOR_THE_DEVICE = ("linalg", "_linalg", "_local_scalar_dense", "multinomial", "repeat_interleave", "bincount")


def can_replay(graph: Graph) -> bool:
    """Whether all its work is launches on one GPU, and none of it waits for the device."""
    device = device_of(graph)
    tensors = tensors_of(node for node in graph.nodes if node.users)
    if device.type != "cuda" or not all(it.device == device and geometry.has_strides(it) for it in tensors):
        return False
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or is_size(node) or is_write(node):
            continue
        if node.target is linear_loss.OPERATOR:
            continue
        if not isinstance(node.target, OpOverload) or node.target.namespace != "aten" or is_mutable(node.target):
            return False
        name = node.target.__name__
        indices: Any = node.args[1] if node.target is aten.index_put.default else ()
        has_mask = any(it.dtype == torch.bool for it in tensors_of(filter(None, indices)))
        if has_mask or (name.startswith(_WAITS_FOR_THE_DEVICE) and not name.startswith("linalg_vector_norm")):
            return False
    return True


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    copies: list[torch.Tensor]  # of the arguments that move
    results: list[Any]


class Replay(dynamo.TakesOneList):
    def __init__(self, program: Program, graph: Graph, always: bool) -> None:
        super().__init__()
        self.program, self.device, self.always = program, device_of(graph), always
        placeholders = graph.find_nodes(op="placeholder")
        tensors = [i for i, node in enumerate(placeholders) if isinstance(value_of(node), torch.Tensor)]
        self.numbers = [i for i in range(len(placeholders)) if i not in tensors]  # these give every size
        self.stays = [i in tensors for i in range(len(placeholders))]
        self.overwritten = [placeholders.index(node.args[0]) for node in graph.nodes if is_write(node)]
        self.moving: list[int] = []
        self.addresses: dict[int, int] = {}  # at the last call that was not replayed
        self.recordings: dict[Any, _Recording | None] = {}  # None for a call that has been met once
        self.is_wanted: bool | None = None
        self.has_run, self.credit = False, _FIRST_CREDIT
        self.noted: list[Any] | None = None
        self.lock, self.stream = threading.Lock(), torch.cuda.current_stream(self.device)

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        staying = itertools.compress(arguments, self.stays)
        return *map(arguments.__getitem__, self.numbers), *map(torch.Tensor.data_ptr, staying)

    @contextlib.contextmanager
    def noting_calls(self) -> Iterator[list[Any]]:
        """Gives the arguments and results of each call inside."""
        self.noted = noted = list[Any]()
        try:
            yield noted
        finally:
            self.noted = None

    def replayed(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The results, if a recording serves the call."""
        with self.lock:
            recording = self.recordings.get(self._key(arguments))
            if recording is None or torch.cuda.is_current_stream_capturing():
                return None
            return self._replay(recording, arguments)

    def __call__(self, arguments: list[Any]) -> Any:
        if (noted := self.noted) is None:
            return self._run(arguments)
        noted.append((list(arguments), results := self._run(arguments)))
        return results

    def _run(self, arguments: list[Any]) -> Any:
        if self.is_wanted is False or self.program.unbuilt or torch.cuda.is_current_stream_capturing():
            return self.program(arguments)
        with self.lock:
            recording = self.recordings.get(self._key(arguments)) or self._recording_for(arguments)
            if recording is not None:
                return self._replay(recording, arguments)
            return self.program(arguments) if self.is_wanted is not None else self._survey(arguments)

    def _survey(self, arguments: list[Any]) -> Any:
        """Runs the call, and decides on replay. The first one loads the kernels, and its time says nothing."""
        if not self.has_run:
            self.has_run = True
            return self.program(arguments)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream, began = torch.cuda.current_stream(self.device), time.perf_counter()
        start.record(stream)
        results = self.program(list(arguments))
        end.record(stream)
        host_ms = 1e3 * (time.perf_counter() - began)
        end.synchronize()
        # The results are handed out as copies, which could share no memory.
        own = [it for it in results if isinstance(it, torch.Tensor)]
        given = {storage_id(it) for it in arguments if isinstance(it, torch.Tensor)}
        are_apart = len(set(map(storage_id, own)) - given) == len(own) and all(map(is_dense, own))
        self.is_wanted = are_apart and (self.always or start.elapsed_time(end) < _HOST_BOUND * host_ms)
        return results

    def _note_moves(self, arguments: list[Any]) -> None:
        before, self.addresses = self.addresses, {i: it.data_ptr() for i, it in enumerate(arguments) if self.stays[i]}
        moved = {i for i, address in self.addresses.items() if before.get(i, address) != address} - {*self.overwritten}
        if small := {i for i in moved if arguments[i].nbytes <= _MOST_COPIED_BYTES and is_dense(arguments[i])}:
            self.stays = [stays and i not in small for i, stays in enumerate(self.stays)]
            self.moving += sorted(small)
            self.recordings.clear()

    def _recording_for(self, arguments: list[Any]) -> _Recording | None:
        """A call is recorded when it is met again, as long as replays have paid for the recordings so far. Where they
        have paid well, as for each new cache of `generate`, it is recorded at once.
        """
        self._note_moves(arguments)
        key = self._key(arguments)
        has_its_kernels = any(
            it and known[: len(self.numbers)] == key[: len(self.numbers)] for known, it in self.recordings.items()
        )
        is_due = key in self.recordings or (has_its_kernels and self.credit > _FIRST_CREDIT)
        self.recordings[key] = None
        if len(self.recordings) > _MOST_RECORDINGS:
            del self.recordings[next(it for it in self.recordings if it != key)]
        if not is_due or not self.is_wanted or self.credit < _REPLAYS_FOR_A_RECORDING:
            return None
        self.credit -= _REPLAYS_FOR_A_RECORDING
        try:
            self.recordings[key] = self._record(arguments)
        except RuntimeError:  # an operator has waited for the device; nothing has run
            self.is_wanted = False
        return self.recordings[key]

    def _record(self, arguments: list[Any]) -> _Recording:
        own = list(arguments)
        # Recordings run one at a time and their results are copied at once, so they can share their memory.
        pool = next((it.graph.pool() for it in self.recordings.values() if it), None) or torch.cuda.graph_pool_handle()
        with cuda.capturing(pool, _recording_stream(self.device)) as graph:
            # From the pool too. Elsewhere they would move the caller's next tensors, and so need another recording.
            with torch.inference_mode(False):
                copies = [torch.empty_like(arguments[i]) for i in self.moving]
            for position, copy in zip(self.moving, copies, strict=True):
                own[position] = copy
            results = self.program(own)
        return _Recording(graph, copies, results)

    def _replay(self, recording: _Recording, arguments: Sequence[Any]) -> list[Any]:
        self.stream = cuda.after(self.stream, self.device)
        for position, copy in zip(self.moving, recording.copies, strict=True):
            argument = arguments[position]
            copy.copy_(argument.detach() if argument.requires_grad else argument)
        recording.graph.replay()
        torch.autograd.graph.increment_version(list(map(arguments.__getitem__, self.overwritten)))
        self.credit += 1
        return [it.clone() if isinstance(it, torch.Tensor) else it for it in recording.results]
