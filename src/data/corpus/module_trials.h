#pragma once

#include <string>

#include "data/corpus/source_tree.h"
#include "judge/options.h"
#include "judge/process/worker.h"

namespace kw {

struct TriedModule {
  Task task;                ///< in KernelBook's dialect; only if there is no `fault`
  std::string fault;        ///< the last one met
  bool is_as_used = false;  ///< its sizes are those of one of the tree's models, and no guess
};

/// Looks, by trial in the sandbox, for constructor arguments and inputs with which the module is a task.
/// `credit` becomes the task's first comment. The search ends after `budget_s`.
TriedModule try_module(ForkServer& server, const ExtractedModule& module, const std::string& credit, double budget_s);

}  // namespace kw
