"""Training steps whose passes are CUDA graphs, against eager."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from unjudged import unjudged

from kernelwright.backend import backend, building, step_replay
from kernelwright.backend.recorded_pass import RecordedPass
from kernelwright.compat.torch import cuda

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Kernelwright")]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 6)
        self.shifts = nn.ParameterList(torch.zeros(6) for _ in range(2))

    def forward(self, x):
        hidden = self.norm(self.conv(x)).tanh().mean((2, 3))
        result = (self.last(hidden) + (self.shifts[0] + self.shifts[1])).sigmoid()
        return result, result[:, 1:], hidden


@pytest.fixture
def replays():
    torch.compiler.reset()
    building._known.clear()
    torch.manual_seed(0)
    with (
        unjudged(),
        mock.patch.object(step_replay, "_ROOMY", 0),  # other tests may share the GPU
        torch._functorch.config.patch(donated_buffer=False),  # or PyTorch refuses a second backward pass
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        mock.patch.object(
            RecordedPass, "replay", lambda *given, run=RecordedPass.replay: made.append(0) or run(*given)
        ),
    ):
        yield (made := [])


def loss_of(results):
    return sum(it.square().sum() for it in results)


def plain(run, x):
    loss_of(results := run(x)).backward()
    return results


def two_forward_passes(run, x):
    first, second = run(x), run(x * 2)
    loss_of(first).backward()
    third = run(x * 3)
    (loss_of(second) + loss_of(third)).backward()
    return first, second, third


def two_backward_passes(run, x):
    (results := run(x))[0].sum().backward(retain_graph=True)
    other = run(x + 1)
    loss_of(results).backward()
    return results, other[0].detach()


def no_backward_pass(run, x):
    return [it.detach() for it in run(x)]


def another_size(run, x):
    return plain(run, x[:3].clone())


def on_another_stream(run, x):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results = plain(run, x)
    side.synchronize()
    return results


def saved_elsewhere(run, x):
    with torch.autograd.graph.save_on_cpu():
        return plain(run, x)


def test_steps_of_every_kind_follow_eager_and_leave_earlier_results_alone(replays):
    eager = Network().cuda()
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend=backend, mode="reduce-overhead")
    unusual = [two_forward_passes, two_backward_passes, no_backward_pass, on_another_stream, saved_elsewhere]
    steps = [plain] * 8 + [it for step in [*unusual, another_size] for it in (step, plain)] + [plain] * 8
    histories, counts = ([], []), []
    for number, step in enumerate(steps):
        x, before = torch.randn(5, 4, 9, 9, device="cuda"), len(replays)
        for run, model, history in zip((eager, compiled), (eager, ours), histories, strict=True):
            results = step(run, given := x.clone().requires_grad_())
            gradients = [it.grad for it in (given, *model.parameters())]
            history.append([results, copy.deepcopy(model.state_dict()), gradients if number % 2 else None])
            if number % 2:  # so gradients also accumulate
                torch.optim.SGD(model.parameters(), 0.01).step()
                model.zero_grad()
        counts.append(len(replays) - before)
    torch.testing.assert_close(histories[1], histories[0], rtol=2e-3, atol=2e-4)
    assert counts[6:18] == [2, 2, 4, 2, 2, 2, 1, 2, 2, 2, 0, 2] and counts[-1] == 2


def test_a_weight_that_is_replaced_or_changed_between_the_passes(replays):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).cuda(), torch.randn(5, 8, device="cuda")
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead")
    for number in range(36):
        if number == 8:
            model[2].weight.data = torch.randn(4, 8, device="cuda")
        before, weights = len(replays), list(model.parameters())
        got, wanted = (torch.autograd.grad(run(x).square().sum(), weights) for run in (compiled, model))
        torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-4)
    assert len(replays) == before + 2
    loss = compiled(x).sum()
    model[2].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_dropout_follows_the_seed_as_it_does_unrecorded(replays):
    def function(x, weight):
        heads = F.dropout(x * weight, 0.5).view(2, 2, 128, 64)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)

    weight, results = nn.Parameter(torch.rand(64, device="cuda", dtype=torch.bfloat16)), []
    x, compiled = (
        torch.randn_like(weight.expand(512, 64)),
        torch.compile(function, backend=backend, mode="reduce-overhead"),
    )
    for seed in (0, 1, 2, 3, 4, 5, 6, 1, 2):
        torch.manual_seed(seed)
        results.append((result := compiled(x, weight), *torch.autograd.grad(result.float().square().sum(), weight)))
    torch.testing.assert_close(results[-2:], results[1:3])
    assert len(replays) >= 6 and not torch.equal(results[-1][0], results[-2][0])


def test_a_capture_that_fails_leaves_pytorch_usable():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError), cuda.capturing(torch.cuda.graph_pool_handle(), cuda.new_stream(x.device)):
        (x + 1).sum().item()
    torch.cuda.empty_cache()
    assert torch.rand(4, device="cuda").add(x).min() >= 1
