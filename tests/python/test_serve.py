import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import mcp
import numpy
import pytest
from command_line import COMMAND, KERNEL, RELU, WRONG, kernelwright
from mcp.client.streamable_http import streamable_http_client

from kernelwright import UserError
from kernelwright.verl import compute_score

TOKEN = "a token for this test"
DECOY = RELU + "ModelNew = Model\n"
ENDLESS = "import time\ntime.sleep(3600)\n" + KERNEL
SLOW = "import time\ntime.sleep(2)\n" + KERNEL


class Server:
    def __init__(self, process, query=""):
        self.process, self.query = process, query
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
        body = {"task_id": name, "reference_code": RELU, "kernel_code": kernel, **fields}
        return self.request("POST", "/evaluate" + self.query, body)

    def judge(self, candidate, wait=200, **fields):
        status, job = self.request("POST", f"/v1/jobs?wait={wait}", {"task": RELU, "candidate": candidate, **fields})
        assert status == 200, job
        return job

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
            yield Server(process, "?wait=0")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with serving("-j", 2, "--allow-corpus") as running:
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
    assert "Line 9: tl.store(" in results["wrong"]["error_message"]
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
    assert server.request("POST", "/nowhere", iter([b" " * (4 * 2**20 + 1)]))[0] == 413
    assert server.request("POST", "/nowhere", "{}")[0] == 404
    assert server.request("PUT", "/evaluate", headers={"Content-Encoding": "gzip"})[0] == 405
    status, reply = server.request("POST", "/evaluate/batch", {"batch_id": "", "tasks": [{}] * 300_000})
    assert (status, reply["detail"]) == (400, "the JSON has more than 5000 values")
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


def test_evaluate_answers_with_the_result_and_takes_any_reference_backend(server):
    for backend in ("compile", "Torch-Compile", "eager"):
        body = {"task_id": backend, "reference_code": RELU, "kernel_code": "import torch", "reference_backend": backend}
        assert server.request("POST", "/evaluate", body)[1]["error_code"] == "VALIDATION_ERROR"
    assert server.request("DELETE", "/tasks/eager")[0] == 404


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"chip": "v5e"}, 400, "a TPU runs JAX tasks"),
        ({"profile": True}, 403, "--allow-profile"),
        ({"sead": 1}, 400, "no option 'sead'"),
        ({"archive": False}, 400, "no option 'archive'"),
        ({"weights": {"speed": 1}}, 400, "no option 'speed'"),
        ({"parent": 10**9}, 400, "no attempt"),
        ({"step": 1.5}, 400, "whole number"),
        ({"prompt": ["hello"]}, 400, "list of messages"),
    ],
)
def test_v1_refuses_what_it_will_not_do(server, fields, status, message):
    answer = server.request("POST", "/v1/jobs", {"task": RELU, "candidate": KERNEL, **fields})
    assert answer[0] == status
    assert message in answer[1]["detail"]


def archived(attempt, columns):
    with contextlib.closing(sqlite3.connect(Path(os.environ["KERNELWRIGHT_HOME"]) / "archive.sqlite")) as archive:
        return archive.execute(f"SELECT {columns} FROM attempts WHERE id = ?", (attempt,)).fetchone()


def test_a_group_shares_its_inputs_for_one_turn(server, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_TOKEN", TOKEN)
    telling = RELU + "class ModelNew(Model):\n    def forward(self, x):\n        raise ValueError(f'<{x.sum()}>')\n"

    def turn(**info):
        info = {"uuid": "relu", "run": "r", "global_steps": numpy.int64(7), "index": numpy.int64(3), **info}
        result = compute_score("test", telling, RELU, info, server=server.url, feedback=True, cache=False)
        return re.search(r"<-?[\d.e-]+>", result["feedback"])[0], result["attempt"]

    (inputs, first), (same, _) = turn(), turn()
    later, second = turn(parent=first)
    assert inputs == same
    assert len({inputs, later, turn(index=4)[0]}) == 3
    assert archived(second, "task_id, run, step, sample_group, parent") == ("relu", "r", 7, "3", first)


def test_compute_score_takes_the_judges_options_and_no_others():
    with pytest.raises(UserError, match="no option 'precison'"):
        compute_score("test", KERNEL, RELU, precison="bf16")
    draft = f"Perhaps:\n```python\n{KERNEL}```\nBut wait,"
    options = {"precision": "bf16", "seed": 1, "reward_router_address": None}
    result = compute_score("test", draft, RELU, feedback=True, prompt_opens_thinking=True, **options)
    assert (result["score"], result["valid"]) == (0, 1)
    assert "no code" in result["feedback"]
    assert archived(result["attempt"], "verdict ->> 'precision'") == ("bf16",)


def test_the_same_code_is_judged_once(server):
    code = KERNEL + "# for the cache\n"
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(server.judge, [code, f"<think>Hm.</think>\n```python\n{code}```"]))
    jobs.append(server.judge(code, weights={"correct_weight": 3}, group="another"))
    assert sorted(job["verdict"]["cached"] for job in jobs) == [False, True, True]
    assert [job["reward"]["score"] for job in jobs] == [0.5, 0.5, 3]
    assert len({job["verdict"]["attempt"] for job in jobs}) == 3
    assert server.judge(code, task=RELU.replace("+ 1", "+ 2"))["verdict"]["status"] == "wrong"

    metrics = dict(line.rsplit(" ", 1) for line in server.request("GET", "/metrics")[1].splitlines())
    assert int(metrics["kernelwright_cache_hits_total"]) >= 2
    assert metrics['kernelwright_latency_seconds_bucket{le="+Inf"}'] == metrics["kernelwright_latency_seconds_count"]
    assert (
        int(metrics['kernelwright_reward_bucket{le="5"}']) - int(metrics['kernelwright_reward_bucket{le="2.5"}']) == 1
    )
    assert any(name.startswith('kernelwright_failures_total{status="wrong",diagnosis="') for name in metrics)


