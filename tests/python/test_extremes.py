"""Values at the ends of their range: huge, tiny beside their neighbours, or not finite."""

import pytest
import torch
from emitted import DEVICE, Compiled, small_chip
from fuzz import check_extremes
from operator_cases import lines, normal, task_text


def strategies(compiled, decision, target="fastest"):
    """A model for each of the decision's options that has kernels of our own."""
    chip = small_chip(8)
    options = compiled.compile(chip=chip, target=target)["decisions"][decision]
    assert set(options) - {"library"}
    return {
        it: compiled.load(compiled.compile({decision: it}, chip=chip, target=target))
        for it in options
        if it != "library"
    }


@pytest.mark.parametrize("seed", range(8))
def test_random_modules(seed):
    check_extremes(seed)


def test_constants_round_where_eager_rounds_them():
    cases = "(x + 12582912.0) - 12582912.0; (x - 1e6) + 0.01; (x + 1) - 1; (x * 0.1 * 10).floor(); x * 1e30 * 1e-30"
    compiled = Compiled(task_text(normal(x=(64,)), lines(cases)))
    x = torch.cat([torch.arange(-16.0, 16) * 1.25, torch.arange(30.0) + 1e6, torch.tensor([1e-9, 1e12])]).to(DEVICE)
    torch.testing.assert_close(compiled.load(compiled.compile())(x), compiled.model(x), rtol=0, atol=0)


@pytest.mark.parametrize("target", ["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_product_is_rounded_before_its_maximum_is_taken_from_it(target):
    cases = lines("""
        (x * 0.3).softmax(1); (x / 7).log_softmax(1).amax(1); (x * 0.3 - (x * 0.3).amax(1, keepdim=True)).exp()
        F.scaled_dot_product_attention(q, k, k); F.scaled_dot_product_attention(*[q.bfloat16()] * 3, is_causal=True)
    """)
    inputs = {"x": "torch.randn(8, 300) * 1e12", **dict.fromkeys("qk", "torch.randn(1, 2, 200, 64) * 1e6")}
    compiled = Compiled(task_text(inputs, cases)).use_shapes(None)
    compilation = compiled.compile(target=target)
    assert "sub_rn(" in compilation["source"]
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_tiny_feature_that_a_one_hot_row_picks_out_keeps_its_digits(precision):
    compiled = Compiled(task_text(normal(x=(32, 256), w=(48, 256)), ["F.linear(x, w)"]), precision)
    models = strategies(compiled, "linear")
    assert {"packed", "cuda"} <= set(models)
    for name, model in models.items():
        for order in (1, -1):
            operands = compiled.task.draw_inputs(DEVICE)
            features, picker = operands[::order]
            features[:, 7] *= 1e-11
            picker[3] = torch.arange(256) == 7
            x, w = (operand.double() for operand in operands)
            limit = (1e-6 if precision == "float32" else 2e-3) * (x.abs() @ w.abs().T)
            assert ((model(*operands)[0] - x @ w.T).abs() <= limit).all(), name


def test_a_tiny_channel_that_a_filter_picks_out_keeps_its_digits():
    compiled = Compiled(task_text(normal(x=(1, 32, 8, 32), w=(16, 32, 3, 3)), ["F.conv2d(x, w)"]))
    x, w = compiled.task.draw_inputs(DEVICE)
    x[:, 5] *= 1e-11
    w[2] = 0
    w[2, 5, 1, 1] = 1
    for name, model in strategies(compiled, "conv2d").items():
        torch.testing.assert_close(model(x, w)[0][0, 2], x[0, 5, 1:-1, 1:-1], rtol=1e-6, atol=0, msg=name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_not_finite_reaches_only_its_own_taps_of_a_transposed_convolution(dtype):
    inputs = {
        name: f"torch.randn({shape}).to(torch.{dtype})" for name, shape in [("x", (1, 16, 5, 16)), ("w", (16, 8, 3, 3))]
    }
    compiled = Compiled(task_text(inputs, ["F.conv_transpose2d(x, w, stride=2, padding=1)"]))
    x, w = compiled.task.draw_inputs(DEVICE)
    x[0, 3, 1, 2], x[0, 4, 3, 7], x[0, 5, 3, 8] = torch.nan, torch.inf, -torch.inf
    (wanted,) = compiled.model(x.double().cpu(), w.double().cpu())
    for name, model in strategies(compiled, "conv_transpose2d").items():
        got = model(x, w)[0].double().cpu()
        torch.testing.assert_close(
            got, wanted, rtol=0.02, atol=0.02, equal_nan=True, msg=lambda it, n=name: f"{n}: {it}"
        )


def test_nan_stays_out_of_the_gaps_that_a_stride_or_a_dilation_leaves():
    cases = """
        F.conv_transpose1d(x[:, :1], w[:1, :, :1], stride=3)
        F.avg_pool1d(F.conv_transpose1d(x, w, None, 2, dilation=5), 2)
    """
    compiled = Compiled(task_text(normal(x=(4, 2, 200), w=(2, 16, 3)), lines(cases)))
    inputs = compiled.task.draw_inputs(DEVICE)
    inputs[0][0, 0, 50] = torch.nan
    assert compiled.use_inputs(inputs).faults(compiled.compile()) == []


@pytest.mark.parametrize("hidden", ["-1e9", "torch.finfo(torch.float32).min"])
def test_a_finite_mask_leaves_weight_on_later_keys_in_a_row_that_is_all_masked(hidden):
    causal = "torch.ones(160, 160, dtype=torch.bool, device=q.device).tril()"
    cases = [
        f"(q @ k.mT).masked_fill(~{causal} | padding, {hidden}).softmax(-1) @ v",
        f"(q @ k.mT).masked_fill(padding, {hidden}).masked_fill(~{causal}, {hidden}).softmax(-1) @ v",
        f"(q.abs() @ k.abs().mT * -1e10).masked_fill(~{causal}, {hidden}).softmax(-1) @ v",
    ]
    inputs = {**normal(q=(1, 160, 16), k=(1, 160, 16), v=(1, 160, 16)), "padding": "torch.arange(160) < 140"}
    compiled = Compiled(task_text(inputs, cases))
    compiled.use_inputs(compiled.task.draw_inputs(DEVICE), exact=False)
    compilation = compiled.compile(chip=small_chip(2))
    assert "needed_blocks" in compilation["source"]
    assert compiled.faults(compilation) == []


def test_a_mean_that_is_taken_first_is_as_accurate_as_eagers():
    shapes = {"x": "torch.rand(3, 8, 24, 24)", "w": "torch.randn(32, 8, 3, 3)"}
    compiled = Compiled(task_text(shapes, ["F.conv2d(x, w, padding=1).mean((2, 3))"])).use_shapes(None)
    (means,) = compiled.load(compiled.compile())(*compiled.inputs)
    assert "tl.dot" not in compiled.source
    assert (means - compiled.truth[0]).abs().max() < 2 * 2**-23 * compiled.truth[0].abs().max()
