#include "data/faults/archive_faults.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>

#include "base/digest.h"
#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "data/answers.h"
#include "data/faults/fault_kinds.h"
#include "data/faults/mutations.h"
#include "data/formats/export_options.h"
#include "data/json_view.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

constexpr size_t kReportEvery = 20;
/// So many kinds change only the last block, and nothing where the sizes divide evenly.
constexpr int kSpareTries = 4;
/// A mean error of less than this many times its limit may stay under it with other inputs.
constexpr double kLeastExcess = 4;

/// A fault of speed or of resources needs a verdict that could have shown it in the kernel without the fault.
bool can_show(const FaultKind& kind, const Record& pass) {
  const nlohmann::ordered_json& kernels = value_at(pass.verdict, "kernels");
  const auto any_has = [&](std::string_view field) {
    return std::any_of(kernels.begin(), kernels.end(), [&](auto& kernel) { return !value_at(kernel, field).empty(); });
  };
  if (needs_counters(kind.symptom)) return any_has("counters");
  return (kind.symptom != "register_spill" && kind.symptom != "shared_memory") || any_has("registers");
}

std::string key_of(const Record& pass) { return FactBook::key_of(pass.task) + digest(pass.code); }

}  // namespace

std::vector<Injection> inject_into(Archive& archive, const Hear& hear, const Record& pass,
                                   const InjectionOptions& options) {
  const std::string chip = text_at(pass.environment, "chip");
  const bool is_for_npu = !chip.empty() && chip_named(chip).npu;
  nlohmann::ordered_json without = pass.verdict;
  without["attempt"] = pass.number;
  std::vector<Injection> tried;
  int shown = 0;
  // Errors from a compiler always show, and would crowd out the faults that take thought to find.
  int errors_left = options.kinds.empty() ? (options.per_kernel + 3) / 4 : options.per_kernel;
  for (const Mutant& mutant : mutants_of(pass.code, is_for_npu ? Target::Ascend : target_in(pass.code))) {
    if (shown == options.per_kernel || std::ssize(tried) == 2 * options.per_kernel + kSpareTries) break;
    const FaultKind& kind = fault_kind_named(mutant.kind);
    if (!ExportOptions::is_among(std::string(kind.name), options.kinds) || !can_show(kind, pass)) continue;
    if (!kind.symptom.empty() && kind.symptom != "register_spill" && errors_left-- <= 0) continue;
    Hearing hearing{pass.task, mutant.code, fmt::format("{}{}", kFaultAuthor, kind.name), chip,
                    needs_counters(kind.symptom)};
    hearing.seeks_failure = kind.symptom.empty();
    tried.push_back(try_fault(archive, hear, {short_name_of(pass.task), std::string(kind.name), chip}, hearing, without,
                              kLeastExcess));
    shown += tried.back().symptom.empty() ? 0 : 1;
  }
  return tried;
}

std::vector<Injection> inject_into_archive(const DataContext& context, const Hear& hear,
                                           const InjectionOptions& options, int jobs) {
  Archive& archive = context.archive;
  std::map<std::string, int64_t> latest;  // pass of each program
  std::map<int64_t, std::string> keys;
  for (const int64_t number : archive.attempt_numbers()) {
    const Record record = read_record(archive, number);
    if (record.is_injected() || record.is_private() || standing_of(record) == Standing::bad) continue;
    if (ExportOptions::is_among(record.author, options.authors)) latest[keys[number] = key_of(record)] = number;
  }
  if (latest.empty()) throw UserError("the archive has no such kernel that passes");
  std::vector<Injection> all;
  for (const InjectedFault& fault : archive.faults()) {
    const Record record = read_record(archive, fault.attempt);
    const auto key = keys.find(record.parent.value_or(0));
    if (key == keys.end() || !ExportOptions::is_among(fault.kind, options.kinds)) continue;
    latest.erase(key->second);
    all.push_back({short_name_of(record.task), fault.kind, fault.chip, static_cast<int>(fault.block), fault.symptom, "",
                   fault.attempt});
  }
  const std::vector<std::pair<std::string, int64_t>> passes(latest.begin(), latest.end());
  context.progress(
      fmt::format("{} to break; {} from before", counted(passes.size(), "program"), counted(all.size(), "fault")));
  std::vector<std::vector<Injection>> found(passes.size());
  std::atomic<size_t> done = 0;
  parallel_for(passes.size(), jobs, [&](size_t i) {
    found[i] = inject_into(archive, hear, read_record(archive, passes[i].second), options);
    if (const size_t count = ++done; count % kReportEvery == 0)
      context.progress(fmt::format("{} of {} done", count, passes.size()));
  });
  for (const std::vector<Injection>& some : found) all.insert(all.end(), some.begin(), some.end());
  return all;
}

}  // namespace kw