def wait_until_idle(server):
    while server.request("GET", "/queue/status")[1]["processing"]:
        time.sleep(0.05)


def test_a_running_job_is_cancelled(server):
    server.judge(ENDLESS, wait=0, id="endless", timeout=3600)
    server.wait_until_processing("endless")
    assert server.request("DELETE", "/v1/jobs/endless")[1]["state"] == "cancelled"
    wait_until_idle(server)
    assert server.status("endless")["status"] == "cancelled"


async def use_tools(connection):
    async with mcp.Client(connection) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["judge", "profile", "compile", "search_corpus"]
        source = (await client.call_tool("compile", {"task": RELU})).content[0].text
        profiled = await client.call_tool("profile", {"task": RELU, "candidate": source})
        assert profiled.structured_content["status"] == "pass"
        assert profiled.structured_content["kernels"][0]["registers"] > 0
        judged = await client.call_tool("judge", {"task": RELU, "candidate": WRONG})
        assert (judged.is_error, judged.structured_content["status"]) == (False, "wrong")
        for tool, arguments in {"judge": {"candidate": KERNEL, "profile": True}, "compile": {"task": "x ="}}.items():
            assert (await client.call_tool(tool, {"task": RELU, **arguments})).is_error
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("judge", {"task": RELU, "candidate": ENDLESS, "timeout": 3600}), 1)
        return await client.call_tool("search_corpus", {"query": "shifted relu"})


def test_mcp_over_http_with_the_official_client(server, tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL)
    assert kernelwright("corpus", "add", tmp_path, "--kernels-only").returncode == 0
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=300, trust_env=False)
    found = asyncio.run(use_tools(streamable_http_client(f"{server.url}/mcp", http_client=http)))
    assert "def shifted_relu" in found.content[0].text
    wait_until_idle(server)


def test_mcp_over_stdio_keeps_the_corpus_to_itself():
    command = mcp.StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], "mcp", "--no-gpu"], env=dict(os.environ)
    )
    refused = asyncio.run(use_tools(command))
    assert refused.is_error
    assert "--allow-corpus" in refused.content[0].text


def test_no_job_ends_the_server(tmp_path):
    """The queue is the first release's. It has a result, a job that ended that server, and one that asks to profile."""
    with contextlib.closing(sqlite3.connect(tmp_path / "queue.sqlite")) as queue:
        queue.executescript((Path(__file__).parents[1] / "stored/queue-1.sql").read_text())
        queue.execute("INSERT INTO jobs (id, priority, request) VALUES ('garbled', 1, '[')")
        queue.commit()
    with serving("-j", 1, "--keep-days", 100_000, "--queue", tmp_path / "queue.sqlite") as old:
        jobs = {
            name: old.request("GET", f"/v1/jobs/{name}?wait=200")[1] for name in ("done", "tpu", "garbled", "profile")
        }
        assert [job["verdict"]["status"] for job in jobs.values()] == ["wrong", "unsupported", "unsupported", "pass"]
        assert "TPU" in jobs["tpu"]["feedback"]
        assert jobs["profile"]["verdict"]["kernels"][0]["listings"] == {}
        tasks = Path(f"/proc/{old.process.pid}/task")
        (workers,) = [int(pid) for path in tasks.glob("*/children") for pid in path.read_text().split()]
        os.kill(workers, signal.SIGKILL)
        assert old.judge(WRONG)["verdict"]["status"] == "wrong"
        old.judge(ENDLESS, wait=0, id="suspect")
        old.wait_until_processing("suspect")
    with contextlib.closing(sqlite3.connect(tmp_path / "queue.sqlite")) as queue, queue:
        queue.execute("UPDATE jobs SET starts = starts + 2")
    with serving("--queue", tmp_path / "queue.sqlite") as again:
        assert "ended 3 times" in again.status("suspect", wait=200)["error_message"]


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
