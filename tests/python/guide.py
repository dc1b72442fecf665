"""Follows a page of docs/guides as its reader would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def script_of(name, leave_out=None):
    """The guide's blocks as one shell script, less any that contains `leave_out`.

    A Python block that starts with `# NAME.py` is saved as that file. The others are one session, at the end.
    """
    text = (ROOT / "docs/guides" / f"{name}.md").read_text()
    script = session = ""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
        if leave_out and leave_out in block:
            continue
        if language == "sh":
            script += block
        elif language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            script += f"cat > {file[1]} <<'END'\n{block}END\n"
        elif language == "python":
            session += block
    return script + (f"python - <<'END'\n{session}END\n" if session else "")


def follow(script, folder):
    """Runs the script in `folder`, where `examples` and the commands are as in a clone. Returns all that it printed."""
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "kernelwright").write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m kernelwright "$@"\n')
    (folder / "kernelwright").chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "KERNELWRIGHT_HOME": str(folder / "home"), "no_proxy": "127.0.0.1"}
    with (folder / "log").open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
    if shell.wait() != 0:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "log").read_text()
    assert shell.returncode == 0, printed
    return printed
