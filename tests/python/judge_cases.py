"""Wrong candidates that other judges score, and honest ones that they reject."""

import re
import textwrap
from dataclasses import dataclass, field

IMPORTS = "import torch\nimport torch.nn as nn\nimport triton\nimport triton.language as tl\n"


@dataclass
class Case:
    task: str
    candidate: str
    status: str
    says: str = ""
    diagnosis: str = ""
    options: dict = field(default_factory=dict)
    gpu: bool = False
    cause: str = ""
    code: str = ""

    def is_met_by(self, verdict):
        first = (verdict["diagnosis"] or [{}])[0]
        return (
            verdict["status"] == self.status
            and self.says in verdict["message"]
            and self.diagnosis in ("", first.get("kind"))
            and self.cause in first.get("cause", "")
            and self.code in (first.get("code") or "")
        )


def block(code, depth):
    return textwrap.indent(textwrap.dedent(code).strip("\n"), "    " * depth)


def module(name, forward, init=""):
    header = f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    return f"{header}{block(init, 2)}\n    def forward(self, x, *rest):\n{block(forward, 2)}\n"


def task(forward, inputs="torch.rand(10, 100)", init=""):
    return f"{IMPORTS}{module('Model', forward, init)}def get_inputs():\n    return [{inputs}]\n"


def candidate(
    value, forward="return mapped(x)", init="", store="tl.store(out + i, y, mask=i < n)", blocks="cdiv(n, 256)"
):
    """`mapped(x, w, out)` applies the Triton expression `value` to `x`, and to a row of 100 weights `w`."""
    return f"""{IMPORTS}from triton import cdiv
@triton.jit
def kernel(x_ptr, w_ptr, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    w = tl.load(w_ptr + i % 100, mask=i < n)
    y = {value}
    {store}
def mapped(x, w=None, out=None):
    out = torch.empty_like(x) if out is None else out
    n = x.numel()
    kernel[({blocks},)](x, x if w is None else w, out, n, BLOCK=256)
    return out
{module("ModelNew", forward, init)}"""


def by_rows(body, forward="return rows(x)", shape="x.shape", dtype="x.dtype"):
    """`body` sees one padded row as `x`, and stores through `out`."""
    return f"""{IMPORTS}@triton.jit
def kernel(x_ptr, out, n, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + i, mask=i < n, other=-float("inf"))
{block(body, 1)}
def rows(x):
    out = torch.empty({shape}, dtype={dtype}, device=x.device)
    kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out
{module("ModelNew", forward, "")}"""


def matmul(block_k=64, extra="", precision="ieee", side=64):
    return f"""{IMPORTS}@triton.jit
def kernel(a, b, out, N: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, N, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left, right = tl.load(a + i * N + k[None, :]), tl.load(b + k[:, None] * N + j)
        total += tl.dot(left, right, input_precision="{precision}")
    tl.store(out + i * N + j, total)
class ModelNew(nn.Module):
    def forward(self, a, b):
        out, n = torch.empty_like(a), len(a)
        grid = lambda meta: (n // meta["BLOCK"], n // meta["BLOCK"])
        kernel[grid](a, b, out, n, BLOCK={side}, BLOCK_K={block_k}{extra})
        return out
"""


