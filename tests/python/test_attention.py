"""Attention as eager has it: with hidden keys that are not finite, and with both passes in a training graph."""

import hopper_model
import pytest
import torch
from cuda_tasks import task
from emitted import DEVICE, Compiled, small_chip
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelwright import _core, builds, live_module
from kernelwright.backend import backend, fused_attention
from kernelwright.capture import capture_task
from kernelwright.compat.torch import attention
from kernelwright.worker.answers import truth
from kernelwright.worker.loading.task import load_task

PLACES = (
    "q, k, v = x.unbind(); at = torch.arange(q.shape[2], device=x.device); apart = at[:, None] - at; "
    "products = q @ k.mT / 8; return "
)
HIDING = {
    "padding": "F.scaled_dot_product_attention(q, k, v, (at < 100)[None])",
    "window": "F.scaled_dot_product_attention(q, k, v, (apart >= 0) & (apart < 20))",
    "filled": "products.masked_fill(apart < 0, -torch.inf).softmax(-1) @ v",
    "added": "(products + torch.where(apart < 0, torch.finfo(x.dtype).min, 0).to(x.dtype)).softmax(-1) @ v",
}


def hiding_cases():
    without_gpu = {("triton", "padding"), ("triton", "filled"), ("triton", "added"), ("cuda", "window")}
    pairs = [(target, name) for target in ("triton", "cuda") for name in HIDING]
    return [pytest.param(*it, marks=[] if it in without_gpu else pytest.mark.gpu) for it in pairs]


@pytest.mark.parametrize(("target", "name"), hiding_cases())
def test_a_hidden_key_that_is_not_finite_spreads_as_in_eager(target, name):
    subject = Compiled(task(PLACES + HIDING[name], (3, 1, 1, 260, 16), dtype="bfloat16"))
    compilation = subject.compile(chip=small_chip(2), target=target)
    assert "_exact" in compilation["source"], "the kernel is to skip keys"
    model = subject.load(compilation)
    for tensor, value in ((1, torch.nan), (2, torch.inf), (2, 1.0)):
        [x] = subject.task.draw_inputs(DEVICE)
        x[tensor, 0, 0, 257, 3] = value
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            torch.testing.assert_close(model(x), subject.model(x), atol=0.03, rtol=0.03, equal_nan=True)


def test_keys_are_watched_at_every_size():
    subject = Compiled(task(PLACES + HIDING["filled"], (3, 2, 2, 130, 24)), dynamic_axes=["x:1", "x:3"])
    compilation = subject.compile(chip=small_chip(1))
    assert "_watch" in compilation["source"]
    for batch, length in ((1, 1), (3, 150)):
        x = torch.randn(3, batch, 2, length, 24, device=DEVICE)
        x[2, -1, 1, -1, -1] = torch.nan
        assert not subject.use_inputs([x]).faults(compilation)


def test_is_causal_skips_keys_unwatched_as_pytorchs_own_kernels_do():
    text = task("return F.scaled_dot_product_attention(*x, is_causal=True)", (3, 1, 1, 260, 16), dtype="bfloat16")
    for target, sign in (("triton", "seen_blocks"), ("cuda", "kCausal = true")):
        source = Compiled(text).compile(chip=small_chip(2), target=target)["source"]
        assert sign in source and "_exact" not in source


def test_one_query_reads_hidden_values_only_if_its_scores_are_stored():
    forward = "return F.scaled_dot_product_attention(x, *y, (torch.arange(600, device=x.device) < 9)[None])"
    subject = Compiled(task(forward, (1, 1, 1, 16), (2, 1, 1, 600, 16)))
    x, y = subject.task.draw_inputs(DEVICE)
    y[1, 0, 0, 500, 3] = torch.nan
    with torch.no_grad():
        assert subject.load(subject.compile(chip=small_chip(1)))(x, y).isfinite().all()
        stored = subject.compile({"attention.scores": "stored"})
        assert subject.load(stored)(x, y).isnan().flatten().nonzero().tolist() == [[3]]


def test_a_mask_that_is_given_for_each_score_is_mapped():
    text = task(
        "return F.scaled_dot_product_attention(*x.transpose(2, 3), y).tanh()", (3, 1, 260, 1, 16), dtype="bfloat16"
    )
    text = text.replace("self, x)", "self, x, y)").replace("]]\n", "]] + [torch.rand(260, 260).tril() > 0.3]\n")
    subject = Compiled(text).use_shapes(None)
    compilation = subject.compile(chip=small_chip(2), target="cuda")
    assert "attention_map_masked" in compilation["source"] and not compilation["library_calls"]
    assert not subject.faults(compilation)


