"""The fork server imports a module's packages for its workers, unless that would keep it from forking."""

import json
import sys

import pytest

from kernelwright import _core

TASK = """
import sys
import torch

raise ValueError(f"has it: {'heavy' in sys.modules}")
"""


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("", True),
        ("import threading, time; threading.Thread(target=time.sleep, args=(9,), daemon=True).start()", False),
        ("import os; os._exit(1)", False),
    ],
)
def test_workers_have_what_was_harmless_to_import(text, is_kept, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    session = _core.Session(sys.executable, False, (), "")
    session.preload(["heavy"])
    request = {"task_name": "task.py", "task": TASK, "candidate_name": "new.py", "candidate": "\n", "archive": False}
    assert f"has it: {is_kept}" in json.loads(session.run(json.dumps(request)))["report"]["message"]
