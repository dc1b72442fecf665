#pragma once

#include "compiler/host/work.h"
#include "compiler/targets/pallas/pallas_ops.h"
#include "compiler/targets/pallas/strided.h"

namespace kw {

/// `array`, of this shape, with the access's slices taken and its variables in this order, in the shape `result`.
std::string strided_text(const std::string& array, const FixedShape& shape, const Strided& access,
                         const std::vector<int>& variables, const FixedShape& result);

/// A file of `code` with the imports and functions that it needs.
std::string pallas_step_file(const std::string& code, const PallasDialect& dialect);

/// The whole file: the task's own interface, a jitted `forward` that runs the plan, and `code`.
std::string pallas_module_file(const HostPlan& planned, const std::string& code, const Chip& chip,
                               const PallasDialect& dialect);

/// The task itself, with the interface of a candidate.
std::string unchanged_task_file(const SourceGraph& source);

}  // namespace kw