@pytest.fixture
def built(monkeypatch):
    """The files of attention's segments. On a GPU the judge passes them; otherwise they run on the model of one."""
    sources, judged, load = [], builds.judged, live_module.load

    def compiled(name, text, device, dynamic_axes, **options):
        if "_scaled_dot_product" not in text:
            return {
                "status": "pass",
                "source": text.replace("class Model(", "class ModelNew("),
                "rejected": [],
                "all_plans_failed": False,
            }
        if DEVICE == "cuda":
            build = judged(name, text, device, dynamic_axes=dynamic_axes, **options)
        else:
            capture = capture_task(load_task({"name": name, "text": text}), dynamic_axes)
            source = _core.compile_capture(capture, small_chip(2), {}, {}, "cuda")["source"]
            build = {"status": "pass", "source": source, "rejected": [], "all_plans_failed": False}
        assert build["status"] == "pass", build["message"]
        sources.append(build["source"])
        return build

    def loaded(source):
        module = load(source)
        if DEVICE == "cpu" and hasattr(module, "CudaKernel"):
            hopper_model.install(module)
        return module

    monkeypatch.setattr(builds, "judged", compiled)
    monkeypatch.setattr(builds, "keep", lambda *_: None)
    monkeypatch.setattr(builds, "keeps_library", lambda _: False)
    monkeypatch.setattr(live_module, "load", loaded)
    monkeypatch.setattr(fused_attention, "has_templates", lambda _: True)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(1 if DEVICE == "cpu" else 4))
    torch.compiler.reset()
    return sources


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("library", "is_masked", "dropout"),
    [
        (SDPBackend.FLASH_ATTENTION, False, 0),
        on_gpu(SDPBackend.FLASH_ATTENTION, False, 0.2),
        on_gpu(SDPBackend.CUDNN_ATTENTION, False, 0),
        on_gpu(SDPBackend.CUDNN_ATTENTION, True, 0),
        on_gpu(SDPBackend.EFFICIENT_ATTENTION, True, 0),
    ],
)
def test_a_training_graph_runs_both_passes_in_the_templates(built, library, is_masked, dropout):
    batch, length = (4, 1000) if DEVICE == "cuda" else (1, 70)
    at = torch.arange(length, device=DEVICE)
    heads = [2, 2, 2] if is_masked else [2, 1, 1]
    mask = (at[:, None] // 300 == at // 300) & (at[:, None] > 2) if is_masked else None

    def attend(x):
        q, k, v = (it.transpose(1, 2) for it in x.split(heads, 2))
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=not is_masked, enable_gqa=not is_masked)

    def step(function):
        torch.manual_seed(3)
        with sdpa_kernel(library):
            out = function(x)
        return out, *torch.autograd.grad(out, x, gradient), torch.rand(1, device=DEVICE)

    x = torch.randn(batch, length, sum(heads), 64, device=DEVICE).bfloat16().requires_grad_()
    gradient = torch.randn(batch, 2, length, 64, device=DEVICE).bfloat16()
    compiled = torch.compile(attend, backend=backend)
    step(compiled)
    assert sorted("def attention_backward" in it for it in built if "CudaKernel" in it) == [False, True]
    torch.testing.assert_close(step(compiled), step(attend), atol=0.04, rtol=0.03)


def test_the_judge_has_both_passes_in_float64():
    q, k, v, gradient = torch.randn(4, 2, 4, 40, 16).bfloat16().double()
    leaves = [it.requires_grad_() for it in (q, k[:, :2].clone(), v[:, :2].clone())]
    bias = torch.randn(40, 40).bfloat16().double()
    expected = F.scaled_dot_product_attention(
        *leaves, bias + torch.full_like(bias, -torch.inf).triu(1), enable_gqa=True
    )
    with torch.no_grad(), truth.in_float64(torch.nn.Module(), torch.bfloat16):
        out, sums = attention.FORWARD[1](*leaves, 0.0, True, attn_mask=bias)
        found = attention.BACKWARD[1](gradient, *leaves, out, sums, 0.0, True, attn_mask=bias)
    torch.testing.assert_close((out, *found), (expected, *torch.autograd.grad(expected, leaves, gradient)))


def test_keys_that_fit_one_block_need_no_loop():
    subject = Compiled(task("return F.scaled_dot_product_attention(*x)", (3, 1, 2, 20, 16))).use_shapes(None)
    compilation = subject.compile()
    assert "tl.dot" in compilation["source"] and "for step in" not in compilation["source"]
    assert not subject.faults(compilation)
