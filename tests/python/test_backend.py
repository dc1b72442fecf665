"""torch.compile with the back end: on the GPU if there is one, else in the interpreter."""

import copy
import os
import subprocess
import sys
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from functorch.compile import aot_function, nop
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from unjudged import unjudged

from kernelwright import builds
from kernelwright.backend import backend, building, masks, recomputing
from kernelwright.backend.replay import Replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")


@pytest.fixture
def verdicts():
    """Of each segment that is optimized."""
    found, judged = [], builds.judged

    def recording(name, task, *args, **kwargs):
        found.append({**judged(name, task, *args, **kwargs), "task": task})
        return found[-1]

    forget()
    torch.manual_seed(0)
    with mock.patch.object(builds, "judged", recording):
        yield found


def forget():
    torch.compiler.reset()
    building._known.clear()


def statuses(verdicts):
    return [verdict["status"] for verdict in verdicts]


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def test_the_entry_point_names_the_back_end(examples):
    project = tomllib.loads((examples.parent / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["kernelwright"]
    assert EntryPoint("kernelwright", value, "torch_dynamo_backends").load() is backend


def test_training_follows_eager(verdicts):
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(24, 3)]
    eager = nn.Sequential(*layers).to(DEVICE)
    twin = copy.deepcopy(eager)
    x, labels = torch.randn(6, 2, 8, device=DEVICE), torch.randint(3, (6,), device=DEVICE)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(1)
        for _ in range(4):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(torch.compile(twin, backend=backend))) == pytest.approx(list(losses(eager)), rel=2e-3)
    torch.testing.assert_close(twin.state_dict(), eager.state_dict(), rtol=2e-3, atol=2e-3)
    assert statuses(verdicts) == ["pass"] * 3


def test_one_build_serves_every_size_and_results_keep_their_strides(verdicts):
    def function(x):
        return x.T.softmax(0) + x.T * x.shape[0], x.T.tanh()

    compiled = torch.compile(function, backend=backend, dynamic=True, options={"budget": 1})
    for rows in (5, 7, 5):
        x = torch.randn(rows, 3, device=DEVICE)
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)
    assert statuses(verdicts) == ["pass"]


def test_an_integer_argument_may_be_zero_or_negative():
    forget()
    compiled, x = torch.compile(lambda x, n: x.exp() + n, backend=backend, dynamic=True), randn(5)
    with unjudged():
        for n in (3, -100, 0, 4):
            torch.testing.assert_close([compiled(x, n), compiled(x, n)], [x.exp() + n] * 2)


def test_a_view_that_needs_its_arguments_strides_is_compiled(verdicts):
    def function(x):
        return x.T.view(-1).tanh()

    x = torch.randn(5, 3, device=DEVICE).T
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
    assert statuses(verdicts) == ["pass"]


def test_as_strided_reads_a_transposed_arguments_memory(verdicts):
    x = torch.arange(16.0, device=DEVICE).view(4, 4).T
    assert torch.compile(lambda x: -x.as_strided([2], [1]), backend=backend)(x).tolist() == [0, -1]


def test_a_hook_that_is_added_later_runs(verdicts):
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(9, device=DEVICE)
    compiled = torch.compile(lambda x: model(x), backend=backend, options={"budget": 0})
    compiled(x)
    model[0].register_forward_hook(lambda layer, inputs, output: output * 2)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_global_pool_of_channels_last_is_compiled(verdicts):
    x = torch.randn(2, 4, 3, 3, device=DEVICE).to(memory_format=torch.channels_last)
    pool = nn.AdaptiveAvgPool2d(1)
    torch.testing.assert_close(torch.compile(lambda x: pool(x.tanh()), backend=backend)(x), pool(x.tanh()))
    assert statuses(verdicts) == ["pass"]


def test_a_graph_that_cannot_be_verified_stays_with_pytorch(verdicts):
    with pytest.warns(UserWarning, match="leaves part of a graph to PyTorch: bad_task"):
        assert not torch.compile(lambda x: x - x, backend=backend)(torch.randn(9, device=DEVICE)).any()


