"""Writes into tensors: scatters of any size, and what is done in place."""

import contextlib
import re

import pytest
import torch
from emitted import DEVICE, Compiled
from fuzz import WRITE_FAMILIES, check_seed
from operator_cases import lines, normal, task_text

from kernelwright import _core

INPUTS = {
    **normal(x=(70, 6), v=(40, 6)),
    "i": "torch.randperm(70)[:40]",
    "j": "torch.randint(5, (40,))",
}
# Each has more writes than an overlay takes.
SCATTERS = lines("""
    x.index_copy(0, i, v.tanh()); x.index_add(0, j, v, alpha=2); x.index_fill(0, j - 5, 3); x.T.index_add(1, j, v.T)
    x.index_put([i - 70], v[0]); x.index_put([j, j], v[:, 0], True); x.index_put([j[:, None], j[:3]], v[:, :3], True)
    x.scatter(0, i[:, None].expand(40, 4), v); x.scatter_add(0, (v.abs() * 9).long(), v); x.put(i * 6, v[:, 1])
    x.scatter_reduce(0, j[:, None].expand(40, 6), v.log(), "amax"); x.index_reduce(0, j, v, "mean", include_self=False)
    x.index_reduce(0, j, v, "amin", include_self=False); x.long().index_reduce(0, j, v.long(), "amax")
    x.new_zeros(5).index_add(0, j[:1].expand(40), x.new_ones(40)); (x > 0).index_add(0, j, v > 1)
    x.bfloat16().index_add(0, j, v.bfloat16()); torch.ops.aten.embedding_dense_backward(v, j, 7, 2, False)
    (x @ v.T).index_add(0, j, v @ v.T); x.index_add(0, j, v.softmax(1)).index_add(0, i, v - v.mean(0))
""")


def compiled_task(inputs, expressions, constructor=(), **options):
    return Compiled(task_text(inputs, expressions, constructor), **options).use_shapes(None)


def work_of(compilation):
    """The statements of a call, without the definitions around them."""
    source = compilation["source"]
    return source[re.search(r"^(def launch_all|class ModelNew)", source, re.M).start() :].split("\n\n\ndef ")[0]


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_scatters_of_any_size_are_kernels():
    compiled = compiled_task(INPUTS, SCATTERS)
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.faults(compilation)) == ([], [])
    assert "tl.atomic_add" in compilation["source"] and "tl.atomic_max" in compilation["source"]


def test_scatters_take_run_time_sizes():
    scatters = [
        "x.index_add(0, at := (v[:, 0] > 0).long(), v)",
        "x[1:].index_fill_(0, at, 2).sum()",
        "x.scatter_add(0, (v > 0).long(), v)",
    ]
    compiled = compiled_task(normal(x=(70, 6), v=(40, 6)), scatters, dynamic_axes=["x:0", "v:0"])
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.use_shapes([(9, 6), (300, 6)]).faults(compilation)) == ([], [])


def test_assignments_through_masks_are_kernels():
    inputs = {**normal(x=(90, 100), v=(9000,)), "rows": "torch.arange(90) % 3 == 0"}
    assignments = lines("""
        x.index_put([x > 0], v[0]); x.index_put([rows], x[:30]); x.index_put([rows], v[:100], True)
        x.index_put([x < 0], x[x < 0].exp() * 2); x.masked_scatter(x > 0, v); x.index_put([rows], x[rows] + v[:100])
    """)
    compiled = compiled_task(inputs, assignments)
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.faults(compilation)) == ([], [])


CACHE = ["self.register_buffer('cache', torch.randn(2, 3, 50, 8))"]
NEW = {**normal(new=(2, 3, 1, 8)), "at": "torch.tensor([7])"}


@pytest.mark.parametrize(
    "write",
    lines("""
        self.cache.index_copy_(2, at, new.tanh()); self.cache[1].index_add_(1, at, new[0])
        self.cache.transpose(1, 2)[:, 5].mul_(new[:, :, 0]); self.cache.view(6, 50, 8)[2:4].index_fill_(1, at, 0)
    """),
)
def test_a_write_moves_only_the_new_values(write):
    compiled = compiled_task(NEW, [f"({write}, self.cache.sum((0, 1, 3)))[1]"], CACHE)
    compilation = compiled.compile()
    assert re.findall(r"empty\(\(([\d, ]*)\)", compilation["source"]) == ["1, 1, 50, 1"]
    assert ".clone(" not in work_of(compilation) and ".copy_(" not in work_of(compilation)
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("old", lines("cache[:, :, at]; cache[1].clone(); cache.clone(); cache.amax(2); cache * 2"))
def test_what_was_read_before_a_write_keeps_its_value(old):
    expression = f"(self.{old}, self.cache.index_copy_(2, at, new))[0][1:].mT + self.cache.mean()"
    compiled = compiled_task(NEW, [expression], CACHE)
    assert compiled.faults(compiled.compile()) == []


