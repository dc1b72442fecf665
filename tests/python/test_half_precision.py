"""What a network in half precision stores between its kernels."""

import re

import pytest
from emitted import Compiled, small_chip
from operator_cases import task_text

from kernelwright import _core


def halves(**shapes):
    return {name: f"torch.randn({list(shape)}).bfloat16()" for name, shape in shapes.items()}


def stored(compilation, shape):
    """The dtypes of the tensors of this shape that steps allocate."""
    return set(re.findall(rf"new_empty\(\({shape}[, 1]*\), dtype=torch\.(\w+)", compilation["source"]))


def test_a_residual_stream_is_stored_as_it_is_rounded():
    layers = ", ".join(["(x := x + F.layer_norm(x, (32,)) @ w)"] * 6)
    subject = Compiled(task_text(halves(x=(24, 32), w=(32, 32)), [f"[{layers}][-1]"])).use_shapes(None)
    compilation = subject.compile()
    assert stored(compilation, "24, 32") == {"bfloat16"}
    assert subject.faults(compilation) == []


def test_a_depthwise_convolution_that_is_read_twice_is_stored_as_it_is_rounded():
    squeezed = "(y := F.silu(F.conv2d(x, w, b, padding=1, groups=16))) * (y.mean((2, 3)) @ m)[..., None, None]"
    subject = Compiled(task_text(halves(x=(4, 16, 64, 64), w=(16, 1, 3, 3), b=(16,), m=(16, 16)), [squeezed]))
    compilation = subject.compile()
    assert stored(compilation, "4, 16, 64, 64") == {"bfloat16"}
    assert subject.use_shapes(None).faults(compilation) == []


@pytest.mark.parametrize(
    "attention",
    ["F.scaled_dot_product_attention(q * 0.3, k, v, scale=1.0)", "((q * 0.4) @ (k * 0.7).mT).softmax(-1) @ v"],
)
def test_queries_that_are_cut_from_a_projection_are_scaled_in_attention(attention):
    cut = "(q := (p := x.view(2, 20, 3, 2, 16).permute(2, 0, 3, 1, 4))[0], k := p[1], v := p[2])"
    subject = Compiled(task_text(halves(x=(2, 20, 96)), [f"{cut} and {attention}"])).use_shapes(None)
    compilation = subject.compile()
    assert len(compilation["steps"]) == 1
    assert subject.faults(compilation) == []


def test_a_convolution_down_to_an_images_three_channels_is_a_dot():
    task = task_text(halves(x=(1, 16, 12, 12), w=(3, 16, 3, 3)), ["F.conv2d(x, w, padding=1)"])
    subject = Compiled(task).use_shapes(None)
    compilation = subject.compile(chip=small_chip(2))
    assert "tl.dot(" in compilation["source"]
    assert subject.faults(compilation) == []
    assert "tl.dot(" not in subject.compile()["source"]  # too few pixels to fill a real chip with tiles


@pytest.mark.parametrize(
    "attention",
    ["F.scaled_dot_product_attention(q, k, v, bias)", "((q @ k.mT).float() + bias).softmax(-1).to(v.dtype) @ v"],
)
def test_a_bias_from_a_table_is_gathered_once_for_the_whole_batch(attention):
    inputs = halves(q=(4, 3, 20, 16), k=(4, 3, 20, 16), v=(4, 3, 20, 16), table=(39, 3))
    inputs["near"] = "torch.randint(39, (20, 20))"
    subject = Compiled(task_text(inputs, [f"(bias := table[near].permute(2, 0, 1), {attention})[1]"])).use_shapes(None)
    once, each_time = subject.compile(), subject.compile({"biases": "gathered"})
    assert stored(once, "1, 3, 20, 20") == {"bfloat16"} and not stored(each_time, "1, 3, 20, 20")
    assert subject.faults(once) == subject.faults(each_time) == []


@pytest.mark.parametrize(("channels", "is_fused"), [(384, False), (512, True)])
def test_a_group_norm_with_channels_last_writes_whole_sectors(channels, is_fused):
    normalised = "F.group_norm(x.permute(0, 3, 1, 2), 32).permute(0, 2, 3, 1)"
    subject = Compiled(task_text(halves(x=(16, 32, 32, channels)), [normalised]))
    assert (len(subject.compile()["steps"]) == 1) == is_fused


def roundings(result, dtype="bfloat16", **shapes):
    """How often the kernels of a right file round to half precision."""
    inputs = {name: f"torch.randn({list(shape)}).to(torch.{dtype})" for name, shape in shapes.items()}
    subject = Compiled(task_text(inputs, [result])).use_shapes(None)
    compilation = subject.compile()
    assert subject.faults(compilation) == []
    return compilation["source"].count(f", tl.{dtype})")


@pytest.mark.parametrize(
    ("result", "dtype", "count"),
    [
        ("F.leaky_relu((x @ w - 0.5) * 3).tanh()", "bfloat16", 1),
        ("F.leaky_relu((x @ w - 0.5) * 3).tanh()", "float16", 5),  # where eager overflows, so must we
        ("((x @ w).float() * 3).bfloat16().tanh()", "bfloat16", 2),
        ("((x @ w - 0.5) * 3).argmax(1)", "bfloat16", 3),
        ("((x @ w - 0.5) * 3).round()", "bfloat16", 4),
        ("(y := x @ w - 0.5, y.tanh())", "bfloat16", 2),
        ("((x - 0.5) * 3).tanh()", "bfloat16", 3),
    ],
)
def test_only_roundings_that_nothing_can_tell_from_a_products_own_are_skipped(result, dtype, count):
    assert roundings(result, dtype, x=(24, 32), w=(32, 32)) == count


@pytest.mark.parametrize(
    ("result", "shapes"),
    [
        ("(x @ w / 2).sum(1)", {"x": (512, 256), "w": (256, 512)}),
        ("F.avg_pool1d((x @ w)[:, None], 16)", {"x": (512, 256), "w": (256, 1024)}),
        ("F.conv2d(x, w).mean((2, 3))", {"x": (2, 8, 24, 24), "w": (32, 8, 3, 3)}),
    ],
)
def test_a_sum_passes_through_a_product_of_bfloat16(result, shapes):
    subject = Compiled(task_text(halves(**shapes), [result])).use_shapes(None)
    graph = _core.graph_text(subject.capture)
    assert graph.index("reduce sum") < graph.index("contract")
    assert subject.faults(subject.compile()) == []


def test_a_transposed_convolution_that_is_read_twice_is_stored_as_it_is_rounded_or_computed_again():
    normalised = "F.group_norm(F.conv_transpose2d(x, w, stride=2), 2)"
    subject = Compiled(task_text(halves(x=(1, 8, 80, 80), w=(8, 16, 3, 3)), [normalised])).use_shapes(None)
    once, twice = (subject.compile({"conv_transpose2d.output": it}) for it in ("store", "recompute"))
    assert stored(once, "1, 16, 161, 161") == {"bfloat16"} and once["source"] != twice["source"]
    assert subject.faults(once) == subject.faults(twice) == []
