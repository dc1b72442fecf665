"""Sends many jobs through `kernelwright serve`, killing it on the way if asked, and prints what happened as JSON.

python benchmarks/serve_load.py --jobs 80                        # throughput of small Triton candidates
python benchmarks/serve_load.py --groups 12 --repeats 24         # groups of 8; the spread of one reply's reward
python benchmarks/serve_load.py --jobs 2000 --clients 64 --kills 2 --unloadable 0.9
python benchmarks/serve_load.py --fill 100000                    # a queue of that many, filled and resumed
"""

import argparse
import collections
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

TASK = """import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) + {shift}
def get_inputs():
    return [torch.randn(16, 1024)]
def get_init_inputs():
    return []
"""
KERNEL = """import torch, triton, triton.language as tl
@triton.jit
def shifted_relu(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0) + {shift}, at < n)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        shifted_relu[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel(), BLOCK=2048)
        return y
"""


class Server:
    def __init__(self, queue, arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.command = [sys.executable, "-m", "kernelwright", "serve", "--json", "--port", str(self.port)]
        self.command += ["--queue", queue, *arguments]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE)
        self.facts = json.loads(self.process.stdout.readline())
        assert "url" in self.facts, self.facts

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, path, body=None, status=200):
        """Tries until the server answers."""
        while True:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
            try:
                connection.request("POST" if body else "GET", path, body and json.dumps(body))
                response = connection.getresponse()
                assert response.status == status, f"{path}: {response.status}"  # a 404 would be a lost job
                return json.load(response)
            except (OSError, http.client.HTTPException):
                time.sleep(0.2)
            finally:
                connection.close()


def fill(count, folder, arguments):
    """A job that sleeps keeps the only judge busy, so that the rest wait."""

    def job(name, kernel=None, **fields):
        kernel = kernel or KERNEL.format(shift=1)
        return {"task_id": name, "reference_code": TASK.format(shift=1), "kernel_code": kernel, **fields}

    def timed(*request):
        start = time.perf_counter()
        return server.request(*request), round(1e3 * (time.perf_counter() - start), 1)

    server = Server(f"{folder}/queue.sqlite", [*arguments, "-j", "1", "--capacity", str(count)])
    try:
        server.request("/evaluate?wait=0", job("sleeper", "import time; time.sleep(3600)", timeout=3600))
        while server.request("/status/sleeper")["status"] == "pending":
            time.sleep(0.1)
        start = time.perf_counter()
        for first in range(1, count, 100):
            tasks = [job(f"job{number}") for number in range(first, min(first + 100, count))]
            server.request("/evaluate/batch?wait=0", {"batch_id": "", "tasks": tasks})
        summary = {"accepted_per_second": round(count / (time.perf_counter() - start))}
        summary["last_submission_ms"] = timed("/evaluate?wait=0", job("urgent", priority="high"))[1]
        summary["one_more"] = server.request("/evaluate", job("excess"), 429)["detail"]
        summary["health_ms"] = timed("/health")[1]
        server.kill()
        server.start()
        summary["pending_after_a_kill"] = server.facts["pending"]
        summary["urgent"] = server.request("/status/urgent?wait=120")["metadata"]["verdict"]
        summary["oldest_waiting"] = server.request("/status/job1")["status"]
        summary["file_mib"] = os.path.getsize(f"{folder}/queue.sqlite") >> 20
    finally:
        server.kill()
    print(json.dumps(summary))


