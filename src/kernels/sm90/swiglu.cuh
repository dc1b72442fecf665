// A Problem for matmul.cuh: silu(x W1) * (x W2) from FP8 operands. Each scale is one number, or has one for each token
// or column; its step is then 0 or 1.
#pragma once

#include "activations.cuh"
#include "matmul.cuh"

template <class Out, bool kIsAligned>
struct SwiGlu {
  static constexpr Output kOutput = kIsAligned ? Output::kReturned : Output::kStored;  // eight divides the columns
  static constexpr int kLanes = kIsAligned ? 2 : 1;
  const float *x_scale, *gate_scale, *up_scale;
  Out* out;
  int x_step, gate_step, up_step, columns;

  DEVICE Out* row_at(int, int row) const { return out + i64(row) * columns; }

  DEVICE auto finish(int, int row, int column, Pack<float, kLanes> gates, Pack<float, kLanes> ups) const {
    const float scale = __ldg(x_scale + row * x_step);
    Pack<float, kLanes> result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float gate = gates[i] * scale * __ldg(gate_scale + (column + i) * gate_step);
      result[i] = gate * fast_sigmoid(gate) * (ups[i] * scale * __ldg(up_scale + (column + i) * up_step));
    }
    if constexpr (kIsAligned) {
      return narrow_pair(Out{}, result[0], result[1]);
    } else {
      store_rounded(row_at(0, row) + column, result);
    }
  }
};
