import contextlib
import http.client
import json
import os
import signal
import subprocess
import time

import pytest
from command_line import COMMAND, KERNEL, RELU, WRONG, kernelwright

from kernelwright import UserError
from kernelwright.verl import compute_score

TOKEN = "a token for this test"
DECOY = RELU + "ModelNew = Model\n"
SLOW = "import time\ntime.sleep(2)\n" + KERNEL


class Server:
    def __init__(self, process):
        self.process = process
        self.url = json.loads(process.stdout.readline())["url"]
        self.port = int(self.url.rsplit(":", 1)[1])

    def request(self, method, path, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}", **(headers or {})})
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if text.startswith("{") else text

    def submit(self, name, kernel, **fields):
        return self.request(
            "POST", "/evaluate", {"task_id": name, "reference_code": RELU, "kernel_code": kernel, **fields}
        )

    def status(self, name, wait=0):
        return self.request("GET", f"/status/{name}?wait={wait}")[1]

    def wait_until_processing(self, name):
        while self.status(name)["status"] == "pending":
            time.sleep(0.02)


@contextlib.contextmanager
def serving(*arguments):
    command = [*COMMAND, "serve", "--json", "--no-gpu", "--port", "0", *map(str, arguments)]
    environment = {**os.environ, "KERNELWRIGHT_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with serving("-j", 2) as running:
        yield running


OUTCOMES = {
    "right": (KERNEL, "completed", True, True, None),
    "close": (KERNEL.replace("+ 1,", "+ 1.001,"), "completed", True, True, None),
    "decoy": (DECOY, "completed", True, True, None),
    "wrong": (WRONG, "completed", True, False, "CORRECTNESS_ERROR"),
    "jit": (KERNEL.replace("256", "250"), "completed", True, False, "RUNTIME_ERROR"),
    "syntax": (KERNEL + "def (", "failed", False, False, "COMPILATION_ERROR"),
    "classless": ("import torch", "failed", False, False, "VALIDATION_ERROR"),
}


def test_kernelgym_results(server):
    for name, (kernel, *_) in OUTCOMES.items():
        assert server.submit(name, kernel, unknown_field=1, reference_backend=None)[0] == 200
    server.submit("bad", KERNEL, reference_code=RELU.replace("torch.relu", "missing"))
    results = {name: server.status(name, wait=200) for name in OUTCOMES}
    for name, (_, *expected) in OUTCOMES.items():
        assert [results[name][key] for key in ("status", "compiled", "correctness", "error_code")] == expected, name
        assert results[name]["decoy_kernel"] == (name == "decoy")
        assert results[name]["metadata"]["strict_passed"] == (name == "right")
        assert server.request("GET", f"/results/{name}") == (200, results[name])
    assert "kernel.py:17: SyntaxError" in results["syntax"]["error_message"]
    assert "power of" in results["jit"]["error_message"]
    assert (results["right"]["speedup"], results["right"]["kernel_runtime"]) == (0, -1)
    assert server.status("bad", wait=200)["metadata"]["fault"] == "task"

    assert server.submit("wrong", KERNEL) == (200, results["wrong"])
    server.submit("wrong", KERNEL, force_refresh=True)
    assert server.status("wrong", wait=200)["correctness"]
    assert 'kernelwright_verdicts_total{status="decoy"} 1\n' in server.request("GET", "/metrics")[1]


def test_batch_workflow_and_status_routes(server):
    def job(name, kernel):
        return {"task_id": name, "reference_code": RELU, "kernel_code": kernel}

    def batch(*tasks):
        return server.request("POST", "/evaluate/batch", {"batch_id": "both", "tasks": tasks})

    status, refused = batch(job("first", WRONG), job("second", ""))
    assert (status, server.request("GET", "/status/first")[0]) == (400, 404)
    assert refused["detail"].startswith("tasks[1]: kernel_code")
    assert batch()[0] == batch(*[job("first", WRONG)] * 101)[0] == 400
    reply = batch(job("first", WRONG), job("second", "import torch"))[1]
    assert [reply[key] for key in ("batch_status", "completed_tasks", "failed_tasks")] == ["completed", 1, 1]
    assert reply["results"] == [server.status("first"), server.status("second")]

    reply = server.request("POST", "/workflow/submit", {"task_id": "flow", "payload": job("", "import torch")})[1]
    assert (reply["status"], reply["error_code"], reply["result"]["compiled"]) == ("failed", "VALIDATION_ERROR", False)
    assert server.request("GET", "/workflow/results/flow") == (200, reply)
    other = {"workflow": "kernel_simple", "payload": job("other", KERNEL)}
    assert server.request("POST", "/workflow/submit", other)[0] == 400
    assert server.request("GET", "/queue/status")[1] == {"pending": 0, "processing": 0}
    assert [worker["status"] for worker in server.request("GET", "/workers/status")[1].values()] == ["online"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task_id": "x" * 101}, "task_id must have 1 to 100 characters"),
        ({"kernel_code": None}, "kernel_code is required"),
        ({"kernel_code": "é" * 100_001}, "not 100001"),
        ({"timeout": 9}, "timeout must be a number from 10"),
        ({"timeout": "300"}, "timeout must be a number"),
        ({"priority": "urgent"}, "one of low, normal, high"),
        ({"force_refresh": 1}, "true or false"),
    ],
)
def test_schema_errors_are_400(server, fields, message):
    status, reply = server.submit("refused", KERNEL, **fields)
    assert (status, server.request("GET", "/status/refused")[0]) == (400, 404)
    assert message in reply["detail"]


