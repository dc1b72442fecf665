"""Untuned plans at real sizes, where a tile that suits one part of a kernel can make another ten times slower."""

import re

import pytest
import torch
from cuda_tasks import task
from emitted import DEVICE, Compiled, small_chip

IMAGES = (64, 32, 56, 56)
DEPTHWISE = "self.conv = nn.Conv2d(32, 32, {0}, padding={0} // 2, groups=32); self.norm = nn.LayerNorm(32)"


def steps(text, **options):
    return [step["name"] for step in Compiled(text, **options).compile()["steps"]]


@pytest.mark.parametrize("after", ["self.norm(x.permute(0, 2, 3, 1))", "x.std(1)", "x.abs().amax(-1)"])
def test_windows_along_rows_stay_out_of_a_later_reduction(after):
    first, *others = steps(task(f"x = self.conv(x); return {after}", IMAGES, layers=DEPTHWISE.format(7)))
    assert first == "run_conv" and others


def test_small_windows_along_rows_still_share_a_launch():
    assert len(steps(task("return self.conv(x).std(1)", (2, 32, 8, 8), layers=DEPTHWISE.format(3)))) == 1


def test_a_pool_that_overlaps_is_not_merged_into_a_longer_maximum():
    assert len(steps(task("return F.max_pool2d(x, 3, 2, 1).amax(-1)", IMAGES))) == 2


def test_a_group_norm_before_a_packed_convolution_reads_its_statistics_in_order():
    layers = "self.norm = nn.GroupNorm(4, 48); self.conv = nn.Conv2d(48, 48, 3, padding=1)"
    text = task("return self.conv(F.silu(self.norm(x)))", (256, 48, 28, 28), layers=layers, dtype="float16")
    assert steps(text)[:2] == ["run_norm", "pack_silu"]


@pytest.mark.parametrize(("taps", "width", "tile"), [(3, 20, "1x512"), (7, 20, "1x32x1x32"), (7, 64, "1x4x8x64")])
def test_each_tile_for_windows_along_rows_is_right(taps, width, tile):
    subject = Compiled(task("return self.conv(x)", (1, 32, 20, width), layers=DEPTHWISE.format(taps))).use_shapes(None)
    compilation = subject.compile(chip=small_chip(1))
    assert compilation["steps"][0]["schedule"].startswith(f"tile={tile} ")
    assert not subject.faults(compilation)


def test_half_precision_is_packed_at_a_run_time_length():
    layers = "self.conv = nn.Conv1d(24, 32, 3, padding=2, dilation=2)"
    subject = Compiled(task("return self.conv(x)", (2, 24, 40), layers=layers, dtype="float16"), dynamic_axes=["x:2"])
    compilation = subject.compile({"conv": "packed"})
    assert compilation["steps"][0]["name"] == "pack_x"
    for length in (40, 3, 67):
        x = torch.randn(2, 24, length, dtype=torch.float16, device=DEVICE)
        assert not subject.use_inputs([x]).faults(compilation)


@pytest.mark.parametrize(("weight", "is_swapped"), [("y", True), ("y.T", False)])
def test_the_float32_operand_that_lies_across_the_sum_gives_the_dots_rows(weight, is_swapped):
    shapes = ((768, 32768), (128, 768)) if weight == "y.T" else ((32768, 768), (768, 128))
    text = task(f"return {'x.T' if weight == 'y.T' else 'x'} @ {weight}", *shapes)
    [step] = Compiled(text).compile({"matmul": "direct"})["steps"]
    assert ("swapped" in step["schedule"]) == is_swapped


