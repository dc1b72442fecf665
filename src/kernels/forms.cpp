#include "kernels/forms.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/text.h"

namespace kw {

namespace {

constexpr int kWarpgroup = 128;
constexpr int64_t kBarrierBytes = 256;
constexpr double kHertz = 1.6e9;
/// What one core gets of the memory's and of L2's bandwidth.
constexpr double kMemoryBytesPerCycle = 13;
constexpr double kCacheBytesPerCycle = 36;
/// What it costs a core to leave a 32-byte sector of memory half written for a while.
constexpr double kRaggedEndCycles = 20;

int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

std::string element_is(const std::string& type) { return "using Element = " + type + ";"; }

template <class Form>
std::vector<Form> fastest_first(std::vector<Form> forms) {
  std::stable_sort(forms.begin(), forms.end(), [](const Form& a, const Form& b) { return a.seconds < b.seconds; });
  return forms;
}

MatmulForm matmul_form(const MatmulShape& shape, int columns, int cluster, bool takes_turns, int cores) {
  const bool splits = shape.element == "float";
  const bool is_fp8 = shape.element == "Float8";
  const int64_t a_bytes = int64_t{splits ? 2 : 1} * 128 * 128;
  const int64_t b_bytes = int64_t{splits || shape.has_twins ? 2 : 1} * columns * 128;
  const int64_t stages = std::min<int64_t>((kHopperSharedBytes - kBarrierBytes) / (a_bytes + b_bytes), 8);
  const int64_t tiles = shape.batches * parts(shape.rows, int64_t{128} * cluster) * parts(shape.columns, columns);
  const int64_t clusters = std::min<int64_t>(tiles, cores / cluster);

  const double products = splits ? 12 : (shape.has_twins ? 8 : 4);
  const double multiplying = 2 * products * std::max(columns / 2.0, 16 + columns / 4.0) + (splits ? 200 : 60);
  const int64_t loaded_bytes = a_bytes + b_bytes / cluster;
  const double loading = static_cast<double>(loaded_bytes) / kCacheBytesPerCycle;
  const double cycles = static_cast<double>(parts(shape.depth, is_fp8 ? 128 : 64)) * std::max(multiplying, loading);
  return {{"matmul.cuh",
           {fmt::format("static constexpr Method kMethod = Method::{};",
                        splits ? "kSplit" : (is_fp8 ? "kPromoted" : "kPlain")),
            form_number("kColumns", columns), form_number("kStages", stages), form_number("kCluster", cluster),
            form_flag("kTwins", shape.has_twins), form_flag("kTakesTurns", takes_turns),
            form_product("multiply", splits ? "Half" : shape.element, columns,
                         splits ? Operands::AInRegisters : Operands::Shared)},
           3 * kWarpgroup,
           stages * (a_bytes + b_bytes) + kBarrierBytes,
           cluster},
          fmt::format("tile=128x{} cluster={}{}", columns, cluster, takes_turns ? " turns" : ""),
          clusters * cluster,
          columns / cluster,
          static_cast<double>(parts(tiles, clusters)) * (cycles + 12 * columns + 500) / kHertz};
}

/// The units that a block takes, so that its last wave is nearly full.
int64_t block_units(int64_t units, int64_t variants, int64_t setup_units, int cores) {
  int64_t best = units;
  const auto cost = [&](int64_t each) { return parts(parts(units, each) * variants, cores) * (each + setup_units); };
  for (int64_t waves = 1; waves <= 8; ++waves) {
    const int64_t each = parts(units, std::max<int64_t>(waves * cores / variants, 1));
    if (cost(each) < cost(best)) best = each;
  }
  return best;
}

}  // namespace

CudaLaunch attention_launch(const std::string& name, const std::string& element, int head, bool is_causal,
                            int64_t heads_in_all, int64_t queries, int cores) {
  const int keys = head == 256 ? 64 : 128;
  const int query_buffers = head == 256 ? 1 : 2;
  const int stages = head == 64 ? 8 : 5;
  const bool holds_queries = head < 256;
  const Instantiation instantiation{
      "attention.cuh",
      {element_is(element), form_number("kHead", head), form_number("kKeys", keys),
       form_number("kQueryBuffers", query_buffers), form_number("kStages", stages), form_flag("kCausal", is_causal),
       form_flag("kHoldsQueries", holds_queries),
       form_product("scores", element, keys, holds_queries ? Operands::AInRegisters : Operands::Shared),
       form_product("weigh", element, head, Operands::AInRegistersBTransposed)},
      3 * kWarpgroup,
      int64_t{2} * head * (128 * query_buffers + keys * stages) + kBarrierBytes};
  const std::string map = "const __grid_constant__ TensorMap ";
  return {
      kernel_of(name, instantiation, "",
                {map + "q", map + "k", map + "v", element + "* out", "float* log_sum_exp", "i64 batches", "i64 heads",
                 "i64 queries", "i64 keys", "i64 heads_per_key", "i64 diagonal", "float scale", "i64 batch_stride",
                 "i64 head_stride", "i64 query_stride"},
                "const AttentionSizes sizes{int(batches), int(heads), int(queries), int(keys), int(heads_per_key),\n"
                "                             int(diagonal), scale, batch_stride, head_stride, query_stride};\n"
                "  attention<Form>(q, k, v, out, log_sum_exp, sizes);"),
      std::min<int64_t>(heads_in_all * parts(queries, 128), cores), keys};
}

std::vector<MatmulForm> matmul_forms(const MatmulShape& shape, int cores) {
  const bool promotes = shape.element == "float" || shape.element == "Float8";
  const int widest = promotes || shape.has_twins ? 128 : 256;
  std::vector<MatmulForm> forms;
  for (const int columns : {256, 192, 128, 112, 96, 64, 32, 16}) {
    if (columns > widest || (columns > 16 && columns >= 2 * shape.columns)) continue;
    for (const int cluster : {1, 2}) {
      if (cluster > 1 && (shape.rows <= 128 || cores < cluster)) continue;
      // Taking turns helps a little where the tensor cores are the limit, and hinders where memory is.
      const bool turns_first = promotes && shape.rows > 128;
      forms.push_back(matmul_form(shape, columns, cluster, turns_first, cores));
      if (promotes) forms.push_back(matmul_form(shape, columns, cluster, !turns_first, cores));
    }
  }
  return fastest_first(std::move(forms));
}

std::vector<RowForm> row_forms(const std::string& reduction, int64_t rows, int64_t columns, int lanes, int cores) {
  std::vector<RowForm> forms;
  const auto add = [&](int most_packs, int most_threads, int64_t rounds) {
    const int64_t packs_in_row = columns / lanes;
    const auto wanted = static_cast<int64_t>(std::bit_ceil<uint64_t>(parts(packs_in_row, most_packs)));
    const auto cluster = static_cast<int>(std::clamp<int64_t>(wanted / most_threads, 1, 8));
    const int64_t at_least = std::min<int64_t>(static_cast<int64_t>(std::bit_ceil<uint64_t>(packs_in_row)), 8);
    const auto row_threads = static_cast<int>(std::clamp<int64_t>(wanted / cluster, at_least, 512));
    const int64_t packs = parts(packs_in_row, int64_t{row_threads} * cluster);
    const int threads = row_threads > 32 ? row_threads : 128;
    const int per_core = 1024 / threads;
    const int64_t clusters = std::min(parts(rows, threads / row_threads), parts(rounds * cores * per_core, cluster));
    RowForm form{{"rows.cuh",
                  {"static constexpr Reduction kReduction = Reduction::" + reduction + ";",
                   form_number("kLanes", lanes), form_number("kPacks", std::min<int64_t>(packs, most_packs)),
                   form_number("kRowThreads", row_threads), form_number("kThreads", threads),
                   form_number("kCluster", cluster), form_flag("kStreams", packs > most_packs)},
                  threads,
                  row_threads > 32 ? threads * cluster + 16 : 0,
                  cluster,
                  per_core},
                 fmt::format("threads={}x{} packs={} blocks={}", cluster, row_threads, packs, clusters * cluster),
                 clusters * cluster};
    if (std::none_of(forms.begin(), forms.end(), [&](const RowForm& it) { return it.name == form.name; }))
      forms.push_back(std::move(form));
  };
  // A cluster is slow to start, so it takes several rows. A lone block is fastest with one.
  const int64_t length = columns / lanes;
  if (length <= 2048) add(2, 512, length <= 1024 ? 1024 : 16);
  add(4, length <= 2048 ? 512 : 256, length <= 2048 ? 1024 : 16);
  add(4, 512, 16);
  return forms;
}

std::vector<RecurrenceForm> recurrence_forms(const RecurrenceShape& shape, int cores) {
  constexpr double kExchangeCycles = 700;
  const int64_t packs = parts(shape.units, 32);
  const int64_t weights = shape.gates * packs * 4;
  std::vector<RecurrenceForm> forms;
  for (const int cluster : {2, 4, 8}) {
    const int64_t warps = parts(shape.units, int64_t{4} * cluster);
    // A cluster must lie within one group of cores, and not every group has room for two of the largest.
    const int64_t at_once = std::max(cores / cluster * 7 / 8, 1);
    for (const int64_t rows : {1, 2, 4}) {
      const int64_t registers = weights + rows * (shape.gates + 6) + 48;
      if (warps > 32 || registers > std::min<int64_t>(512 / parts(warps, 4) / 8 * 8, 255) || rows >= 2 * shape.batch)
        continue;
      const int64_t clusters = shape.directions * parts(shape.batch, rows);
      const auto row_cycles = static_cast<double>(parts(warps, 4) * (weights + packs + 16 * shape.gates + 50));
      const double cycles = std::max(row_cycles + kExchangeCycles, static_cast<double>(rows) * (row_cycles + 200));
      forms.push_back({{"recurrence.cuh",
                        {"static constexpr Cell kCell = Cell::" + shape.cell + ";", form_number("kUnits", shape.units),
                         form_number("kDirections", shape.directions), form_number("kRows", rows),
                         form_number("kCluster", cluster), form_number("kWarps", warps)},
                        static_cast<int>(32 * warps),
                        32 * rows * std::max(cluster * warps, 8 * packs) + 16 * rows,
                        cluster},
                       fmt::format("rows={} cluster={}", rows, cluster),
                       clusters * cluster,
                       static_cast<double>(parts(clusters, at_once) * shape.steps) * cycles / kHertz});
    }
  }
  return fastest_first(std::move(forms));
}

std::vector<LineForm> line_forms(const LineShape& shape, int cores) {
  const int64_t planes = parts(shape.channels, 8);
  const int64_t steps = parts(planes * static_cast<int64_t>(shape.reaches.size()), 2);
  const int64_t halves = shape.splits ? 2 : 1;
  const int64_t halo = parts(shape.reaches.back(), 64);
  const int64_t units = parts(shape.positions, 64);
  const int64_t sums = int64_t{shape.columns} / 2 * (shape.splits && steps > 5 ? 2 : 1);
  const bool scales = shape.element == "float";
  const int64_t weight_bytes = halves * steps * 32 * shape.columns;

  const double columns = shape.columns;
  const auto channels = static_cast<double>(shape.channels);
  const auto products = static_cast<double>(steps * (shape.splits ? 3 : 1));
  const double shared_cycles = products * (16 + columns / 4) + 5 * channels + 8 * columns;
  const double producing = 16 * static_cast<double>(planes) * (shape.splits ? 9 : 7) + 150;
  const double consuming = 2 * columns * (shape.instructions + 6) + 300;
  const double memory_cycles = 64 * (channels * shape.input_share + columns) * (scales ? 4 : 2) / kMemoryBytesPerCycle +
                               columns * shape.ragged_ends * kRaggedEndCycles;

  std::vector<LineForm> forms;
  for (const auto& [consumers, producers] : {std::pair{2, 2}, {3, 1}, {3, 2}, {4, 1}, {4, 2}, {2, 1}}) {
    const int threads = (consumers + producers) * kWarpgroup;
    if (sums + 56 > 65536 / threads / 8 * 8) continue;
    for (const int chunk : {32, 24, 16, 8}) {
      const int64_t fixed = weight_bytes + int64_t{272} * consumers * chunk + 4 * int64_t{shape.columns} + 128;
      const int64_t slot_bytes = halves * planes * 1024;
      const int64_t room = (kHopperSharedBytes - fixed - halo * slot_bytes) / (slot_bytes + 16);
      const int64_t slots = std::min(room, halo + int64_t{2} * consumers + int64_t{2} * producers);
      if (shape.columns % chunk != 0 || slots < std::max<int64_t>(halo + consumers, int64_t{2} * producers)) continue;
      // Each role also waits: a producer for memory, a consumer for its products and its barriers.
      const double filling = (static_cast<double>(parts(planes, 4)) * 1100 + producing) / (2 * producers);
      const double draining =
          (products * std::max(columns / 2, 24.0) + consuming / 2 + 150 * columns / chunk) / consumers;
      const double cycles =
          std::max({products * columns / 2, shared_cycles, memory_cycles, (producing + consuming) / 3});
      const double crowding = slots < halo + consumers + 2 ? 1.15 : 1;
      const double each = std::max({cycles, filling, draining}) * crowding + 0.1 * (filling + draining);
      const double setup = 6000 + static_cast<double>(weight_bytes) / 6;
      const int64_t taken = block_units(units, shape.variants, halo + static_cast<int64_t>(setup / each), cores);
      const int64_t blocks = parts(units, taken) * shape.variants;
      const std::string element = scales ? "Half" : shape.element;
      forms.push_back(
          {{"convolution.cuh",
            {element_is(element), form_number("kColumns", shape.columns), form_number("kPlanes", planes),
             form_number("kTaps", static_cast<int64_t>(shape.reaches.size())), form_number("kHalo", halo),
             form_number("kSlots", slots), form_number("kConsumers", consumers), form_number("kProducers", producers),
             form_number("kChunk", chunk), form_number("kUnits", units), form_number("kBlockUnits", taken),
             form_number("kVariants", shape.variants), form_flag("kScales", scales), form_flag("kSplits", shape.splits),
             "DEVICE static int reach(int tap) {\n    constexpr int kReaches[] = {" + join_numbers(shape.reaches) +
                 "};\n    return kReaches[tap];\n  }",
             form_product("multiply", element, shape.columns, Operands::Shared)},
            threads,
            fixed + (slots + halo) * slot_bytes + 16 * slots},
           fmt::format("columns={} warpgroups={}+{} chunk={}", shape.columns, consumers, producers, chunk),
           blocks,
           static_cast<double>(parts(blocks, cores)) * (setup + static_cast<double>(taken + halo) * each) / kHertz});
      if (crowding == 1) break;
    }
  }
  return fastest_first(std::move(forms));
}

}  // namespace kw
