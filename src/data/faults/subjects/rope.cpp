#include "data/faults/fault_subject.h"

namespace kw {

namespace {

constexpr std::string_view kTask = R"py("""Rotary position embedding."""

import torch

heads, tokens, head_size = 3, $LENGTH, 48


class Model(torch.nn.Module):
    def forward(self, x, angles):
        first, second = x.chunk(2, dim=2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def get_inputs():
    return [torch.randn(heads, tokens, head_size), torch.randn(tokens, head_size // 2)]


def get_init_inputs():
    return []
)py";

constexpr std::string_view kKernel = R"py(import torch
import triton
import triton.language as tl

HALVES = tl.constexpr(2)


@triton.jit
def rope_kernel(x, cosines, sines, out, tokens, half, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    rows = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    channels = tl.arange(0, BLOCK_D)[None, :]
    inside = (rows < tokens) & (channels < half)
    table = rows * half + channels
    cos = tl.load(cosines + table, mask=inside)
    sin = tl.load(sines + table, mask=inside)
    offsets = (tl.program_id(1) * tokens + rows) * HALVES * half + channels
    first = tl.load(x + offsets, mask=inside)
    second = tl.load(x + offsets + half, mask=inside)
    tl.store(out + offsets, first * cos - second * sin, mask=inside)
    tl.store(out + offsets + half, second * cos + first * sin, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x, angles):
        x, angles = x.contiguous(), angles.contiguous()
        heads, tokens, size = x.shape
        out = torch.empty_like(x)
        block, warps = $BLOCK, $WARPS
        rope_kernel[triton.cdiv(tokens, block), heads](
            x, angles.cos(), angles.sin(), out, tokens, size // 2,
            BLOCK_T=block, BLOCK_D=triton.next_power_of_2(size // 2), num_warps=warps,
        )
        return out
)py";

constexpr std::string_view kStagedTask = R"py("""Rotary position embedding of an input that has its channels first."""

import torch

heads, head_size, tokens = 16, 64, 512 + $LENGTH


class Model(torch.nn.Module):
    def forward(self, x, angles):
        first, second = x.transpose(1, 2).chunk(2, dim=2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def get_inputs():
    return [torch.randn(heads, head_size, tokens), torch.randn(tokens, head_size // 2)]


def get_init_inputs():
    return []
)py";

// Triton lays out shared memory itself, without conflicts. Its lower level, Gluon, leaves that to the author.
constexpr std::string_view kStagedKernel = R"py(import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def rope_kernel(x, cosines, sines, out, tokens, HALF: gl.constexpr, BLOCK: gl.constexpr):
    along_tokens: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [$WARPS, 1], [1, 0])
    along_channels: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, $WARPS], [0, 1])
    staging: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=32, order=[1, 0])
    reading: gl.constexpr = along_tokens
    head, start = gl.program_id(1), gl.program_id(0) * BLOCK

    channels = gl.arange(0, HALF, gl.SliceLayout(1, reading))[:, None]
    columns = start + gl.arange(0, BLOCK, gl.SliceLayout(0, reading))[None, :]
    source = x + (head * 2 * HALF + channels) * tokens + columns
    first_tile = gl.allocate_shared_memory(gl.float32, [HALF, BLOCK], staging)
    second_tile = gl.allocate_shared_memory(gl.float32, [HALF, BLOCK], staging)
    first_tile.store(gl.load(source, mask=columns < tokens))
    second_tile.store(gl.load(source + HALF * tokens, mask=columns < tokens))
    first, second = first_tile.load(along_channels), second_tile.load(along_channels)

    pairs = gl.arange(0, HALF, gl.SliceLayout(1, along_channels))[:, None]
    rows = start + gl.arange(0, BLOCK, gl.SliceLayout(0, along_channels))[None, :]
    cos = gl.load(cosines + rows * HALF + pairs, mask=rows < tokens)
    sin = gl.load(sines + rows * HALF + pairs, mask=rows < tokens)
    target = out + (head * tokens + rows) * 2 * HALF + pairs
    gl.store(target, first * cos - second * sin, mask=rows < tokens)
    gl.store(target + HALF, second * cos + first * sin, mask=rows < tokens)


class ModelNew(torch.nn.Module):
    def forward(self, x, angles):
        x, angles = x.contiguous(), angles.contiguous()
        heads, size, tokens = x.shape
        out = x.new_empty(heads, tokens, size)
        rope_kernel[triton.cdiv(tokens, $BLOCK), heads](
            x, angles.cos(), angles.sin(), out, tokens, HALF=size // 2, BLOCK=$BLOCK, num_warps=$WARPS
        )
        return out
)py";

}  // namespace

FaultSubject rope_subject() {
  return {"rope",
          kTask,
          kKernel,
          {{"tail_mask", {{"(rows < tokens) & (channels < half)", "channels < half"}}},
           {"short_grid", {{"triton.cdiv(tokens, block)", "tokens // block"}}},
           {"stride", {{"table = rows * half + channels", "table = rows + channels * tokens"}}},
           {"rotation_sign", {{"second * cos + first * sin", "second * cos - first * sin"}}},
           {"low_precision",
            {{"sines + table, mask=inside)\n    offsets", "sines + table, mask=inside).to(tl.float16)\n    offsets"}}},
           {"huge_block", {{"$BLOCK, $WARPS", "65536, $WARPS"}}},
           {"spill", {{"$BLOCK, $WARPS", "128, 1"}}},
           {"odd_block", {{"triton.next_power_of_2(size // 2)", "size // 2"}}},
           {"odd_warps", {{"$BLOCK, $WARPS", "$BLOCK, 6"}}},
           {"runtime_block", {{"BLOCK_D: tl.constexpr", "BLOCK_D"}}},
           {"python_global", {{"tl.constexpr(2)", "2"}}},
           {"scalar_pointer", {{"tl.load(x + offsets + half", "tl.load(x + half"}}},
           {"missing_function", {{"first * cos - second * sin", "first * cos + tl.neg(second) * sin"}}},
           {"python_syntax", {{"tl.load(x + offsets, mask=inside)", "tl.load(x + offsets, mask=inside)[:, :half]"}}}}};
}

FaultSubject staged_rope_subject() {
  return {"rope_channels_first",
          kStagedTask,
          kStagedKernel,
          {{"bank_conflict", {{"max_phase=32", "max_phase=1"}}},
           {"uncoalesced", {{"reading: gl.constexpr = along_tokens", "reading: gl.constexpr = along_channels"}}}},
          /*needs_gpu=*/true};
}

}  // namespace kw
