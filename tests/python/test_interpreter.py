"""The mended interpreter against PyTorch. Each case is one that Triton's own interpreter gets wrong or cannot run."""

import contextlib
import math
import random
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import log1p

from kernelwright.compat.triton import RELEASE, interpreter

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter takes over the whole process")
N = tl.constexpr(64)


@pytest.fixture(autouse=True)
def _interpreted():
    interpreter.install()
    torch.manual_seed(0)


@triton.jit
def apply(x_ptr, y_ptr, out_ptr, F: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out_ptr + i, F(tl.load(x_ptr + i), tl.load(y_ptr + i)))


def mapped(function, x, y=None, dtype=None):
    out = torch.empty(64, dtype=dtype or x.dtype)
    apply[(1,)](x, x if y is None else y, out, function, num_warps=2, maxnreg=64)
    return out


def test_bfloat16_arithmetic():
    @triton.jit
    def f(x, y):
        return tl.where(x < y, x * y + 1.5, -x)

    x, y = torch.randn(2, 64).bfloat16()
    assert torch.equal(mapped(f, x, y), torch.where(x < y, x * y + 1.5, -x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(dtype):
    @triton.jit
    def f(x, y):
        return x

    x = torch.cat([torch.randn(61), torch.tensor([1.00390625, 1.9999, 1.0625])])
    assert torch.equal(mapped(f, x, dtype=dtype).float(), x.to(dtype).float())


INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64, torch.int64]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operators_wrap_at_their_width(dtype):
    @triton.jit
    def operators(x_ptr, y_ptr, out):
        i = tl.arange(0, N)
        x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)
        results = ~x, -x, tl.abs(x), x + y, x - y, x * y, x // y, x % y, x & y, x | y, x ^ y
        results += x << (y & 7), x >> (y & 7), tl.minimum(x, y), x < y, tl.cumsum(x, 0), tl.max(x, 0), tl.sum(x, 0)
        for row in tl.static_range(len(results)):
            tl.store(out + row * N + i, results[row])

    limits = torch.iinfo(dtype)
    draw = random.Random(0)
    x, y = ([limits.min or 1, limits.max, *(draw.randint(limits.min, limits.max) | 1 for _ in range(62))] for _ in "xy")
    y.reverse()
    out = torch.empty(18, 64, dtype=dtype)
    operators[(1,)](torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype), out)
    for at, (a, b, got) in enumerate(zip(x, y, out.T.tolist(), strict=True)):
        quotient = math.trunc(Fraction(a, b))
        exact = [~a, -a, abs(a), a + b, a - b, a * b, quotient, a - quotient * b, a & b, a | b, a ^ b]
        exact += [a << (b & 7), a >> (b & 7), min(a, b), a < b, sum(x[: at + 1]), max(x), sum(x)]
        assert got == [(value - limits.min) % 2**limits.bits + limits.min for value in exact]


def test_high_products_shifts_and_histograms():
    @triton.jit
    def high(x, y):
        return tl.umulhi(x, y)

    @triton.jit
    def shifted(x, y):
        return (x >> y).to(tl.int32) * 0 + y

    @triton.jit
    def counted(x, y):
        return tl.histogram(x.to(tl.int32), N)

    x = torch.arange(-32, 32, dtype=torch.int32) << 26
    assert mapped(high, x).view(torch.uint32).tolist() == [(a % 2**32) ** 2 >> 32 for a in x.tolist()]
    y = torch.full((64,), 200, dtype=torch.uint8)
    assert mapped(shifted, torch.ones(64, dtype=torch.int8), y, torch.int32).tolist() == [200] * 64
    assert mapped(counted, torch.arange(1, 65, dtype=torch.uint8)).tolist() == [0] + [1] * 63


@pytest.mark.parametrize("debug", [True, False])
def test_a_device_assertion_counts_only_in_a_debug_kernel(debug):
    @triton.jit(debug=debug)
    def checked(at, n):
        i = tl.arange(0, 4)
        tl.device_assert(tl.load(at + i) < 7, "index out of range", mask=i < n)
        assert n > 0, "empty"

    at = torch.tensor([0, 6, 3, 7])
    checked[(1,)](at, 3)
    for n, message in ((4, "index out of range"), (0, "empty")):
        with pytest.raises(IndexError, match=message) if debug else contextlib.nullcontext():
            checked[(1,)](at, n)


def test_libdevice():
    @triton.jit
    def f(x, y):
        smooth = libdevice.tanh(x) + libdevice.erf(x) + log1p(y) + libdevice.expm1(x) + libdevice.pow(y, x)
        return smooth + libdevice.rint(x) + libdevice.fmod(x, y) + libdevice.trunc(x) + tl.extra.cuda.libdevice.atan(x)

    x, y = torch.randn(64), torch.rand(64) + 0.5
    smooth = x.tanh() + x.erf() + y.log1p() + x.expm1() + y**x
    torch.testing.assert_close(mapped(f, x, y), smooth + x.round() + x.fmod(y) + x.trunc() + x.atan())


