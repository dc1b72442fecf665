#include "data/faults/fault_subject.h"

namespace kw {

namespace {

constexpr std::string_view kTask = R"py("""Causal attention in float16."""

import torch

heads, tokens, head_size = 2, $LENGTH, 20


class Model(torch.nn.Module):
    def forward(self, query, key, value):
        scores = query @ key.transpose(1, 2) * query.shape[2] ** -0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(2) @ value


def get_inputs():
    return [torch.randn(heads, tokens, head_size).half() for _ in range(3)]


def get_init_inputs():
    return []
)py";

constexpr std::string_view kKernel = R"py(import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attention_kernel(query, keys, values, out, tokens, size, scale,
                     BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr):
    head = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    channels = tl.arange(0, BLOCK_D)
    offsets = (head * tokens + rows[:, None]) * size + channels[None, :]
    inside = (rows[:, None] < tokens) & (channels[None, :] < size)
    q = tl.load(query + offsets, mask=inside, other=0.0)

    most = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for start in range(0, tl.minimum(tokens, (tl.program_id(0) + 1) * BLOCK_Q), BLOCK_K):
        k = keys.load([head, start, 0]).reshape(BLOCK_K, BLOCK_D)
        v = values.load([head, start, 0]).reshape(BLOCK_K, BLOCK_D)
        columns = start + tl.arange(0, BLOCK_K)
        scores = tl.dot(q, tl.trans(k)) * (scale * LOG2_E)
        scores = tl.where(columns[None, :] <= rows[:, None], scores, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights = tl.exp2(scores - new_most[:, None])
        shrink = tl.exp2(most - new_most)
        total = total * shrink + tl.sum(weights, 1)
        acc = acc * shrink[:, None] + tl.dot(weights.to(tl.float16), v)
        most = new_most
    tl.store(out + offsets, (acc / total[:, None]).to(tl.float16), mask=inside)


def describe(tensor, block_shape):
    padded = F.pad(tensor, (0, -tensor.shape[2] % 8))
    return TensorDescriptor.from_tensor(padded.contiguous(), block_shape)


class ModelNew(torch.nn.Module):
    def forward(self, query, key, value):
        query = query.contiguous()
        heads, tokens, size = query.shape
        out = torch.empty_like(query)
        block, warps = $BLOCK, $WARPS
        block_k, block_d = 32, triton.next_power_of_2(size)
        keys, values = (describe(tensor, [1, block_k, block_d]) for tensor in (key, value))
        attention_kernel[triton.cdiv(tokens, block), heads](
            query, keys, values, out, tokens, size, size**-0.5,
            BLOCK_Q=block, BLOCK_K=block_k, BLOCK_D=block_d, num_warps=warps, num_stages=2,
        )
        return out
)py";

}  // namespace

FaultSubject attention_subject() {
  return {"causal_attention",
          kTask,
          kKernel,
          {{"tail_mask", {{"(rows[:, None] < tokens) & (channels[None, :] < size)", "rows[:, None] < tokens"}}},
           {"short_grid", {{"triton.cdiv(tokens, block)", "tokens // block"}}},
           {"stride", {{"(head * tokens + rows[:, None]) * size", "(head + rows[:, None] * 2) * size"}}},
           {"causal_boundary", {{"columns[None, :] <= rows[:, None]", "columns[None, :] <= rows[:, None] + 1"}}},
           {"missing_rescale", {{"acc * shrink[:, None] +", "acc +"}}},
           {"unstable_softmax", {{"tl.maximum(most, tl.max(scores, 1))", "tl.zeros_like(most)"}}},
           {"too_many_stages", {{"num_stages=2", "num_stages=64"}}},
           {"spill", {{"$BLOCK, $WARPS", "128, 1"}}},
           {"misaligned_descriptor", {{"F.pad(tensor, (0, -tensor.shape[2] % 8))", "tensor"}}},
           {"small_dot", {{"block_k, block_d = 32", "block_k, block_d = 8"}}},
           {"odd_block", {{"$BLOCK, $WARPS", "$LENGTH, $WARPS"}}},
           {"runtime_block", {{"BLOCK_Q: tl.constexpr", "BLOCK_Q"}}},
           {"python_global", {{"tl.constexpr(1.4426950408889634)", "1.4426950408889634"}}},
           {"mixed_types", {{"weights.to(tl.float16)", "weights"}}},
           {"python_syntax",
            {{"        most = new_most\n",
              "        most = new_most\n        if start > tokens:\n"
              "            break\n"}}}}};
}

}  // namespace kw
