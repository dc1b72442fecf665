#include "data/faults/injection.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/faults/fault_kinds.h"
#include "data/json_view.h"
#include "data/record.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kBlocks{32, 64, 128, 256};
constexpr int kTail = 19;
constexpr size_t kReportEvery = 20;

std::string filled(std::string_view pattern, int block) {
  std::string text(pattern);
  const std::pair<std::string_view, int> values[] = {
      {"$BLOCK", block}, {"$WARPS", block >= 128 ? 8 : 4}, {"$LENGTH", block + kTail}};
  for (const auto& [name, value] : values) {
    for (size_t at = 0; (at = text.find(name, at)) != std::string::npos;) {
      text.replace(at, name.size(), std::to_string(value));
    }
  }
  return text;
}

struct Specimen {
  const FaultSubject* subject;
  std::string chip;
  int block;
  std::vector<const Fault*> faults;
  Json verdict;  ///< on the kernel as it is

  Hearing hearing(const Fault* fault) const {
    return {{{fmt::format("{}.py", subject->name), filled(subject->task, block)}},
            kernel_of(*subject, fault, block),
            fault == nullptr ? "template" : fmt::format("{}{}", kFaultAuthor, fault->kind),
            chip,
            subject->needs_gpu};
  }
};

std::vector<Specimen> specimens_of(const std::vector<FaultSubject>& subjects, const InjectionOptions& options) {
  std::vector<std::pair<std::string, int>> variants;
  for (size_t i = 0; i < kBlocks.size() && options.blocks.empty(); ++i) {
    variants.emplace_back(options.chips.at(i % options.chips.size()), kBlocks[i]);
  }
  for (const int block : options.blocks) {
    if (std::count(kBlocks.begin(), kBlocks.end(), block) == 0) throw UserError("a block is 32, 64, 128 or 256");
    for (const std::string& chip : options.chips) variants.emplace_back(chip, block);
  }
  std::vector<Specimen> specimens;
  for (const FaultSubject& subject : subjects) {
    const auto names_it = [&](const std::string& word) { return subject.name.find(word) != std::string_view::npos; };
    if (!options.operations.empty() && std::none_of(options.operations.begin(), options.operations.end(), names_it)) {
      continue;
    }
    std::vector<const Fault*> faults;
    for (const Fault& fault : subject.faults) {
      const bool is_asked = std::count(options.kinds.begin(), options.kinds.end(), fault.kind) > 0;
      if (options.kinds.empty() || is_asked) faults.push_back(&fault);
    }
    for (const auto& [chip, block] : variants) {
      if (!faults.empty()) specimens.push_back({&subject, chip, block, faults});
    }
  }
  if (specimens.empty()) {
    throw UserError("no kernel has such a fault; the operations are " +
                    join(subjects, ", ", [](const FaultSubject& subject) { return subject.name; }));
  }
  return specimens;
}

/// Whether an error past its limit is what failed the candidate, though the mean is under `excess` times its own. Then
/// a few elements decided, or a narrow margin, and other inputs may have neither.
bool fails_narrowly(const Json& verdict, double excess) {
  const bool is_for_error = text_at(verdict, "message").find(", and the limit ") != std::string::npos;
  return is_for_error &&
         number_at(verdict, "error.candidate.mean") < excess * number_at(verdict, "error.limit.mean").value_or(0);
}

Injection inject(Archive& archive, const Hear& hear, const Specimen& specimen, const Fault& fault) {
  Injection result{std::string(specimen.subject->name), std::string(fault.kind), specimen.chip, specimen.block};
  if (specimen.verdict.is_null()) {
    result.reason = "it shows only in that GPU's own counters";
    return result;
  }
  return try_fault(archive, hear, result, specimen.hearing(&fault), specimen.verdict);
}

}  // namespace

Injection try_fault(Archive& archive, const Hear& hear, Injection fault, Hearing hearing, const Json& without,
                    double least_excess) {
  const FaultKind& kind = fault_kind_named(fault.kind);
  const auto dropped = [&](const std::string& reason, const Json& verdict) {
    fault.reason = verdict.is_null()
                       ? reason
                       : fmt::format("{} ({}: {})", reason, text_at(verdict, "status"), text_at(verdict, "message"));
    return fault;
  };
  if (without.at("status") != "pass") return dropped("the kernel fails without it", without);
  if (!symptom_in(without, kind).empty()) return dropped("it shows without the fault too", {});
  hearing.parent = number_at(without, "attempt");
  const Json verdict = hear(hearing);
  if (symptom_in(verdict, kind).empty()) return dropped("it did not show", verdict);
  if (fails_narrowly(verdict, least_excess)) return dropped("it is too slight to show on every seed", verdict);
  if (!hearing.parent || !number_at(verdict, "attempt")) return dropped("it could not be archived", {});
  fault.symptom = symptom_in(verdict, kind);
  fault.attempt = verdict.at("attempt");
  archive.add_fault({fault.attempt, fault.kind, fault.symptom, std::string(kind.account), fault.chip, fault.block});
  return fault;
}

std::vector<FaultSubject> fault_subjects() {
  return {attention_subject(), rope_subject(), staged_rope_subject(), swiglu_subject(), layer_norm_subject()};
}

std::string kernel_of(const FaultSubject& subject, const Fault* fault, int block) {
  std::string text(subject.kernel);
  for (const auto& [right, wrong] : fault == nullptr ? decltype(fault->edits){} : fault->edits) {
    const size_t at = text.find(right);
    ensure(at != std::string::npos && at == text.rfind(right), "a fault's edit has one place in its kernel");
    text.replace(at, right.size(), wrong);
  }
  return filled(text, block);
}

std::vector<Injection> inject_faults(const DataContext& context, const Hear& hear, const InjectionOptions& options,
                                     const std::string& local_chip) {
  const std::vector<FaultSubject> subjects = fault_subjects();
  std::vector<Specimen> specimens = specimens_of(subjects, options);
  context.progress("judging " + counted(specimens.size(), "kernel as it is", "kernels as they are"));
  parallel_for(specimens.size(), context.jobs, [&](size_t i) {
    Specimen& specimen = specimens[i];
    if (specimen.subject->needs_gpu && specimen.chip != local_chip) return;
    const Hearing hearing = specimen.hearing(nullptr);
    specimen.verdict = hear(hearing);
    if (specimen.verdict.at("status") != "pass") return;
    context.archive.add_task({hearing.task.source.name, hearing.task.source.text, "", {.is_synthetic = true}});
  });
  std::vector<std::pair<const Specimen*, const Fault*>> work;
  for (const Specimen& specimen : specimens) {
    for (const Fault* fault : specimen.faults) work.emplace_back(&specimen, fault);
  }
  std::vector<Injection> results(work.size());
  std::atomic<size_t> done = 0;
  parallel_for(work.size(), context.jobs, [&](size_t i) {
    results[i] = inject(context.archive, hear, *work[i].first, *work[i].second);
    const size_t count = ++done;
    if (count % kReportEvery == 0) context.progress(fmt::format("{} of {} faults tried", count, work.size()));
  });
  return results;
}

}  // namespace kw
