"""The templates at run-time sizes, with masks, with epilogues that reduce, and in each way of sharing out a matmul."""

import pytest
import torch
from cuda_tasks import convolution, kernels_of, task
from emitted import DEVICE, Compiled, small_chip

from kernelwright import _core

CHIPS = [small_chip(2), *([_core.Chip("h100")] if DEVICE == "cuda" else [])]


def cases(table, *without_gpu):
    """The host's model takes seconds for each kernel, so it runs only a few."""
    return [pytest.param(name, marks=[] if name in without_gpu else pytest.mark.gpu) for name in table]


def linear(forward, shape, columns, dtype="bfloat16"):
    return task(forward, shape, layers=f"self.fc = nn.Linear({shape[-1]}, {columns})", dtype=dtype)


def subject_of(text, precision="float32", axes=()):
    torch.manual_seed(0)
    return Compiled(text, precision, dynamic_axes=axes)


ROTATED = "return x * y + torch.cat([-x[..., 8:], x[..., :8]], -1) * y.sin()"
ATTENDED = (
    "q, k, v = (t.transpose(1, 2) for t in x.unflatten(-1, (-1, 64)).split([2, 1, 1], 2)); "
    "return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)"
)
# By name: the template, the task, its free axes, and other shapes of its inputs.
SIZED = {
    "half": (
        "matmul",
        linear("return F.gelu(self.fc(x)) + x[:, :1, :48]", (3, 20, 72), 48),
        ["x:0", "x:1"],
        [[(1, 1, 72)], [(2, 150, 72)]],
    ),
    "split": ("matmul", linear("return self.fc(x).relu()", (20, 72), 150, "float32"), ["x:0"], [[(1, 72)], [(45, 72)]]),
    "long sum": (
        "matmul",
        task("return x.T @ x.tanh()", (600, 40), dtype="float16"),
        ["x:0"],
        [[(1, 40)], [(70, 40)], [(900, 40)]],
    ),
    "images": (
        "convolution",
        convolution("Conv2d(3, 12, 3, padding=1)", (2, 3, 9, 14), "return self.conv(x).relu()"),
        ["x:0"],
        [[(1, 3, 9, 14)], [(5, 3, 9, 14)]],
    ),
    "any image": (
        "convolution",
        convolution("Conv2d(4, 8, 3, padding=1)", (2, 4, 9, 14), "return self.conv(x.tanh())", "float16"),
        ["x:0", "x:2", "x:3"],
        [[(1, 4, 1, 1)], [(3, 4, 5, 61)]],
    ),
    "signals": (
        "convolution",
        convolution("Conv1d(6, 10, 5, 2)", (2, 6, 90)),
        ["x:0", "x:2"],
        [[(1, 6, 7)], [(3, 6, 333)]],
    ),
    "attention": (
        "attention",
        task(ATTENDED, (2, 20, 256), dtype="float16"),
        ["x:0", "x:1"],
        [[(1, 1, 256)], [(1, 140, 256)]],
    ),
    "recurrence": (
        "recurrence",
        task("return self.rnn(x)[0]", (5, 3, 8), layers="self.rnn = nn.GRU(8, 16, bidirectional=True)"),
        ["x:0", "x:1"],
        [[(1, 1, 8)], [(3, 7, 8)]],
    ),
    "rows": (
        "rows",
        task("return F.layer_norm(x + 1, (48,))", (3, 5, 48)),
        ["x:0", "x:1"],
        [[(1, 1, 48)], [(7, 9, 48)]],
    ),
    "any row": ("rows", task("return x / x.abs().sum(-1, True)", (9, 48)), ["auto"], [[(1, 1)], [(3, 1001)]]),
    "elementwise": (
        "elementwise",
        task(ROTATED, (2, 5, 16), (5, 16), dtype="bfloat16"),
        ["x:0", "x:1", "y:0"],
        [[(1, 1, 16), (1, 16)], [(3, 70, 16), (70, 16)]],
    ),
}


@pytest.mark.parametrize("name", cases(SIZED, "half", "images", "rows"))
def test_one_kernel_serves_all_sizes(name):
    template, text, axes, others = SIZED[name]
    subject = subject_of(text, axes=axes)
    for chip in CHIPS:
        compilation = subject.compile(chip=chip, target="cuda")
        assert f"{template}.cuh" in kernels_of(compilation["source"])
        for shapes in (None, *others):
            assert not subject.use_shapes(shapes).faults(compilation), shapes


