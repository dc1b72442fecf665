"""Attention, FP8 SwiGLU, RoPE and residual norms as PyTorch operators. Attention has gradients.

On a Hopper GPU each runs a CUDA C++ template, on the current stream. Elsewhere it runs the Triton that the compiler
makes of its definition in `definitions`. All work under `torch.compile` and in CUDA graphs.
"""

from kernelwright.ops.attending import attention
from kernelwright.ops.fp8 import quantize_fp8, swiglu_fp8
from kernelwright.ops.norms import add_layer_norm, add_rms_norm
from kernelwright.ops.rotary import rope

__all__ = ["add_layer_norm", "add_rms_norm", "attention", "quantize_fp8", "rope", "swiglu_fp8"]
