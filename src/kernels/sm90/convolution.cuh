// A convolution straight from the caller's layout, reading each input once.
//
// The images are laid end to end as one line of positions, with their padding, so that every tap is a fixed distance
// along it. Producer warps round 64 positions at a time to half precision and put them in a ring, in planes of eight
// channels. A tap is then only an address in the ring, and wgmma reads it in place. The weights stay in shared memory.
// Consumer warpgroups take 64 positions in turn; those that fall on padding are computed and dropped.
//
// A Form has: Element, kColumns, kPlanes, kTaps, `reach(tap)` (ascending), kHalo (units of 64 that the taps reach
// into), kSlots, kConsumers and kProducers (warpgroups), kChunk (columns finished at a time), kScales (the source is
// float32), kSplits (and its accuracy is kept), kVariants, and the product `multiply`. Neighbouring blocks take the
// same positions of different variants: strips of the images, groups or runs of columns.
//
// A Problem has `input(variant, position, channel)`, `weight(variant, column, tap, channel)`, `has_work(variant,
// position)`, and `finish(variant, position, column, results)` for kLanes neighbouring columns. A warp finishes 32
// neighbouring positions together.
#pragma once

#include "hopper.cuh"
#include "splitting.cuh"

using Piece = Pack<u32, 4>;  // eight channels of one position or column

template <class Form>
struct ConvolutionMemory {
  static constexpr int kHalves = Form::kSplits ? 2 : 1, kPieces = Form::kPlanes * Form::kTaps,
                       kSteps = (kPieces + 1) / 2;
  // The first slots are repeated after the last, so that no tap wraps around.
  static constexpr int kPositions = (Form::kSlots + Form::kHalo) * 64;
  Piece weights[kHalves][2 * kSteps][Form::kColumns];
  Piece inputs[kHalves][Form::kPlanes][kPositions];
  float results[Form::kConsumers][Form::kChunk][68];
  alignas(8) float scales[Form::kColumns];
  u32 peaks[32];
  Ring<Form::kSlots> ring;
};

template <class Form>
DEVICE void round_piece(const float* values, int scale, Piece& high, Piece& low) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (Form::kScales) {
      split_pair(values[2 * i], values[2 * i + 1], power_of_two(-scale), high[i], low[i]);
    } else {
      high[i] = narrow_pair(typename Form::Element{}, values[2 * i], values[2 * i + 1]);
    }
  }
}

// The scale of this block's inputs, from a sample. It leaves room for larger values that the sample missed.
template <class Form, class Problem>
DEVICE int sample_inputs(const Problem& problem, int variant, int first_position, int positions) {
  constexpr int kWarps = 4 * (Form::kConsumers + Form::kProducers);
  auto& memory = block_memory<ConvolutionMemory<Form>>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Spread spread;
  for (int plane = warp; plane < max(kWarps, Form::kPlanes); plane += kWarps) {
    const int position = first_position + (positions - 32) / (kWarps - 1) * warp + lane;
#pragma unroll
    for (int i = 0; i < 8; ++i) spread.add(problem.input(variant, position, plane % Form::kPlanes * 8 + i));
  }
  const u32 largest = lanes_max<32>(spread.largest);
  if (lane == 0) memory.peaks[warp] = largest;
  __syncthreads();
  return scale_for(lanes_max<32>(lane < kWarps ? memory.peaks[lane] : 0), Form::kSplits ? 11 : 8);
}

// A warp takes one column at a time, with a scale of its own. Gives whether any did not fit.
template <class Form, class Problem>
DEVICE bool stage_weights(const Problem& problem, int variant, int input_scale) {
  using Memory = ConvolutionMemory<Form>;
  auto& memory = block_memory<Memory>();
  constexpr int kPieces = Memory::kPieces, kPadded = 2 * Memory::kSteps;
  const int lane = threadIdx.x % 32;
  bool is_misfit = false;
#pragma unroll 1
  for (int column = threadIdx.x / 32; column < Form::kColumns; column += 4 * (Form::kConsumers + Form::kProducers)) {
    float values[8];
    const auto read = [&](int piece) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] =
            piece < kPieces ? problem.weight(variant, column, piece % Form::kTaps, piece / Form::kTaps * 8 + i) : 0;
      }
    };
    Spread spread;
#pragma unroll 4
    for (int first = 0; Form::kScales && first < kPieces; first += 32) {
      read(first + lane);
      for (const float value : values) spread.add(value);
    }
    const int scale = Form::kScales ? scale_for(lanes_max<32>(spread.largest), 14) : 0;
    int misfits = 0;
