"""Writes through `unfold`."""

import pytest
from emitted import Compiled
from operator_cases import lines, normal, task_text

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
