"""One small edit each to a right kernel, with the diagnosis that it should get and a piece of the line to blame."""

from judge_cases import IMPORTS, Case, module, task

LAYER = "self.fc = nn.Linear(72, 40)\nself.gain = nn.Parameter(torch.ones(40))"
LAYER_TASK = task("return torch.relu(self.fc(x) * 0.25 - 0.1) * self.gain + 1.5", "torch.randn(20, 72)", LAYER)
LAYER_FORWARD = """
out = torch.empty(len(x), 40, device=x.device)
layer[triton.cdiv(len(x), 16), triton.cdiv(40, 16)](x, self.fc.weight, self.fc.bias, self.gain, out, len(x), 40, 72)
return out
"""
LAYER_KERNEL = f"""{IMPORTS}@triton.jit
def layer(x, w, bias, gain, out, m, n, depth):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    columns = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for step in range(tl.cdiv(depth, 32)):
        k = step * 32 + tl.arange(0, 32)
        left = tl.load(x + rows * depth + k[None, :], (rows < m) & (k[None, :] < depth), 0.0)
        right = tl.load(w + columns * depth + k[:, None], (columns < n) & (k[:, None] < depth), 0.0)
        total += tl.dot(left, right, input_precision="ieee")
    y = tl.maximum((total + tl.load(bias + columns, columns < n)) * 0.25 - 0.1, 0.0)
    y = y * tl.load(gain + columns, columns < n) + 1.5
    tl.store(out + rows * n + columns, y, (rows < m) & (columns < n))
{module("ModelNew", LAYER_FORWARD, LAYER)}"""


def by_row(body, shape="x.shape"):
    forward = f"out = x.new_empty({shape})\nrow[(len(x),)](x, out, x.shape[1], BLOCK=128)\nreturn out"
    return f"""{IMPORTS}@triton.jit
def row(x, out, n, BLOCK: tl.constexpr):
    r, i = tl.program_id(0), tl.arange(0, BLOCK)
{body}
{module("ModelNew", forward)}"""


SOFTMAX_TASK = task("return torch.softmax(x * 3, 1)", "torch.randn(12, 100) * 20")
SOFTMAX_KERNEL = by_row("""    v = tl.load(x + r * n + i, i < n, -float("inf")) * 3
    e = tl.exp(v - tl.max(v, 0))
    tl.store(out + r * n + i, e / tl.sum(e, 0), i < n)""")
LOG_SUM_TASK = task("return torch.logsumexp(x, 1)", "torch.randn(12, 100)")
LOG_SUM_KERNEL = by_row(
    """    v = tl.load(x + r * n + i, i < n, -float("inf"))
    tl.store(out + r, tl.max(v, 0) + tl.log(tl.sum(tl.exp(v - tl.max(v, 0)), 0)))""",
    "len(x)",
)
SPREAD_TASK = task("return x.std(1)", "torch.rand(12, 100)")
SPREAD_KERNEL = by_row(
    """    v = tl.load(x + r * n + i, i < n, 0.0)
    centred = tl.where(i < n, v - tl.sum(v, 0) / n, 0.0)
    tl.store(out + r, tl.sqrt_rn(tl.sum(centred * centred, 0) / (n - 1)))""",
    "len(x)",
)
TOTAL_TASK = task("return x.sum(0)", "torch.randint(9, (12, 100)).float()")
TOTAL_KERNEL = by_row("    tl.atomic_add(out + i, tl.load(x + r * n + i, i < n), i < n)", "100").replace(
    "empty", "zeros"
)
GELU_TASK = task("return nn.functional.gelu(x)", "torch.randn(12, 100)")
GELU_KERNEL = by_row("""    v = tl.load(x + r * n + i, i < n)
    tl.store(out + r * n + i, 0.5 * v * (1 + tl.erf(v * 0.7071067811865476)), i < n)""")
TANH = "(2 * tl.sigmoid(1.5957691216057308 * (v + 0.044715 * v * v * v)) - 1)"

