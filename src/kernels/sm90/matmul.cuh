// Batches of A times B transposed. One thread loads tiles of 128 rows, and two warpgroups multiply. Blocks are
// persistent.
//
// A Form has kColumns (of a tile), kStages, kTakesTurns, the product `multiply`, and one of these kMethods:
//   kPlain     half precision
//   kPromoted  FP8, whose sums the tensor cores keep to about 14 bits: every 128 products are added in float32
//   kSplit     A is float32 and is split in registers, with a scale for each row of each 64 values; B comes split
// It also says how the work is shared out:
//   kAlternates  each warpgroup takes every other tile, and finishes it while the other multiplies (ping-pong);
//                otherwise each takes 64 rows of every tile
//   kCluster     blocks take neighbouring rows, and share their loads of B
//   kSlices      blocks take parts of one tile's sum, and add them up through shared memory (split-K)
// With kTwins there are two Bs, and two results for each element. An operand is contiguous along the sum, or with
// kTransposedA or kTransposedB across it. TMA is slow to fill a tile with zeros, so of a short A it loads only
// kLoadedRows.
//
// A Problem has `finish(batch, row, column, results, twins)`, and one of these kOutputs:
//   kStored    it gets kLanes neighbouring columns, and stores what it makes of them
//   kReturned  it gets two, and returns two half-precision results, which are stored from `row_at(batch, row)` on
//   kReduced   four threads get 4 kLanes columns from `column` on, each two of every eight, even beyond the edges
#pragma once

#include "hopper.cuh"
#include "splitting.cuh"

constexpr int kRows = 128;

enum class Method { kPlain, kPromoted, kSplit };
enum class Output { kStored, kReturned, kReduced };

struct MatmulSizes {
  int batches, rows, columns, depth;
};

struct MatmulTile {
  int batch, row, column;
};

// The last tile then overlaps the one before it. An epilogue with no test of its row can start its loads early.
template <class Form>
DEVICE bool has_whole_rows(const MatmulSizes& sizes) {
  return Form::kMethod == Method::kPlain && !Form::kTransposedA && sizes.rows >= kRows;
}

// Tiles go out in bands of rows, so that those in flight share their operands in L2.
template <class Form>
DEVICE bool find_tile(const MatmulSizes& sizes, u32 turn, MatmulTile& tile) {
  constexpr u32 kCluster = Form::kCluster, kBand = 16 / kCluster;
  const u32 down = (sizes.rows + kRows * kCluster - 1) / (kRows * kCluster);
  const u32 across = (sizes.columns + Form::kColumns - 1) / Form::kColumns;
  const u32 index = (turn * gridDim.x + blockIdx.x) / (kCluster * Form::kSlices), within = index % (down * across);
  const u32 top = within / (kBand * across) * kBand, height = min(kBand, down - top), in_band = within - top * across;
  tile.batch = index / (down * across);
  tile.row = ((top + in_band % height) * kCluster + blockIdx.x % kCluster) * kRows;
  tile.column = in_band / height * Form::kColumns;
  if (has_whole_rows<Form>(sizes)) tile.row = min(tile.row, sizes.rows - kRows);
  return tile.batch < sizes.batches;
}

template <class Form>
struct MatmulMemory {
  static constexpr bool kSplits = Form::kMethod == Method::kSplit;
  static constexpr int kSlabs = kSplits ? 2 : 1, kBs = kSplits || Form::kTwins ? 2 : 1;
  static constexpr int kDepth = Form::kMethod == Method::kPromoted ? 128 : 64;
  struct Stage {
    u8 a[kSlabs][kRows][128];
    u8 b[kBs][Form::kColumns][128];
  };
  union {
    Stage stages[Form::kStages];
    Pack<float, 4> slice_sums[kBs][Form::kColumns / 8][2 * kWarpgroup];
  };
  Ring<Form::kStages> ring;
};