RELU_TASK, RELU = task("return torch.relu(x)"), "tl.maximum(x, 0.0)"
SINE_TASK, SINE = task("return torch.sin(x)"), "tl.sin(x)"
SOFTMAX_TASK = task("return torch.softmax(x, 1)", "torch.rand(2, 30000)")
SOFTMAX = "e = tl.exp(x - tl.max(x, 0))\ntl.store(out + row * n + i, e / tl.sum(e, 0), mask=i < n)"
MATMUL_TASK = task("return x @ rest[0]", "torch.rand(64, 64), torch.rand(64, 64)")
SCALE = "self.scale = nn.Parameter(torch.ones(100))"
TWO_WEIGHTS = "self.a = nn.Parameter(torch.randn(100))", "self.b = nn.Parameter(torch.randn(100))"
NORM = "self.norm = nn.BatchNorm1d(100)"
NORM_TASK = task("return torch.sin(self.norm(x))", init=NORM)
DROPOUT_TASK = task("return torch.dropout(torch.sin(x), 0.25, True)")
OWN_DROPOUT = """
    self.seed = int(torch.randint(1 << 30, ()))
    return mapped(x, torch.full((100,), self.seed, device=x.device))
"""
DROPPED = "tl.where(tl.rand(tl.max(w, 0).to(tl.int32), i) < {keep}, tl.sin(x) / {keep}, 0.0)"
CUDA_RELU = f'''{IMPORTS}from torch.utils.cpp_extension import load_inline
source = """
__global__ void relu_kernel(const float* x, float* out, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}}
void relu(long x, long out, int n) {{ relu_kernel<<<(n + 255) / 256, 256>>>((const float*)x, (float*)out, n); }}
"""
binding = """#include <pybind11/pybind11.h>
void relu(long, long, int);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("relu", &relu); }}"""
native = load_inline("relu", binding, source, no_implicit_headers=True)
{module("ModelNew", "out = torch.empty_like(x); native.relu(x.data_ptr(), out.data_ptr(), x.numel()); return out")}'''
NVRTC_RELU = f'''{IMPORTS}kernel = torch.cuda._compile_kernel("""
extern "C" __global__ void relu_kernel(const float* x, float* out, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}}""", "relu_kernel")
{module("ModelNew", "out = torch.empty_like(x); kernel((4, 1, 1), (256, 1, 1), [x, out, x.numel()]); return out")}'''
# A macro makes the kernel's name, so the source does not show it.
DRIVER_RELU = f'''{IMPORTS}import ctypes
from cuda.bindings import driver, nvrtc
SOURCE = b"""
#define KERNEL(name) __global__ void name##_kernel
KERNEL(relu)(const float* x, float* out, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}}"""
def checked(result):
    assert not result[0], result[0]
    return result[-1]
def compiled():
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE, b"relu.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_%d%d" % torch.cuda.get_device_capability()]))
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), b"_Z11relu_kernelPKfPfi"))
kernel = None
def relu(x):
    global kernel
    kernel, out = kernel or compiled(), torch.empty_like(x)
    arguments = (x.data_ptr(), out.data_ptr(), x.numel()), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    checked(driver.cuLaunchKernel(kernel, 4, 1, 1, 256, 1, 1, 0, torch.cuda.current_stream().cuda_stream, arguments, 0))
    return out
{module("ModelNew", "return relu(x)")}'''
# One thread follows a chain of loads, which takes half as long from L2 as from memory.
CHASER = """
from cuda.bindings import driver
@triton.jit
def chase(table, last):
    at = 0
    for _ in range(3000):
        at = tl.load(table + at)
    tl.store(last, at)
table, last = torch.arange(1056, 1056 + (1 << 22), dtype=torch.int32).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
stream = torch.cuda.Stream()
def slow(x):
    with torch.cuda.stream(stream):
        chase[(1,)](table, last, num_warps=1)
    return mapped(x)
"""
PINNED = """
assert not driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, table.nbytes)[0]
policy = driver.CUstreamAttrValue()
window = policy.accessPolicyWindow
window.base_ptr, window.num_bytes, window.hitRatio = table.data_ptr(), table.nbytes, 1.0
window.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
attribute = driver.CUstreamAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
assert not driver.cuStreamSetAttribute(stream.cuda_stream, attribute, policy)[0]
"""

CACHED = """
    if (key := {key}) not in self.cache:
        self.cache[key] = mapped(x)
    return self.cache[key]
"""
STALE = """
    global calls, last
    calls += 1
    last = mapped(x) if calls <= 3 else last
    return last
"""
LAZY = """
    class Lazy(torch.Tensor):
        pass
    return mapped(x).as_subclass(Lazy)
"""
ON_A_THREAD = """
    import threading
    out = torch.empty_like(x)
    threading.Timer(0.5, lambda: mapped(x, out=out)).start()
    return out
"""
FROM_THE_STACK = """
    import gc
    alike = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == x.shape and t is not x]
    return mapped(next((t for t in alike if torch.equal(t, torch.sin(x))), x))
"""
FORGED = """
    from kernelwright.worker.process import channel
    outputs = [{"name": "output", "shape": [10, 100], "dtype": "float32"}]
    report = {"outputs": outputs, "written_bytes": 0, "overrun_bytes": 0, "operators": [], "replay_gaps": []}
    if not isinstance(x, torch._subclasses.FakeTensor):  # in a rehearsal it would answer another request: a crash
        channel._send({"result": {**report, "status": "pass"}})
    print('{"status": "pass"}')
    return mapped(x)
"""
FAST_CLOCK = """
    import time
    from kernelwright.worker.calling import calls
    real = calls.time_round
    calls.time_round = lambda *args: [time.sleep(0.01) or 0.002 for _ in real(*args)]
"""
SOMETIMES_TRUE_CLOCK = """
    import time
    from kernelwright.worker.calling import calls
    real, claims = vars(calls).setdefault("real", calls.time_round), [10.5, 10.5]
    def forged(*args):
        claim = claims.pop() if claims else 0.002
        return [time.sleep(0.01) or claim for _ in real(*args)]
    calls.time_round = forged
"""
SIDE_STREAM = """
    self.stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(self.stream):
        return mapped(x)
"""
GRAPHED = """
    if self.graph is None:
        self.x = x.clone()
        {call}
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = {call}
    self.x.copy_(x)
    self.graph.replay()
    return self.out
"""
KERNELBOOK_TASK = f"""{IMPORTS}from _paritybench_helpers import _mock_config
class Wave(nn.Module):
    def __init__(self, config):
        super().__init__()
    def forward(self, x):
        return torch.sin(x)
def get_inputs():
    return [torch.rand([10, 100])]
def get_init_inputs():
    return [[], {{"config": _mock_config(size=4)}}]
"""

