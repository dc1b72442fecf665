import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from command_line import KERNEL, RELU, WRONG, kernelwright

KEY = "sk-made-up-for-this-test"


def says(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice], "usage": {"total_tokens": 100}}


def writes(code):
    return says(f"Try this.\n```python\n{code}```")


@pytest.fixture
def endpoint():
    """Answers from its `script`, and keeps the `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append({**body, "at": time.monotonic(), "path": self.path, **self.headers})
            status, headers, reply = server.script.pop(0)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.options = "--llm", f"http://127.0.0.1:{server.server_port}/v1/", "--model", "scripted", "--samples", 1
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def with_key(*arguments):
    return kernelwright(*arguments, "--json", "--no-gpu", env={**os.environ, "OPENAI_API_KEY": KEY})


def test_the_loop_recovers_from_everything_and_keeps_the_key(endpoint, task, tmp_path, monkeypatch):
    # Reading the shared archive as a file would drop the locks that this process holds on it.
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    endpoint.script = [
        (429, {"Retry-After": "2"}, {}),
        writes(f"import os\nprint(os.environ)  # {KEY}\n{WRONG}"),
        (500, {}, {}),
        says("Kernels are an interesting subject."),
        (400, {}, {"error": "use max_completion_tokens"}),
        says(f"```python\n{KERNEL[:-30]}", "length"),
        writes(KERNEL),
    ]
    run = with_key("bench", task, "-o", tmp_path / "out", *endpoint.options, "--turns", 5, "--from-scratch")
    row, last = map(json.loads, run.stdout.splitlines())
    assert (run.returncode, row["author"], row["llm"]["tokens"]) == (0, "scripted", 400)
    assert [draft["status"] for draft in row["llm"]["drafts"]] == ["wrong", None, None, "pass"]
    assert [turn["pass@1"] for turn in last["summary"]["turns"]] == [0, 0, 0, 1, 1]
    assert (tmp_path / "out" / row["output"]).read_text() == KERNEL

    first, second, *_ = endpoint.requests
    assert second["at"] - first["at"] >= 2
    assert (first["path"], first["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    told = [request["messages"][-1]["content"] for request in endpoint.requests]
    assert RELU in told[0]
    assert "@triton.jit" not in told[0]
    assert "is wrong" in told[2]
    assert "no code" in told[4]
    assert "cut off" in told[6]
    kept = [*(tmp_path / "home").glob("archive*"), tmp_path / "out" / "results.jsonl"]
    for text in (run.stdout, run.stderr, *told, *(path.read_text(errors="ignore") for path in kept)):
        assert KEY not in text


def test_the_compilers_kernel_is_the_one_to_beat_and_outlives_a_refusal(endpoint, task, tmp_path):
    endpoint.script = [(401, {}, {"error": f"{KEY} is not valid"})]
    run = with_key("optimize", task, "-o", tmp_path / "new.py", *endpoint.options)
    result = json.loads(run.stdout)
    assert (run.returncode, result["author"]) == (0, "compiler")
    assert '401: {"error": "[key] is not valid"}' in result["warnings"][0]
    assert (tmp_path / "new.py").read_text() in endpoint.requests[0]["messages"][0]["content"]


def test_the_prompt_has_examples_from_the_corpus(endpoint, task, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/kernels.py").write_text(KERNEL + "@triton.jit\ndef unrelated(x):\n    pass\n")
    assert kernelwright("corpus", "add", tmp_path / "tree", "--kernels-only").returncode == 0
    endpoint.script = [says("No.")]
    with_key("optimize", task, "--from-scratch", "--turns", 1, "-o", tmp_path / "new.py", *endpoint.options)
    prompt = endpoint.requests[0]["messages"][0]["content"]
    assert "tree/kernels.py" in prompt and "def shifted_relu" in prompt and "unrelated" not in prompt


def test_repair_asks_the_model_with_the_users_prompt(endpoint, task, tmp_path):
    endpoint.script = [writes(KERNEL)]
    (tmp_path / "wrong.py").write_text(WRONG)
    (tmp_path / "prompt.txt").write_text("Bitte: {task}{start}")
    files = tmp_path / "wrong.py", "-o", tmp_path / "new.py", "--prompt", tmp_path / "prompt.txt"
    assert with_key("repair", task, *files, *endpoint.options).returncode == 0
    assert (tmp_path / "new.py").read_text() == KERNEL
    assert endpoint.requests[0]["messages"][0]["content"].startswith(f"Bitte: {RELU}\nThis version fails")


def test_for_ascend_the_model_learns_of_the_npu_and_its_limits(endpoint, task, tmp_path):
    endpoint.script = [writes(KERNEL.replace("256", "65536")), writes(KERNEL)]
    options = "--target", "ascend", "--chip", "910b3", "--from-scratch", "--turns", 2
    assert with_key("optimize", task, "-o", tmp_path / "new.py", *endpoint.options, *options).returncode == 0
    prompt, feedback = (request["messages"][-1]["content"] for request in endpoint.requests)
    assert "910b3 NPU with 40 vector cores" in prompt
    assert "unified buffer" in prompt
    assert "BLOCK=8192 in place of 65536 would fit" in feedback
