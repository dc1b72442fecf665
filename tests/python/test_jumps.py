"""What the judge excuses at the near-ties of a reference's step functions."""

import pytest
import torch

from kernelwright.worker.answers import jumps

RARE = jumps.Nearness(errors=4, most_share=1e-3, few=4)
STEPS = {
    "round": torch.round,
    "in place": lambda y: (y + 0.5).floor_(),
    "integers": lambda y: (y * 2).long(),
    "fmod": lambda y: torch.fmod(y, 0.5),
    "remainder": lambda y: y % 0.5,
    "floor division": lambda y: y // 0.5,
    "frac": lambda y: (y * 2).frac(),
    "threshold": lambda y: torch.threshold(y, 0.5, 7),
    "hardshrink": torch.nn.functional.hardshrink,
    "bucketize": lambda y: torch.bucketize(y, torch.tensor([0.5, 2])),
    "histc": lambda y: torch.histc(y, 8, 0, 4),
    "two operands": lambda y: y[:, :1] > torch.full((3,), 0.5),
    "spread by a product": lambda y: y.sub(0.5).sign() @ torch.ones(50, 3, dtype=y.dtype),
}


def left_after_excuses(step, theirs, ours, places=1):
    """The largest difference of a step of 3 sin x from the reference's, where some operands are given."""
    x = torch.rand(40, 50, generator=torch.Generator().manual_seed(0))

    def result(planted, dtype=torch.float32):
        y = x.to(dtype).sin() * 3
        y[:places, 0] = planted
        return step(y)

    def run(mode, dtype=torch.float32):
        with mode:
            return [result(theirs, dtype)]

    got, own = result(ours), result(theirs)
    assert (got.double() - own.double()).abs().max() > 0.4
    ends = [outcome[0] for outcome in jumps.outcomes_at_jumps(run, lambda mode: run(mode, torch.float64), RARE)]
    return ((jumps.excused(got, own, own, ends) if ends else got).double() - own.double()).abs().max()


@pytest.mark.parametrize("name", STEPS)
def test_only_a_flip_within_the_operands_rounding_is_excused(name):
    assert left_after_excuses(STEPS[name], 0.4999995, 0.5000001) < 2e-6
    assert left_after_excuses(STEPS[name], 0.4999, 0.5000001) > 0.4


def test_nothing_is_excused_where_many_operands_are_near():
    assert left_after_excuses(torch.round, 0.4999995, 0.5000001, places=4) == 0
    assert left_after_excuses(torch.round, 0.4999995, 0.5000001, places=5) == 1


def test_no_more_is_excused_than_the_jump():
    assert left_after_excuses(torch.round, 0.4999995, 3.0) == 2
    assert left_after_excuses(torch.round, 0.4999995, -1.0) == 1
