#pragma once

#include <string>

#include "app/outcome.h"
#include "app/request.h"
#include "judge/judge.h"
#include "search/optimizer.h"

namespace kw {

/// One GPU, or the lack of one, with its workers, judge and tuner. Any number of threads may run requests at once.
class Station {
 public:
  /// An empty `cache_path` is the tuning cache in the state folder.
  Station(const ForkServerConfig& config, const std::string& cache_path, int jobs);

  nlohmann::ordered_json machine();
  Outcome run(Request request);

 private:
  Outcome judge(const Request& request, JudgeOptions options);

  TuningCache cache_;
  ForkServer server_;
  Judge judge_;
  Optimizer optimizer_;
};

}  // namespace kw
