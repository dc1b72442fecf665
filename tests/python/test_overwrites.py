"""The judge's choice among several writes to one place."""

import pytest
import torch
from judge_cases import candidate, task

import kernelwright
from kernelwright.worker.answers import overwrites

AT = torch.tensor([2, 0, 2, -1, 2])
WRITES = {
    "scatter": lambda target, values: target.scatter(0, AT % 4, torch.cat([values, values])),
    "scatter_": lambda target, values: target.scatter_(-1, AT % 4, values),
    "index_copy": lambda target, values: target.index_copy(0, AT % 4, values),
    "put": lambda target, values: target.put(AT, values),
    "index_put": lambda target, values: target.index_put([AT], values),
    "rows": lambda target, values: target.repeat(3, 1).T.index_put_([AT], values[:, None])[:, 1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_each_write_stays_at_its_rank(write, dtype):
    for rank, stays in {0: 1, 1: 3, 2: 5, 3: 1, overwrites.LAST: 5}.items():
        with overwrites.Winners(rank) as winners:
            found = write(torch.zeros(4, dtype=dtype), torch.arange(1, 6, dtype=dtype))
        assert (found.tolist(), winners.most_writes) == ([2, 0, stays, 4], 3)


def test_sums_are_left_alone():
    with overwrites.Winners(0) as winners:
        found = torch.zeros(4).index_put([AT], torch.arange(1.0, 6), accumulate=True)
    assert (found.tolist(), winners.most_writes) == ([2, 0, 9, 4], 1)


@pytest.mark.parametrize(("stays", "counted_as"), [(1, 5), (3, 5), (3.25, 5.25), (torch.inf, torch.inf)])
def test_an_answer_keeps_its_distance_from_the_nearest_winner(stays, counted_as):
    def run(mode):
        with mode:
            return [torch.zeros(4).put(AT, torch.arange(1.0, 6))]

    got, expected = torch.tensor([2.0, 0, stays, 4]), torch.tensor([2.0, 0, 5, 4])
    [[nearest]] = overwrites.nearest_outcomes(run, [[got]], 8)
    assert overwrites.moved(got, nearest, expected).tolist() == [2, 0, counted_as, 4]


# A row has one place that is written twice. After the ReLU, half of it ties.
SORTED = """
at = torch.arange(100, device=x.device).clamp(max=98).expand(10, 100)
y = torch.zeros_like(x).scatter(1, at{order}, {values}{order})
return y, {positions}
"""
TIES_REVERSED = "99 - y.flip(1).argsort(dim=1, stable=True)"


@pytest.mark.parametrize(
    ("order", "positions", "status"),
    [
        ("", TIES_REVERSED, "pass"),
        (".flip(1)", TIES_REVERSED, "pass"),
        (".flip(1)", "y.round().argsort(1)", "wrong"),
    ],
    ids=["other ties", "other ties and winners", "out of order"],
)
def test_a_sort_of_contested_places_may_break_its_ties_another_way(order, positions, status):
    sorting = task(SORTED.format(order="", values="x.relu()", positions="y.argsort(1)"), "torch.randn(10, 100)")
    ours = candidate("tl.maximum(x, 0.0)", SORTED.format(order=order, values="mapped(x)", positions=positions))
    verdict = kernelwright.judge(sorting, ours, seed=1, archive=False)
    assert verdict["status"] == status, verdict["message"]
