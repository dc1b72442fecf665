#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "judge/options.h"
#include "search/optimizer.h"

namespace kw {

/// Where a candidate came from, for the archive.
struct Provenance {
  std::string author = "unknown";
  std::optional<int64_t> parent;
};

/// What the command line asked for. Each command reads the fields that it has flags for.
struct Settings {
  std::string python;  ///< the interpreter that workers run in
  std::string task_path;
  std::string candidate_path;
  std::string output;
  std::string cache_path;  ///< empty: in the state folder
  bool json = false;
  bool explain = false;
  bool verbose = false;
  bool no_gpu = false;

  Task task;  ///< all but its source
  OptimizeOptions optimize;
  Choices choices;
  Provenance provenance;

  // For bench.
  std::vector<std::string> only;
  std::vector<std::string> skip;
  int jobs = 1;
  std::optional<double> time_limit_s;
  std::string redo;  ///< "", "failed" or "all"
};

/// The task in the file `path`, with the settings' overrides and precision.
Task read_task(const Settings& settings, const std::string& path);

ForkServerConfig server_config(const Settings& settings);

}  // namespace kw