def test_a_write_may_read_the_elements_that_it_moves():
    compiled = compiled_task(normal(x=(3000,)), ["x[1:].copy_(x[:-1] * 2).sum()"])
    assert compiled.faults(compiled.compile()) == []


def test_a_large_argument_is_overwritten_where_it_lies():
    compiled = compiled_task(normal(x=(300, 256), y=(256,)), ["x.mul_(2).add_(y)"])
    compilation = compiled.compile()
    assert ".new_empty((" not in compilation["source"] and compiled.faults(compilation) == []


@pytest.mark.parametrize("launches", ["direct", "graph"])
def test_each_call_writes_once_and_moves_the_version(launches):
    layers = ["self.register_buffer('counts', torch.zeros(5, 300, dtype=torch.bfloat16))"]
    adds = "self.counts.index_add_(0, at, x.sum(1, True).expand(1, 300).sign().to(self.counts)).float().cumsum(1).sum()"
    compiled = compiled_task({"x": "torch.rand(1, 9)", "at": "torch.tensor([3])"}, [adds], layers)
    model = compiled.load(compiled.compile({"launches": launches}))
    for call in range(1, 5):
        version = model.counts._version
        with torch.no_grad():
            model(*compiled.inputs)
        assert model.counts._version > version
        assert model.counts[:, 0].tolist() == [0, 0, 0, call, 0]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_is_respected():
    scatters = ["x.index_add(0, j, v)", "x.long().index_add(0, j, v.long())"]
    compiled = compiled_task(INPUTS, scatters)
    model = compiled.load(compiled.compile())
    with deterministic():
        with pytest.raises(ValueError, match="no fixed order"):
            model(*compiled.inputs)
        compiled = compiled_task(INPUTS, scatters)
        compilation = compiled.compile()
        compiled.load(compilation)(*compiled.inputs)
    assert compilation["library_calls"] == ["aten.index_add.default"]
    assert compilation["source"].count("tl.atomic_add") == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process's other tests")
@pytest.mark.parametrize(
    ("write", "bad"), [("x.index_copy_(0, i, v)", -1), ("x.index_put_([i], v)", -71), ("x.index_add(0, i, v)", 70)]
)
def test_a_position_out_of_range_is_an_error(write, bad):
    compiled = compiled_task(INPUTS, [write])
    compiled.inputs[2][9] = bad
    with pytest.raises(IndexError, match="out of range"):
        compiled.load(compiled.compile())(*compiled.inputs)


def test_an_npu_leaves_long_scatters_to_the_library():
    compiled = compiled_task(INPUTS, ["x.index_add(0, j, v)", "x[1].index_copy_(0, j[:1], v[0, :1]).sum()"])
    compilation = compiled.compile(chip=_core.Chip("910b2"), target="ascend")
    assert "aten.index_add.default" in compilation["library_calls"] and "atomic" not in compilation["source"]


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_read_in_their_own_order(frozen):
    layers = lines("""
        self.a = nn.Conv2d(4, 8, 3); self.n = nn.BatchNorm2d(8); self.register_buffer('seen', torch.zeros(2, 8, 4, 3))
        self.to(memory_format=torch.channels_last)
    """)
    inputs = {"x": "torch.randn(2, 4, 6, 5).contiguous(memory_format=torch.channels_last)"}
    compiled = compiled_task(
        inputs, ["(y := self.n(self.a(x)))", "self.seen[1].add_(y[0]).sum()"], layers, frozen=frozen
    )
    for decisions in ({}, {"a": "library"}):
        compilation = compiled.compile(decisions)
        assert "weight.permute(0, 2, 3, 1)" in compilation["source"]
        assert compiled.faults(compilation) == []


@pytest.mark.parametrize("seed", range(6))
def test_random_writes(seed):
    check_seed(seed, 3000, families=WRITE_FAMILIES)
