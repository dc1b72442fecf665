#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/formats/format.h"
#include "hardware/target.h"

namespace kw {

struct ExportOptions {
  DatasetFormat format = DatasetFormat::chat;
  std::vector<std::string> from;  ///< "own", "imports" or an imported file's name; none is all

  std::vector<std::string> statuses;
  std::optional<Target> target;  ///< for `verl`, the edition
  std::optional<double> least_speedup;
  std::optional<double> least_coverage;
  std::vector<std::string> authors;
  std::vector<std::string> runs;
  std::optional<std::pair<double, double>> pass_rates;  ///< the least and the most
  std::vector<int> levels;
  bool only_verified = false;  ///< of imported rows
  bool dedupes = false;        ///< by near duplicates, and imported rows too
  bool conversations = false;
  bool with_plans = false;
  double test_share = 0;
  std::vector<int64_t> attempts;  ///< if any, the only ones to look at, and theirs the only tasks

  bool asks_for_a_verdict() const { return !statuses.empty() || least_speedup || least_coverage; }
  bool filters_attempts() const { return asks_for_a_verdict() || !authors.empty() || !runs.empty(); }
  bool admits(const std::string& status, std::optional<double> speedup, std::optional<double> coverage) const {
    return is_among(status, statuses) && (!least_speedup || speedup >= least_speedup) &&
           (!least_coverage || coverage >= least_coverage);
  }
  bool admits_author(const std::string& author, const std::string& run) const {
    return is_among(author, authors) && is_among(run, runs);
  }
  bool admits_pass_rate(std::optional<double> rate) const {
    return !pass_rates || (rate && *rate >= pass_rates->first && *rate <= pass_rates->second);
  }
  bool admits_level(int level) const { return is_among(level, levels); }

  /// No list is any.
  template <class T>
  static bool is_among(const T& value, const std::vector<T>& list) {
    return list.empty() || std::count(list.begin(), list.end(), value) > 0;
  }
};

}  // namespace kw
