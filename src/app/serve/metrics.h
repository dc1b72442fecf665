#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace kw {

/// What a server has done since it started. Thread-safe.
class Metrics {
 public:
  enum class Event { accepted, refused, cancelled };

  void count(Event event);
  void add_verdict(const nlohmann::ordered_json& report, double waited_s, double judged_s);

  int64_t verdicts() const;
  /// In Prometheus's text format.
  std::string text(int64_t pending, int64_t processing) const;

 private:
  struct Histogram {
    std::vector<double> bounds;
    std::vector<int64_t> counts = std::vector<int64_t>(bounds.size() + 1);  ///< up to each bound, then of all
    double sum = 0;

    void add(double value);
    std::string lines(const std::string& name) const;
  };

  mutable std::mutex mutex_;
  std::map<Event, int64_t> events_{{Event::accepted, 0}, {Event::refused, 0}, {Event::cancelled, 0}};
  int64_t cache_hits_ = 0;
  std::map<std::string, int64_t> verdicts_;  ///< by their labels, as are the failures
  std::map<std::string, int64_t> failures_;
  Histogram waiting_{seconds()};
  Histogram judging_{seconds()};
  Histogram latency_{seconds()};
  Histogram rewards_{{0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 5}};
  Histogram speedups_{{0.25, 0.5, 0.8, 1, 1.2, 1.5, 2, 3, 5, 10}};

  static std::vector<double> seconds() { return {0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600}; }
};

}  // namespace kw
