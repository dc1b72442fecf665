#pragma once

#include <string>

#include "app/settings.h"
#include "judge/judge.h"
#include "search/optimizer.h"

namespace kw {

/// The workers, judge and tuning cache behind a command, or behind every call of the Python API.
struct Session {
  explicit Session(const Settings& settings, int timing_workers = 1)
      : cache(tuning_cache_path(settings)),
        server(server_config(settings)),
        judge(server),
        optimizer(server, judge, cache, timing_workers) {}

  TuningCache cache;
  ForkServer server;
  Judge judge;
  Optimizer optimizer;
};

}  // namespace kw
