import contextlib
import json
import os
import select
import socket
import ssl
import subprocess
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


class Handler(BaseHTTPRequestHandler):
    """Answers from its server's `script`, and keeps the `requests`. As a proxy, it joins every tunnel to `behind`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "at": time.monotonic(), "path": self.path, **self.headers})
        status, headers, reply = self.server.script.pop(0)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", len(json.dumps(reply)))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_CONNECT(self):
        self.server.requests.append({"path": self.path, **self.headers})
        self.send_response(200)
        self.end_headers()
        with socket.create_connection(self.server.behind.server_address) as far, contextlib.suppress(OSError):
            other = {far: self.connection, self.connection: far}
            while data := (near := select.select(other, [], [])[0][0]).recv(65536):
                other[near].sendall(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def listening(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.address = f"127.0.0.1:{server.server_port}"
        url = f"{'https' if tls else 'http'}://{server.address}/v1/"
        server.options = "--llm", url, "--model", "scripted", "--samples", 1
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def endpoint():
    with listening() as server:
        yield server


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/kernels.py").write_text(KERNEL + "@triton.jit\ndef unrelated(x):\n    pass\n")
    assert kernelwright("corpus", "add", tmp_path / "tree", "--kernels-only").returncode == 0


def with_key(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return kernelwright(*arguments, "--json", "--no-gpu", env={**environment, "OPENAI_API_KEY": KEY, **variables})


def test_the_loop_recovers_from_everything_and_keeps_the_key(endpoint, task, tmp_path, corpus):
    # `corpus` gives it a state folder of its own: reading the shared archive would drop this process's locks on it.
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
    assert "shifted_relu" not in told[0], "the corpus was not asked for"
    assert "is wrong" in told[2]
    assert "no code" in told[4]
    assert "cut off" in told[6]
    kept = [*(tmp_path / "home").glob("archive*"), tmp_path / "out" / "results.jsonl"]
    for text in (run.stdout, run.stderr, *told, *(path.read_text(errors="ignore") for path in kept)):
        assert KEY not in text


def test_a_reasoning_model_is_judged_on_its_answers_and_never_sees_its_thinking(endpoint, task, tmp_path):
    thought = f"Privately:\n```python\n{KERNEL}```\n"
    in_a_field = says(None, "length")
    in_a_field[2]["choices"][0]["message"]["reasoning_content"] = thought
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, {"type": "text", "text": "No."}]
    endpoint.script = [
        (400, {}, {"error": "the limit is 4096 tokens"}),
        in_a_field,
        says(f"<think>{thought}", "length"),
        says(parts),
        says(f"```python\n{WRONG}```", "error"),
        (200, {}, {"error": {"code": 429}}),
        says([{"type": "text", "text": f"{thought}</think>```python\n"}, {"type": "text", "text": f"{KERNEL}```"}]),
    ]
    run = with_key("optimize", task, "-o", tmp_path / "new.py", *endpoint.options, "--turns", 4, "--from-scratch")
    assert [draft["status"] for draft in json.loads(run.stdout)["llm"]["drafts"]] == [None, None, None, "pass"]
    assert [request.get("max_tokens") for request in endpoint.requests[:2]] == [65536, None]
    assert "Privately" not in json.dumps(endpoint.requests)


def test_a_rate_limit_is_ridden_out_and_a_failure_is_not_the_models(endpoint, task, tmp_path):
    endpoint.script = [*[(429, {"Retry-After": "1"}, {})] * 7, says("No."), (429, {"Retry-After": "86400"}, {})]
    run = with_key("bench", task, "-o", tmp_path / "out", *endpoint.options, "--from-scratch")
    row, _ = map(json.loads, run.stdout.splitlines())
    assert (len(row["llm"]["drafts"]), row["llm"]["endpoint_failures"]) == (1, [{"turn": 2, "sample": 1}])
    assert "trying again in 1 s" in run.stderr
    assert f"relu: warning: {row['warnings'][0]}" in run.stderr


def test_https_and_proxies(endpoint, task, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    def ask(server, **variables):
        options = "-o", tmp_path / "new.py", "--from-scratch", "--turns", 1
        return with_key("optimize", task, *options, *server.options, **variables)

    with listening(tls) as secure, listening() as proxy:
        secure.script, proxy.script, proxy.behind = [says("No.")], [says("No.")], secure
        untrusted = ask(secure, HTTPS_PROXY=proxy.address, NO_PROXY="127.0.0.1")
        assert (untrusted.returncode, secure.requests, proxy.requests) == (2, [], [])
        assert "certificate" in untrusted.stderr
        ask(secure, HTTPS_PROXY=f"http://user:word@{proxy.address}", SSL_CERT_FILE=str(certificate))
        ask(endpoint, HTTP_PROXY=proxy.address)
    (direct,), (tunnel, forwarded) = secure.requests, proxy.requests
    assert (direct["Authorization"], direct.get("Proxy-Authorization")) == (f"Bearer {KEY}", None)
    assert (tunnel["path"], tunnel.get("Authorization"), "Proxy-Authorization" in tunnel) == (
        secure.address,
        None,
        True,
    )
    assert forwarded["path"] == f"http://{endpoint.address}/v1/chat/completions"


def test_the_compilers_kernel_is_the_one_to_beat_and_outlives_a_refusal(endpoint, task, tmp_path):
    endpoint.script = [(401, {}, {"error": f"{KEY} is not valid"})]
    run = with_key("optimize", task, "-o", tmp_path / "new.py", *endpoint.options)
    result = json.loads(run.stdout)
    assert (run.returncode, result["author"]) == (0, "compiler")
    assert '401: {"error": "[key] is not valid"}' in result["warnings"][0]
    assert (tmp_path / "new.py").read_text() in endpoint.requests[0]["messages"][0]["content"]


def test_the_prompt_has_examples_from_the_corpus_when_asked(endpoint, task, tmp_path, corpus):
    endpoint.script = [says("No.")]
    options = "--from-scratch", "--turns", 1, "--examples", 2
    with_key("optimize", task, "-o", tmp_path / "new.py", *endpoint.options, *options)
    (prompt,) = (request["messages"][0]["content"] for request in endpoint.requests)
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
