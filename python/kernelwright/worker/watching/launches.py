"""Reports the kernels that a candidate launches: from Triton as they are launched, and from the GPU's own trace."""

import contextlib
import json
import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton import CompilationError, knobs

from kernelwright.compat.torch.modes import no_dispatch_modes
from kernelwright.compat.triton.compiler import ptxas_for
from kernelwright.compat.triton.kernels import around_launches, around_trials, line_of
from kernelwright.worker.loading import sources

_MAX_LISTING = 400_000


@dataclass
class Launch:
    kernel: Any
    addresses: dict[str, int]  # of the storages that its parameters point into
    line: int | None


def _launch_of(kernel: Any, given: dict[str, Any]) -> Launch:
    values = {name: it if isinstance(it, torch.Tensor) else getattr(it, "base", None) for name, it in given.items()}
    addresses = {name: it.untyped_storage().data_ptr() for name, it in values.items() if isinstance(it, torch.Tensor)}
    return Launch(kernel, addresses, (sources.running_line() or ("", None))[1])


class TritonLaunches:
    def __init__(self) -> None:
        self.latest: deque[Launch] = deque(maxlen=32)
        self._kernels: dict[Any, dict[str, Any]] = {}
        self._compiled: dict[Any, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A launch that raises is recorded too. An autotuner's trials are not, and no dispatch mode sees them."""
        is_trial = False

        def recorded(run: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if warmup or is_trial:
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
            self.latest.append(_launch_of(kernel, given))
            settings = {"num_warps": 4, "num_stages": 3}
            tunable = {*settings, *(parameter.name for parameter in kernel.params if parameter.is_constexpr)}
            settings.update(
                {name: v for name, v in given.items() if name in tunable and type(v) is int and abs(v) < 2**62}
            )
            key = (kernel, *settings.items())
            line = line_of(kernel) if sources.is_users(kernel.fn.__code__.co_filename) else None
            entry = self._kernels.setdefault(key, {"name": kernel.__name__, "line": line, "launches": 0, "grid": []})
            tensors = {v.data_ptr(): v.nbytes for v in given.values() if isinstance(v, torch.Tensor)}
            entry.update(settings=settings, argument_bytes=entry.get("argument_bytes", 0) + sum(tensors.values()))
            self._compiled[key] = run(kernel, *args, grid=grid, warmup=False, **kwargs)
            defaults = {parameter.name: parameter.default for parameter in kernel.params}
            extents = [*(int(extent) for extent in (grid({**defaults, **given}) if callable(grid) else grid)), 1, 1][:3]
            entry.update(grid=extents, launches=entry["launches"] + all(extents))
            return self._compiled[key]

        def unrecorded(bench: Any, tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
            nonlocal is_trial
            is_trial = True
            try:
                with no_dispatch_modes():
                    return bench(tuner, *args, config=config, **kwargs)
            except CompilationError:
                is_trial = False
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())  # fails again, on the record
                raise
            finally:
                is_trial = False

        with around_launches(recorded), around_trials(unrecorded):
            yield

    def report(self, listings: bool) -> list[dict[str, Any]]:
        return [{**entry, **_facts(self._compiled.get(key), listings)} for key, entry in self._kernels.items()]


def _facts(compiled: Any, listings: bool) -> dict[str, Any]:
    if compiled is None:
        return {}
    facts: dict[str, Any] = {"shared_bytes": compiled.metadata.shared, "threads": 32 * compiled.metadata.num_warps}
    if hasattr(compiled, "n_regs"):
        facts.update(registers=compiled.n_regs, spill_bytes=4 * compiled.n_spills)
    if listings:
        texts = {name: compiled.asm[name] for name in ("ttir", "ttgir", "ptx") if name in compiled.asm}
        facts["listings"] = shortened({**texts, **assemble(texts["ptx"])})
    return facts


def shortened(listings: dict[str, str]) -> dict[str, str]:
    return {name: text[:_MAX_LISTING] for name, text in listings.items()}


def disassemble(cubin: bytes) -> str:
    Path("listed.cubin").write_bytes(cubin)
    return subprocess.run([knobs.nvidia.nvdisasm.path, "-c", "listed.cubin"], capture_output=True, text=True).stdout


def assemble(ptx: str, assembler: str | None = None) -> dict[str, str]:
    """Triton throws away ptxas's report, so the kernel is assembled once more."""
    target = re.findall(r"\.target\s+(\w+)", ptx)[0]
    ptxas = assembler or ptxas_for(int(re.findall(r"\d+", target)[0]))
    Path("kernel.ptx").write_text(ptx)
    command = [ptxas, "-v", f"--gpu-name={target}", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {"ptxas": report, "sass": disassemble(Path("kernel.cubin").read_bytes())}


def trace(call: Callable[[], Any]) -> list[dict[str, Any]]:
    """All that the device does for one call, CUDA graphs included. Launches stay slower in this process afterwards."""
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiler:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return [
        {
            "name": "kernel" if event["name"] == "Kernel" else event["name"],  # the export renames this one
            "ms": event["dur"] / 1e3,
            "stream": event["args"].get("stream"),
            "grid": event["args"].get("grid", []),
            "block": event["args"].get("block", []),
            "registers": event["args"].get("registers per thread"),
            "shared_bytes": event["args"].get("shared memory"),
        }
        for event in events
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    ]
