#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "data/record.h"
#include "data/tasks/task_facts.h"

namespace kw {

/// What the attempts on one task say of it: how often it is solved, and how much room it has.
class TaskHistory {
 public:
  /// `is_sample`: it counts in the pass rates.
  void add(const Record& record, bool is_sample);

  /// Of all the samples; nothing without any.
  std::optional<double> pass_rate() const;

  /// `pass_rate`, `pass_rates` by author and run, `compiler_speedup` and `roofline_speedup`.
  nlohmann::ordered_json columns(const TaskFacts& facts) const;
  static nlohmann::ordered_json column_types();

 private:
  struct Tally {
    int64_t attempts = 0;
    int64_t passes = 0;
  };

  std::map<std::pair<std::string, std::string>, Tally> tallies_;
  // Of the latest attempt that was timed, or of the compiler's latest if it has one.
  std::string device_;
  std::optional<double> eager_ms_;
  std::optional<double> compiler_speedup_;
};

}  // namespace kw