def test_maximum_drops_nan_unless_told():
    @triton.jit
    def drops(x, y):
        return tl.maximum(x, y)

    @triton.jit
    def keeps(x, y):
        return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)

    x, y = torch.full((64,), torch.nan), torch.randn(64)
    assert torch.equal(mapped(drops, x, y), y)
    assert mapped(keeps, x, y).isnan().all()


def test_and_or_not_work_on_each_element():
    @triton.jit
    def f(x, y):
        return (x > 0 and y > 0) or not (x > -1)

    x, y = torch.randn(2, 64)
    assert torch.equal(mapped(f, x, y, torch.bool), ((x > 0) & (y > 0)) | (x <= -1))


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [("tf32", 3e-4, 2e-3), ("tf32x3", 0, 5e-7), ("ieee", 0, 2e-7), ("bf16x3", 1e-6, 2e-5), ("bf16x6", 0, 2e-7)],
)
def test_dot_precision(precision, low, high):
    @triton.jit
    def dot(a, b, out, PRECISION: tl.constexpr):
        i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i), input_precision=PRECISION))

    a, b, out = torch.rand(3, 16, 16)
    dot[(1,)](a, b, out, precision)
    assert low <= (out / (a.double() @ b.double()) - 1).abs().max() < high


def test_loop_with_a_run_time_bound():
    @triton.jit
    def total(x, out, n, scale):
        acc = 0.0
        for i in range(tl.program_id(0), min(n, 100)):
            acc += tl.load(x + i.to(tl.int64)) * scale.to(tl.float32)
        tl.store(out, acc)

    out = torch.empty(1)
    total[(1,)](torch.arange(10.0), out, 7, 2.0)
    assert out.item() == 42


@pytest.mark.skipif(RELEASE >= (3, 9), reason="Triton has dropped block pointers")
def test_block_pointers_and_descriptors():
    @triton.jit
    def double(x, out):
        block = tl.make_block_ptr(x, (3, 8), (8, 1), (0, 0), (4, 4), (1, 0))
        right = tl.load(tl.advance(block, (0, 4)), boundary_check=(0, 1))
        tl.make_tensor_descriptor(out, [3, 4], [4, 1], [4, 4]).store([0, 0], 2 * right)

    x, out = torch.rand(3, 8), torch.empty(3, 4)
    double[(1,)](x, out)
    assert torch.equal(out, 2 * x[:, 4:])


def test_annotated_arguments_have_their_type():
    @triton.jit
    def square(out: tl.pointer_type(tl.int64), n: tl.int64):
        tl.store(out, n * n)

    out = torch.zeros(1, dtype=torch.int64)
    square[(1,)](out.data_ptr(), 1 << 20)
    assert out.item() == 1 << 40


@triton.jit
def welford(mean_a, m2_a, n_a, mean_b, m2_b, n_b):
    delta = mean_b - mean_a
    n = n_a + n_b
    return mean_a + delta * n_b / n, m2_a + m2_b + delta * delta * n_a * n_b / n, n


@triton.jit
def recur(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


def test_custom_reduction():
    @triton.jit
    def f(x, y):
        rows = x.reshape(4, 16)
        _, m2, n = tl.reduce((rows, tl.zeros_like(rows), tl.full((4, 16), 1, tl.float32)), 1, welford, keep_dims=True)
        return (rows * 0 + m2 / n).reshape(64) + tl.argmax(x, 0) + tl.sum(y) + x.max()

    x, y = torch.randn(2, 64)
    expected = x.view(4, 16).var(1, correction=0).repeat_interleave(16) + x.argmax() + y.sum() + x.max()
    torch.testing.assert_close(mapped(f, x, y), expected)


def test_scan_keeps_the_order_of_operands():
    @triton.jit
    def f(x, y):
        return tl.associative_scan((x, y), 0, recur)[1] + tl.cumsum(x, 0, reverse=True)

    x, y = torch.rand(2, 64)
    states = [torch.tensor(0.0)]
    for a, b in zip(x, y, strict=True):
        states.append(states[-1] * a + b)
    torch.testing.assert_close(mapped(f, x, y), torch.stack(states[1:]) + x.flip(0).cumsum(0).flip(0))


def test_sort_and_rand():
    @triton.jit
    def f(x, y):
        return tl.sort(x) + tl.floor(tl.rand(7, tl.arange(0, N)))

    x = torch.randn(64)
    assert torch.equal(mapped(f, x), x.sort().values)


def test_access_outside_the_tensors_is_caught():
    @triton.jit
    def f(x, y):
        return x

    with pytest.raises(interpreter.IllegalAddress, match="load of 4 element"):
        mapped(f, torch.zeros(60))


def test_inline_assembly_is_unsupported():
    @triton.jit
    def f(x, y):
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    with pytest.raises(interpreter.Unsupported):
        mapped(f, torch.zeros(64))


def test_what_the_compiler_refuses_is_refused():
    @triton.jit
    def f(x, y):
        return tl.dot(x.reshape(8, 8), y.reshape(4, 16)).reshape(64)

    with pytest.raises(triton.CompilationError):
        mapped(f, torch.zeros(64))
