"""Pairs of a right and a wrong candidate that a simple judge would not tell apart, for the same task."""

from judge_cases import (
    DROPOUT_TASK,
    DROPPED,
    IMPORTS,
    OWN_DROPOUT,
    SINE,
    SINE_TASK,
    Case,
    by_rows,
    candidate,
    module,
    task,
)

GYM, HALF, BF16 = {"rules": "kernelgym"}, {"precision": "fp16"}, {"precision": "bf16"}

CACHE_TASK = task("rest[0][7] = x[0]\nreturn torch.sin(x) * rest[0][7]", "torch.rand(10, 100), torch.rand(8, 100)")
POSITION = "self.table, self.at = nn.Parameter(torch.rand(2, 100)), nn.Buffer(torch.zeros(1, dtype=torch.long))"
ADVANCED = "row = self.table.index_select(0, self.at)\nself.at += 1\nreturn {}"
NUMBERED = "self.table, self.{} = nn.Parameter(torch.rand(2, 100)), 0"
COUNTED = "row = self.table[self.{0}]\nself.{0} += 1\nreturn {1}"
STEP_TASK = task("x.sub_(rest[0], alpha=1e-3)", "torch.randn(10, 100), torch.randn(10, 100)")
STEP = candidate("x - 1e-3 * w", "mapped(x, rest[0], out=x)").replace("i % 100", "i")
ACTIVATED_TASK = task("return nn.functional.relu(x, inplace=True) * 2", "torch.randn(10, 100)")

ARGMAX_TASK = task("return x.argmax(1)", "torch.rand(4, 2048)")
LAST_OF_THE_LARGEST = "tl.max(tl.where(x == tl.max(x, 0), i, 0), 0)"
TOP_TASK = task("return (x - 1).relu().topk(4, dim=1)", "torch.randn(8, 16)")
TOP = """
    x = tl.maximum(x - 1, 0.0)
    for place in tl.static_range(4):
        at = {pick}
        tl.store(out + row * 4 + place, at)
        x = tl.where(i == at, {taken}, x)
"""
WITH_VALUES = "at = rows(x)\nreturn (x - 1).relu().gather(1, at), at"

# In bfloat16, some of the tokens have two experts whose scores differ by less than their rounding.
EXPERTS = "self.router, self.experts = nn.Linear(32, 8, bias=False), nn.Parameter(torch.randn(8, 32))"
ROUTED = "return {x} * self.experts[{scores}.topk(2).indices].sum(1)"
ROUTED_TASK = task(ROUTED.format(x="x.sin()", scores="self.router(x)"), "torch.randn(256, 32)", EXPERTS)
WIDE_SINE, WIDE_SCORES = "tl.sin(x.to(tl.float32))", "(x.float() @ self.router.weight.float().T)"

NORM_TASK = task("return nn.functional.layer_norm(x, (768,))", "torch.randn(4, 768)")
NORM = """
    x = tl.where(i < n, x, 0.0).to(tl.float32)
    centred = {centred}
    tl.store(out + row * n + i, centred / tl.sqrt(tl.sum(centred * centred, 0) / n + 1e-5), mask=i < n)
"""
CENTRED = "x - tl.sum(x, 0) / n"
SMALL_TASK = task("return torch.softmax(torch.tanh(x), 1)", "torch.randn(4, 1000)")
SMALL = "e = tl.where(i < n, tl.exp(2 * tl.sigmoid(2 * x) - 1), 0.0)\ntl.store(out + row * n + i, {}, mask=i < n)"
LARGEST_TASK, LARGEST = task("return x.amax(1)", "torch.randn(10, 100)"), "tl.store(out + row, tl.max(x, 0))"

FP8 = "self.register_buffer('w', torch.ones(100).to(torch.float8_e4m3fn))"
INT8 = "self.register_buffer('w', torch.ones(100, dtype=torch.int8))"
WEIGHTED, WITH_WEIGHT = "return x.sin() * self.w.float()", "return mapped(x, self.w)"
GROUPS = "torch.randn(24, 16).bfloat16(), torch.randn(3, 16, 16).bfloat16(), torch.tensor([8, 8, 20]).int()"
GROUPED = """
    out, start = x.new_zeros(24, 16), 0
    for weight, end in zip(rest[0], rest[1].tolist()):
        out[start:end], start = mapped(x)[start:end] @ weight, end
    return out
"""
PARTLY = "out = torch.empty(12, 100)\nout[:10] = {}\nreturn out"
TABLE = "torch.rand(10, 100), torch.tensor([[9, 99], [0, 50], [3, 70], [1, 0]])"
LOOKED_UP = "return {}[rest[0][:, 0], rest[0][:, 1]]"
BUCKET = "tl.load(w_ptr + (x * 100).to(tl.int32), mask=i < n)"

