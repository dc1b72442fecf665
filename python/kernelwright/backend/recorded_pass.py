"""One pass of a training step as a CUDA graph, and how its arguments get in and its results out.

The graph's memory is a pool of its own, in which the allocator holds nothing for longer than it takes to record. The
backward pass then reuses what the forward pass saved, as it does when it runs unrecorded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.compat.torch import tensors as memory
from kernelwright.compat.torch.cuda import capturing
from kernelwright.host.updates import overwrite

Giver = Callable[[Sequence[Any], dict[Any, Any]], Any]  # takes a call's arguments, and the copies that it has made


def _view(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def _of_argument(place: int, shape: Any, strides: Any, skipped: int, arguments: Sequence[Any], _: Any) -> torch.Tensor:
    """Autograd must see a change to a weight between the passes."""
    return arguments[place].as_strided(shape, strides, arguments[place].storage_offset() + skipped)


def _copied(whole: torch.Tensor, layout: Any, _: Any, copies: dict[Any, Any]) -> torch.Tensor:
    """Results that share their memory are views of one copy of it."""
    if whole not in copies:
        copies[whole] = torch.empty_like(whole)
    return copies[whole] if layout is None else copies[whole].as_strided(*layout)


class Pool:
    """The memory of a step's two graphs, and tensors that lie in it without owning it."""

    def __init__(self, stream: torch.cuda.Stream, least_bytes: int) -> None:
        self.handle, self.stream, self.least_bytes = torch.cuda.graph_pool_handle(), stream, least_bytes
        self.graphs: list[torch.cuda.CUDAGraph] = []  # it lasts as long as they do
        self.lent: dict[int, torch.UntypedStorage] = {}  # by address: what the forward pass saves
        self.owners: dict[int, torch.UntypedStorage] = {}  # the same, until the backward pass is recorded
        self.own_uses: list[int] = []
        self.saved: dict[int, Any] = {}  # by place among the backward pass's arguments: an address, and a layout there

    def storage_like(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        alias = memory.storage_at(storage.data_ptr(), storage.nbytes(), storage.device)
        alias.graphs = self.graphs
        return alias

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return _view(self.storage_like(tensor.untyped_storage()), tensor)

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self.lent:
            self.lent[address], self.owners[address] = self.storage_like(storage), storage
        return _view(self.lent[address], tensor)

    def uses(self) -> list[int]:
        return list(map(memory.use_count, self.lent.values()))

    @property
    def is_free(self) -> bool:
        """Whether all that was saved has been let go, so that a replay may overwrite it."""
        return self.uses() == self.own_uses

    def find_saved(self, arguments: Sequence[Any]) -> bool:
        """Whether a backward pass is given all that has been lent."""
        self.saved = {
            place: (address, it.dtype, (it.storage_offset(), it.shape, it.stride()))
            for place, it in enumerate(arguments)
            if torch.is_tensor(it) and (address := it.untyped_storage().data_ptr()) in self.lent
        }
        return {it[0] for it in self.saved.values()} == self.lent.keys()

    def with_saved(self, arguments: Sequence[Any], storages: dict[int, torch.UntypedStorage]) -> list[Any]:
        filled = list(arguments)
        for place, (address, dtype, layout) in self.saved.items():
            filled[place] = torch.empty(0, dtype=dtype, device=self.stream.device).set_(storages[address], *layout)
        return filled


class RecordedPass:
    """Nothing runs while it is made. It empties `arguments`, as the program does.

    The arguments at `moving` are copied in, and the others read where they lie. The first `own_results` are handed out
    as copies, and the rest where they lie; None is for a backward pass. Raises RuntimeError if the program
    cannot be recorded.
    """

    def __init__(
        self,
        program: Callable[[list[Any]], Any],
        arguments: list[Any],
        moving: list[int],
        own_results: int | None,
        pool: Pool,
    ) -> None:
        self.moving, self.pool, self.gives_gradients = moving, pool, own_results is None
        self.numbers = [i for i, it in enumerate(arguments) if not torch.is_tensor(it)]
        self.staying = [i for i in range(len(arguments)) if i not in self.numbers and i not in moving]
        self.key = self.key_of(arguments)
        outside = {i: arguments[i] for i in self.staying if i not in pool.saved}
        if not all(memory.is_dense(arguments[place]) for place in moving):
            raise RuntimeError("a copy of an argument would have other strides")
        pool.owners.clear()
        with capturing(pool.handle, pool.stream) as self.graph:
            if not pool.graphs:  # freed neighbours join only within one of the allocator's segments
                torch.empty(pool.least_bytes, dtype=torch.uint8, device=pool.stream.device)
            for place in moving:
                arguments[place] = torch.empty_like(arguments[place])
            self.copies = [pool.alias(arguments[place]) for place in moving]
            results = program(arguments)
        pool.graphs.append(self.graph)
        self.wholes: dict[int, torch.Tensor] = {}
        count = len(results) if own_results is None else own_results
        self.givers = [self._giver(it, i < count, outside) for i, it in enumerate(results)]

    def _giver(self, result: Any, is_copied: bool, outside: dict[int, torch.Tensor]) -> Giver:
        if not torch.is_tensor(result):
            return lambda *_: result
        if not result.is_cuda or not memory.is_ordinary(result):
            raise RuntimeError("a result is not plain memory of the GPU")
        if not result.numel():
            empty = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=result.device)
            return lambda *_: empty.detach()
        storage = result.untyped_storage()
        if sharing := [(it.data_ptr(), i) for i, it in outside.items() if it.untyped_storage() is storage]:
            place = max((it for it in sharing if it[0] <= result.data_ptr()), default=sharing[0])[1]
            if outside[place].dtype != result.dtype:
                raise RuntimeError("a result reads an argument as another dtype")
            if outside[place] is result:
                return lambda arguments, _: arguments[place]
            skipped = result.storage_offset() - outside[place].storage_offset()
            return functools.partial(_of_argument, place, result.shape, result.stride(), int(skipped))
        if not is_copied:
            lent = self.pool.lend(result)
            return lambda *_: lent.detach()
        return self._copier(self.pool.alias(result))

    def _copier(self, alias: torch.Tensor) -> Giver:
        """Gradients share nothing, since autograd may keep each and add to it in place."""
        if self.gives_gradients:
            return functools.partial(_copied, alias, None)
        storage, layout = alias.untyped_storage(), (alias.shape, alias.stride(), alias.storage_offset())
        fills = memory.is_dense(alias) and alias.nbytes == storage.nbytes()
        whole = self.wholes.setdefault(storage.data_ptr(), alias if fills else alias.new_empty(0).set_(storage))
        if whole.dtype != alias.dtype:
            raise RuntimeError("two results read the same memory as different dtypes")
        is_whole = layout == (whole.shape, whole.stride(), 0)
        return functools.partial(_copied, whole, None if is_whole else layout)

    def key_of(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Dynamo's guards hold the layouts, and the numbers give every size."""
        staying = map(arguments.__getitem__, self.staying)
        return *map(arguments.__getitem__, self.numbers), *map(torch.Tensor.data_ptr, staying)

    def replay(self, arguments: Sequence[Any]) -> list[Any]:
        """It does not read the arguments that lie in the pool."""
        overwrite(list(zip(self.copies, map(arguments.__getitem__, self.moving), strict=True)))
        self.graph.replay()
        copies: dict[Any, Any] = {}
        results = [give(arguments, copies) for give in self.givers]
        overwrite([(copy, whole) for whole, copy in copies.items()])
        return results