#pragma unroll 1
    for (int piece = lane; piece < kPadded; piece += 32) {
      read(piece);
      for (const float value : values) misfits += misfit_of<Form::kSplits>(value, scale);
      Piece high, low;
      round_piece<Form>(values, scale, high, low);
      memory.weights[0][piece][column] = high;
      if (Form::kSplits) memory.weights[Memory::kHalves - 1][piece][column] = low;
    }
    if (Form::kScales) {
      // A column of mostly zeros may pick out the inputs that lost their bits, and such an image a tiny weight.
      const int fewest = lanes_max<32>(spread.largest) == 0 ? -1 : Problem::kFewestWeights;
      is_misfit |=
          (lanes_sum<32>(misfits) >= -fewest) | spread.overflows(scale) | spread.has_below(power_of_two(scale - 18));
    }
    if (lane == 0) memory.scales[column] = power_of_two(scale + input_scale);
  }
  return is_misfit;
}

// Each pair of warps fills every few slots, a position to a thread. Gives whether the inputs did not fit.
template <class Form, class Problem>
DEVICE bool fill_ring(const Problem& problem, int variant, int first_unit, int units, int scale) {
  constexpr int kTeams = 2 * Form::kProducers;
  constexpr int kBatches = (Form::kPlanes + 3) / 4, kBatch = (Form::kPlanes + kBatches - 1) / kBatches;
  using Memory = ConvolutionMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int team = warp_number() / 2 - 2 * Form::kConsumers, row = threadIdx.x % 64;
  bool is_misfit = false;
  int debt = 0;  // of misfits; values that fit pay it off, and only so much in advance
  Cursor<Form::kSlots> at;
  at.advance(team);
#pragma unroll 1
  for (int unit = team; unit < units + Form::kHalo; unit += kTeams, at.advance(kTeams)) {
#pragma unroll
    for (int first = 0; first < Form::kPlanes; first += kBatch) {
      float values[kBatch * 8];
#pragma unroll
      for (int i = 0; i < kBatch * 8; ++i)
        values[i] = problem.input(variant, (first_unit + unit) * 64 + row, first * 8 + i);
      if (first == 0) memory.ring.wait_until_empty(at);
      Spread spread;
#pragma unroll
      for (int i = 0; i < kBatch * 8; ++i) spread.add(values[i]);
#pragma unroll
      for (int plane = first; plane < first + kBatch && plane < Form::kPlanes; ++plane) {
        Piece halves[2];
        round_piece<Form>(values + (plane - first) * 8, scale, halves[0], halves[1]);
#pragma unroll
        for (int half = 0; half < Memory::kHalves; ++half) {
          Piece* to = &memory.inputs[half][plane][at.slot * 64 + row];
          *to = halves[half];
          if (at.slot < Form::kHalo) to[Form::kSlots * 64] = halves[half];
        }
      }
      if constexpr (Form::kScales) {
        is_misfit |= spread.overflows(scale);
        int misfits = -256;
        if (__any_sync(kAllLanes, spread.has_below(power_of_two(scale + kLeastExponent<Form::kSplits>)))) {
          misfits = 0;
#pragma unroll
          for (int i = 0; i < kBatch * 8; ++i) misfits += misfit_of<Form::kSplits>(values[i], scale);
          misfits = lanes_sum<32>(misfits);
        }
        debt = max(debt + misfits, -2048);
        is_misfit |= debt > 0;
      }
    }
    publish_to_tensor_cores();
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(memory.ring.full[at.slot]);
  }
  return is_misfit;
}

// The sums for the 64 positions in a slot.
template <class Form>
DEVICE void multiply_unit(int slot, float (&sums)[Form::kColumns / 2]) {
  using Memory = ConvolutionMemory<Form>;
  auto& memory = block_memory<Memory>();
  constexpr int kSteps = Memory::kSteps, kPieces = Memory::kPieces, kPositions = Memory::kPositions,
                kColumns = Form::kColumns;
  const u64 inputs = matrix_at(offset_of(memory.inputs[0][0] + slot * 64), 0, 128, false);
  const u64 weights = matrix_at(offset_of(memory.weights), kColumns * 16, 128, false);
  const auto multiply = [&](float(&into)[kColumns / 2], int step, int input_half, int weight_half, bool adds) {
    const auto place = [&](int piece) { return piece / Form::kTaps * kPositions + Form::reach(piece % Form::kTaps); };
    const int first = place(2 * step), second = place(min(2 * step + 1, kPieces - 1));
    Form::multiply(into, inputs + (input_half * Form::kPlanes * kPositions + first + (second - first) * 65536),
                   weights + (weight_half * kSteps + step) * 2 * kColumns, adds);
  };
  // The tensor cores truncate their sums, so for float32's accuracy they add only a few steps, the small terms first.
  constexpr int kRun = !Form::kSplits || kSteps <= 5 ? kSteps : 4;
  const auto run = [&](float(&into)[kColumns / 2], int first) {
    begin_products();
#pragma unroll
    for (int term = Form::kSplits ? 0 : 2; term < 3; ++term) {
#pragma unroll
      for (int step = first; step < first + kRun && step < kSteps; ++step) {
        multiply(into, step, term == 0, term == 1, step > first || (Form::kSplits && term > 0));
      }
    }
    commit_products();
    wait_for_products<0>();
    pin(into);
  };
  run(sums, 0);
#pragma unroll
  for (int first = kRun; first < kSteps; first += kRun) {
    float part[kColumns / 2];
    run(part, first);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] += part[i];
    pin(sums);
  }
}