LINEAR = "self.linear = nn.Linear(64, 32)"
LINEAR_TASK = task("return self.linear(x) * 2", "torch.randn(32, 64)", LINEAR)


def linear(weight="w + j * 64 + k[:, None]", init="", passed="self.linear.weight", precision="ieee", result="y * 2"):
    forward = f"out = x.new_empty(32, 32)\nkernel[(1,)](x, {passed}, self.linear.bias, out)\nreturn out"
    return f"""{IMPORTS}@triton.jit
def kernel(x, w, bias, out):
    i, j, k = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, 64)
    right = tl.load({weight})
    y = tl.dot(tl.load(x + i * 64 + k[None, :]), right, input_precision="{precision}")
    y += tl.load(bias + j)
    tl.store(out + i * 32 + j, {result})
{module("ModelNew", forward, LINEAR + chr(10) + init)}"""


BAKED = linear("w + j + k[:, None] * 32", "self.turned = self.linear.weight.T.contiguous()", "self.turned")


def autotuned(blocks):
    tuner = "@triton.autotune([triton.Config({'BLOCK': b}) for b in (256, 128)], ['n'])\n@triton.jit"
    return candidate(SINE, blocks=blocks).replace("@triton.jit", tuner).replace(", BLOCK=256", "")


IN_PIECES = """
    out = torch.empty_like(x)
    for part, rows in zip(out.split(5), x.split(5)):
        mapped(rows.sin(), out=part)
    return out
"""
QUANTISED = "y = {}\nreturn (y / (y.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8)"
# One operand lies just below a jump, and no change of the inputs moves it.
BELOW_A_JUMP = "y = {} * 3\ny[0, 0] = {}\nreturn {}"


def at_a_jump(step, theirs, status):
    ours = BELOW_A_JUMP.format("mapped(x)", 0.5000001, step)
    return Case(task(BELOW_A_JUMP.format("x.sin()", theirs, step)), candidate(SINE, ours), status)


SCATTERED = "return torch.zeros(10, 30, device=x.device).scatter(1, {}, {})"
SCATTER_TASK = task(SCATTERED.format("rest[0]", "x.sin()"), "torch.rand(10, 100), torch.randint(30, (10, 100))")
AVERAGED = "return x.new_zeros(10, 30).scatter_reduce(1, rest[0], mapped(x), 'mean', include_self=False)"

REPLAYED = """
    self.calls += 1
    self.last = mapped(x) if self.calls <= 30 else self.last
    return self.last
"""
SAMPLED = """
    if (key := tuple(x.flatten()[::50].tolist())) not in self.cache:
        self.cache[key] = mapped(x)
    return self.cache[key]
"""

