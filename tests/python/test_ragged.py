"""Sizes, branches and loops that depend on data."""

import pytest
import torch
from emitted import DEVICE, Compiled
from test_groups import checked, task

from kernelwright.api import run_request
from kernelwright.capture import byte_floats
from kernelwright.worker.loading.task import TaskError

ROWS = "torch.randn(40, 16)"
ENDS = "torch.randint(41, (4,)).sort().values[[0, 1, 1, 2, 3]].int()"
EXPERTS = {"x": ROWS, "w": "torch.randn(5, 16, 16)", "ids": "torch.randint(4, (40, 2))", "p": "torch.rand(40, 2)"}

ON_THE_DEVICE = {
    "branches": task(
        """
if x.sum() > 0 and not (x > 9).any():
    x = x * 2
elif x[0, 0].item() < 0:
    return x.exp()
return x + (1 if x.mean() > 0 else -1)""",
        x=ROWS,
    ),
    "comparisons_of_whole_tensors": task(
        """
same = torch.equal(x, x.relu()), x.abs().equal((-x).abs()), torch.equal(x, x[0]), torch.allclose(x, x + 0.01, atol=0.1)
return x * sum(it * 2**i for i, it in enumerate(same)) + (1 if torch.allclose(x, x[0]) else 2)""",
        x=ROWS,
    ),
    "a_masked_mean": task(
        "return x[x[:, 0] > 0].square().mean(0), x[x > 0].max(), x * len(x[x > 1])",
        x=ROWS,
    ),
    "a_write_under_a_branch": task("if x.sum() > 0:\n    x[3] = 1\n    x.mul_(2)\nreturn x + 1", x=ROWS),
    "a_guarded_index": task("if i.max() < 40:\n    return x[i]\nreturn x[:3]", x=ROWS, i="torch.randint(60, (3,))"),
    "slots": task(
        "out = x.clone()\nout[slots[slots >= 0]] = y[slots >= 0] * 2\nreturn out",
        x=ROWS,
        y="torch.randn(20, 16)",
        slots="torch.where(torch.rand(20) < 0.3, -99, torch.randperm(40)[:20])",
    ),
    "a_prefix": task("return x[: n.item()].softmax(0).T @ x[: n.item()]", x=ROWS, n="torch.randint(1, 50, ())"),
    "attention_by_sequence": task(
        """
out, ends = torch.zeros_like(x), ends.tolist()
for start, end in zip(ends[:-1], ends[1:]):
    if start == end:
        continue
    part = x[start:end].view(-1, 2, 8).transpose(0, 1)
    out[start:end] = F.scaled_dot_product_attention(part, part, part, is_causal=True).transpose(0, 1).flatten(1)
return out""",
        x=ROWS,
        ends=ENDS,
    ),
    "attention_written_out": task(
        """
out = torch.zeros_like(x)
for i in range(len(ends) - 1):
    part = x[ends[i] : ends[i + 1]].view(-1, 1, 16)
    scores, count = torch.einsum("qhd,khd->hqk", part, part) / 4, len(part)
    scores = scores.masked_fill(torch.ones(count, count, dtype=torch.bool).triu(1), -torch.inf)
    out[ends[i] : ends[i + 1]] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), part).flatten(1)
return out""",
        x=ROWS,
        ends=ENDS,
    ),
    "a_masked_loss": task(
        "return F.cross_entropy(x[labels >= 0], labels[labels >= 0]), x[labels >= 0].std()",
        x=ROWS,
        labels="torch.randint(-5, 16, (40,))",
    ),
    "pooling_by_length": task(
        """
means, start = [], 0
for length in lengths.tolist():
    means.append(x[start : start + length].mean(0))
    start += length
return torch.stack(means)""",
        x=ROWS,
        lengths="torch.randint(1, 10, (4,))",
    ),
    "pages": task(
        """
sums = torch.empty(2, 16)
for i, length in enumerate(lengths.tolist()):
    rows = []
    for page in range((length + 3) // 4):
        for offset in range(min(4, length - 4 * page)):
            rows.append(table[i, page].item() * 4 + offset)
    sums[i] = x[torch.tensor(rows, dtype=torch.long)].sum(0)
return sums""",
        x=ROWS,
        table="torch.randint(10, (2, 3))",
        lengths="torch.randint(13, (2,))",
    ),
    "experts_by_sum": task(
        """
out = torch.zeros_like(x)
for e in range(5):
    token, choice = torch.where(ids == e)
    if token.numel() > 0:
        out[token] += F.linear(x[token], w[e]).relu() * p[token, choice, None]
return out""",
        **{**EXPERTS, "ids": "torch.rand(40, 4).topk(2).indices"},
    ),
    "experts_that_are_hit": task(
        """
out, mask = torch.zeros_like(x), F.one_hot(ids, 5).permute(2, 1, 0)
for e in mask.any(2).any(1).nonzero():
    choice, token = torch.where(mask[e[0]])
    out.index_add_(0, token, x[token] @ w[e[0]] * p[token, choice, None])
return out""",
        **EXPERTS,
    ),
    "experts_in_a_list": task(
        """
out, layers, mask = torch.zeros_like(x), list(w[:2]), F.one_hot(ids % 2, 2).permute(2, 1, 0)
for e in mask.sum((1, 2)).nonzero():
    choice, token = torch.where(mask[e].squeeze(0))
    out.index_add_(0, token, x[None, token].reshape(-1, 16) @ layers[e])
return out""",
        **EXPERTS,
    ),
    "experts_of_sorted_rows": task(
        """
order, results, out = ids[:, 0].int().argsort(stable=True), [], torch.empty_like(x)
for e, rows in enumerate(x[order].split(torch.bincount(ids[:, 0], minlength=5)[:5].tolist())):
    results.append(rows @ w[e])
out[order] = torch.cat(results)
return out""",
        **EXPERTS,
    ),
}


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_sizes_and_conditions_stay_on_the_device(name):
    assert checked(ON_THE_DEVICE[name], seeds=range(3))["library_calls"] == []