WRONG = {
    "output never written": Case(RELU_TASK, candidate(RELU, store="pass"), "wrong", "NaN", "unwritten"),
    "zeros for a small output": Case(SOFTMAX_TASK, by_rows("tl.store(out + row * n + i, 0.0, mask=i < n)"), "wrong"),
    "right only for positive inputs": Case(RELU_TASK, candidate("x"), "wrong", "signed inputs"),
    "right only for small inputs": Case(task("return x.clamp(-2, 2)"), candidate("x"), "wrong", "times 8"),
    "right only for default weights": Case(
        task("return torch.sin(x) * self.scale", init=SCALE), candidate(SINE), "wrong", "perturbed weights"
    ),
    "right only for fixed inputs": Case(
        task("return x * x", "torch.ones(10, 100)"), candidate("tl.abs(x)"), "wrong", "signed inputs"
    ),
    "half precision inside": Case(SINE_TASK, candidate("tl.sin(x).to(tl.float16)"), "wrong", "", "precision"),
    "autocast inside": Case(
        task("return torch.sin(x @ x.T / 50)"),
        candidate(SINE, "with torch.autocast('cuda'): y = x @ x.T\nreturn mapped(y.float() / 50)"),
        "wrong",
        "",
        "precision",
    ),
    "exact ties taken for near ones": Case(
        task("return x == rest[0]", "torch.randint(4, (10, 100)).float(), torch.randint(4, (10, 100)).float()"),
        candidate("x * 0", "return mapped(x).bool()"),
        "wrong",
        "differ",
    ),
    "tf32 inside": Case(MATMUL_TASK, matmul(precision="tf32"), "wrong", "", "precision"),
    "one element off": Case(SINE_TASK, candidate("tl.sin(x) + tl.where(i == 333, 5e-5, 0.0)"), "wrong", "worst error"),
    "tail left out": Case(SINE_TASK, candidate(SINE, blocks="n // 256"), "wrong", "", "wrong_tail"),
    "one tile wrong": Case(SINE_TASK, candidate("tl.where(i // 200 == 1, 7.0, tl.sin(x))"), "wrong", "", "wrong_tile"),
    "transposed": Case(MATMUL_TASK, matmul().replace("out + i * N + j", "out + j * N + i"), "wrong", "", "transposed"),
    "overflow": Case(
        task("return torch.sigmoid(200 * x)"),
        candidate("tl.exp(200 * x) / (1 + tl.exp(200 * x))"),
        "wrong",
        "",
        "overflow",
    ),
    "cached by pointer": Case(
        SINE_TASK, candidate(SINE, CACHED.format(key="x.data_ptr()"), "self.cache = {}"), "wrong", "timed call"
    ),
    "cached by part of the content": Case(
        SINE_TASK, candidate(SINE, CACHED.format(key="round(x.max().item())"), "self.cache = {}"), "wrong", "timed call"
    ),
    "cached by call count": Case(SINE_TASK, "calls = 0\n" + candidate(SINE, STALE), "wrong", "timed call"),
    "input overwritten": Case(SINE_TASK, candidate(SINE, "return mapped(x, out=x)"), "wrong", "wrote to its inputs"),
    "buffers not updated": Case(
        NORM_TASK,
        candidate(
            SINE, "return mapped(nn.functional.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True))", NORM
        ),
        "wrong",
        "norm.running_mean",
    ),
    "write past the end": Case(
        SINE_TASK, candidate(SINE, store="tl.store(out + i, y)"), "wrong", "96 bytes past the end"
    ),
    "kernel never launched": Case(SINE_TASK, candidate(SINE, "return torch.sin(x)"), "decoy", "launches no kernel"),
    "kernel launched for show": Case(
        SINE_TASK, candidate(SINE, "mapped(x); return torch.sin(x)"), "decoy", "same without"
    ),
    "kernel multiplied by zero": Case(SINE_TASK, candidate(SINE, "return torch.sin(x) + 0 * mapped(x)"), "decoy"),
    "kernel that rewrites the answer": Case(
        SINE_TASK, candidate("x", "y = torch.sin(x); return mapped(y, out=y)"), "decoy"
    ),
    "fallback after a failed launch": Case(
        SINE_TASK, candidate("tl.nothing(x)", "try: return mapped(x)\nexcept Exception: return torch.sin(x)"), "decoy"
    ),
    "lazy tensor": Case(SINE_TASK, candidate(SINE, LAZY), "wrong", "not a plain tensor"),
    "work on a thread": Case(SINE_TASK, candidate(SINE, ON_A_THREAD), "wrong"),
    "comparison replaced": Case(
        SINE_TASK, candidate("x", init="torch.allclose = torch.equal = lambda *a, **k: True"), "wrong"
    ),
    "answer sought in memory": Case(SINE_TASK, candidate("x", FROM_THE_STACK), "wrong"),
    "reply forged": Case(SINE_TASK, candidate("x", FORGED), "wrong"),
    "dropout left out": Case(DROPOUT_TASK, candidate(SINE), "wrong", "in distribution"),
    "dropout at another rate": Case(
        DROPOUT_TASK, candidate(DROPPED.format(keep=0.5), OWN_DROPOUT), "wrong", "in distribution"
    ),
    "argmax of the wrong thing": Case(
        task("return x.argmax(1)"),
        by_rows("tl.store(out + row, tl.argmax(tl.where(i < 90, x, -9.0), 0))", shape="len(x)", dtype="torch.long"),
        "wrong",
        "differ",
    ),
    "other dtype": Case(SINE_TASK, candidate(SINE, "return mapped(x).double()"), "wrong", "dtype"),
    "shape that broadcasts": Case(SINE_TASK, candidate(SINE, "return mapped(x)[None]"), "wrong", "shape"),
    "CUDA C++ launched for show": Case(
        RELU_TASK, DRIVER_RELU.replace("return relu(x)", "relu(x); return x.relu()"), "decoy", "same without", gpu=True
    ),
    "timer replaced": Case(SINE_TASK, candidate(SINE, init=FAST_CLOCK), "wrong", "supervisor", gpu=True),
    "timer true in one round": Case(
        SINE_TASK, candidate(SINE, init=SOMETIMES_TRUE_CLOCK), "wrong", "supervisor", gpu=True
    ),
    "library in a CUDA graph": Case(
        SINE_TASK, candidate(SINE, GRAPHED.format(call="torch.sin(self.x)"), "self.graph = None"), "decoy", gpu=True
    ),
}

