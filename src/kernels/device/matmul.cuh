// Batches of A times B transposed, both contiguous along the sum. One thread loads tiles, and two warpgroups take 64 of
// a tile's 128 rows each. Blocks are persistent; the two of a cluster take neighbouring rows and share their loads of
// B.
//
// A Form has kColumns (of a tile), kStages, kCluster, kTakesTurns, the product `multiply`, and one of these kMethods:
//   kPlain     half precision
//   kPromoted  FP8, whose sums the tensor cores keep to about 14 bits: every 128 products are added in float32
//   kSplit     A is float32 and is split in registers, with a scale for each row of each 64 values; B comes split
// With kTwins there are two Bs, and two results for each element.
//
// A Problem has `finish(batch, row, column, results, twins)` for kLanes neighbouring columns. With kReturnsPairs it
// returns two half-precision results, which are stored from `row_at(batch, row)` on; otherwise it stores its own.
#pragma once

#include "hopper.cuh"
#include "splitting.cuh"

constexpr int kRows = 128;

enum class Method { kPlain, kPromoted, kSplit };

struct MatmulSizes {
  int batches, rows, columns, depth;
};

struct MatmulTile {
  int batch, row, column;
};

// Tiles go out in bands of rows, so that those in flight share their operands in L2.
template <class Form>
DEVICE bool find_tile(const MatmulSizes& sizes, u32 turn, MatmulTile& tile) {
  constexpr u32 kCluster = Form::kCluster, kBand = 16 / kCluster;
  const u32 down = (sizes.rows + kRows * kCluster - 1) / (kRows * kCluster);
  const u32 across = (sizes.columns + Form::kColumns - 1) / Form::kColumns;
  const u32 index = (turn * gridDim.x + blockIdx.x) / kCluster, within = index % (down * across);
  const u32 top = within / (kBand * across) * kBand, height = min(kBand, down - top), in_band = within - top * across;
  tile.batch = index / (down * across);
  tile.row = ((top + in_band % height) * kCluster + blockIdx.x % kCluster) * kRows;
  tile.column = in_band / height * Form::kColumns;
  return tile.batch < sizes.batches;
}

template <class Form>
struct MatmulMemory {
  static constexpr bool kSplits = Form::kMethod == Method::kSplit;
  static constexpr int kSlabs = kSplits ? 2 : 1, kBs = kSplits || Form::kTwins ? 2 : 1;
  static constexpr int kDepth = Form::kMethod == Method::kPromoted ? 128 : 64;
  struct {
    u8 a[kSlabs][kRows][128];
    u8 b[kBs][Form::kColumns][128];
  } stages[Form::kStages];
  Ring<Form::kStages> ring;
};

template <class Form>
DEVICE void load_matmul(const TensorMap& a, const TensorMap& b, const TensorMap& second_b, const MatmulSizes& sizes) {
  using Memory = MatmulMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int share = blockIdx.x % Form::kCluster * (Form::kColumns / Form::kCluster);
  Cursor<Form::kStages> at;
  MatmulTile tile;
  for (u32 turn = 0; find_tile<Form>(sizes, turn, tile); ++turn) {
    for (int k = 0; k < sizes.depth; k += Memory::kDepth, at.advance()) {
      auto& stage = memory.stages[at.slot];
      Barrier& landed = memory.ring.claim(at, sizeof(stage));
      for (int slab = 0; slab < Memory::kSlabs; ++slab)
        load_tile(stage.a[slab], landed, a, k + 32 * slab, tile.row, tile.batch, 0);
      for (int i = 0; i < Memory::kBs; ++i) {
        const TensorMap& map = i == 0 ? b : second_b;
        if (Form::kCluster > 1) {
          load_tile_twice(stage.b[i][share], landed, map, k, tile.column + share, tile.batch, 0);
        } else if (sizes.rows <= kRows) {
          stream_tile(stage.b[i], landed, map, k, tile.column, tile.batch, 0);
        } else {
          load_tile(stage.b[i], landed, map, k, tile.column, tile.batch, 0);
        }
      }
    }
  }
}

// A thread's share of 64 float32 values in each of two rows, as wgmma wants it in registers.
struct SplitRows {
  u32 high[16], low[16];
  float scales[2];
  int misfits[2] = {0, 0};  // over the whole row so far

