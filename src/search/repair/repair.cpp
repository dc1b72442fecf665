#include "search/repair/repair.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <set>

#include "judge/reply/reply.h"
#include "search/repair/launch_edit.h"

namespace kw {
namespace {

constexpr int max_judgings = 24;
constexpr int64_t min_dot_extent = 16;
constexpr int64_t max_warps = 32;

bool is_block_size(const std::string& name) {
  return name.starts_with('B') || name.starts_with("block") || name.find("BLOCK") != std::string::npos ||
         name.find("TILE") != std::string::npos;
}

/// What may help, the most likely first.
std::vector<SettingChange> remedies(const std::string& kind, const KernelProfile& kernel) {
  std::vector<std::pair<std::string, int64_t>> blocks;
  for (const auto& setting : kernel.settings) {
    if (setting.second > 0 && is_block_size(setting.first)) blocks.emplace_back(setting);
  }
  std::stable_sort(blocks.begin(), blocks.end(), [](const auto& a, const auto& b) { return a.second > b.second; });

  std::vector<SettingChange> changes;
  const auto propose = [&](const std::string& name, auto new_value) {
    const auto setting = kernel.settings.find(name);
    if (setting == kernel.settings.end() || setting->second < 1) return;
    const auto to = static_cast<int64_t>(new_value(setting->second));
    if (to >= 1 && to != setting->second) changes.push_back({kernel.name, name, setting->second, to});
  };
  const auto propose_blocks = [&](auto new_value) {
    for (const auto& block : blocks) propose(block.first, new_value);
  };
  const auto halved = [](int64_t value) { return value / 2; };

  if (kind == "shared_memory") propose("num_stages", [](int64_t stages) { return stages - 1; });
  if (kind == "register_spill") propose("num_warps", [](int64_t warps) { return std::min(2 * warps, max_warps); });
  static const std::set<std::string> kTooLarge{"shared_memory", "register_spill", "block_too_large", "ub_overflow",
                                               "l0_overflow",   "l0c_overflow",   "l1_overflow",     "vmem_overflow"};
  if (kTooLarge.contains(kind)) propose_blocks(halved);
  if (kind == "too_many_threads") propose("num_warps", halved);
  if (kind == "warps_not_power_of_two") propose("num_warps", [](uint64_t warps) { return std::bit_floor(warps); });
  if (kind == "range_not_power_of_two") propose_blocks([](uint64_t extent) { return std::bit_ceil(extent); });
  if (kind == "dot_too_small") propose_blocks([](int64_t extent) { return std::max(extent, min_dot_extent); });
  if (kind == "grid_too_large") propose_blocks([](int64_t extent) { return 2 * extent; });
  return changes;
}

std::vector<SettingChange> remedies(const Verdict& verdict) {
  std::vector<SettingChange> changes;
  for (const Diagnosis& found : verdict.diagnosis) {
    const bool is_spill = found.kind == "register_spill";
    if (is_spill != (verdict.status == Status::pass)) continue;
    for (const KernelProfile& kernel : verdict.kernels) {
      // A launch that raised was never counted.
      if (is_spill ? kernel.name != found.kernel : kernel.launches > 0) continue;
      for (SettingChange& change : remedies(found.kind, kernel)) changes.push_back(std::move(change));
    }
  }
  return changes;
}

int64_t spilled_bytes(const Verdict& verdict) {
  int64_t bytes = 0;
  for (const KernelProfile& kernel : verdict.kernels) bytes += kernel.spill_bytes.value_or(0);
  return bytes;
}

bool is_better(const Verdict& tried, const Verdict& best) {
  if (tried.status != Status::pass || best.status != Status::pass) return tried.status == Status::pass;
  if (tried.candidate && best.candidate && tried.candidate->ms > best.candidate->interval_ms.high) return false;
  return spilled_bytes(tried) < spilled_bytes(best);
}

struct Search {
  /// Depth first, because one edit often uncovers the next fault. True once nothing is left to mend.
  bool mend(const Repair& current) {
    if (is_better(current.verdict, best.verdict)) best = current;
    const std::vector<SettingChange> changes = remedies(current.verdict);
    if (changes.empty()) return current.verdict.status == Status::pass;
    for (const SettingChange& change : changes) {
      for (const std::string& text : edits_for(current.text, change)) {
        if (tried.size() >= max_judgings || !tried.insert(text).second) continue;
        const std::string description =
            fmt::format("{}: {} from {} to {}", change.kernel, change.name, change.from, change.to);
        if (options.progress) options.progress("trying " + description);
        Repair next{text, judge.judge(task, {name, text}, options), current.changes};
        next.changes.push_back(description);
        if (mend(next)) return true;
      }
    }
    return false;
  }

  Judge& judge;
  const Task& task;
  const std::string& name;
  const JudgeOptions& options;
  Repair best;
  std::set<std::string> tried;
};

}  // namespace

Repair repair(Judge& judge, const Task& task, const Source& candidate, const JudgeOptions& options) {
  // Without a GPU, only compiling for one shows shared memory and spills.
  JudgeOptions compiling = options;
  if (compiling.chip.empty()) compiling.chip = "h100";
  const std::string code = code_in_reply(candidate.text, candidate_class(task)).value_or(candidate.text);
  const Repair original{code, judge.judge(task, {candidate.name, code}, compiling), {}};
  Search search{judge, task, candidate.name, compiling, original, {code}};
  search.mend(original);
  search.best.before = original.verdict;
  return search.best;
}

}  // namespace kw
