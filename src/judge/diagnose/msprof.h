#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hardware/chip.h"
#include "judge/verdict.h"

// Reads the tables of msprof, Ascend's profiler.
namespace kw {

/// One run of one kernel.
struct NpuTask {
  std::string name;    ///< empty in PipeUtilization.csv, which is about one kernel
  std::string unit;    ///< "AI_CORE", "AI_VECTOR_CORE", "MIX_AIC", "AI_CPU", ...
  std::string shapes;  ///< of its inputs
  double us = 0;
  int64_t programs = 0;                  ///< 0 if the table does not say
  std::map<std::string, double> ratios;  ///< the share of its time that each pipe is busy, by column: "aiv_mte2_ratio"
  std::optional<int> cube_cores;         ///< of the chip, where the table lets them be worked out
  std::optional<double> evenness;        ///< the mean core's time over the slowest core's
};

/// The rows of op_summary_*.csv or kernel_details.csv in order, or PipeUtilization.csv as one task. Nothing for any
/// other text. Throws a UserError if the table cannot be read.
std::optional<std::vector<NpuTask>> read_msprof(std::string_view text);

/// Likewise, but nothing where that throws.
std::optional<std::vector<NpuTask>> parse_msprof(std::string_view text);

/// The runs as one, with their time added and their ratios weighted by it.
NpuTask merged(const std::vector<NpuTask>& runs);

/// For each kernel, the slowest first: the pipe that bounds it, and cores that are idle or queued for. With no `chip`,
/// its cores are worked out from the table, or taken to be the fewest that any has.
std::vector<Diagnosis> diagnose_msprof(const std::vector<NpuTask>& tasks, const Chip* chip);

/// An error of Triton-Ascend's compiler or of the NPU's runtime.
std::vector<Diagnosis> diagnose_ascend_log(const std::string& text);

/// In "ub overflow, requires N bits while M bits available", N over M.
std::optional<double> overflow_excess(const std::string& text);

}  // namespace kw
