"""SwiGLU from FP8 operands, and the quantiser that makes them."""

import torch
from torch import Tensor

from kernelwright import _core
from kernelwright.cuda_launch import CudaTiles, cuda_aligned
from kernelwright.ops import definitions, running
from kernelwright.ops.running import require

_FP8 = torch.float8_e4m3fn


def _quantized(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=_FP8), x.new_empty((*x.shape[:-1], 1) if per_row else (), dtype=torch.float32)


@torch.library.custom_op("kernelwright::quantize_fp8", mutates_args=())
def _quantize(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    out, scale = _quantized(x, per_row)
    if x.numel() == 0:
        return out, scale.fill_(1)
    if not (cores := running.hopper_cores(x.device)):
        return running.in_triton(definitions.quantize_fp8, x, per_row)
    [x] = cuda_aligned(x.contiguous())
    sizes = (x.numel() // x.shape[-1], x.shape[-1])
    kernel, _ = running.planned(_core.quantize_launches, running.ELEMENTS[x.dtype], *sizes, cores)
    with running.on_device_of(x):
        if per_row:
            kernel(x, None, out, scale, *sizes)
        else:
            row_scales = scale.new_empty(sizes[0])
            kernel(x, None, None, row_scales, *sizes)
            kernel(x, torch.amax(row_scales, 0, out=scale), out, None, *sizes)
    return out, scale


_quantize.register_fake(_quantized)


def quantize_fp8(x: Tensor, *, per_row: bool = True) -> tuple[Tensor, Tensor]:
    """`x` in e4m3, and the float32 scale to multiply that by: [..., 1] for each row, or one number."""
    require(x.dtype in running.ELEMENTS, f"quantize_fp8: x must be float16, bfloat16 or float32, not {x.dtype}")
    require(x.dim() > 0, "quantize_fp8: x needs at least one axis")
    return _quantize(x, per_row)


def _tiles(matrix: Tensor, rows: int) -> CudaTiles:
    if matrix.stride(1) != 1 or matrix.stride(0) % 16 or matrix.stride(0) == 0:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    [matrix] = cuda_aligned(matrix)
    return CudaTiles(matrix, rows, (matrix.shape[1], matrix.shape[0], 1, 1), (matrix.stride(0), 16, 16))


def _gated(
    x: Tensor, gate: Tensor, up: Tensor, x_scale: Tensor, gate_scale: Tensor, up_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((x.shape[0], gate.shape[0]), dtype=dtype)


@torch.library.custom_op("kernelwright::swiglu_fp8", mutates_args=())
def _swiglu(
    x: Tensor, gate: Tensor, up: Tensor, x_scale: Tensor, gate_scale: Tensor, up_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    scales = [scale.contiguous() for scale in (x_scale, gate_scale, up_scale)]
    out = _gated(x, gate, up, x_scale, gate_scale, up_scale, dtype)
    if out.numel() == 0:
        return out
    if not (cores := running.hopper_cores(x.device)):
        return running.in_triton(definitions.swiglu_fp8, x, gate, up, *scales, dtype)
    sizes = (*out.shape, x.shape[1])
    kernel, rows = running.planned(_core.swiglu_launches, running.ELEMENTS[dtype], *sizes, cores)
    steps = [int(scale.numel() > 1) for scale in scales]
    with running.on_device_of(x):
        kernel(_tiles(x, 128), _tiles(gate, rows), _tiles(up, rows), *scales, out, *steps, *sizes)
    return out


_swiglu.register_fake(_gated)


def swiglu_fp8(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    x_scale: Tensor,
    gate_scale: Tensor,
    up_scale: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """silu(x gateᵀ) ⊙ (x upᵀ), with each operand times its scale.

    `x` is [..., size] and the weights are [hidden, size], as `nn.Linear` keeps them: all e4m3, with a size that is a
    multiple of 16. A scale is float32, with one number or one for each row of its operand, as `quantize_fp8` gives it.
    """
    require(
        x.dtype == gate.dtype == up.dtype == _FP8,
        "swiglu_fp8: x and the weights must be float8_e4m3fn; see quantize_fp8",
    )
    require(
        x.dim() > 0 and gate.dim() == 2 and gate.shape == up.shape and x.shape[-1] == gate.shape[1],
        "swiglu_fp8: x must be [..., size], and both weights [hidden, size]",
    )
    require(x.shape[-1] > 0 and x.shape[-1] % 16 == 0, "swiglu_fp8: x's last size must be a positive multiple of 16")
    require(
        out_dtype in (torch.float16, torch.bfloat16),
        f"swiglu_fp8: out_dtype must be float16 or bfloat16, not {out_dtype}",
    )
    tokens = x.reshape(-1, x.shape[-1])
    for name, operand, scale in (("x", tokens, x_scale), ("gate", gate, gate_scale), ("up", up, up_scale)):
        require(
            scale.dtype == torch.float32 and (scale.numel() == 1 or scale.numel() == operand.shape[0]),
            f"swiglu_fp8: {name}_scale must be float32, with one number or one for each row of {name}",
        )
    running.require_one_device("swiglu_fp8", x, gate, up, x_scale, gate_scale, up_scale)
    out: Tensor = _swiglu(tokens, gate, up, x_scale, gate_scale, up_scale, out_dtype)
    return out.view(*x.shape[:-1], gate.shape[0])
