"""Sorts of long rows, and grouped matmuls."""

import re

import pytest
from emitted import DEVICE, Compiled

TASK = """
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def forward(self, {names}):
{body}

def get_inputs():
    return [{inputs}]
"""


def task(body, **inputs):
    lines = "\n".join(f"        {line}" for line in body.strip().split("\n"))
    return TASK.format(names=", ".join(inputs), body=lines, inputs=", ".join(inputs.values()))


def checked(text, decisions=None, seeds=(0,)):
    """Compiles it, and compares it with eager on a draw of the inputs for each seed."""
    compiled = Compiled(text)
    result = compiled.compile(decisions)
    for seed in seeds:
        compiled.use_inputs(compiled.task.draw_inputs(DEVICE, seed), exact=False)
        assert compiled.faults(result) == []
    return result


SORTS = {
    "few_of_many": ("return x.softmax(-1).topk(8)", "torch.randn(5, 100)"),
    "threshold": ("return x.masked_fill(x < x.topk(50).values[:, -1:], 0)", "torch.randn(2, 5000)"),
    "vocabulary": (
        "return x.topk(5), x.round().topk(3, largest=False).values",
        "torch.randn(2, 140001).index_fill(1, torch.tensor([140000]), 9)",
    ),
    "smallest_in_columns": ("return x.topk(3, 0, largest=False)", "torch.randn(70, 3)"),
    "ties": ("return x.sort(stable=True, descending=True)", "torch.randn(1, 4500).round().bfloat16()"),
    "integers": ("return x.sort(stable=True)", "torch.randint(-9, 9, (130,), dtype=torch.int32)"),
    "not_finite": ("return x.sort(stable=True), x.sort().values", "torch.randn(2, 80).round().log() * -1"),
    "kth": ("return x.kthvalue(70).values, x.median()", "torch.randn(2, 90).half()"),
}


@pytest.mark.parametrize("name", SORTS)
def test_long_rows_are_sorted_by_kernels(name):
    body, x = SORTS[name]
    assert checked(task(body, x=x))["library_calls"] == []


def test_equal_elements_of_a_vocabulary_are_taken_from_the_front():
    compiled = Compiled(task("return x.topk(4).indices", x="torch.randn(2, 140001).round().clamp(max=3)"))
    [x] = compiled.task.draw_inputs(DEVICE)
    assert compiled.load(compiled.compile())(x).equal(x.argsort(descending=True, stable=True)[:, :4])


def test_a_sort_of_many_merges_is_left_to_the_library():
    compiled = Compiled(task("return x.sort()", x="torch.randn(2, 140001)"))
    assert any("sort" in call for call in compiled.compile()["library_calls"])


def test_a_long_running_sum_is_cut_into_blocks():
    result = checked(task("return x.cumsum(0), (x > 0).T.cumsum(1)", x="torch.randn(33001, 2)"))
    assert len(result["schedules"]) > 3


EXPERTS = """
weights, chosen = (x.float() @ router).softmax(-1).topk(2)
experts, order = chosen.flatten().sort(stable=True)
ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
gate, up = F.grouped_mm(x[order // 2], first.mT, offs=ends).chunk(2, -1)
y = F.grouped_mm(F.silu(gate) * up, second.mT, offs=ends) * weights.flatten()[order, None]
back = torch.empty_like(order)
back[order] = torch.arange(len(order), device=x.device)
return y[back].view(len(x), 2, -1).sum(1).bfloat16()
"""


@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_take_two_matmul_kernels(tokens):
    result = checked(
        task(
            EXPERTS,
            x=f"torch.randn({tokens}, 64).bfloat16()",
            router="torch.randn(64, 4)",
            first="torch.randn(4, 64, 64).bfloat16() / 8",
            second="torch.randn(4, 64, 32).bfloat16() / 6",
        )
    )
    assert result["library_calls"] == []
    assert re.search(r"def fused_\w*grouped_mm_silu_mul_kernel", result["source"])
