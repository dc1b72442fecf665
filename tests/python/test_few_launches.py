"""Work that is too little for a launch: what follows a split reduction, and running statistics in a short plan."""

import re

import pytest
import torch
from cuda_tasks import task
from emitted import DEVICE, Compiled

SHAPE = (3, 5, 14001)


def launches(compilation):
    return re.findall(r"(?m)^    \w+_(kernel|merge|sequel)\[", compilation["source"])


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        ("F.mse_loss(x, y).log1p()", "float32"),
        ("F.l1_loss(x, y)", "bfloat16"),
        ("x.std((0, 2)) * y[1, :, 7]", "float32"),
        ("x.flatten(1).logsumexp(1)", "float32"),
        ("x.argmax() % 7", "float16"),
        ("~(x > y + 9).any()", "float32"),
    ],
)
def test_a_merge_does_the_elementwise_work_after_it(forward, dtype):
    subject = Compiled(task(f"return {forward}", SHAPE, SHAPE, dtype=dtype)).use_shapes(None)
    compilation = subject.compile()
    assert launches(compilation) == ["kernel", "merge"]
    assert not subject.faults(compilation)


def test_that_work_is_done_under_every_schedule():
    subject = Compiled(task("return x.mean(1).tanh() + y", (8, 40000), (8,))).use_shapes(None)
    [(key, schedules)] = subject.compile()["schedules"].items()
    by_launches = {launches(it)[1]: it for it in (subject.compile(None, {key: name}) for name in schedules)}
    assert set(by_launches) == {"merge", "sequel"}
    for compilation in by_launches.values():
        assert not subject.faults(compilation)


def test_a_mean_is_over_the_run_time_count():
    subject = Compiled(task("return x.square().mean().sqrt()", SHAPE), dynamic_axes=["x:0", "x:2"])
    compilation = subject.compile()
    assert launches(compilation) == ["kernel", "merge"]
    for shape in (SHAPE, (1, 5, 2), (7, 5, 3000)):
        assert not subject.use_inputs([torch.randn(shape, device=DEVICE)]).faults(compilation)


@pytest.mark.parametrize(
    "forward",
    [
        "total = x.sum(); return total, total.sin()",
        "total = x.sum((0, 2)); return total.view(5, 1), total.sin()",
        "total = x.sum((0, 2)); return total.flip(0) + total",
        "total = x.sum(); y.mul_(2); return total + y[0, 0, 0]",
        "return x.sum() / y.amax()",
    ],
)
def test_a_reduction_with_other_readers_or_later_operands_is_right(forward):
    subject = Compiled(task(forward, SHAPE, SHAPE)).use_shapes(None)
    assert not subject.faults(subject.compile())


def test_a_lone_batch_norm_updates_its_statistics_in_its_own_launches():
    subject = Compiled(task("return self.norm(x)", (3, 2, 30001), layers="self.norm = nn.BatchNorm1d(2)"))
    compilation = subject.use_shapes(None).compile()
    assert launches(compilation) == ["kernel", "merge", "kernel"]
    assert "    if program == " in compilation["source"] and "range(turns" not in compilation["source"]
    assert not subject.faults(compilation)


@pytest.mark.parametrize(
    "forward",
    [
        "F.dropout1d(x.exp(), 0.5)",
        "F.dropout1d(x.exp().mT, 0.5)",
        "x.mT.clone().bernoulli_(0.3) * x.mT",
        "F.alpha_dropout(x.mT, 0.3, True)",
        "torch.bernoulli(x.mT.exp(), 0.3) * x.mT",
        "torch.rand_like(x.exp()) * x",
        "torch.randn_like(x.mT.exp()) + x.mT",
        "torch.randint_like(x.exp(), 3, 9) + torch.empty_like(x).exponential_() + x",
    ],
)
def test_no_kernel_computes_what_a_draw_takes_only_the_form_of(forward):
    subject = Compiled(task(f"return {forward}", (4, 6, 10)))
    compilation = subject.use_inputs(subject.task.draw_inputs(DEVICE), exact=False).compile()
    assert launches(compilation) == ["kernel"]
    assert not subject.faults(compilation)


def test_a_small_transposed_convolution_needs_no_guard():
    layers = "self.conv = nn.ConvTranspose1d(3, 16, 3, stride=2)"
    subject = Compiled(task("return self.conv(x).relu()", (8, 3, 32), layers=layers))
    compilation = subject.compile()
    assert launches(compilation) == ["kernel"] and "_exact" not in compilation["source"]
    x = torch.randn(8, 3, 32, device=DEVICE)
    x[2, 1, 7] = torch.inf
    assert not subject.use_inputs([x]).faults(compilation)
