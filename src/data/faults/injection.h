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
  int block = 0;
  std::string symptom;  ///< the diagnosis that showed it; empty if it was dropped
  std::string reason;   ///< why it was dropped
  int64_t attempt = 0;
};

std::vector<FaultSubject> fault_subjects();

/// The subject's kernel with the fault in it, or with none.
std::string kernel_of(const FaultSubject& subject, const Fault* fault, int block);

/// Throws a UserError for a name that is no kind of fault.
void check_kinds(const std::vector<std::string>& kinds);

/// Judges each kernel as it is and with each fault. A fault is kept, in the archive, only if the kernel passes without
/// it and the judge finds what it should cause. `local_chip` is this machine's, if it has one.
std::vector<Injection> inject_faults(const DataContext& context, const Hear& hear, const InjectionOptions& options,
                                     const std::string& local_chip);

}  // namespace kw