SUBJECTS = {
    "layer": (LAYER_TASK, LAYER_KERNEL),
    "softmax": (SOFTMAX_TASK, SOFTMAX_KERNEL),
    "logsumexp": (LOG_SUM_TASK, LOG_SUM_KERNEL),
    "std": (SPREAD_TASK, SPREAD_KERNEL),
    "column sums": (TOTAL_TASK, TOTAL_KERNEL),
    "gelu": (GELU_TASK, GELU_KERNEL),
}
_KEPT_OUTPUT = "self.out = out = getattr(self, 'out', None) if hasattr(self, 'out') else x.new_zeros"
_BAKED_GAIN = "ones(40))\n        self.kept = self.gain.detach() * 1\n"
_FAULTS = [
    ("layer", [(" + 1.5\n", "\n")], "wrong_offset", "minus 1.5", "y = y *"),
    ("layer", [("columns, y,", "columns, y * 3,")], "wrong_factor", "times 3", "tl.store"),
    ("layer", [(" + tl.load(bias + columns, columns < n)", "")], "missing_bias", "fc.bias", ""),
    ("layer", [(" * tl.load(gain + columns, columns < n)", "")], "ignored_operand", "gain", "y = y"),
    (
        "layer",
        [("columns * depth + k[:, None]", "columns + k[:, None] * n")],
        "transposed_operand",
        "fc.weight",
        "right",
    ),
    ("layer", [("rows * depth + k[None, :]", "rows + k[None, :] * m")], "transposed_operand", "argument x", "left ="),
    ("layer", [(" * 0.25", "")], "missing_operator", "mul with 0.25", ""),
    ("layer", [("- 0.1, 0.0)", "- 0.1, -1e9)")], "missing_operator", "relu", ""),
    ("layer", [("- 0.1", "+ 0.1")], "wrong_sign", "sub", ""),
    ("layer", [("tl.cdiv(depth, 32)", "depth // 32")], "short_loop", "0 to 63 of the 72", "for step"),
    ("layer", [("total += ", "total = ")], "short_loop", "64 to 71", "for step"),
    ("layer", [("triton.cdiv(40, 16)", "40 // 16")], "wrong_tail", "past column 32", "layer["),
    ("layer", [("triton.cdiv(len(x), 16)", "len(x) // 16")], "wrong_tail", "past row 16", "layer["),
    ("layer", [("rows * n + columns", "rows + columns * m")], "transposed", "", "tl.store"),
    ("layer", [(', input_precision="ieee"', "")], "precision", "", "tl.dot"),
    (
        "layer",
        [("ones(40))\n", _BAKED_GAIN), ("self.gain, out", "self.kept, out")],
        "stale_weights",
        "gain",
        "self.kept",
    ),
    ("softmax", [("v - tl.max(v, 0)", "v")], "overflow", "", "tl.exp"),
    ("softmax", [(" * 3\n", "\n")], "missing_operator", "mul with 3", ""),
    ("softmax", [("BLOCK=128", "BLOCK=64")], "wrong_tail", "past column 64", "BLOCK=64"),
    ("softmax", [("out + r * n", "out + r * 64")], "wrong_stride", "", "tl.store"),
    ("logsumexp", [('-float("inf")', "0.0")], "wrong_padding", "logsumexp", "tl.load"),
    ("logsumexp", [("BLOCK=128", "BLOCK=64")], "short_loop", "0 to 63", ""),
    ("std", [("(n - 1)", "n")], "wrong_variance", "100 instead of 99", "tl.sqrt_rn"),
    ("std", [("tl.where(i < n, v - tl.sum(v, 0) / n, 0.0)", "v - tl.sum(v, 0) / n")], "wrong_padding", "std", ""),
    ("column sums", [("zeros", "empty")], "not_zeroed", "", "atomic_add"),
    ("column sums", [("out = x.new_zeros", _KEPT_OUTPUT)], "stale_result", "", ""),
    ("gelu", [("tl.erf(v * 0.7071067811865476)", TANH)], "wrong_formula", "tanh", "tl.store"),
    ("gelu", [("0.5 * v", "v")], "wrong_factor", "twice the reference", "tl.store"),
    ("gelu", [("tl.store(out", "tl.store(x")], "overwritten_input", "argument x", "tl.store"),
    ("gelu", [("i < n)\nclass", "i < 0)\nclass")], "unwritten", "never written", "tl.store"),
]


def _case(subject, edits, kind, cause, code):
    task_text, kernel = SUBJECTS[subject]
    for right, wrong in edits:
        assert kernel.count(right) == 1, right
        kernel = kernel.replace(right, wrong)
    return Case(task_text, kernel, "wrong", diagnosis=kind, cause=cause, code=code)


FAULTS = {f"{fault[0]}: {fault[2]} {fault[3]}".strip(): _case(*fault) for fault in _FAULTS}
UNEDITED = {name: Case(*texts, "pass") for name, texts in SUBJECTS.items()}
