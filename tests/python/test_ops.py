"""`kernelwright.ops`: on the GPU if it is a Hopper, and otherwise on the model of one."""

import contextlib
import math

import hopper_model
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernelwright import _core, cuda_attention, cuda_launch, ops
from kernelwright.ops import attending, definitions, running

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn
gpu = pytest.mark.gpu


def case(*values):
    return pytest.param(*values, marks=gpu)


@pytest.fixture
def hopper(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        hopper_model.install(cuda_launch, monkeypatch.setattr)
        monkeypatch.setattr(running, "hopper_cores", lambda device: 2)
        monkeypatch.setattr(running, "on_device_of", lambda tensor: contextlib.nullcontext())


@pytest.fixture
def other_gpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(running, "hopper_cores", lambda device: 0)


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_rounded(got, truth, times=1.2):
    """As close to the truth as its rounding to that dtype, within a factor, in the mean and at the worst."""
    errors, least = (got.double() - truth).abs(), (truth.to(got.dtype).double() - truth).abs()
    floor = 3e-7 * truth.abs().max()
    assert got.shape == truth.shape
    assert errors.mean() <= times * least.mean() + floor
    assert errors.max() <= 2 * times * least.max() + 4 * floor


def check_attention(dtype, size, causal, batches, heads, key_heads, queries, keys, mask=None, dropout=0.0):
    q, gradient = draw(2, batches, queries, heads, size, dtype=dtype).transpose(2, 3)
    leaves = [it.requires_grad_() for it in (q, *draw(2, batches, key_heads, keys, size, dtype=dtype))]
    torch.manual_seed(1)
    out, lse = ops.attention(*leaves, causal=causal, mask=mask, dropout=dropout, return_lse=True)
    torch.manual_seed(1)
    state = torch.randint(2**62, (2,), device=DEVICE) if dropout else None
    wide = [it.detach().double().requires_grad_() for it in leaves]
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    true_out = definitions.attention(*wide, causal, size**-0.5, mask, dropout, state)
    true_lse = definitions.log_sum_exp(*wide[:2], causal, size**-0.5, mask)
    assert_rounded(out, true_out, 2)
    torch.testing.assert_close(lse, true_lse.float())
    count = 2 if true_lse.isfinite().all() else 1
    given = [gradient, torch.randn_like(lse)][:count]
    found = torch.autograd.grad([out, lse][:count], leaves, given)
    truths = torch.autograd.grad([true_out, true_lse][:count], wide, [it.double() for it in given])
    for got, truth in zip(found, truths, strict=True):
        assert_rounded(got, truth, 3 if size <= 128 else 5)  # PyTorch's own, for wider heads


@pytest.mark.parametrize(
    "problem",
    [
        (torch.bfloat16, 64, True, 1, 2, 1, 200, 140),
        (torch.float16, 80, False, 1, 1, 1, 5, 131),
        case((torch.bfloat16, 256, True, 1, 2, 2, 130, 141)),
        *(
            case((torch.bfloat16, size, causal, 3, 12, 4, 1001, 1234, None, dropout))
            for size, dropout in ((64, 0), (128, 0), (256, 0), (40, 0.1), (128, 0.5))
            for causal in (False, True)
        ),
        case((torch.bfloat16, 64, True, 20, 12, 4, 700, 300)),
        case((torch.float16, 128, True, 1, 1, 1, 1, 1)),
    ],
)
def test_attention(hopper, problem):
    check_attention(*problem)


@pytest.mark.parametrize("large", ["keys", "queries"])
def test_attentions_gradients_are_finite_wherever_they_fit(hopper, large):
    """The kernels are those of the first test."""
    q, k, v, gradient = draw(4, 1, 1, 70, 64)
    factor = 2.0**64 if large == "keys" else 2.0**-64
    leaves = [it.requires_grad_() for it in (q / factor, k * factor, v.clone())]
    wide = [it.detach().double().requires_grad_() for it in leaves]
    truths = torch.autograd.grad(definitions.attention(*wide, True, 0.125), wide[:2], gradient.double())
    boost = 2.0 ** (126 - math.ceil(math.log2(max(it.abs().max() for it in truths))))
    found = torch.autograd.grad(ops.attention(*leaves, causal=True), leaves[:2], gradient * boost)
    for got, truth in zip(found, truths, strict=True):
        assert_rounded(got, truth * boost, 3)


def test_attention_copies_only_what_it_cannot_read_in_place():
    x = draw(4096)
    for strides, is_copied in (((1, 0, 64, 1), False), ((0, 0, 0, 1), True), ((0, 0, 68, 1), True)):
        tensor = x.as_strided((1, 1, 5, 64), strides)
        assert (cuda_attention.attention_rows(tensor) is not tensor) == is_copied


def documents(length):
    """Three of them, and then padding that sees no key."""
    at = torch.arange(length, device=DEVICE)
    number = (at > length // 10).int() + (at >= 128).int()
    return (number[:, None] == number) & (at < length - 3)[:, None]


def test_attention_with_a_bias_in_some_blocks(hopper):
    bias = torch.zeros(140, 300, dtype=torch.bfloat16, device=DEVICE)
    bias[:60, 130:], bias[130:, 100:] = draw(60, 170), -torch.inf
    check_attention(torch.bfloat16, 64, False, 1, 1, 1, 140, 300, bias)


def test_attention_with_the_finite_mask_that_pytorch_makes_for_cudnn(hopper):
    """Queries that see no key then weigh them all. The kernels are those of the test above."""
    seen = documents(200)
    q, k, v = (it.requires_grad_() for it in draw(3, 1, 1, 200, 64))
    bias = torch.where(seen, 0, -65504.0).bfloat16()
    out, expected = (
        ops.attention(q, k, v, mask=bias),
        definitions.attention(q.double(), k.double(), v.double(), False, 0.125, bias.double()),
    )
    found = [(it, *torch.autograd.grad(it.double().square().sum(), (q, k, v))) for it in (out, expected.bfloat16())]
    torch.testing.assert_close(*found, atol=0.03, rtol=0.03)
    blocks = cuda_attention.attention_mask(
        attending._pass(False, q.dtype, 64, False, q.dtype, False, 2).kernels[0], bias, q, 200
    )[4]
    assert (blocks[0, 0] % 2).tolist() == [[1, 0], [1, 0], [0, 1], [1, 1]]


def test_attention_with_a_mask_and_dropout(hopper):
    check_attention(torch.bfloat16, 64, True, 1, 1, 1, 200, 200, documents(200), 0.25)


@gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_masks_that_broadcast(hopper, size, causal):
    padding = torch.arange(900, device=DEVICE) < torch.tensor([900, 300, 70], device=DEVICE).view(3, 1, 1, 1)
    bias = draw(4, 900, 900).masked_fill(~documents(900), torch.finfo(torch.bfloat16).min)
    for mask in (padding, padding.flip(-1), documents(900), bias, bias.mT):
        check_attention(torch.bfloat16, size, causal, 3, 4, 2, 900, 900, mask, 0.2 * (size == 128))


@pytest.mark.parametrize("spoilt", [1, 2])
def test_attention_spreads_a_hidden_nan(hopper, spoilt):
    """As every back end of PyTorch's does. The kernels are those of the test with dropout."""
    tensors, mask = draw(3, 1, 1, 140, 64), torch.arange(140, device=DEVICE)[None] < 20
    tensors[spoilt, 0, 0, 135, 3] = torch.nan
    out = ops.attention(*tensors, causal=True, mask=mask, dropout=0.25)[0, 0, 136:]
    assert out.isnan().all() if spoilt == 1 else out.isnan().all(0).nonzero().tolist() == [[3]]


def test_attentions_gradients_repeat_where_algorithms_must_be_deterministic(hopper):
    shape = (4, 8, 2048, 64) if DEVICE == "cuda" else (1, 1, 130, 64)
    *leaves, gradient = (draw(*shape).requires_grad_() for _ in range(4))
    out = ops.attention(*leaves, causal=True)
    usual = torch.autograd.grad(out, leaves, gradient, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(out, leaves, gradient, retain_graph=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, usual)


@gpu
def test_attention_trains_compiled_and_checkpointed_with_the_same_dropout(hopper):
    def attend(x):
        return ops.attention(*x, causal=True, dropout=0.3)

    def gradient(function):
        torch.manual_seed(2)
        return torch.autograd.grad(function(x).float().square().sum(), x)[0]

    x = draw(3, 2, 4, 100, 64).requires_grad_()
    expected = gradient(attend)
    assert torch.equal(gradient(lambda x: checkpoint(attend, x, use_reentrant=False)), expected)
    assert torch.equal(gradient(torch.compile(attend, backend="aot_eager", fullgraph=True)), expected)
    assert not torch.equal(attend(x), attend(x))


@gpu
def test_dropout_takes_out_what_flash_attention_does(hopper):
    q, k, v = draw(3, 2, 3, 200, 64)
    theirs = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.3)
    truth = definitions.attention(
        q.double(), k.double(), v.double(), False, 0.125, None, 0.3, theirs[6].view(torch.int64)
    )
    assert_rounded(theirs[0], truth, 2)


def check_swiglu(tokens, hidden, size, per_row):
    quantized = [ops.quantize_fp8(draw(rows, size) * 0.3, per_row=per_row) for rows in (tokens, hidden, hidden)]
    x, gate, up = (values.double() * scale for values, scale in quantized)
    out = ops.swiglu_fp8(*(values for values, _ in quantized), *(scale for _, scale in quantized))
    assert_rounded(out, torch.nn.functional.silu(x @ gate.T) * (x @ up.T), 1.5)


@pytest.mark.parametrize(
    "problem",
    [(130, 40, 272, True), case((1, 37, 16, False)), case((1000, 1336, 1040, True)), case((700, 2049, 4096, False))],
)
def test_swiglu(hopper, problem):
    check_swiglu(*problem)


@pytest.mark.parametrize("per_row", [True, False])
def test_quantize(hopper, per_row):
    x = draw(40, 272) * torch.logspace(-3, 3, 40, device=DEVICE).bfloat16()[:, None]
    x[3] = 0
    (values, scale), (expected, expected_scale) = (
        ops.quantize_fp8(x, per_row=per_row),
        definitions.quantize_fp8(x, per_row),
    )
    torch.testing.assert_close(scale, expected_scale, rtol=1e-6, atol=0)
    assert (values.float() != expected.float()).float().mean() < 0.01
    assert values.float().abs().max() == 448


def check_rope(dtype, size, pairs, interleaved, has_ids):
    q, k, _ = draw(2, 9, 5 + 2 + 2, size, dtype=dtype).transpose(1, 2).split([5, 2, 2], 1)
    cos, sin = draw(2, 20, 2 * pairs, dtype=torch.float32)[..., :pairs]
    ids = torch.randint(20, (2, 9), device=DEVICE) if has_ids else None
    for x, got in zip((q, k), ops.rope(q, k, cos, sin, ids, interleaved=interleaved), strict=True):
        assert_rounded(got, definitions.rope(x.double(), cos.double(), sin.double(), ids, interleaved))


@pytest.mark.parametrize(
    "problem",
    [
        (torch.bfloat16, 64, 32, False, False),
        (torch.float16, 80, 24, True, True),
        (torch.float32, 9, 3, True, False),
        case((torch.bfloat16, 10, 3, False, True)),
    ],
)
def test_rope(hopper, problem):
    check_rope(*problem)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process's other tests")
@pytest.mark.parametrize("position", [-1, 4])
def test_rope_stops_at_a_position_outside_its_tables(hopper, position):
    q, table = draw(1, 1, 3, 64), draw(4, 32, dtype=torch.float32)
    with pytest.raises(AssertionError, match="index out of range"):
        ops.rope(q, q, table, table, torch.tensor([0, 3, position], device=DEVICE))


def check_norm(dtype, rows, size, centres):
    x, residual, weight, bias = (
        draw(rows, size, dtype=dtype),
        draw(rows, size, dtype=dtype) + 30,
        *draw(2, size, dtype=dtype),
    )
    if centres:
        out, total = ops.add_layer_norm(x, residual, weight, bias, alpha=0.5, eps=1e-3)
    else:
        (out, total), bias = ops.add_rms_norm(x, residual, weight, alpha=0.5, eps=1e-3), None
    assert_rounded(total, residual.double() + 0.5 * x.double())
    truth, _ = definitions.add_norm(total.double(), total.double(), weight, bias, 0, 1e-3, centres)
    assert_rounded(out, truth, 20 if dtype == torch.float32 else 1.2)


@pytest.mark.parametrize(
    "problem",
    [
        (torch.bfloat16, 37, 24, True),
        (torch.float16, 3, 3000, False),
        (torch.float32, 3, 20001, True),
        *(case((torch.bfloat16, 701, size, True)) for size in (1, 1000, 4097, 16384, 65528, 200000)),
    ],
)
def test_norms(hopper, problem):
    check_norm(*problem)


def test_other_gpus_run_the_compilers_triton(other_gpu):
    check_attention(torch.bfloat16, 64, True, 1, 2, 1, 70, 50)
    check_attention(torch.bfloat16, 16, True, 1, 2, 1, 40, 40, documents(40), 0.25)
    check_swiglu(20, 48, 64, True)
    check_rope(torch.bfloat16, 16, 4, True, True)
    check_norm(torch.bfloat16, 5, 24, True)


def block(x, residual, cos, gate):
    normed, _ = ops.add_rms_norm(x, residual)
    heads = normed.unflatten(-1, (2, 64)).transpose(1, 2)
    mixed = ops.attention(*ops.rope(heads, heads, cos, cos), heads, causal=True).transpose(1, 2).flatten(2)
    (values, scale), (weights, weight_scale) = ops.quantize_fp8(mixed), ops.quantize_fp8(gate, per_row=False)
    return ops.swiglu_fp8(values, weights, weights, scale, weight_scale, weight_scale)


def block_inputs(length=40):
    return draw(2, length, 128), draw(2, length, 128), draw(64, 32), draw(48, 128)


def test_torch_compile_traces_every_operator_whole():
    exported = torch._dynamo.export(block, aten_graph=True, tracing_mode="symbolic", assume_static_by_default=False)
    with torch._subclasses.FakeTensorMode():
        inputs = block_inputs()
    targets = {str(node.target) for node in exported(*inputs).graph_module.graph.nodes}
    assert {
        f"kernelwright.{name}.default" for name in ("add_norm", "rope", "attention", "quantize_fp8", "swiglu_fp8")
    } <= targets


@gpu
def test_operators_work_compiled_and_in_cuda_graphs_on_a_side_stream(hopper):
    inputs = block_inputs()
    assert torch.equal(torch.compile(block, fullgraph=True)(*inputs), block(*inputs))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert torch.equal(out, block(*inputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attention(*draw(3, 1, 1, 4, 84)), "multiple of 8"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64), mask=draw(4, 5)), "broadcast to"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64), mask=draw(4, 4).float()), "must be bool or"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64), mask=draw(4, 4).requires_grad_()), "no gradient"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64), dropout=1), "below 1"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64, dtype=torch.float32)), "float16 or bfloat16"),
        (lambda: ops.attention(draw(1, 3, 4, 64), *draw(2, 1, 2, 4, 64)), "must divide"),
        (lambda: ops.attention(*draw(3, 1, 1, 4, 64), scale=-1), "positive"),
        (lambda: ops.swiglu_fp8(*draw(3, 4, 16), *draw(3, 1, dtype=torch.float32)), "float8_e4m3fn"),
        (lambda: ops.swiglu_fp8(*draw(3, 4, 24, dtype=FP8), *draw(3, 1, dtype=torch.float32)), "multiple of 16"),
        (lambda: ops.swiglu_fp8(*draw(3, 4, 16, dtype=FP8), *draw(3, 2, dtype=torch.float32)), "x_scale"),
        (lambda: ops.rope(*draw(2, 1, 1, 4, 8), *draw(2, 4, 8)), "half as many pairs"),
        (lambda: ops.rope(*draw(2, 1, 1, 4, 8), *draw(2, 3, 4)), "fewer positions"),
        (lambda: ops.add_layer_norm(draw(2, 4), draw(1, 4)), "same shape"),
        (lambda: ops.add_rms_norm(draw(2, 4), draw(2, 4), draw(3)), "last size"),
    ],
)
def test_unsupported_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def compile_report(launch):
    headers = _core.cuda_headers(launch.source)
    return cuda_launch.CudaKernel(launch.name, launch.threads, launch.shared_bytes, headers, launch.source).compile()[1]


@pytest.mark.parametrize(
    "launches",
    [
        *(
            ("attention", False, element, size, size != 64, "", False)
            for element, size in (("Half", 64), ("BFloat16", 128), ("Half", 256))
        ),
        ("attention", True, "Half", 64, False, "", False),
        ("attention", True, "BFloat16", 128, True, "", False),
        ("attention", True, "BFloat16", 64, False, "BFloat16", True),
        ("swiglu", "BFloat16", 8192, 14336, 4096, 132),
        ("add_norm", "BFloat16", "BFloat16", True, 2048, 65536, 132),
        ("quantize", "BFloat16", 512, 4096, 132),
        ("rope", "BFloat16", "float", False, 8, 32, 8, 4096, 128, 64, 64),
    ],
)
def test_templates_compile_for_hopper_without_spills(launches):
    name, *problem = launches
    launches = getattr(_core, f"{name}_launches")(*problem)
    report = compile_report(max(launches, key=lambda it: it.threads) if name == "attention" else launches[0])
    assert "0 bytes stack frame, 0 bytes spill stores" in report
    assert "Performance Loss" not in report and "ignored" not in report
