#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/format.h"
#include "hardware/target.h"

namespace kw {

struct ExportOptions {
  DatasetFormat format = DatasetFormat::chat;
  std::vector<std::string> from;  ///< "own", "imports" or an imported file's name; none is all

  std::vector<std::string> statuses;
  std::optional<Target> target;  ///< for `verl`, the edition
  std::optional<double> least_speedup;
  std::vector<int> levels;
  bool only_verified = false;    ///< of imported rows
  bool dedupes_imports = false;  ///< our own rows never have duplicates
  bool conversations = false;
  double test_share = 0;
  std::vector<int64_t> attempts;  ///< if any, the only ones to look at

  bool asks_for_a_verdict() const { return !statuses.empty() || least_speedup; }
  bool admits(const std::string& status, std::optional<double> speedup) const {
    return (statuses.empty() || std::count(statuses.begin(), statuses.end(), status) > 0) &&
           (!least_speedup || speedup >= least_speedup);
  }
  bool admits_level(int level) const { return levels.empty() || std::count(levels.begin(), levels.end(), level) > 0; }
};

}  // namespace kw
