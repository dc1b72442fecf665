#include "data/faults/fault_subject.h"

namespace kw {

namespace {

constexpr std::string_view kTask = R"py("""SwiGLU with inputs and weights in FP8, and its result in bfloat16."""

import torch
import torch.nn.functional as F

tokens, width, hidden = $LENGTH, 72, 40


def quantised(tensor):
    return tensor.to(torch.float8_e4m3fn).float()


class Model(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.randn(hidden, width))
        self.up = torch.nn.Parameter(torch.randn(hidden, width))

    def forward(self, x):
        scale = x.shape[1] ** -0.5
        gate = quantised(x) @ quantised(self.gate).T * scale
        up = quantised(x) @ quantised(self.up).T * scale
        return (F.silu(gate) * up).to(torch.bfloat16)


def get_inputs():
    return [torch.randn(tokens, width)]


def get_init_inputs():
    return [width, hidden]
)py";

constexpr std::string_view kKernel = R"py(import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def swiglu_kernel(inputs, gates, ups, out, tokens, width, hidden, scale,
                  BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(width, BLOCK_K)):
        x = inputs.load([row, step * BLOCK_K])
        gate += tl.dot(x, tl.trans(gates.load([column, step * BLOCK_K])))
        up += tl.dot(x, tl.trans(ups.load([column, step * BLOCK_K])))
    gate, up = gate * scale, up * scale
    result = gate * tl.sigmoid(gate) * up

    rows = row + tl.arange(0, BLOCK_M)[:, None]
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    tl.store(out + rows * hidden + columns, result.to(tl.bfloat16), mask=(rows < tokens) & (columns < hidden))


def describe(tensor, block_shape):
    padded = F.pad(tensor, (0, -tensor.shape[1] % 16))
    return TensorDescriptor.from_tensor(padded.contiguous().to(torch.float8_e4m3fn), block_shape)


class ModelNew(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.randn(hidden, width))
        self.up = torch.nn.Parameter(torch.randn(hidden, width))

    def forward(self, x):
        (tokens, width), hidden = x.shape, len(self.gate)
        out = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=x.device)
        block, warps = $BLOCK, $WARPS
        block_n, block_k = 32, 32
        gates, ups = (describe(weight.detach(), [block_n, block_k]) for weight in (self.gate, self.up))
        swiglu_kernel[triton.cdiv(tokens, block), triton.cdiv(hidden, block_n)](
            describe(x, [block, block_k]), gates, ups, out, tokens, width, hidden, width**-0.5,
            BLOCK_M=block, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=3,
        )
        return out
)py";

}  // namespace

FaultSubject swiglu_subject() {
  return {"fp8_swiglu",
          kTask,
          kKernel,
          {{"tail_mask", {{"(rows < tokens) & (columns < hidden)", "rows < tokens"}}},
           {"short_grid", {{"triton.cdiv(hidden, block_n)", "hidden // block_n"}}},
           {"short_loop", {{"tl.cdiv(width, BLOCK_K)", "width // BLOCK_K"}}},
           {"stride", {{"out + rows * hidden + columns", "out + rows + columns * tokens"}}},
           {"missing_scale", {{"gate * scale, up * scale", "gate * scale, up"}}},
           {"fp8_format", {{"torch.float8_e4m3fn", "torch.float8_e5m2"}}},
           {"oversized_tile",
            {{"block_n, block_k = 32, 32", "block_n, block_k = 32, 256"}, {"num_stages=3", "num_stages=12"}}},
           {"spill", {{"$BLOCK, $WARPS", "128, 1"}}},
           {"misaligned_descriptor", {{"F.pad(tensor, (0, -tensor.shape[1] % 16))", "tensor"}}},
           {"small_dot", {{"block_n, block_k = 32, 32", "block_n, block_k = 32, 16"}}},
           {"odd_warps", {{"$BLOCK, $WARPS", "$BLOCK, 3"}}},
           {"runtime_block", {{"BLOCK_N: tl.constexpr", "BLOCK_N"}}},
           {"mixed_types",
            {{"up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)", "up = tl.zeros((BLOCK_M, BLOCK_N), tl.float16)"}}},
           {"missing_function", {{"gate * tl.sigmoid(gate)", "tl.silu(gate)"}}}}};
}

}  // namespace kw
