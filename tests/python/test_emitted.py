"""Emitted files against PyTorch: on the GPU if there is one, else in the interpreter."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from emitted import DEVICE, Compiled, small_chip
from fuzz import check_seed
from operator_cases import GROUPS, lines, normal, task_text

from kernelwright.compat.triton import interpreter

LIBRARY = {"module": "library"}


def compiled_from(inputs, expressions, constructor=(), exact=False, **options):
    compiled = Compiled(task_text(inputs, expressions, constructor), **options)
    return compiled.use_inputs(compiled.task.draw_inputs(DEVICE), exact)


@pytest.mark.parametrize("seed", range(20))
def test_random_modules(seed):
    check_seed(seed, most_elements=5000)


@pytest.mark.parametrize("group", ["activations", "float pairs", "integer pairs", "promotion", "indexing", "orderings"])
def test_operators_keep_nan_floor_division_and_dtypes(group):
    compiled = compiled_from(*GROUPS[group])
    assert compiled.faults(compiled.compile(), elementwise=True) == []


def test_reductions_keep_nan_and_infinities():
    inputs, _ = GROUPS["reductions of special values"]
    cases = "x.amax(1); x.min(2); x.argmax(); x.sum(2); x.softmax(2); x.logsumexp(2); F.max_pool1d(x.clamp(-2, 2), 2)"
    compiled = compiled_from(inputs, lines(cases))
    assert compiled.faults(compiled.compile(), elementwise=True) == []


def test_the_last_windows_of_ceil_mode_pools_have_their_own_divisor():
    cases = [f"F.avg_pool2d(x, 3, 2, 1, True, {counts_padding})" for counts_padding in (True, False)]
    compiled = compiled_from({"x": "torch.ones(1, 2, 6, 8)"}, cases)
    assert compiled.faults(compiled.compile(), elementwise=True) == []


def test_variance_of_data_with_a_large_mean():
    compiled = compiled_from({"x": "torch.randn(3, 40000) + 1e4"}, ["x.var(1)", "x.view(-1, 8).var(0)"], exact=True)
    compiled.least_tolerance = 1e-3
    assert compiled.faults(compiled.compile()) == []


def test_scans_along_axes_that_a_view_joined():
    cases = """
        x.mT.flatten().cumsum(0); x.mT.flatten(1).cumprod(1); (x + y).flatten(1).cumsum(1).tanh()
        y.repeat_interleave(3).cumsum(0); x[:, :, 1:].flatten(0, 1).cumsum(0); x.cumsum(1).unflatten(1, (2, 2)).mT * 2
    """
    compiled = compiled_from(normal(x=(3, 4, 6), y=(6,)), lines(cases))
    assert compiled.faults(compiled.compile()) == []


def test_one_row_or_column_of_a_contraction():
    cases = "(x @ w)[-1] * 2; (x @ w.tanh())[:, 0].relu(); (x.tanh() @ w)[1, 2] + 1; F.conv2d(image, filters)[:, -1]"
    shapes = normal(x=(17, 130), w=(130, 33), image=(2, 3, 6, 7), filters=(32, 3, 2, 3))
    compiled = compiled_from(shapes, lines(cases))
    assert compiled.faults(compiled.compile()) == []


def test_a_result_that_a_padded_window_reads_along_an_axis_of_one():
    least = "least := F.conv2d(x, k, None, [2, 3], [0, 1], groups=2).amin((1, 3), keepdim=True)"
    normed = f"F.instance_norm(F.max_pool2d({least}, 2, ceil_mode=True), eps=0.1)"
    shapes = normal(x=(2, 6, 11, 7), k=(2, 3, 1, 1), w=(16, 1, 3, 3))
    compiled = compiled_from(shapes, [f"F.conv2d({normed}, w, padding=1)", "least"])
    assert compiled.faults(compiled.compile()) == []


def test_empty_tensors():
    cases = "torch.cat([e, x]) + 1; e.sum(0) * x; e.exp(); e.T @ e + x[0]; x[3:].relu(); F.pad(e, (0, 0, 1, 0)) - x"
    compiled = compiled_from(normal(x=(3, 4), e=(0, 4)), lines(cases))
    assert compiled.faults(compiled.compile()) == []


def test_inputs_with_other_strides():
    compiled = compiled_from(normal(x=(2, 4, 6, 6), y=(6, 6)), ["(x @ y).relu()", "x.exp() + y", "x.flatten().sum()"])
    x, y = compiled.inputs
    model = compiled.load(compiled.compile())
    for strided in [(x.to(memory_format=torch.channels_last), y.T), (x.repeat(1, 2, 1, 1)[:, 1::2], y[1].expand(6, 6))]:
        torch.testing.assert_close(model(*strided), compiled.model(*strided))


def test_other_shapes_dtypes_and_modes_are_refused():
    compiled = compiled_from(normal(x=(4, 3)), ["self.norm(x)"], ["self.norm = nn.BatchNorm1d(3)"])
    model, (x,) = compiled.load(compiled.compile()), compiled.inputs
    for call in [lambda: model(x[:2]), lambda: model(x.half()), lambda: model.eval()(x)]:
        with pytest.raises(ValueError, match="were built for"):
            call()


def test_asking_for_gradients_is_an_error():
    compiled = compiled_from(normal(x=(4, 3)), ["x * self.gain", "x > 0"], ["self.gain = nn.Parameter(torch.ones(3))"])
    result, _ = compiled.load(compiled.compile())(*compiled.inputs)
    with pytest.raises(RuntimeError, match="no gradients"):
        (result.relu_() + torch.ones(1, device=DEVICE, requires_grad=True)).sum().backward()


def test_complex_inputs_reach_kernels_through_the_library():
    compiled = compiled_from({"z": "torch.randn(5, dtype=torch.complex64)"}, ["z.sin().abs().sqrt() + 1"])
    assert compiled.faults(compiled.compile()) == []


def only_the_last_programs():
    """The interpreter would take hours over a whole large grid, and memory that it does not touch costs nothing."""
    last_two = SimpleNamespace(product=lambda z, y, x: [(z[-1], y[-1], program) for program in x[-2:]])
    return mock.patch.object(interpreter, "itertools", last_two) if DEVICE == "cpu" else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("expression", "shapes", "dtype"),
    [
        ("x + y", ([2**16 + 8, 2**15], [2**15]), torch.uint8),
        ("(x.T + y).contiguous()", ([2**15, 2**16 + 8], [1]), torch.uint8),
        ("torch.cat([x, y]) + 1", ([2**30 + 8], [2**30 + 8]), torch.uint8),
        ("(x * y).amax(1)", ([2**16 + 8, 1], [1, 2**16]), torch.int32),
        ("x @ y", ([70000, 16, 16], [70000, 16, 16]), torch.float16),
    ],
)
def test_offsets_past_32_bits_and_grids_past_16(expression, shapes, dtype):
    inputs = {name: f"torch.empty({shape}, dtype={dtype})" for name, shape in zip("xy", shapes, strict=True)}
    compiled = Compiled(task_text(inputs, [expression]))
    tensors = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape in shapes]
    corners = [tensor[(slice(-16, None),) * tensor.dim()] for tensor in tensors]
    if "amax" in expression:
        tensors[1].zero_()
    for corner in corners:
        corner.copy_(torch.randint(1, 9, corner.shape))
    # The programs that are left out write no partial maxima.
    allocate = torch.Tensor.new_zeros if "amax" in expression else torch.Tensor.new_empty
    with only_the_last_programs(), mock.patch.object(torch.Tensor, "new_empty", allocate):
        (result,) = compiled.load(compiled.compile())(*tensors)
    (expected,) = compiled.model(*corners)
    last = (*[-1] * (result.dim() - 1), slice(-4, None))
    assert torch.equal(result[last], expected[last])


def _poison(rows):
    rows[1, 2], rows[3, 0], rows[4, 5] = float("inf"), float("nan"), -float("inf")


def _spread(rows):
    rows *= torch.logspace(-15, 15, len(rows), device=rows.device)[:, None]


def _outlier(rows):
    rows[:, 1] = 0
    rows[:, 0] *= 1e12


AWKWARD_OPERANDS = {
    "not finite": (_poison, None),
    "zero rows": (lambda rows: rows[::2].zero_(), lambda rows: rows[1].zero_()),
    "rows of all sizes": (_spread, _spread),
    "an outlier that meets zeros": (_outlier, lambda rows: rows[:, 0].zero_()),
    "huge and tiny": (lambda rows: rows.mul_(1e30), lambda rows: rows.mul_(1e-30)),
}


@pytest.mark.parametrize("strategy", ["packed", "direct"])
def test_float32_products_are_accurate_for_any_operands(strategy):
    compiled = Compiled(task_text(normal(x=(32, 64), w=(48, 64)), ["F.linear(x, w)"]))
    assert strategy in compiled.compile(chip=small_chip(8))["decisions"]["linear"]
    model = compiled.load(compiled.compile({"linear": strategy}, chip=small_chip(8)))
    for name, changes in AWKWARD_OPERANDS.items():
        for order in (1, -1):
            operands = compiled.task.draw_inputs(DEVICE)
            for operand, change in zip(operands[::order], changes, strict=True):
                change and change(operand)
            x, w = (operand.double() for operand in operands)
            truth, (result,) = x @ w.T, model(*operands)
            close = (result - truth).abs() <= 1e-6 * (x.abs() @ w.abs().T).nan_to_num(0, 0)
            assert (close | (result == truth) | (result.isnan() & truth.isnan())).all(), name


LAYERS = lines("""
    self.conv = nn.Conv2d(3, 4, 3); self.norm = nn.BatchNorm2d(4); self.lstm = nn.LSTM(4, 5); self.gain = torch.ones(4)
