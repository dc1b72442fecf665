#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "app/settings.h"
#include "judge/judge.h"
#include "search/optimizer.h"
#include "store/archive.h"

namespace kw {

/// A result, and the number of its attempt in the archive; none if there was no candidate or it could not be kept.
template <typename Result>
struct Archived {
  Result result;
  std::optional<int64_t> attempt;
};

/// The workers, judge, tuner and archive behind a command, or behind all calls of the Python API. Thread-safe.
class Session {
 public:
  explicit Session(const Settings& settings, int timing_workers = 1);

  const Machine& machine() { return server_.machine(); }

  Archived<Optimized> optimize(const Task& task, const OptimizeOptions& options);
  Archived<Verdict> judge(const Task& task, const Source& candidate, const JudgeOptions& options,
                          const Provenance& provenance);

 private:
  std::optional<int64_t> keep(const Task& task, const std::string& candidate, const Verdict& verdict,
                              const Provenance& provenance);

  TuningCache cache_;
  Archive archive_;
  ForkServer server_;
  Judge judge_;
  Optimizer optimizer_;
};

}  // namespace kw
