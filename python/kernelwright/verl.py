"""A reward function for verl: set `custom_reward_function.path` to this file."""

import json
import os
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from kernelwright import _core
from kernelwright.api import run_request

_POLL_S = 30
_RETRY_S = 2


def _from_server(server: str, request: dict[str, Any], patience: float) -> dict[str, Any]:
    """Submits the same job until it is done: the server knows it by its id, also after a restart."""
    headers = {"Content-Type": "application/json"}
    if token := os.environ.get("KERNELWRIGHT_TOKEN"):
        headers["Authorization"] = f"Bearer {token}"
    body = json.dumps({**request, "id": uuid.uuid4().hex}).encode()
    submission = urllib.request.Request(f"{server.rstrip('/')}/v1/jobs?wait={_POLL_S}", body, headers)
    last_answer = time.monotonic()
    while True:
        try:
            with urllib.request.urlopen(submission, timeout=2 * _POLL_S) as response:
                job = json.load(response)
            if job["state"] == "cancelled":
                raise _core.UserError(f"{server} cancelled the job")
            if job["state"] == "done":
                return dict(job["verdict"])
            last_answer = time.monotonic()
        except (OSError, HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code not in (429, 502, 503, 504):
                raise _core.UserError(f"{server} answered {error.code}: {error.read().decode()}") from None
            if time.monotonic() - last_answer > patience:
                raise _core.UserError(f"{server} has not answered for {patience:g} s: {error}") from None
            time.sleep(_RETRY_S)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    *,
    server: str | None = None,
    rules: str = "kernelgym",
    timeout: float = 300,
    patience: float = 600,
    correct_weight: float = 0.5,
    speed_weight: float = 0.5,
    coverage_weight: float = 0.5,
    speedup_clip: float = 3,
    **unused: Any,
) -> dict[str, float]:
    """Dr. Kernel's reward for the reply `solution_str` on the task `ground_truth`, with the same keys for every sample.

    It judges on `server`, else on $KERNELWRIGHT_SERVER, else in this process. `valid` is 0 where the task or the
    machine is at fault. A server that is silent for `patience` seconds raises UserError, rather than scoring zeros.
    """
    request: dict[str, Any] = {
        "task": ground_truth,
        "candidate": solution_str.encode(errors="replace").decode(),
        "entry_point": (extra_info or {}).get("entry_point"),
        "rules": rules,
        "timeout": timeout,
        "report_strict": True,
        "author": f"verl:{data_source}",
    }
    server = server or os.environ.get("KERNELWRIGHT_SERVER")
    verdict = _from_server(server, request, patience) if server else run_request(**request)["report"]
    weights = {"correct_weight": correct_weight, "speed_weight": speed_weight, "coverage_weight": coverage_weight}
    return dict(json.loads(_core.reward(json.dumps(verdict), {**weights, "speedup_clip": speedup_clip})))