GATED = "a, b = self.fc(x).chunk(2, -1); return F.silu(a) * b"
# By name: the task, and words that pick its schedules.
SHARED = {
    "pingpong": (linear("return self.fc(x).relu()", (530, 136), 48), "cluster=2 pingpong"),
    "pingpong alone": (linear("h = self.fc(x); return h, h.tanh()", (400, 600), 44), "cluster=1 pingpong"),
    "pingpong twins": (linear(GATED, (400, 72), 80), "pingpong"),
    "slices": (linear("return self.fc(x).relu()", (40, 1000), 40), "slices"),
    "slices of twins": (linear(GATED, (40, 1000), 80), "slices"),
    "transposed weights": (task("return x @ y", (300, 72), (72, 136), dtype="float16"), "cluster=2"),
    "both transposed": (task("return x.mT @ y", (2, 100, 72), (2, 100, 40), dtype="bfloat16"), "cluster=1"),
    "vectors": (
        task("h = x @ y; return h, h.sigmoid() * z", (200, 200), (200, 72), (200, 72), dtype="float16"),
        "tile",
    ),
    "vectors of twins": (linear(GATED + " * x[:, :40]", (140, 72), 80), "pingpong"),
}


@pytest.mark.parametrize("name", cases(SHARED, "pingpong", "slices", "both transposed", "vectors"))
def test_each_way_to_share_out_a_matmul(name):
    text, words = SHARED[name]
    subject = subject_of(text).use_shapes(None)
    [(key, names)] = subject.compile(chip=CHIPS[0], target="cuda")["schedules"].items()
    picked = [it for it in names if words in it]
    assert picked, names
    for schedule in picked if DEVICE == "cuda" else picked[:1]:
        assert not subject.faults(subject.compile(None, {key: schedule}, CHIPS[0], "cuda")), schedule


def convolved(forward, layer="Conv2d(4, 24, 3)", shape=(2, 4, 12, 30), dtype="float32"):
    return convolution(layer, shape, "h = self.conv(x); return " + forward, dtype)


# By name: the task, and its steps if the reduction is in the template's.
REDUCING = {
    "row sums": (linear("return self.fc(x).sigmoid().sum(1)", (300, 40), 200), 1),
    "largest": (linear("return self.fc(x).float().max(1)", (300, 40), 150), 1),
    "softmax": (linear("return self.fc(x).softmax(-1)", (150, 40), 100), 1),
    "layer norm": (linear("return F.layer_norm(self.fc(x), (256,))", (1100, 40), 256, "float16"), 1),
    "group norm": (linear("return F.group_norm(self.fc(x), 5)", (150, 40), 80), 1),
    "pool": (linear("return F.max_pool1d(self.fc(x)[:, None], 4)", (150, 40), 44), 1),
    "pairs": (linear("return F.avg_pool1d(self.fc(x)[:, None], 2)", (150, 40), 44), 1),
    "split sums": (linear("return self.fc(x).exp().sum(1)", (600, 40), 130, "float32"), 2),
    "channel softmax": (convolved("h.softmax(1)", "Conv2d(4, 20, 3)"), 1),
    "channel minimum": (convolved("h.amin(1).tanh()", "Conv2d(4, 64, 3)", dtype="float16"), 1),
    "channel pairs": (convolved("h.unflatten(1, (-1, 2)).amax(2)"), 1),
    "phases": (convolved("h.logsumexp(1)", "ConvTranspose2d(4, 16, 3, 2, 1)"), 1),
    "image statistics": (convolved("F.group_norm(h.relu(), 3)", shape=(2, 4, 70, 70)), 2),
    "image sums": (convolved("h.tanh().sum((1, 2, 3, 4))", "Conv3d(4, 16, 3)", (2, 4, 5, 12, 60)), 1),
}


@pytest.mark.parametrize("name", cases(REDUCING, "row sums", "group norm", "channel softmax"))
def test_an_epilogue_reduces(name):
    text, steps = REDUCING[name]
    subject = subject_of(text).use_shapes(None)
    compilation = subject.compile(chip=CHIPS[0], target="cuda")
    assert len(compilation["schedules"]) == steps, compilation["explanation"]
    assert not subject.faults(compilation)
    for key, names in compilation["schedules"].items() if DEVICE == "cuda" else ():
        assert not subject.faults(subject.compile(None, {key: names[-1]}, CHIPS[0], "cuda"))


