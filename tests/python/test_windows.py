"""Writes through `unfold`."""

import pytest
import torch
from emitted import DEVICE, Compiled
from operator_cases import lines, normal, task_text

from kernelwright.backend import backend
from kernelwright.worker.loading.task import TaskError


@pytest.mark.parametrize(
    "case",
    lines("""
        x.unfold(1, 2, 2).mul_(2); x.unfold(1, 2, 3).add_(1); (x * 2).unfold(1, 2, 2)[0].zero_()
        x.T.unfold(0, 3, 3).unbind()[0].neg_(); torch.exp(x[:, :1, None], out=x.unfold(1, 1, 9))
        x.unfold(1, 2, 2).unfold(0, 1, 1).__setitem__(0, 1.0) or x
    """),
)
def test_windows_that_skip_elements_are_not_written(case):
    with pytest.raises(TaskError, match="writes through unfold"):
        Compiled(task_text(normal(x=(3, 5)), [case]))


@pytest.mark.parametrize(
    "case",
    lines("""
        x[:, :4].unfold(1, 2, 2).mul_(2); x.unfold(1, 2, 2).clone().mul_(2); x[:, :2].copy_(x.unfold(1, 2, 2).sum(2))
        x.unfold(1, 2, 2) + x.mul_(2).sum()
    """),
)
def test_other_writes_beside_windows_follow_eager(case):
    compiled = Compiled(task_text(normal(x=(3, 5)), [case]))
    assert compiled.use_shapes(None).faults(compiled.compile()) == []


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("of_argument", [False, True])
def test_the_back_end_keeps_what_windows_skip(of_argument, dynamic):
    def scale(x):
        y = x if of_argument else x * 2
        y.unfold(1, 2, 2)[1:].mul_(3)
        return y + 1

    torch.compiler.reset()
    x = torch.arange(15.0, device=DEVICE).view(3, 5)
    twin = x.clone()
    torch.testing.assert_close((torch.compile(scale, backend=backend, dynamic=dynamic)(x), x), (scale(twin), twin))
