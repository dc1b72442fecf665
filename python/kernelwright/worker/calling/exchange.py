"""Memory that the reference's worker and the candidate's both map: inputs and weights go one way, outputs the other.

It never holds an expected output. Each tensor has a slot for every call of a timed round, and a guard zone after it.
Inputs lie there as whole storages, so that both sides get the strides, offsets and aliasing that the task made.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelwright.compat.torch.tensors import storage_at

Spec = dict[str, Any]

_ALIGNMENT = 512
_GUARD_BYTES = 1024
_PAGE_BYTES = 2 << 20


def spec_of(name: str, tensor: torch.Tensor) -> Spec:
    return {"name": name, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def tensor_at(address: int, capacity: int, device: str, spec: Spec) -> torch.Tensor:
    """A tensor on memory that PyTorch does not own."""
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    storage = storage_at(address, capacity, place)
    strides = spec.get("strides") or torch.empty(spec["shape"], device="meta").stride()
    return torch.empty(0, dtype=getattr(torch, spec["dtype"]), device=place).set_(storage, 0, spec["shape"], strides)


def size_of(spec: Spec) -> int:
    return math.prod(spec["shape"]) * int(getattr(torch, spec["dtype"]).itemsize)


def lay_out(groups: dict[str, list[Spec]], slots: dict[str, int]) -> dict[str, Any]:
    """Gives each spec an `offset` and a `pitch` between its slots. A spec's `capacity` defaults to its size."""
    end, spans = 0, {}
    for group, specs in groups.items():
        start, end = end, end + _GUARD_BYTES
        for spec in specs:
            spec.setdefault("capacity", size_of(spec))
            spec.update(offset=end, pitch=_round_up(spec["capacity"] + _GUARD_BYTES, _ALIGNMENT))
            end += spec["pitch"] * slots[group]
        spans[group] = (start, end)
    return {**groups, "spans": spans, "bytes": _round_up(end, _PAGE_BYTES)}


def _checked(result: Sequence[Any]) -> Any:
    if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU has no room for the task's inputs and outputs")
    if result[0] != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot share GPU memory between workers: {result[0].name}")
    return result[-1]


def _map_device_memory(size: int, descriptor: int | None) -> tuple[int, int]:
    as_descriptor = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    if descriptor is None:
        properties = cuda.CUmemAllocationProp()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.requestedHandleTypes = as_descriptor
        handle = _checked(cuda.cuMemCreate(size, properties, 0))
        descriptor = int(_checked(cuda.cuMemExportToShareableHandle(handle, as_descriptor, 0)))
    else:
        handle = _checked(cuda.cuMemImportFromShareableHandle(descriptor, as_descriptor))
    address = _checked(cuda.cuMemAddressReserve(size, 0, 0, 0))
    _checked(cuda.cuMemMap(address, size, 0, handle, 0))
    access = cuda.CUmemAccessDesc()
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _checked(cuda.cuMemSetAccess(address, size, [access], 1))
    _checked(cuda.cuMemRelease(handle))  # the mapping and the descriptor keep the memory
    return int(address), descriptor


class Exchange:
    """Makes the memory, or maps it from `descriptor`. It lasts until `close`."""

    def __init__(self, layout: dict[str, Any], device: str, descriptor: int | None = None) -> None:
        self.layout, self.device = layout, device
        self._shaped: dict[tuple[int, int], torch.Tensor] = {}
        if device == "cuda":
            self._address, self.descriptor = _map_device_memory(layout["bytes"], descriptor)
            return
        if descriptor is None:
            # conda's Python has no os.memfd_create. The flag closes it on exec.
            descriptor = ctypes.CDLL(None).memfd_create(b"kernelwright-exchange", 1)
            os.ftruncate(descriptor, layout["bytes"])
        self._mapping = mmap.mmap(descriptor, layout["bytes"])
        self._address, self.descriptor = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)), descriptor

    def close(self) -> None:
        """No tensor on this memory may be used afterwards."""
        if self.device == "cuda":
            _checked(cuda.cuMemUnmap(self._address, self.layout["bytes"]))
            _checked(cuda.cuMemAddressFree(self._address, self.layout["bytes"]))
        else:
            self._mapping.close()
        os.close(self.descriptor)

    def tensor(self, spec: Spec, slot: int = 0) -> torch.Tensor:
        if size_of(spec) > spec["capacity"]:
            raise ValueError(f"{spec['name']} has outgrown its {spec['capacity']} bytes")
        return tensor_at(self._address + spec["offset"] + slot * spec["pitch"], size_of(spec), self.device, spec)

    def shaped(self, spec: Spec, shape: torch.Size, slot: int) -> torch.Tensor:
        """`tensor` in another shape, and quick when asked again: work between timed calls cools the host's caches."""
        place = spec["offset"], slot
        if place not in self._shaped or self._shaped[place].shape != shape:
            self._shaped[place] = self.tensor({**spec, "shape": list(shape)}, slot)
        return self._shaped[place]

    def words(self, group: str) -> torch.Tensor:
        """A whole group, guard zones included."""
        start, end = self.layout["spans"][group]
        return tensor_at(
            self._address + start, end - start, self.device, {"shape": [(end - start) // 8], "dtype": "int64"}
        )