template <class Form, class Problem>
DEVICE void drain_ring(const Problem& problem, int variant, int first_unit, int units, int warpgroup) {
  constexpr int kChunk = Form::kChunk, kMine = Problem::kLanes == kChunk ? kChunk : kChunk / 2;  // columns of a thread
  auto& memory = block_memory<ConvolutionMemory<Form>>();
  auto& results = memory.results[warpgroup];
  const int thread = threadIdx.x % kWarpgroup, lane = threadIdx.x % 32;
  Cursor<Form::kSlots> seen_at, freed_at;
  int seen = 0, freed = 0;
  const auto free_before = [&](int end) {
    for (; freed < min(end, seen); ++freed, freed_at.advance()) memory.ring.release(freed_at);
  };
#pragma unroll 1
  for (int unit = warpgroup; unit < units; unit += Form::kConsumers) {
    while (seen <= unit + Form::kHalo) {
      memory.ring.wait_until_full(seen_at);
      ++seen, seen_at.advance();
      free_before(unit);
    }
    float sums[Form::kColumns / 2];
    multiply_unit<Form>(freed_at.slot, sums);
    free_before(unit + Form::kConsumers);

    // Through shared memory, so that a warp has 32 neighbouring positions of one column.
    const int position = (first_unit + unit) * 64 + thread % 64;
    const bool has_work = problem.has_work(variant, position) && thread / 64 * kMine < kChunk;
#pragma unroll 1
    for (int chunk = 0; chunk < Form::kColumns; chunk += kChunk) {
      float scales[kChunk / 4];
#pragma unroll
      for (int i = 0; i < kChunk / 4; ++i)
        scales[i] = Form::kScales ? memory.scales[chunk + i / 2 * 8 + lane % 4 * 2 + i % 2] : 1;
      sync_threads(1 + warpgroup, kWarpgroup);
#pragma unroll
      for (int first = 0; first < Form::kColumns; first += kChunk) {
        if (first != chunk) continue;
#pragma unroll
        for (int i = 0; i < kChunk / 2; ++i) {
          const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
          results[column][thread / 32 * 16 + lane / 4 + i / 2 % 2 * 8] =
              sums[first / 2 + i] * scales[i / 4 * 2 + i % 2];
        }
      }
      sync_threads(1 + warpgroup, kWarpgroup);
      if (!has_work) continue;
#pragma unroll
      for (int i = 0; i < kMine; i += Problem::kLanes) {
        const int column = thread / 64 * kMine + i;
        Pack<float, Problem::kLanes> these;
        for (int k = 0; k < Problem::kLanes; ++k) these[k] = results[column + k][thread % 64];
        problem.finish(variant, position, chunk + column, these);
      }
    }
  }
}

// The blocks share the line's `positions` in so many `runs`. With kScales, `misfits` gets a number for each block:
// positive where an operand did not fit float16.
template <class Form, class Problem>
DEVICE void convolution(const Problem& problem, int positions, int runs, float* misfits) {
  auto& memory = block_memory<ConvolutionMemory<Form>>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  static_assert(Form::kSlots >= Form::kHalo + Form::kConsumers && Form::kSlots >= 2 * Form::kProducers);
  const int all_units = (positions + 63) / 64, run_units = (all_units + runs - 1) / runs;
  const int variant = blockIdx.x % Form::kVariants, first_unit = blockIdx.x / Form::kVariants * run_units;
  const int units = min(run_units, all_units - first_unit);
  if (units <= 0) {
    if (Form::kScales && threadIdx.x == 0) misfits[blockIdx.x] = 0;
    return;
  }
  if (threadIdx.x == 0) memory.ring.open(2, 4 * Form::kConsumers);
  int scale = 0;
  if (Form::kScales) scale = sample_inputs<Form>(problem, variant, first_unit * 64, (units + Form::kHalo) * 64);
  bool is_misfit = stage_weights<Form>(problem, variant, scale);
  publish_to_tensor_cores();
  __syncthreads();
  const int warpgroup = warp_number() / 4;
  if (warpgroup < Form::kConsumers) {
    drain_ring<Form>(problem, variant, first_unit, units, warpgroup);
  } else {
    is_misfit |= fill_ring<Form>(problem, variant, first_unit, units, scale);
  }
  if (Form::kScales) {
    is_misfit = __syncthreads_or(is_misfit);
    if (threadIdx.x == 0) misfits[blockIdx.x] = is_misfit;
  }
}