// This block's part of every sum. It may be empty.
template <class Form>
struct Slice {
  int begin, end;
  DEVICE explicit Slice(int depth) : begin(0), end(depth) {
    if constexpr (Form::kSlices > 1) {
      constexpr int kDepth = MatmulMemory<Form>::kDepth;
      const int steps = (depth + kDepth - 1) / kDepth, mine = blockIdx.x % Form::kSlices;
      begin = steps * mine / Form::kSlices * kDepth;
      end = steps * (mine + 1) / Form::kSlices * kDepth;
    }
  }
};

// A transposed operand comes in slabs of 64 rows or columns, each with a line for every position in the sum.
template <class Form>
DEVICE void load_operands(const TensorMap& a, const TensorMap& b, const TensorMap& second_b, const MatmulSizes& sizes,
                          const MatmulTile& tile, Cursor<Form::kStages>& at) {
  using Memory = MatmulMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int share = blockIdx.x % Form::kCluster * ((Form::kTransposedB ? 64 : Form::kColumns) / Form::kCluster);
  const Slice<Form> slice(sizes.depth);
  for (int k = slice.begin; k < slice.end; k += Memory::kDepth, at.advance()) {
    auto& stage = memory.stages[at.slot];
    Barrier& landed = memory.ring.claim(at, sizeof(stage) - (kRows - Form::kLoadedRows) * 128);
    const auto load_b = [&](void* to, const TensorMap& map, int x, int y) {
      if (Form::kCluster > 1) {
        load_tile_twice(to, landed, map, x, y + share, tile.batch, 0);
      } else if (sizes.rows <= kRows) {
        stream_tile(to, landed, map, x, y, tile.batch, 0);
      } else {
        load_tile(to, landed, map, x, y, tile.batch, 0);
      }
    };
    if constexpr (Form::kTransposedA) {
      for (int row = 0; row < kRows; row += 64) load_tile(stage.a[0][row], landed, a, tile.row + row, k, tile.batch, 0);
    } else {
      for (int slab = 0; slab < Memory::kSlabs; ++slab)
        load_tile(stage.a[slab], landed, a, k + 32 * slab, tile.row, tile.batch, 0);
    }
    for (int i = 0; i < Memory::kBs; ++i) {
      const TensorMap& map = i == 0 ? b : second_b;
      if constexpr (Form::kTransposedB) {
        for (int column = 0; column < Form::kColumns; column += 64)
          load_b(stage.b[i][column + share], map, tile.column + column, k);
      } else {
        load_b(stage.b[i][share], map, k, tile.column);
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

// A thread's sums: for each 64 rows and each twin, two columns of every eight in two rows that are eight apart.
template <class Form>
struct Sums {
  static constexpr int kParts = Form::kAlternates ? 2 : 1, kResults = Form::kTwins ? 2 : 1, N = Form::kColumns / 2;
  float at[kParts][kResults][N] = {};

  // Its rows are counted in order, and so are its columns.
  template <int kCount>
  DEVICE Pack<float, kCount> of(int twin, int row, int first) const {
    Pack<float, kCount> pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      pack[i] = at[row / 2][twin % kResults][(first + i) / 2 * 4 + row % 2 * 2 + (first + i) % 2];
    return pack;
  }

  // Eight neighbouring columns, of the 32 that four threads hold from their column `first` on.
  DEVICE Pack<float, 8> gathered(int twin, int row, int first) const {
    Pack<float, 8> pack;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      Pack<u32, 4> held = {};
#pragma unroll
      for (int i = 0; i < 4 && first + 2 * i < N / 2; ++i)
        held[i] = __float_as_uint(of<2>(twin, row, first + 2 * i)[odd]);
      held = gather_columns(held);
#pragma unroll
      for (int i = 0; i < 4; ++i) pack[2 * i + odd] = __uint_as_float(held[i]);
    }
    return pack;
  }
};

// Adds the other blocks' sums to those of the warps that finish their rows here, and says whether this is one.
template <class Form>
DEVICE bool add_slices(Sums<Form>& sums, bool has_rows) {
  constexpr int kPacks = Form::kColumns / 8;
  auto& places = block_memory<MatmulMemory<Form>>().slice_sums;
  const int mine = blockIdx.x % Form::kSlices;
  const bool finishes = has_rows && warp_number() % Form::kSlices == mine;
  sync_threads(3, 2 * kWarpgroup);
  if (has_rows && !finishes) {
#pragma unroll
    for (int i = 0; i < sums.kResults * kPacks; ++i) {
      const float* four = &sums.at[0][i / kPacks][i % kPacks * 4];
      places[i / kPacks][i % kPacks][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
  }
  publish_to_tensor_cores();  // TMA writes here next
  sync_cluster();
#pragma unroll 1
  for (int other = 1; finishes && other < Form::kSlices; ++other) {
#pragma unroll
    for (int i = 0; i < sums.kResults * kPacks; ++i) {
      const auto four = fetch_from((mine + other) % Form::kSlices, places[i / kPacks][i % kPacks][threadIdx.x]);
      for (int j = 0; j < 4; ++j) sums.at[0][i / kPacks][i % kPacks * 4 + j] += four[j];
    }
  }
  sync_cluster();
  return finishes;
}

template <class Form, class Problem>
DEVICE void finish_tile(const Problem& problem, const MatmulSizes& sizes, const MatmulTile& tile, int first_row,
                        const Sums<Form>& sums) {
  constexpr int kLanes = Problem::kLanes, kMyRows = 2 * Sums<Form>::kParts, kMyColumns = Form::kColumns / 4;
  const int lane = threadIdx.x % 4;
  const bool is_whole = sizes.columns % Form::kColumns == 0;
  const auto row_of = [&](int i) { return tile.row + first_row + i / 2 * 64 + i % 2 * 8; };
  const auto column_of = [&](int j) { return tile.column + j / 2 * 8 + 2 * lane + j % 2; };
  const auto finish = [&](int i, int j, int row, int column) {
    return problem.finish(tile.batch, row, column, sums.template of<kLanes>(0, i, j),
                          sums.template of<kLanes>(1, i, j));
  };
  if constexpr (Problem::kOutput == Output::kReturned) {
#pragma unroll
    for (int first = 0; first < kMyColumns; first += 8) {
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) {
        Pack<u32, 4> pairs = {};
#pragma unroll
        for (int j = first; j < first + 8 && j < kMyColumns; j += 2) {
          pairs[j % 8 / 2] = finish(i, j, min(row_of(i), sizes.rows - 1),
                                    is_whole ? column_of(j) : min(column_of(j), sizes.columns - 2));
        }
        pairs = gather_columns(pairs);
        const int column = 4 * first + 8 * lane;
        if (row_of(i) < sizes.rows && column < Form::kColumns && (is_whole || tile.column + column < sizes.columns))
          store(reinterpret_cast<u32*>(problem.row_at(tile.batch, row_of(i)) + tile.column + column), pairs);
      }
    }
  } else if constexpr (Problem::kOutput == Output::kStored && kLanes == 8) {
#pragma unroll
    for (int first = 0; first < kMyColumns; first += 8) {
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) {
        const Pack<float, 8> results = sums.gathered(0, i, first);
        const Pack<float, 8> twins = Form::kTwins ? sums.gathered(1, i, first) : results;
        const int column = 4 * first + 8 * lane;
        const bool has_column =
            (Form::kColumns % 32 == 0 || column < Form::kColumns) && (is_whole || tile.column + column < sizes.columns);
        if (has_column && (has_whole_rows<Form>(sizes) || row_of(i) < sizes.rows))
          problem.finish(tile.batch, row_of(i), tile.column + column, results, twins);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      if (Problem::kOutput == Output::kStored && row_of(i) >= sizes.rows) continue;
#pragma unroll
      for (int j = 0; j < kMyColumns; j += kLanes) {
        if constexpr (Problem::kOutput == Output::kReduced) {
          if (is_whole || tile.column + 4 * j < sizes.columns) finish(i, j, row_of(i), tile.column + 4 * j);
        } else if (is_whole || column_of(j) < sizes.columns) {
          finish(i, j, row_of(i), column_of(j));
        }
      }
    }
  }
}

template <class Form, class Problem>
DEVICE void multiply_tiles(int warpgroup, const Problem& problem, const MatmulSizes& sizes, float* misfits) {
  constexpr int N = Sums<Form>::N, kResults = Sums<Form>::kResults, kParts = Sums<Form>::kParts;
  using Memory = MatmulMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int lane = threadIdx.x % 32, top = Form::kAlternates ? 0 : warpgroup * 64;
  // Split rows are read in an order that keeps the lanes on different banks.
  const int first_row = top + threadIdx.x / 32 % 4 * 16 + (Memory::kSplits ? lane / 4 % 4 * 2 + lane / 16 : lane / 4);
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
  const Slice<Form> slice(sizes.depth);
  bool is_misfit = false;
  MatmulTile tile;
  for (u32 turn = Form::kAlternates ? warpgroup : 0; uniform(find_tile<Form>(sizes, turn, tile)); turn += kParts) {
    Sums<Form> all;
    auto& sums = all.at[0];
    float part[N];
    SplitRows rows;
    if constexpr (Form::kAlternates) {
      if (turn > 0) at.skip((sizes.depth + Memory::kDepth - 1) / Memory::kDepth);
      freed = at;
      turns.take();
    }
#pragma unroll 1
    for (int k = slice.begin; k < slice.end; k += Memory::kDepth, at.advance()) {
      memory.ring.wait_until_full(at);
      const auto& stage = memory.stages[at.slot];
      const u64 a = tile_at(stage.a[0][top], Form::kTransposedA ? 64 * 128 : 16);
      const u64 b = tile_at(stage.b, Form::kTransposedB ? 64 * 128 : 16);
      constexpr int kNextB = Form::kColumns * 8;
      if constexpr (Form::kMethod == Method::kPlain) {
        constexpr int kStepA = Form::kTransposedA ? 128 : 2, kStepB = Form::kTransposedB ? 128 : 2;
        begin_products();
#pragma unroll
        for (int i = 0; i < 4 * kResults * kParts; ++i) {
          const int half = i / (4 * kResults), twin = i / 4 % kResults;
          Form::multiply(all.at[half][twin], a + half * 512 + i % 4 * kStepA, b + twin * kNextB + i % 4 * kStepB, true);
        }
        commit_products();
        wait_for_products<1>();
        if (k > slice.begin) free_stage();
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
      if (Form::kAlternates) turns.hand_over();
      wait_for_products<0>();
#pragma unroll
      for (int i = 0; i < kResults * kParts; ++i) pin(all.at[i / kResults][i % kResults]);
      if (slice.begin < slice.end) free_stage();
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
    if constexpr (Form::kSlices > 1) {
      if (!add_slices(all, tile.row + 16 * warp_number() < sizes.rows)) continue;
    }
    finish_tile(problem, sizes, tile, first_row, all);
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
    memory.ring.open(1, (Form::kAlternates ? 4 : 8) * Form::kCluster);
    publish_barriers();
  }
  Form::kCluster == 1 ? __syncthreads() : sync_cluster();
  const int warpgroup = warp_number() / 4;
  if (warpgroup == 2) {
    give_up_registers<40>();
    const bool loads = threadIdx.x == 2 * kWarpgroup;
    Cursor<Form::kStages> at;
    MatmulTile tile;
    for (u32 turn = 0; (loads || Form::kSlices > 1) && find_tile<Form>(sizes, turn, tile); ++turn) {
      if (loads) load_operands<Form>(a, b, second_b, sizes, tile, at);
      // The slices' sums go through the stages.
      if (Form::kSlices > 1) __syncwarp(), sync_cluster(), sync_cluster();
    }
  } else {
    claim_registers<232>();
    multiply_tiles<Form>(warpgroup, problem, sizes, misfits);
  }
  // The other block may still arrive at this one's barriers.
  if (Form::kCluster > 1) sync_cluster();
}
