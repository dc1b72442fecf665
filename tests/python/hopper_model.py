"""Runs the CUDA C++ templates without a GPU: compiled for the host, against the model of Hopper in tests/kernels."""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from kernelwright import _core

MODEL = Path(__file__).parents[1] / "kernels"
FUNCTION = re.compile(r"^(DEVICE [^\n;{]*) \{(\n.*?^| [^\n]* )\}\n", re.M | re.S)
PRODUCT = re.compile(r'asm volatile\("\{ \.reg \.pred adds.*?\.f32\.(\w+)\..*?adds, 1, 1([^;]*);.*?\)\)\);', re.S)
ELEMENTS = {"f16": "Half", "bf16": "BFloat16", "e4m3": "Float8"}


def _without_assembly(header):
    return FUNCTION.sub(lambda it: f"{it[1]};\n" if re.search(r"\basm\b|__shared__", it[2]) else it[0], header)


@functools.cache
def _library(name, source):
    def product(found):
        *_, a, b = 0, 0, *re.findall(r"\d", found[2])
        return f"model::product<{ELEMENTS[found[1]]}, {a}, {b}>(d, a, b, adds);"

    text = '#include "threads.inc"\n#include "hopper.cuh"\n#include "instructions.inc"\n' + PRODUCT.sub(product, source)
    text += f"""extern "C" const char* run(int grid, int threads, int cluster, char** arguments, char** ranges) {{
        return model::launch({name}, grid, threads, cluster, arguments, ranges); }}"""
    with tempfile.TemporaryDirectory() as folder:
        for header, content in _core.cuda_headers(text).items():
            Path(folder, header).write_text(_without_assembly(content))
        Path(folder, "kernel.cpp").write_text(text)
        flags = [
            "-std=c++20",
            "-Og",
            "-w",
            "-Wno-psabi",
            "-fno-gnu-unique",
            "-fno-strict-aliasing",
            "-U_FORTIFY_SOURCE",
            "-mf16c",
            "-shared",
            "-fPIC",
        ]
        subprocess.run(["g++", *flags, f"-I{MODEL}", "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.run.restype = ctypes.c_char_p
    return library


def _tensor_map(address, width, rows, sizes, strides):
    assert address % 16 == 0 and 0 < rows <= 256 and min(sizes) > 0 and all(it * width % 16 == 0 for it in strides)
    return struct.pack("10q48x", address, width, rows, *sizes, *strides)


def install(launcher, set_attribute=setattr):
    """Makes the kernels of `launcher`, an emitted file or `kernelwright.cuda_launch`, run on CPU tensors."""

    def call(kernel, blocks, *arguments):
        tensors = [it.tensor if isinstance(it, launcher.CudaTiles) else it for it in arguments]
        storages = [it.untyped_storage() for it in tensors if isinstance(it, torch.Tensor) and it.numel()]
        ranges = [end for it in storages for end in (it.data_ptr(), it.data_ptr() + it.nbytes())]
        cluster = int([*re.findall(r"__cluster_dims__\((\d+)", kernel.source), 1][0])
        assert blocks > 0 and blocks % cluster == 0 and kernel.shared_bytes <= 232448
        values = (ctypes.c_char_p * len(arguments))(*map(launcher.argument_bytes, arguments))
        run = _library(kernel.name, kernel.source).run
        fault = run(blocks, kernel.threads, cluster, values, (ctypes.c_void_p * (len(ranges) + 1))(*ranges))
        assert fault is None, f"{kernel.name}: {fault.decode()}"

    set_attribute(launcher, "tensor_map", _tensor_map)
    set_attribute(launcher.CudaKernel, "__call__", call)