def test_what_is_not_a_request_is_refused(server):
    for body in ("", "[]", "{", "[" * 100_000, b'{"task_id": "\xff"}'):
        assert server.request("POST", "/evaluate", body)[0] == 400
    assert server.request("POST", "/v1/jobs", {"task": RELU, "action": "optimize"})[0] == 400
    assert server.request("POST", "/evaluate", " " * (4 * 2**20 + 1))[0] == 413
    assert server.request("POST", "/evaluate", iter([b" " * (4 * 2**20 + 1)]))[0] == 413
    assert server.request("GET", "/status/a?wait=soon")[0] == 400
    assert server.request("GET", "/metrics", headers={"Authorization": "Bearer wrong"})[0] == 401
    assert server.request("GET", "/metrics", headers={"Origin": "null"})[0] == 403
    status, health = server.request("GET", "/health", headers={"Authorization": ""})
    assert (status, health["status"], health["timed"]) == (200, "healthy", False)
    assert "in use" in kernelwright("serve", "--port", server.port).stderr


def test_verl_scores_on_a_server_and_in_process(server, monkeypatch):
    def score(solution, task=RELU, **options):
        return compute_score(data_source="test", solution_str=solution, ground_truth=task, extra_info={}, **options)

    reply = f"Here it is.\n```python\n{KERNEL}```\nDone."
    with pytest.raises(UserError, match="401"):
        score(reply, server=server.url)
    monkeypatch.setenv("KERNELWRIGHT_TOKEN", TOKEN)
    right, wrong = score(reply, server=server.url, correct_weight=2), score("I cannot.", server=server.url)
    bad_task = score(reply, task="x = 1\n")
    assert (right["score"], right["strict_passed"]) == (2, 1)
    assert (wrong["score"], wrong["valid"]) == (0, 1)
    assert (bad_task["score"], bad_task["valid"]) == (0, 0)
    assert right.keys() == wrong.keys() == bad_task.keys()


def test_accepted_jobs_survive_a_kill_and_a_drain(tmp_path):
    options = "-j", 1, "--capacity", 3, "--queue", tmp_path / "queue.sqlite"
    with serving(*options) as first:
        first.submit("killed", SLOW)
        first.wait_until_processing("killed")
        for name, priority in {"later": "low", "unwanted": "normal", "urgent": "high"}.items():
            assert first.submit(name, DECOY, priority=priority)[0] == 200
        assert first.submit("excess", DECOY)[0] == 429
        assert first.request("DELETE", "/tasks/unwanted")[1]["status"] == "cancelled"

    with serving(*options) as second:
        second.wait_until_processing("killed")
        assert second.status("urgent")["status"] == "completed"
        second.process.send_signal(signal.SIGTERM)
        assert second.status("killed", wait=200)["correctness"]
        assert second.submit("late", DECOY)[0] == 503
        assert second.status("later")["status"] == "pending"
        assert second.process.wait() == 0