""")
MIXED = lines("""
    F.dropout(self.norm(self.conv(x)).relu_(), 0.3) * self.gain; F.dropout2d(x) + torch.rand_like(x); x.topk(2)
    self.lstm(x[0, :, :, :4]); torch.fft.rfft(x).abs() + 1; x[x > 0].sum() * x; x.mT.reshape(-1).clamp(max=inf)
    torch.einsum("nchw->wn", x).to(torch.int32); x * (x > 0).sum().item(); F.gelu(x, approximate="tanh")
""")


@pytest.mark.parametrize("decisions", [{}, LIBRARY], ids=["kernels", "library"])
def test_library_calls_draw_and_update_as_eager_does(decisions):
    compiled = compiled_from(normal(x=(2, 3, 6, 6)), MIXED, LAYERS)
    compilation = compiled.compile(decisions)
    assert compiled.faults(compilation) == []
    assert ("triton" in compilation["source"]) == (decisions != LIBRARY)


def test_a_loop_over_nothing_but_padding_has_an_empty_body():
    compiled = compiled_from(normal(x=(8, 5, 4, 1)), ["(v := F.pad(x, (2, -1))) @ v.mT"])
    compilation = compiled.compile(chip=small_chip(1))
    assert "total = total\n" in compilation["source"]
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_product_with_a_constant_operand(dtype):
    cases = lines("""
        w.new_ones(20, 16) @ w; F.linear(w.new_zeros(8, 16), w, w[0]); w @ w.new_full((16, 12), 2.0)
        F.pad(w[:, :1], (16, -1), value=3.0) @ w; F.conv2d(w.new_ones(2, 4, 9, 9), w[:9].reshape(4, 4, 3, 3))
    """)
    compiled = compiled_from({"w": f"torch.randn(16, 16).to(torch.{dtype})"}, cases, exact=True)
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("target", ["triton", "cuda"])
def test_steps_that_differ_only_in_their_results_shape_stay_apart(target):
    compiled = compiled_from(normal(x=(20, 16), y=(16, 20)), ["x.exp()", "y.exp()"])
    assert compiled.faults(compiled.compile(target=target)) == []
