"""Compiles CUDA C++ with NVRTC and launches it on PyTorch's current stream. Emitted files copy what they use."""

import ctypes
import functools
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

CUDA_HEADERS: dict[str, str] = {}  # in an emitted file, filled in at its end


def cuda_result(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise RuntimeError(f"CUDA failed with {results[0].name}")
    return results[-1]


def cuda_aligned(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Vector loads and TMA start on 16 bytes."""
    return [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in tensors]


def cuda_count(positions: int) -> int:
    if positions >= 2**30:
        raise ValueError(f"{positions} positions are too many for one CUDA kernel: split the batch")
    return positions


class CudaTiles(NamedTuple):
    """A tensor as TMA reads it, `rows` rows of 128 bytes at a time. It has four axes, innermost first."""

    tensor: torch.Tensor
    rows: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # of the outer three
    start: int = 0


@functools.lru_cache(4096)
def tensor_map(address: int, width: int, rows: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    encoded = cuda_result(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType(width // 2),  # unsigned integers of that width
            4,
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride * width) for stride in strides],
            [driver.cuuint32_t(size) for size in (128 // width, rows, 1, 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def argument_bytes(argument: Any, address_of: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr) -> bytes:
    """Tensors and None are pointers, integers are i64 and floats are float."""
    if isinstance(argument, CudaTiles):
        tensor, rows, sizes, strides, start = argument
        return tensor_map(address_of(tensor) + start * tensor.itemsize, tensor.itemsize, rows, sizes, strides)
    if isinstance(argument, float):
        return struct.pack("f", argument)
    return struct.pack("q", address_of(argument) if isinstance(argument, torch.Tensor) else argument or 0)


def argument_key(argument: Any) -> Any:
    if type(argument) is CudaTiles:
        return argument.tensor.data_ptr(), argument[1:]
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class CudaKernel:
    """`kernel(blocks, *arguments)` runs on the current device. On meta or fake tensors it is only compiled."""

    def __init__(self, name: str, threads: int, shared_bytes: int, headers: dict[str, str], source: str) -> None:
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        self.headers, self.source = headers, source
        self.loaded: dict[int, tuple[Any, Any]] = {}
        self.launches: dict[tuple[Any, ...], Callable[[], None]] = {}

    def compile(self) -> tuple[bytes, str]:
        """Machine code for Hopper, and the compiler's report."""
        names, texts = [name.encode() for name in self.headers], [text.encode() for text in self.headers.values()]
        program = cuda_result(nvrtc.nvrtcCreateProgram(self.source.encode(), b"kernel.cu", len(names), texts, names))
        options = [b"-arch=sm_90a", b"-std=c++20", b"-default-device", b"-prec-div=false", b"-Xptxas=-v"]
        options += [b"-no-cache"] if nvrtc.nvrtcVersion()[1:] >= (12, 9) else []  # a cached result has no report
        failed = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        log = b" " * cuda_result(nvrtc.nvrtcGetProgramLogSize(program))
        nvrtc.nvrtcGetProgramLog(program, log)
        code = b" " * cuda_result(nvrtc.nvrtcGetCUBINSize(program))
        nvrtc.nvrtcGetCUBIN(program, code)
        nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise RuntimeError(f"{self.name} does not compile:\n{log.decode()}")
        return code, log.decode()

    @functools.cached_property
    def machine_code(self) -> bytes:
        """Cached on disk, beside Triton's kernels."""
        key = repr((nvrtc.nvrtcVersion(), self.source, self.headers))
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        with open(cache.get_file("kernel.cubin") or cache.put(self.compile()[0], "kernel.cubin"), "rb") as file:
            return file.read()

    def load(self, device: int) -> tuple[Any, Any]:
        if torch.cuda.get_device_capability(device) != (9, 0):
            raise RuntimeError(f"{self.name} needs a Hopper GPU, such as an H100: compile again with --target triton")
        context = cuda_result(driver.cuDevicePrimaryCtxRetain(device))
        cuda_result(driver.cuCtxSetCurrent(context))
        module = cuda_result(driver.cuModuleLoadData(self.machine_code))
        function = cuda_result(driver.cuModuleGetFunction(module, self.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cuda_result(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        return context, function

    def bound(
        self, device: int, stream: int, blocks: int, arguments: Sequence[Any], address_of: Callable[[torch.Tensor], int]
    ) -> Callable[[], None]:
        """A launch that can be made many times. It holds the tensors' addresses, and not the tensors."""
        context, function = self.loaded.get(device) or self.loaded.setdefault(device, self.load(device))
        values = (ctypes.c_char_p * len(arguments))(*[argument_bytes(it, address_of) for it in arguments])
        settings = (function, blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, driver.CUstream(stream))

        def launch() -> None:
            if driver.cuLaunchKernel(*settings, ctypes.addressof(values), 0)[0]:
                driver.cuCtxSetCurrent(context)  # a new thread has none
                cuda_result(driver.cuLaunchKernel(*settings, ctypes.addressof(values), 0))

        return launch

    def __call__(self, blocks: int, *arguments: Any) -> None:
        first = arguments[0].tensor if isinstance(arguments[0], CudaTiles) else arguments[0]
        if first.data_ptr() == 0:
            self.machine_code  # noqa: B018
            return
        if not first.is_cuda:
            raise ValueError(f"{self.name} needs tensors on a GPU, not on {first.device}")
        device = first.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
        # PyTorch's allocator hands out the same addresses again and again, so most launches have been packed before.
        key = (device, stream, blocks, *map(argument_key, arguments))
        if (launch := self.launches.get(key)) is None:
            self.launches = self.launches if len(self.launches) < 1024 else {}
            launch = self.launches[key] = self.bound(device, stream, blocks, arguments, torch.Tensor.data_ptr)
        launch()
