"""LayerNorm and RMSNorm of a residual sum."""

import torch
from torch import Tensor

from kernelwright import _core
from kernelwright.cuda_launch import cuda_aligned
from kernelwright.ops import definitions, running
from kernelwright.ops.running import require


def _results(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: float, eps: float, centres: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@torch.library.custom_op("kernelwright::add_norm", mutates_args=())
def _add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, alpha: float, eps: float, centres: bool
) -> tuple[Tensor, Tensor]:
    out, total = _results(x, residual, weight, bias, alpha, eps, centres)
    if x.numel() == 0:
        return out, total
    if not (cores := running.hopper_cores(x.device)):
        return running.in_triton(definitions.add_norm, x, residual, weight, bias, alpha, eps, centres)
    sizes = (x.numel() // x.shape[-1], x.shape[-1])
    affine = next(tensor for tensor in (weight, bias, x) if tensor is not None)
    elements = running.ELEMENTS[x.dtype], running.ELEMENTS[affine.dtype]
    kernel, _ = running.planned(_core.add_norm_launches, *elements, centres, *sizes, cores)
    given = [None if it is None else cuda_aligned(it.contiguous())[0] for it in (x, residual, weight, bias)]
    with running.on_device_of(x):
        kernel(*given, out, total, *sizes, alpha, eps)
    return out, total


_add_norm.register_fake(_results)


def _check(name: str, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    require(x.dtype in running.ELEMENTS, f"{name}: x must be float16, bfloat16 or float32, not {x.dtype}")
    require(
        x.dim() > 0 and x.shape == residual.shape and x.dtype == residual.dtype,
        f"{name}: x and the residual must have the same shape and dtype, and at least one axis",
    )
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    for tensor in affine:
        require(tensor.shape == x.shape[-1:], f"{name}: the weight and bias must have x's last size and no other")
        require(
            tensor.dtype == affine[0].dtype and tensor.dtype in (x.dtype, torch.float32),
            f"{name}: the weight and bias must both have x's dtype, or both be float32",
        )
    running.require_one_device(name, x, residual, weight, bias)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """The LayerNorm, over the last axis, of `residual + alpha * x`; and that sum."""
    _check("add_layer_norm", x, residual, weight, bias)
    return _add_norm(x, residual, weight, bias, float(alpha), float(eps), True)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *, alpha: float = 1.0, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The RMSNorm, over the last axis, of `residual + alpha * x`; and that sum."""
    _check("add_rms_norm", x, residual, weight, None)
    return _add_norm(x, residual, weight, None, float(alpha), float(eps), False)