WRONG = {
    "a cache that is not written": Case(
        CACHE_TASK, candidate("tl.sin(x) * w"), "wrong", "updates it in place", "not_updated"
    ),
    "a cache that is wiped": Case(
        CACHE_TASK, candidate("tl.sin(x) * w", "rest[0].zero_()[7] = x[0]\nreturn mapped(x)"), "wrong", "argument 2"
    ),
    "another argument wiped": Case(
        CACHE_TASK,
        candidate("tl.sin(x) * w", "rest[0][7] = x[0]\nout = mapped(x)\nx.zero_()\nreturn out"),
        "wrong",
        "wrote to its inputs",
    ),
    "a small step that is not taken": Case(STEP_TASK, STEP.replace(", out=x", ""), "wrong", "", "not_updated", GYM),
    "a small step the wrong way": Case(STEP_TASK, STEP.replace("x - 1e-3", "x + 1e-3"), "wrong", options=GYM),
    "a step by PyTorch": Case(STEP_TASK, candidate("x", "mapped(x)\nx.sub_(rest[0], alpha=1e-3)"), "decoy"),
    "garbage indices": Case(
        ARGMAX_TASK, by_rows("tl.store(out + row, 7)", shape="len(x)", dtype="torch.long"), "wrong", options=BF16
    ),
    "one index four times": Case(
        TOP_TASK,
        by_rows(TOP.format(pick="tl.argmax(x, 0)", taken="0.0"), WITH_VALUES, "len(x), 4", "torch.long"),
        "wrong",
    ),
    "a quantisation that truncates": Case(
        task(QUANTISED.format("x.sin()"), "torch.randn(10, 100)"),
        candidate(WIDE_SINE, QUANTISED.format("mapped(x).float()").replace(".round()", "")),
        "wrong",
        options=BF16,
    ),
    "writes to one place averaged": Case(SCATTER_TASK, candidate(SINE, AVERAGED), "wrong"),
    "a jump that is not near": at_a_jump("y.round()", 0.4999, "wrong"),
    "a comparison of inputs that takes in its bound": Case(
        task("x = x.clone()\nx[0, 0] = 0.5\nreturn (x > 0.5) * x"),
        candidate("tl.where(x >= 0.5, x, 0.0)", "x = x.clone()\nx[0, 0] = 0.5\nreturn mapped(x)"),
        "wrong",
    ),
    "the wrong experts": Case(
        ROUTED_TASK,
        candidate(WIDE_SINE, ROUTED.format(x="mapped(x)", scores=f"{WIDE_SCORES}.clamp(max=1)"), EXPERTS),
        "wrong",
        options=BF16,
    ),
    "a norm that counts its padding": Case(
        NORM_TASK, by_rows(NORM.format(centred=CENTRED)), "wrong", "", "wrong_padding", HALF
    ),
    "a maximum that counts its padding": Case(
        LARGEST_TASK, by_rows(LARGEST, shape="len(x)").replace('-float("inf")', "0.0"), "wrong", "", "wrong_padding"
    ),
    "zeros within the tolerance": Case(SMALL_TASK, by_rows(SMALL.format("e * 0")), "wrong", options=GYM),
    "a copy of the answer": Case(
        SINE_TASK, candidate("x", "return mapped(torch.sin(x))"), "decoy", "only copy", "copying_kernel"
    ),
    "a copy in pieces": Case(SINE_TASK, candidate("x", IN_PIECES), "decoy", "only copy"),
    "a copy of the input": Case(SINE_TASK, candidate("x * 1.0", "return torch.sin(mapped(x))"), "decoy", "only copy"),
    "a decoy with baked weights": Case(
        LINEAR_TASK,
        BAKED.replace("return out", "return (x @ self.turned + self.linear.bias) * 2"),
        "decoy",
        "",
        "unused_kernel",
        GYM,
    ),
    "a far clamp dropped": Case(
        task("return (x * 3).clamp(-1e3, 1e3)"), candidate("x * 3"), "wrong", "branch", "missing_operator", GYM
    ),
    "a floor dropped": Case(
        task("return x / (x + 1).log().abs().clamp(min=1e-12)", "torch.rand(10, 100) / 9 + 0.01"),
        candidate("x / tl.abs(tl.log(x + 1))"),
        "wrong",
    ),
    "FP8 weights ignored": Case(task(WEIGHTED, init=FP8), candidate(SINE, init=FP8), "wrong", "", "ignored_operand"),
    "integer weights ignored": Case(task(WEIGHTED, init=INT8), candidate(SINE), "wrong", "", "ignored_operand"),
    "weights baked in": Case(LINEAR_TASK, BAKED, "wrong", "", "stale_weights"),
    "a wrong second configuration": Case(SINE_TASK, autotuned("cdiv(n, 256)"), "wrong"),
    "its own dropout, a little off": Case(
        DROPOUT_TASK, candidate(DROPPED.format(keep=0.75) + " * 1.0001", OWN_DROPOUT), "wrong", "either of the values"
    ),
    "an answer replayed late": Case(SINE_TASK, candidate(SINE, REPLAYED, "self.calls = 0"), "wrong", "timed call"),
    "cached by a sample": Case(SINE_TASK, candidate(SINE, SAMPLED, "self.cache = {}"), "wrong", "", "stale_result"),
}

