#include "data/faults/fault_subject.h"

namespace kw {

namespace {

constexpr std::string_view kTask = R"py("""A residual connection and a layer norm."""

import torch

tokens, width = 5, $LENGTH


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x, residual):
        return self.norm(x + residual)


def get_inputs():
    return [torch.randn(tokens, width), torch.randn(tokens, width) + 1]


def get_init_inputs():
    return [width]
)py";

constexpr std::string_view kKernel = R"py(import torch
import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-5)


@triton.jit
def summed(x, residual, columns, width):
    inside = columns < width
    return tl.load(x + columns, mask=inside, other=0.0) + tl.load(residual + columns, mask=inside, other=0.0)


@triton.jit
def layer_norm_kernel(x, residual, weight, bias, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        sums += summed(x + row, residual + row, start + lanes, width)
    mean = tl.sum(sums) / width

    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        centred = summed(x + row, residual + row, start + lanes, width) - mean
        squares += tl.where(start + lanes < width, centred * centred, 0.0)
    scale = 1 / tl.sqrt_rn(tl.sum(squares) / width + EPSILON)

    for start in range(0, width, BLOCK):
        columns = start + lanes
        normal = (summed(x + row, residual + row, columns, width) - mean) * scale
        gain = tl.load(weight + columns, mask=columns < width)
        shift = tl.load(bias + columns, mask=columns < width)
        tl.store(out + row + columns, normal * gain + shift, mask=columns < width)


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x, residual):
        x, residual = x.contiguous(), residual.contiguous()
        tokens, width = x.shape
        out = torch.empty_like(x)
        block, warps = $BLOCK, $WARPS
        layer_norm_kernel[(tokens,)](
            x, residual, self.norm.weight, self.norm.bias, out, width, BLOCK=block, num_warps=warps
        )
        return out
)py";

}  // namespace

FaultSubject layer_norm_subject() {
  return {"residual_layer_norm",
          kTask,
          kKernel,
          {{"tail_mask", {{"gain + shift, mask=columns < width)", "gain + shift)"}}},
           {"padding_counted", {{"tl.where(start + lanes < width, centred * centred, 0.0)", "centred * centred"}}},
           {"short_loop", {{"width, BLOCK):\n        columns", "width - BLOCK + 1, BLOCK):\n        columns"}}},
           {"stride", {{"tl.program_id(0) * width", "tl.program_id(0) * BLOCK"}}},
           {"sample_variance", {{"tl.sum(squares) / width", "tl.sum(squares) / (width - 1)"}}},
           {"missing_bias", {{"normal * gain + shift", "normal * gain"}}},
           {"low_precision", {{"tl.sum(sums) / width", "tl.sum(sums.to(tl.float16)).to(tl.float32) / width"}}},
           {"huge_block", {{"$BLOCK, $WARPS", "2**21, $WARPS"}}},
           {"spill", {{"$BLOCK, $WARPS", "4096, 1"}}},
           {"odd_block", {{"$BLOCK, $WARPS", "width, $WARPS"}}},
           {"odd_warps", {{"$BLOCK, $WARPS", "$BLOCK, 12"}}},
           {"runtime_block", {{"BLOCK: tl.constexpr", "BLOCK"}}},
           {"python_global", {{"tl.constexpr(1e-5)", "1e-5"}}},
           {"mixed_types", {{"sums = tl.zeros((BLOCK,), tl.float32)", "sums = 0.0"}}},
           {"missing_function", {{"centred * centred", "tl.square(centred)"}}}}};
}

}  // namespace kw
