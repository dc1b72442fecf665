#include "compiler/tile/overlap.h"

#include <algorithm>

namespace kw {

namespace {

/// The loads of settled buffers that come before any loop, and what they are computed from.
std::set<tile::Value> early_values(const tile::Program& program, const std::set<std::string>& settled) {
  const auto end = std::find_if(program.body.begin(), program.body.end(),
                                [](const tile::Statement& it) { return it.as<tile::Loop>() != nullptr; });
  std::set<tile::Value> known;
  for (auto it = program.body.begin(); it != end; ++it) {
    const auto* load = it->as<tile::Load>();
    const std::vector<tile::Value> read = reads(*it);
    if (it->result >= 0 && (load == nullptr || settled.contains(program.buffers[load->buffer].name)) &&
        std::all_of(read.begin(), read.end(), [&](tile::Value value) { return known.contains(value); })) {
      known.insert(it->result);
    }
  }
  std::set<tile::Value> early;
  for (auto it = std::make_reverse_iterator(end); it != program.body.rend(); ++it) {
    if (it->as<tile::Load>() != nullptr && known.contains(it->result)) early.insert(it->result);
    if (!early.contains(it->result)) continue;
    for (const tile::Value value : reads(*it)) early.insert(value);
  }
  return early;
}

bool multiplies(const std::vector<tile::Statement>& body) {
  return std::ranges::any_of(body, [](const tile::Statement& it) {
    return it.as<tile::Dot>() != nullptr || (it.as<tile::Loop>() != nullptr && multiplies(it.as<tile::Loop>()->body));
  });
}

}  // namespace

Launches overlapped(Launches all, const std::set<std::string>& settled) {
  for (Launch& launch : all.launches) {
    std::vector<tile::Statement>& body = launch.program.body;
    // Started early, a dot's few long programs would crowd onto the cores that happen to be free.
    if (multiplies(body)) continue;
    const std::set<tile::Value> early = early_values(launch.program, settled);
    const auto is_early = [&](const tile::Statement& it) { return early.contains(it.result); };
    body.insert(std::stable_partition(body.begin(), body.end(), is_early), {tile::Await{}});
  }
  return all;
}

}  // namespace kw
