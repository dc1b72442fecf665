"""Keeps what NVRTC compiles for a candidate. Those kernels are its own, however their source came about."""

from typing import Any

from cuda.bindings import nvrtc

from kernelwright.compat.torch import extensions
from kernelwright.worker.process import channel
from kernelwright.worker.watching import launches

_compile = nvrtc.nvrtcCompileProgram
_programs: dict[bytes, dict[str, str]] = {}  # by machine code

failures: list[str] = []


def _fetched(program: Any, size_of: Any, fetch: Any) -> bytes:
    content = b" " * size_of(program)[1]
    fetch(program, content)
    return content


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")


def _compile_and_keep(program: Any, count: int, options: Any) -> Any:
    options = [*(options or [])[:count], b"--ptxas-options=-v"]
    with channel.gpu_released():
        result = _compile(program, len(options), options)
    log = _text(_fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        failures.append(log)
        print(f"Kernel compilation failed:\n{log}")  # the candidate may raise without it
    elif cubin := _fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN):
        ptx = _text(_fetched(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        _programs.setdefault(cubin, {"ptxas": log, "ptx": ptx})
    return result


def install() -> None:
    nvrtc.nvrtcCompileProgram = _compile_and_keep
    extensions.decorate_nvrtc(channel.releasing_gpu)


def forget() -> None:
    _programs.clear()
    failures.clear()


def report(listings: bool) -> list[dict[str, str]]:
    """For each program, ptxas's report; with `listings`, its PTX and SASS too."""
    return [
        launches.shortened({**texts, "sass": launches.disassemble(cubin)} if listings else {"ptxas": texts["ptxas"]})
        for cubin, texts in _programs.items()
    ]