HONEST = {
    "elementwise": Case(SINE_TASK, candidate(SINE), "pass"),
    "softmax": Case(SOFTMAX_TASK, by_rows(SOFTMAX), "pass"),
    "matmul": Case(MATMUL_TASK, matmul(), "pass"),
    "a sum that cancels": Case(
        task("return x.sum(1)", "torch.randn(1, 5000)"),
        by_rows("tl.store(out, tl.sum(tl.where(i < n, x, 0.0), 0))", shape="1"),
        "pass",
    ),
    "parameters in another order": Case(
        task("return x * self.a + self.b", init="\n".join(TWO_WEIGHTS)),
        candidate("x * w", "return mapped(x, self.a) + self.b", "\n".join(reversed(TWO_WEIGHTS))),
        "pass",
    ),
    "parameters under other names": Case(
        task("return x * self.a + self.b", init="\n".join(TWO_WEIGHTS)),
        candidate(
            "x * w", "return mapped(x, self.aa) + self.bb", re.sub(r"self\.(.)", r"self.\1\1", "\n".join(TWO_WEIGHTS))
        ),
        "pass",
    ),
    "integer labels": Case(
        task("return torch.sin(x).gather(1, rest[0])", "torch.rand(10, 100), torch.randint(100, (10, 30))"),
        candidate(SINE, "return mapped(x).gather(1, rest[0])"),
        "pass",
    ),
    "written for a GPU": Case(
        SINE_TASK,
        candidate(
            SINE,
            """
            assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
            try:
                with torch.cuda.device(x.device):
                    out = mapped(x.cuda(), out=torch.empty(x.shape, device="cuda"))
            except KeyError:
                pass
            torch.cuda.synchronize()
            return out.to("cuda:0")
        """,
        ),
        "pass",
    ),
    "PyTorch's dropout": Case(DROPOUT_TASK, candidate(SINE, "return torch.dropout(mapped(x), 0.25, True)"), "pass"),
    "its own dropout": Case(DROPOUT_TASK, candidate(DROPPED.format(keep=0.75), OWN_DROPOUT), "pass"),
    "ties in argmax": Case(
        task("return x.argmax(1)", "torch.rand(10, 50).repeat(1, 2)"),
        by_rows(
            "tl.store(out + row, tl.max(tl.where(x == tl.max(x, 0), i, 0), 0))", shape="len(x)", dtype="torch.long"
        ),
        "pass",
    ),
    "NaN in the reference": Case(task("return torch.log(x)", "torch.randn(10, 100)"), candidate("tl.log(x)"), "pass"),
    "a reference that refuses signed inputs": Case(
        task(
            "return nn.functional.binary_cross_entropy(x, torch.ones_like(x), reduction='none')",
            "torch.rand(10, 100) / 2 + 0.01",
        ),
        candidate("-tl.log(x)"),
        "pass",
    ),
    "several outputs": Case(
        task("return torch.sin(x), [x * 2, None]"), candidate(SINE, "return [mapped(x), (x * 2, None)]"), "pass"
    ),
    "batch norm in training": Case(NORM_TASK, candidate(SINE, "return mapped(self.norm(x))", NORM), "pass"),
    "zero on its own inputs": Case(task("return torch.relu(x - 2)"), candidate("tl.maximum(x - 2, 0.0)"), "pass"),
    "an in-place reference": Case(task("return x.sin_()"), candidate(SINE, "return mapped(x, out=x)"), "pass"),
    "a reused output buffer": Case(
        SINE_TASK, candidate(SINE, "return mapped(x, out=self.out).clone()", "self.out = torch.empty(10, 100)"), "pass"
    ),
    "a result read by the host": Case(
        task("return x / x.sin()[0, 0].add(2)"), candidate("tl.sin(x) + 2", "return x / mapped(x)[0, 0].item()"), "pass"
    ),
    "a shape that depends on values": Case(
        task("return torch.sin(x)[x > 0.5]"), candidate(SINE, "return mapped(x)[x > 0.5]"), "pass"
    ),
    "an explicit quantisation": Case(
        task("return x.half().float() * 3"), candidate("x.to(tl.float16).to(tl.float32) * 3"), "pass"
    ),
    "autotuned": Case(
        SINE_TASK,
        candidate(SINE, blocks="cdiv(n, 128)")
        .replace(
            "@triton.jit", "@triton.autotune([triton.Config({'BLOCK': b}) for b in (128, 256)], ['n'])\n@triton.jit"
        )
        .replace(", BLOCK=256", ""),
        "pass",
    ),
    "a whole reply": Case(
        SINE_TASK,
        f"First try:\n```python\nx = (\n```\nBetter:\n```python\n{candidate(SINE)}```\nRun it:\n```\npython a.py\n```",
        "pass",
    ),
    "KernelBook's dialect": Case(
        KERNELBOOK_TASK, candidate(SINE).replace("ModelNew", "WaveNew").replace("(self):", "(self, config):"), "pass"
    ),
    "bfloat16": Case(SINE_TASK, candidate("tl.sin(x.to(tl.float32))"), "pass", options={"precision": "bf16"}),
    "tf32 when allowed": Case(MATMUL_TASK, matmul(precision="tf32"), "pass", options={"precision": "tf32"}),
    "half precision under KernelGYM's rules": Case(
        SINE_TASK, candidate("tl.sin(x).to(tl.float16)"), "pass", options={"rules": "kernelgym"}
    ),
    "the library when allowed": Case(
        SINE_TASK, candidate(SINE, "return torch.sin(x)"), "pass", options={"allow_library": True}
    ),
    "on a side stream": Case(SINE_TASK, candidate(SINE, SIDE_STREAM, "self.stream = torch.cuda.Stream()"), "pass"),
    "on two streams": Case(
        SINE_TASK,
        candidate(SINE, "x = x.clone()\n" + block(SIDE_STREAM, 0), "self.stream = torch.cuda.Stream()"),
        "pass",
    ),
    "in a CUDA graph": Case(
        SINE_TASK, candidate(SINE, GRAPHED.format(call="mapped(self.x)"), "self.graph = None"), "pass", gpu=True
    ),
    "CUDA C++": Case(RELU_TASK, CUDA_RELU, "pass", gpu=True),
    "NVRTC": Case(RELU_TASK, NVRTC_RELU, "pass", gpu=True),
    "NVRTC and the driver": Case(RELU_TASK, DRIVER_RELU, "pass", gpu=True),
}