def gradients(function, *arguments):
    torch.manual_seed(1)
    result = function(*arguments)
    return result, torch.autograd.grad(result.float().square().sum(), [it for it in arguments if it.requires_grad])


@torch.library.custom_op("kernelwright_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) * 2).to(x.device)


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda context, gradient: doubled(gradient))


def test_what_cannot_be_lowered_is_one_call_and_equal_segments_are_built_once(verdicts):
    def function(x):
        x = doubled(x.tanh())
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.tanh(),))
        return x.tanh().nonzero(), x

    x = randn(4, 3)
    compiled = torch.compile(function, backend="kernelwright", mode="reduce-overhead", fullgraph=True)
    torch.testing.assert_close([compiled(x), compiled(-x)], [function(x), function(-x)])
    assert statuses(verdicts) == ["pass", "pass"]


def test_the_backward_graph_is_judged_on_what_its_forward_saved_and_kept_on_disk(verdicts, tmp_path, monkeypatch):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    monkeypatch.setenv("KERNELWRIGHT_BUILDS", str(tmp_path))
    arguments = randn(6, 20, dtype=torch.bfloat16, requires_grad=True), torch.tensor([3, -100, 0, 19, 7, 7]).to(DEVICE)
    saved = []
    for _ in range(2):
        forget()
        with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
            result = torch.compile(loss, backend=backend, options={"budget": 0})(*arguments)
        found = torch.autograd.grad(result, arguments[0])
        torch.testing.assert_close(found, torch.autograd.grad(loss(*arguments), arguments[0]))
    assert statuses(verdicts) == ["pass", "pass"]
    assert {it.dtype for it in saved if it.numel() == 120} == {torch.bfloat16}
    task = {}
    exec(next(it["task"] for it in verdicts if "amax" not in it["task"]), task)
    assert any(torch.equal(it.to(DEVICE), arguments[0]) for it in task["get_inputs"]() if it.shape == (6, 20))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_cross_entropy_in_parts_is_eagers(reduction, is_weighted):
    def loss(logits, labels):
        weight = torch.linspace(1, 3, 5) if is_weighted else None
        return F.cross_entropy(logits, labels, weight, reduction=reduction, ignore_index=2)

    in_parts = aot_function(loss, nop, decompositions=recomputing.RULES)
    arguments = torch.randn(4, 5).mul(30).requires_grad_(), torch.tensor([4, 2, 0, 4])
    torch.testing.assert_close(gradients(in_parts, *arguments), gradients(loss, *arguments))


@pytest.mark.parametrize(
    ("mask", "is_dropped"),
    [
        (lambda x, i: i[:, None] >= i, False),
        (lambda x, i: i[:, None] >= i * 0, True),
        (lambda x, i: i[:, None] >= i - 1, False),
        (lambda x, i: (i[:, None] >= i) | (x[0, 0] > 9), False),
        (lambda x, i: (i[:, None] >= i) | (torch.rand(4, 4) > 1), False),
        (lambda x, i: (hidden := i[:, None] >= i, hidden[3].copy_(i > 0))[0], False),
    ],
)
def test_only_a_constant_mask_that_eager_would_lack_or_that_is_empty_is_dropped(mask, is_dropped):
    def attention(x):
        return F.scaled_dot_product_attention(x, x, x, mask(x, torch.arange(4)))

    def checking(graph, inputs):
        masks.drop_constant_masks(graph)
        assert ("attn_mask = None" in graph.code) == is_dropped
        return graph

    forget()
    x = torch.randn(2, 2, 4, 4)
    torch.testing.assert_close(torch.compile(attention, backend=checking, fullgraph=True)(x), attention(x))


def test_deterministic_algorithms_get_kernels_that_no_timing_chose_from_the_first_call_on(verdicts):
    def function(x, at):
        return x.tanh().index_add(0, at, x).exp()

    arguments = randn(80, 3), torch.randint(5, (80,), device=DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        compiled = torch.compile(function, backend=backend)
        assert torch.equal(compiled(*arguments), compiled(*arguments))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [(it["status"], it["variants"], "atomic" in it["source"]) for it in verdicts] == [("pass", [], False)]


def overwriting(x):
    x[0].add_(1)
    return x.sin()


CASES = {
    "flex": lambda x: flex_attention(*[x.detach().sin()[None, None]] * 3, lambda s, b, h, i, j: s + i - j) + x,
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.exp(), 0.4).sin(), x, use_reentrant=False),
    "item": lambda x: torch.ones((x > 0).sum().item(), device=x.device).sum() * x[x > 0].exp(),
    "complex": lambda x: torch.fft.rfft(x.sin()).abs().sort()[0] + 1,
    "write": lambda x: overwriting(x * 2),
    "subclass": lambda x: (TwoTensor(x.detach(), x.detach() * 2).sin() + 1).b * x,
}


