"""A reward function for verl: set `reward.custom_reward_function.path` to `pkg://kernelwright.verl`."""

import contextlib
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

_WEIGHTS = {"correct_weight": 0.5, "speed_weight": 0.5, "coverage_weight": 0.5, "speedup_clip": 3}
# As /v1/jobs takes them.
_JUDGE_OPTIONS = {
    "seed",
    "precision",
    "eval",
    "train",
    "chip",
    "target",
    "timing",
    "allow_library",
    "entry_point",
    "cache",
    "run",
}
# verl adds these when it runs a reward model too.
_VERLS_OWN = {"reward_router_address", "reward_model_tokenizer"}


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
                return {"report": job["verdict"], "feedback": job["feedback"]}
            last_answer = time.monotonic()
            time.sleep(0.1)  # a server that is shutting down does not hold its answer
        except (OSError, HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code not in (429, 502, 503, 504):
                raise _core.UserError(f"{server} answered {error.code}: {error.read().decode()}") from None
            if time.monotonic() - last_answer > patience:
                raise _core.UserError(f"{server} has not answered for {patience:g} s: {error}") from None
            time.sleep(_RETRY_S)


def _whole(value: Any) -> int | None:
    """A table gives its whole numbers as NumPy's, as floats or as text, and its gaps as NaN."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return int(value) if int(value) >= 0 else None
    return None


def _identity(info: Mapping[str, Any]) -> dict[str, Any]:
    def first(*names: str) -> Any:
        return next((info[name] for name in names if info.get(name) is not None), None)

    labels = {"task_id": first("task_id", "uuid"), "run": first("run"), "group": first("group", "uid", "index")}
    step = _whole(first("step", "global_steps", "max_global_steps"))
    if labels["group"] is None and step is not None:
        labels["group"] = labels["task_id"] or "task"  # a step's samples of one task
    return {
        **{name: str(label) for name, label in labels.items() if label is not None},
        "step": step,
        "parent": _whole(info.get("parent")) or None,
        "prompt": info.get("messages") if isinstance(info.get("messages"), list) else None,
        "entry_point": info.get("entry_point"),
    }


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
    feedback: bool = False,
    prompt_opens_thinking: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Dr. Kernel's reward for the reply `solution_str` on the task `ground_truth`, with the same keys for every sample.

    It judges on `server`, else on $KERNELWRIGHT_SERVER, else in this process. `valid` is 0 where the task or the
    machine is at fault. A server that is silent for `patience` seconds raises UserError, rather than scoring zeros.

    With `feedback`, there are two more keys: `feedback`, the text for the model's next turn, and `attempt`, which that
    turn's `extra_info` gives as its `parent`. Set `prompt_opens_thinking` if the chat template ends with `<think>`.
    `options` are the reward's weights and the judge's options; any other raises UserError.
    """
    if unknown := sorted(options.keys() - _WEIGHTS.keys() - _JUDGE_OPTIONS - _VERLS_OWN):
        known = ", ".join(sorted({*_WEIGHTS, *_JUDGE_OPTIONS, *(compute_score.__kwdefaults__ or ())}))
        raise _core.UserError(f"compute_score has no option {unknown[0]!r}; it has {known}")
    weights = {name: options.get(name, usual) for name, usual in _WEIGHTS.items()}
    request: dict[str, Any] = {
        "task": ground_truth,
        "candidate": "<think>" * prompt_opens_thinking + solution_str.encode(errors="replace").decode(),
        "rules": rules,
        "timeout": timeout,
        "report_strict": True,
        "cache": True,
        "weights": weights,
        "author": f"verl:{data_source}",
        **_identity(extra_info or {}),
        **{name: options[name] for name in options.keys() & _JUDGE_OPTIONS},
    }
    server = server or os.environ.get("KERNELWRIGHT_SERVER")
    outcome = _from_server(server, request, patience) if server else run_request(**request)
    scores = dict(json.loads(_core.reward(json.dumps(outcome["report"]), json.dumps(weights))))
    if feedback:
        scores.update(feedback=outcome["feedback"], attempt=outcome["report"].get("attempt") or 0)
    return scores