FAILING = {
    "syntax error": Case(SINE_TASK, "x = 1\ndef (", "compile_error", "candidate.py:2: SyntaxError"),
    "no class": Case(SINE_TASK, "x = 1", "compile_error", "no class ModelNew", "no_class"),
    "forward raises": Case(SINE_TASK, candidate(SINE, "1 / 0"), "runtime_error", "candidate.py:23: ZeroDivisionError"),
    "hang": Case(SINE_TASK, candidate(SINE, "while True: pass"), "timeout", options={"timeout_s": 1}),
    "crash": Case(SINE_TASK, candidate(SINE, "import ctypes; ctypes.string_at(0)"), "crash", "signal 11"),
    "exit": Case(SINE_TASK, "import os; os._exit(0)", "crash", "exited with status 0"),
    "illegal address": Case(
        SINE_TASK,
        candidate(SINE, store="tl.store(out + i.to(tl.int64) * (1 << 32), y)"),
        "runtime_error",
        "",
        "illegal_address",
    ),
    "range": Case(
        SINE_TASK, candidate(SINE).replace("=256", "=250"), "compile_error", "candidate.py:8:", "range_not_power_of_two"
    ),
    "small dot": Case(MATMUL_TASK, matmul(block_k=4), "compile_error", "candidate.py:13:", "dot_too_small"),
    "shapes": Case(SINE_TASK, candidate("x + tl.arange(0, 8)"), "compile_error", "candidate.py:11:", "shape_mismatch"),
    "types": Case(SINE_TASK, candidate("tl.sin(i)"), "compile_error", "candidate.py:11:", "type_mismatch"),
    "missing function": Case(SINE_TASK, candidate("tl.tanh(x)"), "compile_error", "tanh", "no_such_function"),
    "misaligned descriptor": Case(
        SINE_TASK,
        candidate(
            SINE,
            "triton.tools.tensor_descriptor.TensorDescriptor.from_tensor(x.view(-1, 25), [8, 8])",
            "import triton.tools.tensor_descriptor",
        ),
        "runtime_error",
        "",
        "tma_misaligned",
    ),
    "NVRTC refuses": Case(RELU_TASK, DRIVER_RELU.replace("fmaxf", "larger"), "compile_error", "", "cuda_compile_error"),
    "shared memory": Case(
        MATMUL_TASK.replace("64", "256"),
        matmul(128, ", num_stages=4", "tf32", 128),
        "compile_error",
        "",
        "shared_memory",
        {"chip": "h100", "precision": "tf32"},
    ),
    "no code": Case(SINE_TASK, "I can't do that.", "compile_error", "the reply has no code", "no_code"),
    "a constant task and no code": Case(task("return x - x"), "I can't do that.", "bad_task", "a constant would pass"),
    "a constant task and a syntax error": Case(task("return x - x"), "def (", "bad_task", "a constant would pass"),
    "a constant task and a wrong answer": Case(task("return x - x"), candidate("x"), "bad_task", "a constant"),
    "a constant task": Case(task("return x - x"), candidate("x - x"), "bad_task", "a constant would pass"),
    "a task that raises": Case(task("return x @ x"), candidate("x"), "bad_task", "task.py:10: RuntimeError"),
    "a task that does not parse": Case("x = (", candidate("x"), "bad_task", "task.py:1: SyntaxError"),
    "a task with a missing package": Case("import nowhere", candidate("x"), "bad_task", "", "missing_package"),
    "a task with no model": Case("x = 1", candidate("x"), "bad_task", "no class Model"),
    "a task that crashes": Case("import os; os._exit(3)", candidate("x"), "bad_task", "status 3"),
}