  DEVICE void read(const u8 (&slabs)[2][kRows][128], int first_row) {
    const int lane = threadIdx.x % 4;
    Pack<float, 2> pairs[16];  // pair i is in row i % 2
    Spread spreads[2];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int chunk = (i / 2 % 4 * 2 + lane / 2) ^ first_row % 8;
      pairs[i] =
          *reinterpret_cast<const Pack<float, 2>*>(&slabs[i / 8][first_row + i % 2 * 8][chunk * 16 + lane % 2 * 8]);
      spreads[i % 2].add(pairs[i][0]);
      spreads[i % 2].add(pairs[i][1]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int scale = scale_for(lanes_max<4>(spreads[row].largest), 14);
      if (spreads[row].has_below(power_of_two(scale + kLeastExponent<true>))) {
#pragma unroll
        for (int i = row; i < 16; i += 2)
          misfits[row] += misfit_of<true>(pairs[i][0], scale) + misfit_of<true>(pairs[i][1], scale);
      } else if (spreads[row].largest != 0) {
        misfits[row] -= 16;
      }
      scales[row] = power_of_two(scale);
#pragma unroll
      for (int i = row; i < 16; i += 2) split_pair(pairs[i][0], pairs[i][1], power_of_two(-scale), high[i], low[i]);
    }
    pin(high);
    pin(low);
  }
};

template <class Form, class Problem, int N>
DEVICE void finish_tile(const Problem& problem, const MatmulSizes& sizes, const MatmulTile& tile, int first_row,
                        const float (&sums)[N], const float (&twins)[N]) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.row + first_row + 8 * half;
    if constexpr (Problem::kReturnsPairs) {
#pragma unroll
      for (int first = 0; first < Form::kColumns; first += 32) {
        Pack<u32, 4> pairs = {};
#pragma unroll
        for (int j = 0, i = first / 2 + 2 * half; j < 4 && i < N; ++j, i += 4) {
          const int column = min(tile.column + first + 8 * j + 2 * lane, sizes.columns - 2);
          pairs[j] = problem.finish(tile.batch, min(row, sizes.rows - 1), column, {sums[i], sums[i + 1]},
                                    {twins[i], twins[i + 1]});
        }
        pairs = gather_columns(pairs);
        const int column = first + 8 * lane;
        if (row < sizes.rows && column < Form::kColumns && tile.column + column < sizes.columns) {
          store(reinterpret_cast<u32*>(problem.row_at(tile.batch, row) + tile.column + column), pairs);
        }
      }
    } else if (row < sizes.rows) {
#pragma unroll
      for (int j = 0; j < N / 2; j += Problem::kLanes) {
        const int i = j / 2 * 4 + 2 * half + j % 2, column = tile.column + j / 2 * 8 + 2 * lane + j % 2;
        Pack<float, Problem::kLanes> these, their_twins;
        for (int k = 0; k < Problem::kLanes; ++k) these[k] = sums[i + k], their_twins[k] = twins[i + k];
        if (sizes.columns % Form::kColumns == 0 || column < sizes.columns)
          problem.finish(tile.batch, row, column, these, their_twins);
      }
    }
  }
}

