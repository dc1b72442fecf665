#include "compiler/tiler/overlap.h"

#include <algorithm>

#include "compiler/tiler/prefetch.h"

namespace kw {

namespace {

/// Of the chips that overlap launches, roughly.
constexpr int64_t kSharedBytes = int64_t{228} << 10;
constexpr int64_t kCores = 132;

bool multiplies(const std::vector<tile::Statement>& body) {
  return std::ranges::any_of(body, [](const tile::Statement& it) {
    return it.as<tile::Dot>() != nullptr || (it.as<tile::Loop>() != nullptr && multiplies(it.as<tile::Loop>()->body));
  });
}

/// The values that follow from settled buffers alone, up to the first loop that is not written out.
std::set<tile::Value> known_values(const tile::Program& program, const std::set<std::string>& settled) {
  std::set<tile::Value> known;
  for (const tile::Statement& it : program.body) {
    const auto* loop = it.as<tile::Loop>();
    if (loop != nullptr && loop->unroll == 1) break;
    if (loop != nullptr) continue;
    const auto* load = it.as<tile::Load>();
    if (it.result >= 0 && (load == nullptr || settled.contains(program.buffers[load->buffer].name)) &&
        std::ranges::all_of(reads(it), [&](tile::Value value) { return known.contains(value); })) {
      known.insert(it.result);
    }
  }
  return known;
}

/// The known values that are loaded or `wanted`, and what they are computed from.
std::set<tile::Value> early_values(const tile::Program& program, const std::set<tile::Value>& known,
                                   const std::vector<tile::Statement>& wanted) {
  std::set<tile::Value> early;
  for (const tile::Statement& it : wanted) std::ranges::copy(reads(it), std::inserter(early, early.end()));
  for (auto it = program.body.rbegin(); it != program.body.rend(); ++it) {
    if (it->as<tile::Load>() != nullptr && known.contains(it->result)) early.insert(it->result);
    if (!early.contains(it->result)) continue;
    for (const tile::Value value : reads(*it)) early.insert(value);
  }
  return early;
}

/// Started early, a dot's few long programs would crowd onto the cores that happen to be free, unless their shared
/// memory leaves no room for that.
bool spreads_evenly(const tile::Program& program) {
  if (is_run_time(program.grid) || fixed(program.grid) > 2 * kCores) return false;
  const int64_t each = ceil_div(fixed(program.grid), kCores);
  return bytes_in_a_step(program) * (program.stages - 1) * (each + 1) > kSharedBytes;
}

/// Attention of a few queries over a cache loses nothing by the further stages that make it spread evenly.
void deepen_few_queries(tile::Program& program) {
  constexpr int kMostStages = 6;
  const tile::Statement* loop = dot_loop_of(program);
  if (loop == nullptr || program.stages < 3 || typical(program.grid) <= kCores) return;
  const auto has_few_rows = [&](const tile::Statement& it) {
    return it.as<tile::Dot>() != nullptr && program.values[it.result].shape[0] == 16;
  };
  if (std::ranges::count_if(loop->as<tile::Loop>()->body, has_few_rows) != 2) return;
  const int given = program.stages;
  while (program.stages < kMostStages && !spreads_evenly(program)) ++program.stages;
  if (!spreads_evenly(program)) program.stages = given;
}

/// Weights that pass through the L2 cache once would push out the next kernels' code and operands.
void stream_past_cache(const tile::Program& program, tile::Statement& statement) {
  constexpr int64_t kFewestBytes = 1 << 20;
  auto* load = std::get_if<tile::Load>(&statement.instruction);
  if (load == nullptr) return;
  const tile::Buffer& buffer = program.buffers[load->buffer];
  const int64_t elements = typical(element_count(buffer.shape));
  const int64_t loaded = element_count(program.values[statement.result].shape) * typical(program.grid);
  if (elements * byte_size(buffer.dtype) >= kFewestBytes && loaded < 2 * elements) load->reuse = tile::Reuse::Never;
}

}  // namespace

Launches overlapped(Launches all, const std::set<std::string>& settled) {
  for (Launch& launch : all.launches) {
    std::vector<tile::Statement>& body = launch.program.body;
    deepen_few_queries(launch.program);
    if (multiplies(body) && !spreads_evenly(launch.program)) continue;
    const std::set<tile::Value> known = known_values(launch.program, settled);
    std::vector<tile::Statement> ahead = prefetches(launch.program, known);
    const std::set<tile::Value> early = early_values(launch.program, known, ahead);
    const auto is_early = [&](const tile::Statement& it) { return early.contains(it.result); };
    for (tile::Statement& it : body) {
      if (is_early(it)) stream_past_cache(launch.program, it);
    }
    ahead.push_back({tile::Await{}});
    body.insert(std::stable_partition(body.begin(), body.end(), is_early), ahead.begin(), ahead.end());
  }
  return all;
}

}  // namespace kw
