#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "app/session/outcome.h"
#include "app/session/request.h"

namespace kw {

/// The latest verdicts, by the task, the options and the reply's code, whatever was said around it. Thread-safe.
class VerdictCache {
 public:
  explicit VerdictCache(size_t most_bytes = size_t{256} << 20) : most_bytes_(most_bytes) {}

  /// An earlier outcome, or else what `judge` gives; the report's `cached` says which. Of equal requests that come at
  /// once, one is judged and the others wait. What the machine's state may have decided is not kept.
  Outcome outcome_for(const Request& request, const std::function<Outcome()>& judge);
  bool has(const Request& request);

 private:
  using Entries = std::map<std::string, std::string>;

  void keep(const std::string& key, Outcome outcome);

  size_t most_bytes_;
  std::mutex mutex_;
  std::condition_variable_any judged_;
  std::set<std::string> judging_;
  Entries entries_;
  std::deque<Entries::iterator> ages_;  ///< the oldest first
  size_t bytes_ = 0;
};

}  // namespace kw
