#pragma once

#include "compiler/compiler.h"
#include "judge/options.h"
#include "judge/process/worker.h"
#include "search/tuning/precision.h"

namespace kw {

/// What a file is built for, beyond the task as it stands.
struct CaptureOptions {
  /// Axes of the inputs whose sizes are known only at run time: "x:0", or "auto" for batches and sequences.
  std::vector<std::string> dynamic_axes;
  bool is_frozen = false;
  /// For a dataset's row: the file has no guards, and is judged at the task's own sizes only.
  bool is_lean = false;
};

struct Capture {
  SourceGraph graph;
  Tf32Permission permission;
  std::string json;    ///< that `graph` was read from
  std::string itself;  ///< a file whose new model is the task's own; empty if there can be none
  /// With run-time sizes: sets of the inputs' shapes at which the file must work too.
  std::vector<std::vector<FixedShape>> other_shapes;
};

/// Of the worker that traces the task.
const char* capturing_module(const Task& task);

/// Traces the task on fake tensors in a worker of its own. Throws WorkerFailure.
Capture capture(ForkServer& server, const Task& task, double timeout_s, const CaptureOptions& options = {});

/// The machine's GPU; the H100 where there is none.
const Chip& chip_of(const Machine& machine);

/// The chip to compile for: the one `named`, else the machine's.
const Chip& chip_for(const std::string& named, const Machine& machine);

/// For a JAX task on a GPU, adds to `choices` which of Pallas's back ends to write for, unless they name one that the
/// installed JAX has. Gives that decision.
std::optional<Decision> settle_back_end(Choices& choices, const Task& task, const Chip& chip, const Machine& machine);

}  // namespace kw