PLACES = (
    "q, k, v = x.unbind(1); at = torch.arange(q.shape[2], device=x.device); apart = at[:, None] - at; "
    "keys = y[:, None, None] > 0; low = torch.finfo(torch.bfloat16).min; products = q @ k.mT / 8; return "
)
# By name: the result, and the flags that its Form must have.
MASKED = {
    "padding": ("F.scaled_dot_product_attention(q, k, v, keys)", "kHidesKeys kZeroesEmptyRows"),
    "added padding": ("(products + ~keys * low).softmax(-1).to(v.dtype) @ v", "kHidesKeys kWeighsHidden"),
    "key bias": (
        "F.scaled_dot_product_attention(q, k, v, y[:, None, None])",
        "kHidesKeys kWeighsHidden kZeroesEmptyRows",
    ),
    "window": (
        "F.scaled_dot_product_attention(q, k, v, (apart >= 0) & (apart < 37))",
        "kCausal kWindowed kZeroesEmptyRows",
    ),
    "band": ("products.masked_fill(apart.abs() > 50, -torch.inf).softmax(-1) @ v", "kCausal kWindowed"),
    "everything": (
        "((products / 2).tanh() * 2).masked_fill((apart < 0) | (apart > 60) | ~keys, low).softmax(-1) @ v",
        "kCausal kWindowed kHidesKeys kWeighsHidden kChangesScores",
    ),
    "slopes": (
        "(products - apart / 16).masked_fill(apart < 0, -torch.inf).softmax(-1).to(v.dtype) @ v",
        "kCausal kChangesScores",
    ),
    "documents": (
        "products.masked_fill((apart < 0) | ((ids := keys.cumsum(-1) // 40) != ids.mT), low).softmax(-1) @ v",
        "kCausal kLabelled",
    ),
    "padded documents": (
        "F.scaled_dot_product_attention(q, k, v, (at[:, None] // 200 == at // 200) & keys)",
        "kHidesKeys kZeroesEmptyRows kLabelled",
    ),
    "other documents": (
        "F.scaled_dot_product_attention(q, k, v, at[:, None] // 70 == keys.cumsum(-1) // 30 + 2)",
        "kZeroesEmptyRows kLabelled",
    ),
    "strangers": (
        "products.masked_fill((apart < 0) | (keys == keys.mT), low).softmax(-1) @ v",
        "kChangesScores",
    ),
}
FLAGS = ("kCausal", "kWindowed", "kHidesKeys", "kWeighsHidden", "kZeroesEmptyRows", "kChangesScores", "kLabelled")


@pytest.mark.parametrize("name", cases(MASKED, "padding", "everything", "other documents"))
def test_attention_applies_masks_and_skips_what_they_hide(name):
    result, flags = MASKED[name]
    heads, length = (3, 700) if DEVICE == "cuda" else (1, 150)
    text = task(PLACES + result, (5, 3, heads, length, 64), (5, length), dtype="bfloat16")
    subject = subject_of(text, axes=["x:3", "y:1"])
    x, y = subject.task.draw_inputs(DEVICE)
    at = torch.arange(length, device=DEVICE)
    # Padding on the right and on the left, holes, no key at all, and every key.
    y[0], y[1], y[3], y[4] = at < 21, at > length - 18, 0, 1
    if name == "key bias":
        y = torch.where(y == 0, torch.finfo(y.dtype).min, y - 1)[[0, 1, 2, 4, 4]]
    for chip in CHIPS:
        compilation = subject.compile(chip=chip, target="cuda")
        assert {flag for flag in FLAGS if f"{flag} = true" in compilation["source"]} == set(flags.split())
        assert not subject.use_inputs([x, y]).faults(compilation)


@pytest.mark.parametrize("size", [1e4, 1e9])
def test_attention_among_huge_scores_picks_the_largest(size):
    text = task("return F.scaled_dot_product_attention(x, y, z, scale=0.37)", *[(140, 64)] * 3, dtype="bfloat16")
    subject = subject_of(text)
    q, k, v = subject.task.draw_inputs(DEVICE)
    assert not subject.use_inputs([q * size, k * size, v]).faults(subject.compile(chip=CHIPS[0], target="cuda"))
