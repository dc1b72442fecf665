"""Lowers Pallas kernels for a chip that is not there, and gets their listings."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import pallas as pl  # noqa: F401  the fork server pays for these imports once
from jax.experimental.pallas import tpu as pltpu  # noqa: F401

from kernelwright.compat.jax import pallas
from kernelwright.compat.triton.compiler import compile_file
from kernelwright.worker.watching import launches

Chip = dict[str, Any]  # "platform": "cuda" or "tpu"; "kind": JAX's name for the device; "capability"


@contextlib.contextmanager
def pretending(chip: Chip | None) -> Iterator[None]:
    """Inside, what Pallas asks about the device is answered for `chip`."""
    if chip is None:
        yield
        return
    kind = jax.sharding.AbstractDevice(chip["kind"], 1, chip["platform"])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=kind)):
        yield


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """JAX says which line made the equation that it could not lower by way of a made-up cause."""
    try:
        yield
    except Exception as error:
        if type(cause := error.__cause__).__name__ != "JaxStackTraceBeforeTransformation" or cause is None:
            raise
        raise error.with_traceback(cause.__traceback__) from None


def exported(jitted: Any, arrays: list[Any], chip: Chip, triton_ir: dict[str, str]) -> str:
    """The StableHLO. Each Triton kernel's IR is verified, and kept in `triton_ir` under its name."""
    unchecked = list(map(jax.export.DisabledSafetyCheck.custom_call, pallas.CUSTOM_CALLS))
    with pretending(chip), pallas.keeping_triton_ir(triton_ir):
        text: str = jax.export.export(jitted, platforms=[chip["platform"]], disabled_checks=unchecked)(
            *arrays
        ).mlir_module()
    return text


def listings_offline(kernels: list[dict[str, Any]], triton_ir: dict[str, str], chip: Chip) -> list[dict[str, str]]:
    """By the installed Triton: XLA's own copy of it cannot be reached without a GPU."""
    found = []
    for kernel in kernels:
        texts = {"ttir": triton_ir[kernel["name"]]} if kernel["name"] in triton_ir else {}
        with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file, contextlib.suppress(KeyError, RuntimeError):
            print(texts["ttir"], file=file, flush=True)
            options = {"num_warps": 4, "num_stages": 3, **kernel["settings"]}
            compiled = compile_file(file.name, chip["capability"], options)
            kernel["shared_bytes"] = compiled.metadata.shared
            texts.update(ptx=compiled.asm["ptx"], **launches.assemble(compiled.asm["ptx"]))
        found.append(texts)
    return found


def listings(kernels: list[dict[str, Any]], lowered: Any) -> list[dict[str, str]]:
    """Compiles once more, and reads what XLA writes down on the way."""
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "^ptx$", "xla_gpu_autotune_level": 0})
        modules = [path.read_text() for path in sorted(Path(folder).glob("*.ptx"))]
    found: list[dict[str, str]] = []
    for kernel in kernels:
        ptx = next(
            (text for text in modules if re.search(rf"\.entry {re.escape(kernel['name'])}(_+\d+)?\(", text)), None
        )
        found.append({"ptx": ptx, **_assembled(ptx)} if ptx else {})
    return found


def _assembled(ptx: str) -> dict[str, str]:
    """XLA writes for the ptxas that it found, which may be newer than Triton's."""
    for ptxas in (shutil.which(pallas.ptxas_of_xla()), shutil.which("ptxas"), None):
        with contextlib.suppress(subprocess.CalledProcessError):
            return launches.assemble(ptx, ptxas)
    return {}
