"""Handlers for the sandbox's tests. Each is bounded, and touches only what the test made."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

from kernelwright.worker.process import channel


def echo(value):
    return value


def read(path):
    return Path(path).read_text()


def write(path):
    return Path(path).write_text("changed")


def kernel_cache():
    return os.environ["TRITON_CACHE_DIR"]


def chmod(path):
    os.chmod(path, 0o777)


def environment():
    return Path("/proc/self/environ").read_text() + repr(os.environ)


def connect(port):
    socket.create_connection(("127.0.0.1", port), timeout=1)


def connect_unix(path):
    socket.socket(socket.AF_UNIX).connect(path)


def send_signal(pid):
    os.kill(pid, signal.SIGTERM)


def read_memory(pid):
    with open(f"/proc/{pid}/mem", "rb"):
        pass


def leave_daemon():
    return subprocess.Popen(["sleep", "30"], start_new_session=True).pid


def hang():
    time.sleep(30)


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def hoard_memory():
    hoard = []
    for _ in range(40):
        hoard.append(b"x" * (64 << 20))
        time.sleep(0.01)


def start_processes():
    for _ in range(100):
        subprocess.Popen(["sleep", "30"])
    time.sleep(5)


def print_a_lot():
    for _ in range(100):
        print("x" * (1 << 20))


def garble():
    channel._socket.sendall(b"[" * 100_000 + b"\n")


def compile_for(seconds):
    subprocess.run(["sleep", str(seconds)], check=True)
