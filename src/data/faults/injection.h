#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/faults/fault_subject.h"
#include "data/generation_options.h"
#include "data/hearing.h"
#include "data/tasks/task_facts.h"

namespace kw {

struct Injection {
  std::string subject;
  std::string kind;
  std::string chip;
  int block = 0;        ///< 0 for a kernel from the archive
  std::string symptom;  ///< the diagnosis that showed it; empty if it was dropped
  std::string reason;   ///< why it was dropped
  int64_t attempt = 0;
};

/// Judges a kernel with a fault in it, and completes `fault`. That is kept, in the archive, only if the verdict
/// `without` it is a pass, the judge finds what it should cause, and a mean error is `least_excess` times its limit.
Injection try_fault(Archive& archive, const Hear& hear, Injection fault, Hearing hearing,
                    const nlohmann::ordered_json& without, double least_excess = 0);

std::vector<FaultSubject> fault_subjects();

/// The subject's kernel with the fault in it, or with none.
std::string kernel_of(const FaultSubject& subject, const Fault* fault, int block);

/// Judges each subject as it is, and tries each of its faults. `local_chip` is this machine's, if it has one.
std::vector<Injection> inject_faults(const DataContext& context, const Hear& hear, const InjectionOptions& options,
                                     const std::string& local_chip);

}  // namespace kw