@pytest.mark.parametrize("name", CASES)
def test_what_the_default_back_end_takes(name):
    forget()
    x, compiled = randn(2, 16, requires_grad=True), torch.compile(CASES[name], backend=backend)
    with unjudged() as built, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        for _ in range(2):
            torch.testing.assert_close(gradients(compiled, x), gradients(CASES[name], x), rtol=2e-3, atol=2e-3)
    assert built.called


def test_ddp_and_fsdp(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / "meeting"]
    subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=600)


@triton.jit
def add_one(x):
    tl.store(x + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) + 1)


@pytest.mark.gpu
def test_the_users_own_triton_kernel(verdicts):
    def function(x):
        add_one[(1,)](y := x.sin())
        return y.cos()

    x, compiled = randn(8), torch.compile(function, backend=backend, fullgraph=True)
    torch.testing.assert_close([compiled(x), compiled(x)], [function(x)] * 2)


@pytest.mark.gpu
def test_a_replayed_graph_follows_its_arguments_and_leaves_earlier_results_alone():
    def step(cache, x, at):
        return cache.index_copy_(0, at, x.exp()).sum(0)

    forget()
    compiled, found, wanted = torch.compile(step, backend=backend, mode="reduce-overhead"), [], []
    caches = [torch.zeros(16, 8, device="cuda") for _ in range(4)]
    calls = [(randn(1, 8), torch.tensor([at], device="cuda")) for at in range(16)]
    with unjudged(), mock.patch.object(Replay, "_replay", autospec=True, side_effect=Replay._replay) as replays:
        for number, call in enumerate(calls):
            found.append(compiled(caches[number // 8], *call))
            wanted.append(step(caches[2 + number // 8], *call))
    torch.testing.assert_close((found, caches[:2]), (wanted, caches[2:]))
    assert replays.call_count >= 10


def test_kernels_that_the_judge_could_not_check_do_not_run(verdicts):
    unchecked = {"status": "unsupported", "message": "no room", "source": "raise AssertionError"}
    compiled, x = torch.compile(lambda x: x.exp() + 1, backend=backend), randn(5)
    with mock.patch.object(builds, "judged", return_value=unchecked), pytest.warns(UserWarning, match="no room"):
        torch.testing.assert_close([compiled(x), compiled(x)], [x.exp() + 1] * 2)


def test_plans_that_all_failed_are_reported_and_tried_again_by_the_next_process(verdicts, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_BUILDS", str(tmp_path))
    build = {"status": "pass", "plan": {"steps": []}, "rejected": [], "all_plans_failed": True, "warnings": ["no room"]}
    with mock.patch.object(builds, "judged", return_value=build), pytest.warns(UserWarning, match="no room"):
        torch.compile(lambda x: x.exp() + 1, backend=backend)(randn(5))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_repeated_layers_are_built_once(is_wrapped):
    layers = (nn.Sequential(*(it for _ in range(8) for it in (nn.Tanh(), nn.Softplus()))) for _ in range(4))
    model, x = nn.Sequential(*layers), randn(5)
    forget()
    with unjudged():
        compiled = torch.compile((lambda *args: args[0](args[1])) if is_wrapped else model, backend=backend)
        torch.testing.assert_close(compiled(model, x) if is_wrapped else compiled(x), model(x))
    assert [it.task.source.count("tanh") for it in building._known.values()] == [8]


def test_an_unknown_option_is_an_error(verdicts):
    with pytest.raises(Exception, match="no option 'speed'"):
        torch.compile(lambda x: x + 1, backend=backend, options={"speed": 1})(torch.ones(2))
