#include "kernels/sm90/convolution_forms.h"

#include <fmt/core.h>

#include "base/text.h"
#include "kernels/sm90/machine.h"

namespace kw::sm90 {

namespace {

/// What it costs a core to leave a 32-byte sector of memory half written for a while.
constexpr double kRaggedEndCycles = 20;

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
    if (std::max<int64_t>(sums + (shape.columns > shape.span ? shape.span - 1 : 0), shape.span * 3 / 2) + 56 >
        65536 / threads / 8 * 8)
      continue;
    for (const int chunk : {std::max(shape.span, 32), 24, 16, 8}) {
      // Two threads share a position's chunk, unless it is one span.
      if (chunk != shape.span && chunk / 2 % shape.span != 0) continue;
      const int64_t fixed = weight_bytes + int64_t{272} * consumers * chunk + 4 * int64_t{shape.columns} + 128;
      const int64_t slot_bytes = halves * planes * 1024;
      const int64_t room = (kSharedBytes - fixed - halo * slot_bytes) / (slot_bytes + 16);
      const int64_t slots = std::min(room, halo + int64_t{2} * consumers + int64_t{2} * producers);
      if (shape.columns % chunk != 0 || slots < std::max<int64_t>(halo + consumers, int64_t{2} * producers)) continue;
      // Each role also waits: a producer for memory, a consumer for its products and its barriers.
      const double filling = (static_cast<double>(parts(planes, 4)) * 1100 + producing) / (2 * producers);
      const double draining =
          (products * std::max(columns / 2, 24.0) + consuming / (chunk == shape.span ? 1 : 2) + 150 * columns / chunk) /
          consumers;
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
            {form_type("Element", element), form_number("kColumns", shape.columns), form_number("kPlanes", planes),
             form_number("kTaps", static_cast<int64_t>(shape.reaches.size())), form_number("kHalo", halo),
             form_number("kSlots", slots), form_number("kConsumers", consumers), form_number("kProducers", producers),
             form_number("kChunk", chunk), form_number("kVariants", shape.variants), form_flag("kScales", scales),
             form_flag("kSplits", shape.splits),
             "DEVICE static int reach(int tap) {\n    constexpr int kReaches[] = {" + join_numbers(shape.reaches) +
                 "};\n    return kReaches[tap];\n  }",
             form_product("multiply", element, shape.columns, {})},
            threads,
            fixed + (slots + halo) * slot_bytes + 16 * slots},
           fmt::format("columns={} warpgroups={}+{} chunk={}", shape.columns, consumers, producers, chunk),
           std::max(parts(units, taken), shape.may_grow ? cores / shape.variants : 0),
           static_cast<double>(parts(blocks, cores)) * (setup + static_cast<double>(taken + halo) * each) / kHertz});
      if (crowding == 1) break;
    }
  }
  return fastest_first(std::move(forms));
}

}  // namespace kw::sm90