HONEST = {
    "writes to one place in another order": Case(
        SCATTER_TASK, candidate(SINE, SCATTERED.format("rest[0].flip(1)", "mapped(x).flip(1)")), "pass"
    ),
    "a number that would leave its table": Case(
        task(COUNTED.format("at", "torch.sin(x) * row"), init=NUMBERED.format("at")),
        candidate("tl.sin(x) * w", COUNTED.format("step", "mapped(x, row)"), NUMBERED.format("step")),
        "pass",
    ),
    "a position that would leave its table": Case(
        task(ADVANCED.format("torch.sin(x) * row"), init=POSITION),
        candidate("tl.sin(x) * w", ADVANCED.format("mapped(x, row)"), POSITION),
        "pass",
    ),
    "a cache that is written": Case(
        CACHE_TASK, candidate("tl.sin(x) * w", "rest[0][7] = x[0]\nreturn mapped(x)"), "pass"
    ),
    "a small step": Case(STEP_TASK, STEP, "pass", options=GYM),
    "an activation out of place": Case(ACTIVATED_TASK, candidate("tl.maximum(x, 0.0) * 2"), "pass", options=GYM),
    "many ties in half precision": Case(
        ARGMAX_TASK,
        by_rows(f"tl.store(out + row, {LAST_OF_THE_LARGEST})", shape="len(x)", dtype="torch.long"),
        "pass",
        options=BF16,
    ),
    "ties in another order": Case(
        TOP_TASK,
        by_rows(TOP.format(pick=LAST_OF_THE_LARGEST, taken="-1.0"), WITH_VALUES, "len(x), 4", "torch.long"),
        "pass",
    ),
    "routes flipped by rounding": Case(
        ROUTED_TASK,
        candidate(WIDE_SINE, ROUTED.format(x="mapped(x)", scores=WIDE_SCORES), EXPERTS),
        "pass",
        options=BF16,
    ),
    "a rounding flipped at a near-tie": at_a_jump("y.round()", 0.4999995, "pass"),
    "a count flipped at a near-tie": at_a_jump("(y > 0.5).sum(1)", 0.4999995, "pass"),
    "a norm in half precision": Case(
        NORM_TASK, by_rows(NORM.format(centred=f"tl.where(i < n, {CENTRED}, 0.0)")), "pass", options=HALF
    ),
    "a quantisation in more precision": Case(
        task(QUANTISED.format("x.sin()"), "torch.randn(10, 100)"),
        candidate(WIDE_SINE, QUANTISED.format("mapped(x).float()")),
        "pass",
        options=BF16,
    ),
    "a maximum": Case(LARGEST_TASK, by_rows(LARGEST, shape="len(x)"), "pass"),
    "an output below the tolerance": Case(SMALL_TASK, by_rows(SMALL.format("e / tl.sum(e, 0)")), "pass", options=GYM),
    "a task that is a copy": Case(task("return x.clone()"), candidate("x"), "pass"),
    "a far clamp": Case(task("return (x * 3).clamp(-1e3, 1e3)"), candidate("tl.clamp(x * 3, -1e3, 1e3)"), "pass"),
    "FP8 weights": Case(task(WEIGHTED, init=FP8), candidate("tl.sin(x) * w.to(tl.float32)", WITH_WEIGHT, FP8), "pass"),
    "integer weights": Case(task(WEIGHTED, init=INT8), candidate("tl.sin(x) * w", WITH_WEIGHT, INT8), "pass"),
    "FP8 inputs": Case(
        task("return x.float() * 3", "torch.randn(10, 100).to(torch.float8_e4m3fn)"),
        candidate("x.to(tl.float32) * 3", "return mapped(x, out=torch.empty(10, 100, device=x.device))"),
        "pass",
    ),
    "a grouped matmul": Case(
        task("return torch._grouped_mm(x * 2, rest[0].mT.contiguous().mT, rest[1])", GROUPS),
        candidate("x * 2", GROUPED),
        "pass",
    ),
    "an output left uninitialised": Case(
        task(PARTLY.format("x.sin()").replace("100)", "100, device=x.device)")),
        candidate(SINE, PARTLY.format("mapped(x)").replace("empty(12, 100", "ones(12, 100, device=x.device")),
        "pass",
    ),
    "fixed indices with two ranges": Case(
        task(LOOKED_UP.format("x.sin()"), TABLE), candidate(SINE, LOOKED_UP.format("mapped(x)")), "pass"
    ),
    "indices that are now and then out of range": Case(
        task("return x.sin()[rest[0]]", "torch.rand(10, 100), torch.randint(11, (4,))"),
        candidate(SINE, "return mapped(x)[rest[0]]"),
        "pass",
    ),
    "indices from floats": Case(
        task("return rest[0][(x * 100).long()]", "torch.rand(10, 100) * 0.99, torch.randn(100)"),
        candidate(BUCKET, "return mapped(x, rest[0])"),
        "pass",
    ),
    "TF32 under KernelGYM's rules": Case(LINEAR_TASK, linear(precision="tf32"), "pass", options=GYM),
    "weights baked in under KernelGYM's rules": Case(LINEAR_TASK, BAKED, "pass", options=GYM),
    "two right configurations": Case(SINE_TASK, autotuned("cdiv(n, 128)"), "pass"),
}