def groups(count, repeats, folder, arguments):
    """As a trainer's step: all samples are sent at once, 8 to a task, and no two kernels are the same."""
    server = Server(f"{folder}/queue.sqlite", [*arguments, "--no-cache"])

    def judge(task, member, **identity):
        shift = 1 + task / 4096
        kernel = KERNEL.format(shift=shift).replace("2048", str(256 << member % 4))
        kernel = kernel.replace("shifted_relu", f"shifted_relu_{member}")
        body = {"task": TASK.format(shift=shift), "candidate": kernel, "rules": "kernelgym", "report_strict": True}
        return server.request("/v1/jobs?wait=500", {**body, **identity})

    def sample(number):
        return judge(*divmod(number, 8), group=number // 8)

    try:
        with ThreadPoolExecutor(8 * count) as clients:
            list(clients.map(sample, range(8 * count, 8 * count + 8)))  # the first jobs pay for imports
            start = time.perf_counter()
            jobs = list(clients.map(sample, range(8 * count)))
            seconds = time.perf_counter() - start
            repeated = list(clients.map(lambda _: judge(0, 0), range(repeats)))
        machine = server.request("/health")["machine"]
    finally:
        server.kill()
    phases = {name for job in jobs for name in job["verdict"]["seconds"]}
    summary = {
        "verdicts": collections.Counter(job["verdict"]["status"] for job in jobs + repeated),
        "verdicts_per_second": round(len(jobs) / seconds, 2),
        "mean_seconds": {
            name: round(statistics.mean(job["verdict"]["seconds"].get(name, 0) for job in jobs), 3)
            for name in sorted(phases)
        },
    }
    for name in ("score", "speedup") if repeats else ():
        values = [job["reward"][name] for job in repeated]
        figures = {"mean": statistics.mean, "deviation": statistics.pstdev, "least": min, "most": max}
        summary[f"repeated_{name}"] = {figure: round(of(values), 4) for figure, of in figures.items()}
    print(json.dumps({**summary, "at_once": server.facts["jobs"], "machine": machine}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the server.")
    parser.add_argument("--jobs", type=int, default=80)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--unloadable", type=float, default=0, help="the share of jobs that are quick syntax errors")
    parser.add_argument("--fill", type=int, help="fill a queue of this capacity instead")
    parser.add_argument("--groups", type=int, help="judge this many groups of 8 candidates instead")
    parser.add_argument("--repeats", type=int, default=24, help="and then one reply this often, with the cache off")
    options, server_arguments = parser.parse_known_args()
    if options.fill:
        with tempfile.TemporaryDirectory() as folder:
            return fill(options.fill, folder, server_arguments)
    if options.groups:
        with tempfile.TemporaryDirectory() as folder:
            return groups(options.groups, options.repeats, folder, server_arguments)
    results, health_ms = {}, []

    def run_job(number):
        # Every kernel differs, so none is served from a compiler's cache.
        shift = 1 + number / 4096
        honest = number % 100 >= 100 * options.unloadable
        kernel = KERNEL.format(shift=shift) + ("" if honest else "def (")
        server.request(
            "/evaluate", {"task_id": f"job{number}", "reference_code": TASK.format(shift=shift), "kernel_code": kernel}
        )
        while not (result := server.request(f"/status/job{number}?wait=30"))["completed_at"]:
            pass
        return result, result["metadata"]["verdict"] == ("pass" if honest else "compile_error")

    def watch():
        kills = [options.jobs * (kill + 1) // (options.kills + 1) for kill in range(options.kills)]
        while len(results) < options.jobs:
            if kills and len(results) >= kills[0]:
                kills.pop(0)
                server.kill()
                server.start()
            start = time.perf_counter()
            server.request("/health")
            health_ms.append(1e3 * (time.perf_counter() - start))
            time.sleep(0.1)

    with tempfile.TemporaryDirectory() as folder:
        server = Server(f"{folder}/queue.sqlite", server_arguments)
        try:
            run_job(options.jobs)  # the first job pays for imports
            watcher = threading.Thread(target=watch, daemon=True)
            watcher.start()
            start = time.perf_counter()
            with ThreadPoolExecutor(options.clients) as clients:
                list(clients.map(lambda number: results.update({number: run_job(number)}), range(options.jobs)))
            seconds = time.perf_counter() - start
            watcher.join()
            changed = sum(server.request(f"/results/job{number}") != result for number, (result, _) in results.items())
            machine = server.request("/health")["machine"]
        finally:
            server.kill()
    summary = {
        "jobs": len(results),
        "verdicts": collections.Counter(result["metadata"]["verdict"] for result, _ in results.values()),
        "unexpected_verdicts": sum(not expected for _, expected in results.values()),
        "results_that_changed": changed,
        "jobs_per_second": round(len(results) / seconds, 2),
        "health_ms": {
            "median": round(sorted(health_ms)[len(health_ms) // 2], 1),
            "worst": round(max(health_ms), 1),
            "asked": len(health_ms),
            "over_100": sum(ms > 100 for ms in health_ms),
        },
        "at_once": server.facts["jobs"],
        "machine": machine,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
