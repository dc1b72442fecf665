// One recurrent layer through all its time steps. A cluster of blocks holds one direction's weights in its registers,
// and takes kRows rows of the batch. Eight lanes share a unit, so a warp computes four. After each step it sends them
// to every block of the cluster, and nothing else passes between blocks.
//
// A Form has kCell, kUnits, kDirections, kRows, kCluster and kWarps. Tensors are laid out as the Recur node's are.
#pragma once

#include "activations.cuh"
#include "hopper.cuh"

enum class Cell { kTanh, kRelu, kGru, kLstm };

template <class Form>
struct RecurrenceMemory {
  static constexpr int kSent = Form::kCluster * Form::kWarps, kRead = (Form::kUnits + 31) / 32 * 8;
  Pack<float, 4> hidden[2][Form::kRows][kSent > kRead ? kSent : kRead];  // for even and odd steps
  Barrier landed[2][Form::kRows];
};

// The new hidden state. `kept` is what a unit needs of its own past: an LSTM's cell, or else its hidden state.
template <Cell kCell, int kGates>
DEVICE float advance(const float (&from_input)[kGates], const float (&from_hidden)[kGates], float& kept) {
  const auto sum = [&](int gate) { return from_input[gate] + from_hidden[gate]; };
  if constexpr (kCell == Cell::kLstm) {
    kept = fast_sigmoid(sum(1)) * kept + fast_sigmoid(sum(0)) * fast_tanh(sum(2));
    return fast_sigmoid(sum(3)) * fast_tanh(kept);
  } else if constexpr (kCell == Cell::kGru) {
    const float fresh = fast_tanh(from_input[2] + fast_sigmoid(sum(0)) * from_hidden[2]);
    return kept = fresh + fast_sigmoid(sum(1)) * (kept - fresh);
  } else {
    return kCell == Cell::kTanh ? fast_tanh(sum(0)) : nan_max(sum(0), 0);
  }
}

// `extra` is an LSTM's first cell state, or a GRU's bias.
template <class Form, class Weight, class State, class Extra>
DEVICE void recur(const float* gates, const Weight* weights, const State* first, const Extra* extra, float* states,
                  int steps, int batch) {
  using Memory = RecurrenceMemory<Form>;
  constexpr Cell kCell = Form::kCell;
  constexpr int kGates = kCell == Cell::kLstm ? 4 : (kCell == Cell::kGru ? 3 : 1), kPacks = Memory::kRead / 8;
  constexpr int kUnits = Form::kUnits, kRows = Form::kRows, kDirections = Form::kDirections;
  auto& memory = block_memory<Memory>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  const int lane = threadIdx.x % 32, warp = blockIdx.x % Form::kCluster * Form::kWarps + threadIdx.x / 32;
  const int direction = blockIdx.x / Form::kCluster % kDirections;
  const int first_row = blockIdx.x / Form::kCluster / kDirections * kRows;
  // Units and rows past the end repeat the last one's work, and store nothing.
  const bool is_unit = warp * 4 + lane / 8 < kUnits;
  const int unit = min(warp * 4 + lane / 8, kUnits - 1), first_gate = direction * kGates * kUnits + unit;
  const auto row_of = [&](int row) { return min(first_row + row, batch - 1); };
  const auto state_of = [&](int row, int at) { return (i64(direction) * batch + row_of(row)) * kUnits + at; };
  const auto place_of = [&](int step, int row) {
    return i64(direction ? steps - 1 - step : step) * batch + row_of(row);
  };

  Pack<float, 4> held[kGates][kPacks];
  float bias[kGates], kept[kRows], next[kRows][kGates];
  const auto fetch = [&](int step, int row) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      next[row][gate] =
          load<1>(gates + place_of(step, row) * (kDirections * kGates * kUnits) + first_gate + gate * kUnits)[0];
  };
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    bias[gate] = kCell == Cell::kGru && lane % 8 == 0 ? widen(load<1>(extra + first_gate + gate * kUnits)[0]) : 0;
#pragma unroll
    for (int i = 0; i < 4 * kPacks; ++i) {
      const int k = i / 4 * 32 + lane % 8 * 4 + i % 4;
      held[gate][i / 4][i % 4] =
          k < kUnits ? widen(load<1>(weights + (first_gate + gate * kUnits) * kUnits + k)[0]) : 0;
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    kept[row] = kCell == Cell::kLstm ? widen(load<1>(extra + state_of(row, unit))[0])
                                     : widen(load<1>(first + state_of(row, unit))[0]);
    fetch(0, row);
    for (int k = threadIdx.x; k < int(sizeof(memory.hidden[0][0]) / 4); k += Form::kWarps * 32) {
      memory.hidden[0][row][k / 4][k % 4] = k < kUnits ? widen(load<1>(first + state_of(row, k))[0]) : 0;
      memory.hidden[1][row][k / 4][k % 4] = 0;
    }
    if (threadIdx.x < 2) initialize(memory.landed[threadIdx.x][row], 1);
  }
  publish_barriers();
  sync_cluster();

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int now = step % 2;
    const bool goes_on = step + 1 < steps;
    // One row's states travel while the next is computed.
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float from_input[kGates], from_hidden[kGates];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) from_input[gate] = next[row][gate], from_hidden[gate] = bias[gate];
      if (goes_on) fetch(step + 1, row);
      if (step > 0) wait_for(memory.landed[now][row], (step - 1) / 2 % 2);
      if (goes_on && threadIdx.x == 0) arrive_expecting(memory.landed[1 - now][row], 16 * Memory::kSent);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const Pack<float, 4> before = memory.hidden[now][row][pack * 8 + lane % 8];
#pragma unroll
        for (int i = 0; i < 4 * kGates; ++i)
          from_hidden[i % kGates] += held[i % kGates][pack][i / kGates] * before[i / kGates];
      }
#pragma unroll
      for (float& sum : from_hidden) sum = lanes_sum<8>(sum);
      const float hidden = advance<kCell>(from_input, from_hidden, kept[row]);
      Pack<float, 4> four;
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = __shfl_sync(kAllLanes, is_unit ? hidden : 0, 8 * i);
      if (goes_on && lane < Form::kCluster)
        send_to(lane, memory.hidden[1 - now][row][warp], memory.landed[1 - now][row], four);
      if (is_unit && first_row + row < batch && lane % 8 < (kCell == Cell::kLstm ? 2 : 1)) {
        const i64 place = i64(lane % 8) * steps * batch + place_of(step, row);
        states[(place * kDirections + direction) * kUnits + unit] = lane % 8 == 0 ? hidden : kept[row];
      }
    }
  }
  sync_cluster();
}
