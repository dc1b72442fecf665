"""Records a call as a list of compiled kernels, and of the places in memory that each is given."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton import JITFunction

from kernelwright.host.noting import noting
from kernelwright.host.quick_launches import bound_launch
from kernelwright.host.updates import overwrite


class NotOnlyLaunches(Exception):
    """A call has PyTorch compute something, or gives an address to other code than the file's kernels."""


class OnlyAllocations(torch.overrides.TorchFunctionMode):
    """Gives new tensors no memory, and allows nothing else but views."""

    HARMLESS = frozenset("__get__ __getitem__ as_strided contiguous expand numel permute reshape stride view".split())  # noqa: SIM905

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("empty", "new_empty"):
            return function(*args, **{**(kwargs or {}), "device": "meta"})
        if function.__name__.partition(".")[0] in self.HARMLESS:
            result = function(*args, **(kwargs or {}))
            if not isinstance(result, torch.Tensor) or result.untyped_storage() is args[0].untyped_storage():
                return result
        raise NotOnlyLaunches


class LaunchList:
    """One allocation for all that is not a result, and then one call of the driver for each kernel."""

    def __init__(self, device: torch.device, launches: Any, arguments: Any, results: Any, updates: Any) -> None:
        self.device, self.results = device.index, len(results)
        # What is overwritten in the end: one of the module's tensors, or the position of an argument.
        positions = {id(it): i for i, it in enumerate(arguments)}
        self.targets = [positions.get(id(target), target) for target, _ in updates]
        results = [*results, *(value for _, value in updates)]
        self.launches = [self.compiled(*launch) for launch in launches]
        self.allocations = [(tuple(it.shape), it.stride(), it.dtype) for it in results]
        self.allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        self.bound: dict[Any, list[Callable[[], None]]] = {}
        # By storage: which tensor of a call it lies in, and where. The last one holds all intermediates.
        self.places = {it.untyped_storage(): (i, 0) for i, it in enumerate(arguments + results)}
        is_whole = all(
            it.is_meta and it.is_contiguous() and it.nbytes == it.untyped_storage().nbytes() for it in results
        )
        is_apart = len(self.places) == len(arguments + results)
        needed = self.place_intermediates(len(self.places))
        if not is_whole or not is_apart or needed > 2**30 or any(getattr(it, "is_meta", 0) for it in self.targets):
            raise NotOnlyLaunches
        tensors = (getattr(it, "tensor", it) for *_, arguments in self.launches for it in arguments)
        self.addresses = {id(it): self.address_in_call(it) for it in tensors if isinstance(it, torch.Tensor)}
        self.allocations += [((needed,), (1,), torch.uint8)] * bool(needed)

    @staticmethod
    def compiled(kernel: Any, grid: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if not isinstance(kernel, JITFunction):
            return kernel, grid, arguments
        given = kernel.signature.bind(*arguments, **{name: options[name] for name in options.keys() & kernel.arg_names})
        given.apply_defaults()
        grid = (*(grid(given.arguments) if callable(grid) else grid), 1, 1)[:3]
        return kernel.run(*arguments, grid=grid, warmup=True, **options), grid, given.args

    def place_intermediates(self, number: int) -> int:
        """Each takes the first gap that is free for as long as it is used. Gives the bytes for all."""
        tensors = [[getattr(it, "tensor", it) for it in arguments] for *_, arguments in self.launches]
        used = [[it.untyped_storage() for it in row if getattr(it, "is_meta", False)] for row in tensors]
        last_use = {storage: turn for turn, storages in enumerate(used) for storage in storages}
        taken: list[tuple[int, int, int]] = []
        needed = 0
        for turn, storages in enumerate(used):
            for storage in (it for it in storages if it not in self.places):
                taken = sorted(it for it in taken if it[2] >= turn)
                start, length = 0, -(-storage.nbytes() // 512) * 512
                for begin, end, _ in taken:
                    start = end if begin < start + length else start
                taken.append((start, start + length, last_use[storage]))
                self.places[storage], needed = (number, start), max(needed, start + length)
        return needed

    def address_in_call(self, tensor: torch.Tensor) -> tuple[int | None, int]:
        number, offset = self.places[tensor.untyped_storage()] if tensor.is_meta else (None, 0)
        return number, offset + tensor.data_ptr()

    def bind(self, stream: int, *starts: int) -> list[Callable[[], None]]:
        def address_of(tensor: torch.Tensor) -> int:
            number, offset = self.addresses[id(tensor)]
            return offset if number is None else starts[number] + offset

        def bound(kernel: Any, grid: Any, arguments: Any) -> Any:
            if hasattr(kernel, "bound"):
                return kernel.bound(self.device, stream, grid, arguments, address_of)
            values = [address_of(it) if isinstance(it, torch.Tensor) else it for it in arguments]
            return bound_launch(kernel, grid, stream, values)

        return [bound(*launch) for launch in self.launches]

    def __call__(self, arguments: list[torch.Tensor]) -> Any:
        if torch._C._cuda_getDevice() != self.device:
            return None
        made = list(itertools.starmap(self.allocate, self.allocations))
        key = torch._C._cuda_getCurrentRawStream(self.device), *map(torch.Tensor.data_ptr, arguments + made)
        if (launches := self.bound.get(key)) is None:
            self.bound = self.bound if len(self.bound) < 1024 else {}
            launches = self.bound[key] = self.bind(*key)
        for launch in launches:
            launch()
        if self.targets:
            targets = (arguments[it] if isinstance(it, int) else it for it in self.targets)
            overwrite(list(zip(targets, made[self.results :], strict=False)))
        return made[: self.results]


class LaunchLists:
    """Notes what a copy of the file's functions launches on tensors without memory. Nothing runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @staticmethod
    def key_of(arguments: list[torch.Tensor], overwritten: int) -> Any:
        is_ordered = torch._C._get_deterministic_algorithms()
        return is_ordered, *[(it.stride(), it.get_device(), it.data_ptr() % 16) for it in arguments]

    def record(self, launch: Any, module: Any, arguments: list[Any], sizes: Sequence[int], stayed: list[bool]) -> Any:
        def aligned(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with torch._C.DisableTorchFunction():
                if any(tensor.data_ptr() % 16 for tensor in tensors):
                    raise NotOnlyLaunches
            return list(tensors)

        launches: list[Any] = []
        updates: list[Any] = []
        noted = noting(launch, launches, cuda_aligned=aligned, overwrite=updates.extend)
        with contextlib.suppress(NotOnlyLaunches):
            aligned(*arguments)
            stand_ins = [torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device="meta") for it in arguments]
            with OnlyAllocations():
                results = noted(module, self.device, *stand_ins, *sizes)
            return LaunchList(self.device, launches, stand_ins, results, updates)
        return None
