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


def test_a_bench_finishes_when_a_node_is_lost(tmp_path):
    if subprocess.run([*ISOLATED, "true"], check=False).returncode != 0:
        pytest.skip("needs user and network namespaces")
    for folder, text in {"tasks": RELU, "answers": "import time\ntime.sleep(1)\n" + KERNEL}.items():
        (tmp_path / folder).mkdir()
        for number in range(6):
            (tmp_path / folder / f"{number}.py").write_text(text)

    script = Path(__file__).with_name("two_node_cluster.py")
    bench = ["bench", "tasks", "--candidates", "answers", "--json", "--no-gpu", "-j", "1"]
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short}
        command = [*ISOLATED, sys.executable, script, *bench]
        run = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600, check=False
        )
    assert run.returncode == 0, run.stderr
    assert "2 at a time" in run.stderr
    *rows, last = map(json.loads, run.stdout.splitlines())
    assert sorted(row["task"] for row in rows) == list("012345")
    assert len({row["attempt"] for row in rows}) == 6
    assert last["summary"]["statuses"] == {"pass": 6}
