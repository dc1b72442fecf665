"""Has the workers tune and judge a task, and keeps what they pass on disk for later processes."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton

from kernelwright import _core, api, gpus

# An `optimize` report, with the `source` of its file. One that was never judged has no `status`.
Build = dict[str, Any]


@functools.cache
def tensors_folder() -> str:
    """For the tensors that a task loads. Only the workers of `judged` may read it.

    A shell removes it when this process has ended, even by a signal.
    """
    folder = tempfile.mkdtemp(prefix="kernelwright-tensors-")
    watched, _held_until_the_end = os.pipe()
    command = ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', folder]
    streams = [(os.POSIX_SPAWN_DUP2, watched, 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
    os.posix_spawn(command[0], command, {"PATH": os.defpath}, file_actions=streams, setpgroup=0)
    os.close(watched)
    return folder


def session_for(device: torch.device) -> _core.Session:
    return api.open_session(device.type == "cuda", (tensors_folder(),), gpus.visible_name(device))


def judged(name: str, task: str, device: torch.device, **options: Any) -> Build:
    """Raises UserError if there is no file to hand out. One that could not be checked here is `unsupported`."""
    on_gpu = device.type == "cuda"
    matmuls, convolutions = _takes_tf32(device)
    task += "\ntorch.backends.cudnn.allow_tf32 = False\n" if on_gpu and not convolutions else ""
    if torch.are_deterministic_algorithms_enabled():
        task, options["repeatable"] = task + "\nis_deterministic = True\n", True
    request = {"action": "optimize", "task_name": name, "task": task, "explain": True}
    options["precision"] = "tf32" if matmuls else "fp32"
    outcome = api.run_request(on_gpu, (tensors_folder(),), gpus.visible_name(device), **request, **options)
    build = {**outcome["report"], "source": outcome["source"]}
    if not outcome["usable"]:
        raise _core.UserError(f"{build['status']}: {build['message']}")
    return build


def keeps_library(build: Build) -> bool:
    """Whether PyTorch's own operators were found to be the best plan."""
    return "plan" in build and not build["plan"]["steps"]


def _takes_tf32(device: torch.device) -> list[bool]:
    """Whether this process allows it in matmuls, and in convolutions."""
    libraries: Any = torch.backends
    return [
        device.type == "cuda" and it.fp32_precision == "tf32" for it in (libraries.cuda.matmul, libraries.cudnn.conv)
    ]


@functools.cache
def _software() -> str:
    """A digest of this package, and the versions of what its files run on."""
    digest = hashlib.sha256()
    for path in (Path(_core.__file__), *sorted(Path(__file__).parent.rglob("*.py"))):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {torch.__version__} {triton.__version__}"


def digest(device: torch.device, *subject: Any) -> str:
    """Of a build that `subject`, which is plain data, describes in full."""
    key = [_software(), gpus.limits_of(device) if device.type == "cuda" else "", _takes_tf32(device), *subject]
    key.append(torch.are_deterministic_algorithms_enabled())
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def place_for(device: torch.device, *subject: Any) -> Path | None:
    """Where the build with that `digest` is kept. None if none are."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("KERNELWRIGHT_BUILDS", os.path.join(caches, "kernelwright", "builds"))
    return Path(folder, f"{digest(device, *subject)}.json") if folder else None


def recall(place: Path | None) -> Build | None:
    with contextlib.suppress(OSError, ValueError):  # absent or cut short
        return dict(json.loads(place.read_text(encoding="utf-8"))) if place else None
    return None


def keep(place: Path | None, build: Build) -> None:
    """Only a pass is kept, and none that is owed to plans that failed, as they may for want of memory.

    A folder that cannot be written costs the next process a build, and this one nothing.
    """
    if place is None or build["status"] != "pass" or build["all_plans_failed"]:
        return
    with contextlib.suppress(OSError):
        place.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=place.parent, delete=False) as file:
            json.dump(build, file)
        os.replace(file.name, place)
