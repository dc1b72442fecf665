"""Asks Triton-Ascend what it has, or has it compile kernels for an NPU that need not be there.

    toolchain.py ANSWER probe
    toolchain.py ANSWER compile SOC KERNEL.py...

The answer is written to the file ANSWER, as JSON.
"""

import importlib.metadata
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

# Run by its path: the package's own __init__ needs the native extension, which was built for another Python.
_COMPILER = Path(__file__).parents[1] / "compat/triton/ascend_compiler.py"
# Machine code needs CANN's hivmc. All before it does not, and this file is the last that is written on the way.
_PLANNED = "module.hivm.opt.mlir"
_FLAGS = ["--enable-hfusion-compile=true", "--enable-hivm-compile=true", "--enable-triton-kernel-compile=true"]


def _compiler() -> str | None:
    """AscendNPU-IR's wheel has it, and so has CANN."""
    wheel = importlib.util.find_spec("ascendnpuir")
    return shutil.which("bishengir-compile", path=str(Path(wheel.origin or "").parent / "bin") if wheel else None)


def probe() -> dict[str, Any]:
    npu = ""
    if os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        device = importlib.import_module("torch_npu").npu
        npu = device.get_device_name(0) if device.is_available() else ""
    return {"version": importlib.metadata.version("triton-ascend"), "has_compiler": bool(_compiler()), "npu": npu}


def compile_kernel(path: Path, soc: str) -> dict[str, Any]:
    try:
        to_linalg = runpy.run_path(str(_COMPILER))["to_linalg"]
        kernel = runpy.run_path(str(path))
        path.with_suffix(".mlir").write_text(to_linalg(kernel, soc))
    except subprocess.CalledProcessError as error:
        return {"is_planned": False, "log": f"{error.stderr.decode(errors='replace')[:4000]}"}
    except Exception as error:
        return {"is_planned": False, "log": "".join(traceback.format_exception_only(error))[-4000:]}
    folder = path.with_suffix("")
    command = [_compiler() or "bishengir-compile", str(path.with_suffix(".mlir")), f"--target={soc}", *_FLAGS]
    command += [f"--enable-auto-multi-buffer={kernel['MULTIBUFFER']}", f"--save-temps={folder}", "-o", f"{folder}.o"]
    # For an Ascend 950 it hands over to a program that lies beside it.
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(command[0]), os.environ.get("PATH", "")])}
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    lines = [line[:400] for line in done.stdout.splitlines() if "hivmc" not in line]
    return {"is_planned": (folder / _PLANNED).exists(), "log": "\n".join(lines)[:4000]}


if __name__ == "__main__":
    answer, action, *rest = sys.argv[1:]
    found = probe() if action == "probe" else [compile_kernel(Path(path), rest[0]) for path in rest[1:]]
    Path(answer).write_text(json.dumps(found))
