"""A live module is the user's own: nothing of it is stored unless asked."""

import os
import sqlite3
import subprocess
import sys

SCRIPT = """
import sys, torch, kernelwright

class Confidential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 16)

    def forward(self, ids):
        return self.table(ids).tanh() * 1.2345678

example = Confidential(), (torch.arange(8),)
assert kernelwright.optimize(*example).verdict["attempt"] is None
print(flush=True)
sys.stdin.readline()
assert kernelwright.optimize(*example, archive=True).verdict["attempt"] == 1
"""


def test_optimize_stores_nothing_of_the_module_unless_asked(tmp_path):
    environment = {**os.environ, "KERNELWRIGHT_HOME": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, **pipes) as script:
        script.stdout.readline()
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (script.returncode, b"CREATE TABLE attempts" in stored) == (0, True)
    for secret in (b"Confidential", b"1.23456", b"stand_in"):
        assert secret not in stored
    assert sqlite3.connect(tmp_path / "archive.sqlite").execute("SELECT task_name FROM attempts").fetchall() == [
        ("Confidential",)
    ]
