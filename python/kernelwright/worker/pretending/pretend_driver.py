"""Without a GPU, stands in for `cuda.bindings.driver`, so that a call gets far enough to compile all its CUDA C++."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import Any

from cuda.bindings import driver

from kernelwright.compat.torch.cuda import pretend_default_stream
from kernelwright.compat.triton.interpreter_ops import Unsupported
from kernelwright.worker.loading import sources
from kernelwright.worker.watching import nvrtc_programs

_HANDLES = {
    "cuInit": (),
    "cuDeviceGet": (driver.CUdevice,),
    "cuDevicePrimaryCtxRetain": (driver.CUcontext,),
    "cuCtxSetCurrent": (),
    "cuCtxGetCurrent": (driver.CUcontext,),
    "cuModuleLoadData": (driver.CUmodule,),
    "cuModuleLoadDataEx": (driver.CUmodule,),
    "cuModuleGetFunction": (driver.CUfunction,),
    "cuModuleUnload": (),
    "cuLibraryLoadData": (driver.CUlibrary,),
    "cuLibraryGetKernel": (driver.CUkernel,),
    "cuKernelGetFunction": (driver.CUfunction,),
    "cuFuncSetAttribute": (),
    "cuKernelSetAttribute": (),
    "cuTensorMapEncodeTiled": (driver.CUtensorMap,),
    "cuTensorMapEncodeIm2col": (driver.CUtensorMap,),
    "cuLaunchKernel": (),
    "cuLaunchKernelEx": (),
    "cuLaunchCooperativeKernel": (),
}
_LANGUAGES = {"tilelang": "TileLang", "cutlass": "CuTe DSL", "cupy": "CuPy"}
_skipped_launches: list[str] = []


def _stand_in(name: str) -> Callable[..., Any]:
    def call(*_: Any, **__: Any) -> tuple[Any, ...]:
        if name not in _HANDLES:
            raise Unsupported(f"{name} needs a GPU")
        if name.startswith("cuLaunch"):
            _skipped_launches.append(name)
        return driver.CUresult.CUDA_SUCCESS, *(handle() for handle in _HANDLES[name])

    return call


class _LanguagesForGpus:
    """Their kernels have no interpreter, and how they fail without a GPU says nothing about the candidate."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name not in _LANGUAGES or not PathFinder.find_spec(name):
            return
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if sources.is_users(next(file for file in files if not file.startswith("<frozen"))):
            raise Unsupported(f"{_LANGUAGES[name]} needs a GPU")


def install() -> None:
    sys.meta_path.insert(0, _LanguagesForGpus)
    pretend_default_stream()
    for name, member in list(vars(driver).items()):
        if name.startswith("cu") and callable(member) and not isinstance(member, type):
            setattr(driver, name, _stand_in(name))


@contextlib.contextmanager
def refusing_launches() -> Iterator[None]:
    """After a skipped launch, neither the call's result nor its failure says anything about the candidate."""
    try:
        yield
    finally:
        if _skipped_launches and not nvrtc_programs.failures:
            raise Unsupported("the CUDA C++ compiles, but running it needs a GPU") from None