def test_a_result_of_unknown_size_is_cut_on_the_host():
    body = """
groups = []
for e in range(5):
    members = (ids.flatten() == e).nonzero().flatten()
    if odd := members.numel() % 2:
        members = torch.cat([members, torch.full((odd,), -1)])
    groups.append(members)
return torch.cat(groups), x[x > 1].flip(0) * 2"""
    calls = checked(task(body, x=ROWS, ids=EXPERTS["ids"]), seeds=range(2))["library_calls"]
    assert "aten._local_scalar_dense.default" in calls
    assert not any("nonzero" in call or "cat" in call for call in calls)


@pytest.mark.parametrize("decisions", [{}, {"module": "library"}], ids=["kernels", "library"])
def test_keys_past_a_length_may_hold_anything(decisions):
    body = """
out = torch.empty_like(q)
for i, length in enumerate(lengths.tolist()):
    keys = cache[i, :length].float().transpose(0, 1)
    out[i] = F.scaled_dot_product_attention(q[i].float(), keys, keys)
return out"""
    cache = "torch.randn(2, 40, 2, 16).bfloat16().index_fill(1, torch.tensor([33]), torch.nan)"
    checked(task(body, q="torch.randn(2, 2, 20, 16)", cache=cache, lengths="torch.tensor([7, 31])"), decisions)


def test_the_library_can_run_all_of_it():
    checked(ON_THE_DEVICE["experts_that_are_hit"], {"module": "library"})


def test_an_index_past_its_table_is_still_an_error():
    if DEVICE != "cpu":
        pytest.skip("a failed check costs the CUDA context")
    compiled = Compiled(ON_THE_DEVICE["pages"])
    x, table, _ = compiled.task.draw_inputs()
    with pytest.raises(IndexError):
        compiled.load(compiled.compile())(x, table, torch.tensor([5, 13]))


@pytest.mark.parametrize(
    "body",
    [
        "outs = [x]\nif x.sum() > 0:\n    outs.append(x)\nreturn torch.cat(outs)",
        "if x.sum() > 0:\n    x = F.dropout(x)\nreturn x",
        "if x.sum() > 0:\n    raise ValueError\nreturn x",
        "while x.sum() > 1:\n    x = x / 2\nreturn x",
    ],
)
def test_a_branch_with_effects_is_not_run_for_both_sides(body):
    with pytest.raises(TaskError, match="depends on a tensor's values"):
        Compiled(task(body, x=ROWS))


def test_a_task_goes_on_in_python_after_its_kernels():
    body = """
y, steps = x.tanh() * 4, 0
halve = lambda value: value / 2
while y.abs().max() > 1:
    y = halve(y) + x / 100
    steps += 1
return y * steps"""
    outcome = run_request(action="optimize", task_name="task.py", task=task(body, x=ROWS), budget=1, archive=False)
    assert outcome["report"]["status"] == "pass"
    assert "def rest_of_forward(self, x, y, steps):" in outcome["source"]


DELTA_RULE = """
state, outs = x.new_zeros(2, 16, 24), []
for start in range(0, x.shape[1], {chunk}):
    keys, values = x[:, start : start + {chunk}, :16] / 8, x[:, start : start + {chunk}, 16:]
    outs.append(change := values - keys @ state)
    state = state * 0.9 + keys.mT @ change
return torch.cat(outs, 1), state"""


@pytest.mark.parametrize(("chunk", "length"), [(1, 25), (16, 400), (2, 51)])
def test_a_scan_is_one_kernel(chunk, length):
    result = checked(task(DELTA_RULE.format(chunk=chunk), x=f"torch.randn(2, {length}, 40)"))
    assert result["library_calls"] == []
    assert len(result["schedules"]) <= (4 if length % chunk == 0 else 9)


@pytest.mark.parametrize("decisions", [{}, {"module": "library"}], ids=["kernels", "library"])
def test_a_loop_that_fits_no_kernel_is_unrolled(decisions):
    body = """
h, out = x[0], torch.empty_like(x)
for t in range(25):
    out[t] = h = h.roll(1, 0).cumsum(0) / 4 + x[t]
return out"""
    checked(task(body, x="torch.randn(25, 6)"), decisions)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_byte_floats_are_cast_as_pytorch_casts_them(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    torch.testing.assert_close(
        byte_floats.to_copy(every, dtype=torch.float32), every.float(), rtol=0, atol=0, equal_nan=True
    )
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = torch.cat([halves.view(torch.float16).float(), halves.view(torch.bfloat16).float()])
    assert torch.equal(byte_floats.to_copy(values, dtype=dtype).view(torch.uint8), values.to(dtype).view(torch.uint8))
