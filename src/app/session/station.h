#pragma once

#include <string>

#include "app/session/outcome.h"
#include "app/settings.h"
#include "judge/judge.h"
#include "search/optimizer.h"

namespace kw {

/// One GPU, or the lack of one, with its workers, judge and tuner. Any number of threads may run requests at once.
class Station {
 public:
  Station(const ForkServerConfig& config, const Settings& settings);

  nlohmann::ordered_json machine();
  Outcome run(Request request);
  /// Whether a worker can still be started.
  bool has_workers();
  /// As `WorkerSpec::preloaded`.
  void preload(const std::vector<std::string>& modules);

 private:
  Outcome judge(const Request& request, JudgeOptions options);
  Outcome compile(const Request& request);

  TuningCache cache_;
  ForkServer server_;
  Judge judge_;
  Optimizer optimizer_;
};

}  // namespace kw