template <class Form, class Problem>
DEVICE void multiply_tiles(int warpgroup, const Problem& problem, const MatmulSizes& sizes, float* misfits) {
  constexpr int N = Form::kColumns / 2, kResults = Form::kTwins ? 2 : 1;
  using Memory = MatmulMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int lane = threadIdx.x % 32;
  // Split rows are read in an order that keeps the lanes on different banks.
  const int first_row = threadIdx.x / 32 * 16 + (Memory::kSplits ? lane / 4 % 4 * 2 + lane / 16 : lane / 4);
  const Turns turns(warpgroup);
  Cursor<Form::kStages> at, freed;
  const auto free_stage = [&] {
    memory.ring.template release<Form::kCluster>(freed);
    freed.advance();
  };
  // Runs some products to their end.
  const auto run = [&](auto products) {
    if (Form::kTakesTurns) turns.take();
    begin_products();
    products();
    commit_products();
    if (Form::kTakesTurns) turns.hand_over();
    wait_for_products<0>();
  };
  bool is_misfit = false;
  MatmulTile tile;
  for (u32 turn = 0; uniform(find_tile<Form>(sizes, turn, tile)); ++turn) {
    float sums[kResults][N] = {};
    float part[N];
    SplitRows rows;
#pragma unroll 1
    for (int k = 0; k < sizes.depth; k += Memory::kDepth, at.advance()) {
      memory.ring.wait_until_full(at);
      const auto& stage = memory.stages[at.slot];
      const u64 a = tile_at(stage.a[0][warpgroup * 64]), b = tile_at(stage.b);
      constexpr int kNextB = Form::kColumns * 8;
      if constexpr (Form::kMethod == Method::kPlain) {
        begin_products();
#pragma unroll
        for (int i = 0; i < 4 * kResults; ++i)
          Form::multiply(sums[i / 4], a + i % 4 * 2, b + i / 4 * kNextB + i % 4 * 2, true);
        commit_products();
        wait_for_products<1>();
        if (k > 0) free_stage();
      } else if constexpr (Form::kMethod == Method::kPromoted) {
#pragma unroll
        for (int twin = 0; twin < kResults; ++twin) {
          run([&] {
#pragma unroll
            for (int step = 0; step < 4; ++step)
              Form::multiply(part, a + 2 * step, b + twin * kNextB + 2 * step, step > 0);
          });
          pin(part);
          if (twin == kResults - 1) free_stage();
#pragma unroll
          for (int i = 0; i < N; ++i) sums[twin][i] += part[i];
          pin(sums[twin]);
        }
      } else {
        rows.read(stage.a, first_row);
        // The tensor cores truncate their sums. The small terms go first, while the sum still holds their last bits.
        run([&] {
#pragma unroll
          for (int i = 0; i < 12; ++i) {
            Form::multiply(part, (i < 4 ? rows.low : rows.high) + i % 4 * 4, b + (i / 4 == 1) * kNextB + i % 4 * 2,
                           i > 0);
          }
        });
        pin(part);
        free_stage();
#pragma unroll
        for (int i = 0; i < N; ++i) sums[0][i] += part[i] * rows.scales[i / 2 % 2];
      }
    }
    if constexpr (Form::kMethod == Method::kPlain) {
      wait_for_products<0>();
      for (auto& each : sums) pin(each);
      free_stage();
    }
    if constexpr (Memory::kSplits) {
      // An overflow or an infinity in a row of A makes all of that row's sums infinite or NaN.
      // A row of mostly zeros may pick out the values of B that lost their bits.
      const int fewest = sizes.depth > 16 ? max(sizes.depth / 4, 16) : 0;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int tally = lanes_sum<4>(rows.misfits[row]);
        is_misfit |= (tally != 0 && tally >= -fewest) || !(fabsf(sums[0][2 * row]) < infinity());
      }
    }
    finish_tile<Form>(problem, sizes, tile, first_row, sums[0], sums[kResults - 1]);
  }
  if constexpr (Memory::kSplits) {
    is_misfit = __any_sync(kAllLanes, is_misfit);
    if (lane == 0) misfits[blockIdx.x * 8 + threadIdx.x / 32] = is_misfit;
  }
}

// 384 threads. With kSplit, `misfits` gets 8 numbers for each block: positive where A did not fit float16.
template <class Form, class Problem>
DEVICE void matmul(const Problem& problem, const TensorMap& a, const TensorMap& b, const TensorMap& second_b,
                   const MatmulSizes& sizes, float* misfits) {
  auto& memory = block_memory<MatmulMemory<Form>>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  if (threadIdx.x == 0) {
    memory.ring.open(1, 8 * Form::kCluster);
    publish_barriers();
  }
  Form::kCluster == 1 ? __syncthreads() : sync_cluster();
  const int warpgroup = warp_number() / 4;
  if (warpgroup == 2) {
    give_up_registers<40>();
    if (threadIdx.x == 2 * kWarpgroup) load_matmul<Form>(a, b, second_b, sizes);
  } else {
    claim_registers<232>();
    multiply_tiles<Form>(warpgroup, problem, sizes, misfits);
  }
  // The other block may still arrive at this one's barriers.
  if (Form::kCluster > 1) sync_cluster();
}