def test_tiles_on_their_way_fit_in_shared_memory():
    layers = "self.conv = nn.Conv2d(48, 48, 3, padding=1); self.norm = nn.InstanceNorm2d(48)"
    forward = "return F.l1_loss(torch.maximum(self.norm(self.conv(self.conv(x))), y), y.flip(0))"
    last = Compiled(task(forward, (64, 48, 38, 38), (64, 48, 38, 38), layers=layers)).compile()["steps"][-1]
    assert "tile=1x2048x8 " in last["schedule"] and "stages" not in last["schedule"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_few_of_many_short_rows_are_those_of_a_stable_sort(dtype):
    subject = Compiled(task("return torch.topk(x, 3)", (4096, 32), dtype=dtype))
    compilation = subject.compile()
    assert not re.search(r"tl\.sum\(", compilation["source"])
    x = torch.randint(-3, 3, (4096, 32), device=DEVICE).to(getattr(torch, dtype))
    x[0], x[1, 5:7], x[2, ::2], x[2, 1::2], x[3, 9] = -torch.inf, torch.nan, -0.0, 0.0, torch.inf
    values, positions = subject.load(compilation)(x)
    expected = torch.sort(x.cpu(), descending=True, stable=True)
    assert torch.equal(positions.cpu(), expected.indices[:, :3])
    torch.testing.assert_close(values.cpu(), expected.values[:, :3], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_product_whose_batch_is_innermost_is_packed(dtype):
    forward = "return torch.einsum('ikc,jkc->ijc', x, y)"
    assert "pack_x" in steps(task(forward, (256, 256, 64), (256, 256, 64), dtype=dtype))
    subject = Compiled(task(forward, (20, 24, 8), (18, 24, 8), dtype=dtype)).use_shapes(None)
    assert not subject.faults(subject.compile({"einsum": "packed"}))


def test_a_long_tf32_convolution_is_arranged_at_a_run_time_length():
    def subject(batch, length):
        text = task("return self.conv(x)", (batch, 48, length), layers="self.conv = nn.Conv1d(48, 128, 3, padding=1)")
        return Compiled(text, precision="tf32", dynamic_axes=["x:2"])

    assert subject(64, 4000).compile()["decisions"]["conv"][0] == "arranged"
    small = subject(2, 40)
    compilation = small.compile({"conv": "arranged"})
    assert compilation["decisions"]["conv"][0] == "direct" and len(compilation["steps"]) == 3
    for length in (40, 1, 67):
        assert not small.use_inputs([torch.randn(2, 48, length, device=DEVICE)]).faults(compilation)


def test_only_the_inner_of_two_long_loops_is_written_out():
    forward = "s = x.std(2, keepdim=True); pooled = s.mean(1); return s.tanh(), pooled"
    source = Compiled(task(forward, (48, 24, 16, 1600))).compile()["source"]
    assert re.findall(r"loop_unroll_factor=(\d+)", source) == ["16"] and "range(24)" in source


def test_short_rows_are_read_by_neighbouring_threads():
    [step] = Compiled(task("return (x - y).square().sum(-1)", (700000, 28), (700000, 28))).compile()["steps"]
    assert re.match(r"tile=\d+x32 ", step["schedule"])


@pytest.mark.parametrize(("width", "is_staged"), [(4096, True), (4095, False)])
def test_columns_are_staged_only_where_their_rows_are_vectors(width, is_staged):
    [schedules] = Compiled(task("return x.sum(1)", (8, 4096, width))).compile()["schedules"].values()
    assert any("stages" in it for it in schedules) == is_staged


def test_many_tallies_are_merged_outside_the_packing_kernel():
    def subject(shape):
        return Compiled(task("return self.conv(x)", shape, layers="self.conv = nn.Conv2d(8, 64, 3)"), precision="tf32")

    source = subject((128, 8, 256, 256)).compile({"conv": "packed"})["source"]
    assert "def measure_x_2(x_misfit" in source and "pack_x_merge" not in source


@pytest.mark.parametrize(("batch", "is_offered"), [(8, True), (8192, False)])
def test_a_few_kernels_are_no_graph_that_would_copy_large_arguments(batch, is_offered):
    forward = "x = x.cumsum(1).softmax(0); return x @ x.T[:, :64].tanh()"
    assert ("launches" in Compiled(task(forward, (batch, 4096))).compile()["decisions"]) == is_offered


@pytest.mark.parametrize("bins", [3000, 40000])
def test_a_histogram_of_many_bins_counts_every_element(bins):
    subject = Compiled(task(f"return torch.histc(x.round(), {bins}, -4.3, 4.4)", (9, 1001))).use_shapes(None)
    compilation = subject.compile()
    assert "atomic_add" in compilation["source"]
    assert not subject.faults(compilation)
