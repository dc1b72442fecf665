#include "data/faults/injection.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/json_view.h"
#include "data/record.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kBlocks{32, 64, 128, 256};
constexpr int kTail = 19;
constexpr size_t kReportEvery = 20;

struct FaultKind {
  std::string_view name;
  std::string_view symptom;  ///< the diagnosis that it should cause; empty for a wrong output or a stray access
  std::string_view account;
};

constexpr FaultKind kKinds[] = {
    {"tail_mask", "", "The block reaches past the tensor's edge, and a mask does not stop it there."},
    {"short_grid", "", "The grid is rounded down, so no program takes the partial block."},
    {"short_loop", "", "The loop ends at the last whole block, and leaves out the partial one."},
    {"stride", "", "An offset uses a stride that is not the tensor's."},
    {"causal_boundary", "", "The causal mask is off by one, so each query sees the next key."},
    {"missing_rescale", "", "The accumulator is not rescaled when the running maximum grows."},
    {"unstable_softmax", "", "The maximum is not subtracted, so the exponentials leave the range of their type."},
    {"rotation_sign", "", "One half is rotated the wrong way."},
    {"missing_scale", "", "One product of FP8 values is not scaled."},
    {"fp8_format", "", "The operands are rounded to E5M2, which has one bit less than the reference's E4M3."},
    {"padding_counted", "", "Masked lanes load zero, which is not zero once the mean is subtracted."},
    {"sample_variance", "", "The variance is divided by one less than the width."},
    {"missing_bias", "", "The bias is left out, which shows only once it is no longer zero."},
    {"low_precision", "", "A float32 value passes through float16."},
    {"oversized_tile", "shared_memory", "The tiles of all the pipeline's stages do not fit in shared memory together."},
    {"too_many_stages", "shared_memory", "Each stage of the pipeline holds its own tiles in shared memory."},
    {"huge_block", "block_too_large", "One block is asked to hold far more than a program can."},
    {"spill", "register_spill", "One warp holds a whole large block, which is more than 255 registers a thread."},
    {"misaligned_descriptor", "tma_misaligned", "The rows are not padded, so their stride is no multiple of 16 bytes."},
    {"bank_conflict", "bank_conflicts", "The tile is not swizzled, so a column of it lies in a single bank."},
    {"uncoalesced", "uncoalesced_access", "The lanes of a warp run along the channels, which are a row apart."},
    {"small_dot", "dot_too_small", "The block of the summed axis is shorter than one tensor-core instruction."},
    {"odd_block", "range_not_power_of_two", "The tensor's own extent is used as the block's."},
    {"odd_warps", "warps_not_power_of_two", "The launch asks for a number of warps that no layout has."},
    {"runtime_block", "not_constexpr", "A block size is passed as an ordinary argument."},
    {"python_global", "global_variable", "A constant of the module is a plain Python number."},
    {"scalar_pointer", "shape_mismatch", "The pointer lacks its block of offsets, which the mask has."},
    {"mixed_types", "type_mismatch", "Two values that must have one type do not."},
    {"missing_function", "no_such_function", "The function is PyTorch's or NumPy's, not Triton's."},
    {"python_syntax", "unsupported_syntax", "The construct is legal Python, but has no meaning in a kernel."},
};

const FaultKind& kind_named(std::string_view name) {
  for (const FaultKind& kind : kKinds) {
    if (kind.name == name) return kind;
  }
  throw UserError(fmt::format("unknown kind of fault '{}': choose from {}", name,
                              join(kKinds, ", ", [](const FaultKind& kind) { return kind.name; })));
}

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

/// Empty if the verdict does not show the fault.
std::string symptom_in(const Json& verdict, const FaultKind& kind) {
  for (const Json& diagnosis : value_at(verdict, "diagnosis")) {
    std::string found = text_at(diagnosis, "kind");
    if (kind.symptom.empty() ? is_wrong_output(found) : found == kind.symptom) return found;
  }
  return "";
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

Injection inject(Archive& archive, const Hear& hear, const Specimen& specimen, const Fault& fault) {
  Injection result{std::string(specimen.subject->name), std::string(fault.kind), specimen.chip, specimen.block};
  const FaultKind& kind = kind_named(fault.kind);
  const auto dropped = [&](const std::string& reason, const Json& verdict) {
    result.reason = verdict.is_null()
                        ? reason
                        : fmt::format("{} ({}: {})", reason, text_at(verdict, "status"), text_at(verdict, "message"));
    return result;
  };
  if (specimen.verdict.is_null()) return dropped("it shows only in that GPU's own counters", {});
  if (specimen.verdict.at("status") != "pass") return dropped("the kernel fails without it", specimen.verdict);
  if (!symptom_in(specimen.verdict, kind).empty()) return dropped("it shows without the fault too", {});
  Hearing hearing = specimen.hearing(&fault);
  hearing.parent = number_at(specimen.verdict, "attempt");
  const Json verdict = hear(hearing);
  if (symptom_in(verdict, kind).empty()) return dropped("it did not show", verdict);
  if (!hearing.parent || !number_at(verdict, "attempt")) return dropped("it could not be archived", {});
  result.symptom = symptom_in(verdict, kind);
  result.attempt = verdict.at("attempt");
  archive.add_fault(
      {result.attempt, result.kind, result.symptom, std::string(kind.account), specimen.chip, specimen.block});
  return result;
}

}  // namespace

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

void check_kinds(const std::vector<std::string>& kinds) {
  for (const std::string& kind : kinds) kind_named(kind);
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
