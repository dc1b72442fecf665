import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from command_line import KERNEL, RELU

# Ray probes outside addresses to find its own, so it gets a network with nothing but loopback. Its own process
# namespace ends all that it started.
ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def run_isolated(script, *arguments, folder):
    if subprocess.run([*ISOLATED, "true"], check=False).returncode != 0:
        pytest.skip("needs user and network namespaces")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short}
        command = [*ISOLATED, sys.executable, Path(__file__).with_name(script), *arguments]
        run = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600, check=False
        )
    assert run.returncode == 0, run.stderr
    return run


def test_a_held_gpu_is_reported_and_a_job_ends_alone(tmp_path):
    run = run_isolated("held_gpu_cluster.py", folder=tmp_path)
    assert "no free GPU: other programs hold them all; waiting" in run.stderr
    held, refused, cancelled = run.stdout.splitlines()
    assert held == "the Ray cluster has no free GPU: other programs hold them all"
    assert refused == "a TPU runs JAX tasks, and this is a PyTorch task"
    assert cancelled == "unsupported"


def test_a_bench_finishes_when_a_node_is_lost(tmp_path):
    for folder, text in {"tasks": RELU, "answers": "import time\ntime.sleep(1)\n" + KERNEL}.items():
        (tmp_path / folder).mkdir()
        for number in range(6):
            (tmp_path / folder / f"{number}.py").write_text(text)

    bench = ["bench", "tasks", "--candidates", "answers", "--json", "--no-gpu", "-j", "1"]
    run = run_isolated("two_node_cluster.py", *bench, folder=tmp_path)
    assert "2 at a time" in run.stderr
    *rows, last = map(json.loads, run.stdout.splitlines())
    assert sorted(row["task"] for row in rows) == list("012345")
    assert len({row["attempt"] for row in rows}) == 6
    assert last["summary"]["statuses"] == {"pass": 6}
