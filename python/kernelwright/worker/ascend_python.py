"""Runs the scripts of `kernelwright.ascend` in the Python that KERNELWRIGHT_ASCEND_PYTHON names, inside the sandbox."""

import json
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

_SCRIPTS = Path(__file__).parents[1] / "ascend"


def _command(script: str, *arguments: Any) -> list[str]:
    return [os.environ["KERNELWRIGHT_ASCEND_PYTHON"], str(_SCRIPTS / script), *map(str, arguments)]


def _ask_toolchain(*arguments: Any) -> Any:
    done = subprocess.run(_command("toolchain.py", "answer.json", *arguments), capture_output=True, errors="replace")
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}")
    return json.loads(Path("answer.json").read_text())


def probe() -> Any:
    return _ask_toolchain("probe")


def compile_kernels(soc: str, kernels: list[dict[str, Any]]) -> Any:
    paths = [Path(f"kernel_{number}.py").absolute() for number in range(len(kernels))]
    for path, kernel in zip(paths, kernels, strict=True):
        path.write_text(f"{kernel['standalone']}MULTIBUFFER = {kernel['multibuffer']}\n", encoding="utf-8")
    return _ask_toolchain("compile", soc, *paths)


def profile_reference(task: dict[str, Any], calls: int) -> str | None:
    runner = Runner()
    runner.ask("load", task=task, text=None, name="")
    runner.ask("repeat_reference", calls=calls)
    return runner.finish()


class Runner:
    """`runner.py`, under msprof where there is one, so that the calls that are checked are the calls that are timed."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp())
        for name in ("requests", "replies"):
            os.mkfifo(self._folder / name)
        self._requests, self._replies = (os.open(self._folder / name, os.O_RDWR) for name in ("requests", "replies"))
        self._is_profiled = shutil.which("msprof") is not None
        profiler = ["msprof", f"--output={self._folder}", "--ai-core=on", "--aic-metrics=PipeUtilization"]
        self._process = subprocess.Popen([*profiler * self._is_profiled, *_command("runner.py", self._folder)])

    def ask(self, handler: str, **arguments: Any) -> Any:
        torch.save((handler, arguments), self._folder / "message")
        os.write(self._requests, b".")
        while not select.select([self._replies], [], [], 0.1)[0]:
            if self._process.poll() is not None:
                raise RuntimeError(f"the process on the NPU ended with status {self._process.returncode}")
        os.read(self._replies, 1)
        reply = torch.load(self._folder / "message", weights_only=False)
        if "failure" in reply:
            kind, message, detail = reply["failure"]
            error = type(kind, (Exception,), {})(message.replace(f"{kind}: ", "", 1))
            error.add_note(detail)
            raise error
        return reply["result"]

    def finish(self) -> str | None:
        """msprof's op_summary; None if it is not installed."""
        os.close(self._requests)
        self._process.wait()
        tables = (path.read_text(errors="replace") for path in self._folder.rglob("op_summary*.csv"))
        return next(tables, "") if self._is_profiled else None
