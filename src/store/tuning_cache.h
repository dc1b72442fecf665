#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

namespace kw {

/// How one step or one whole forward fared on the device.
struct Reading {
  std::optional<double> ms;               ///< absent if it failed
  std::string error;                      ///< why it failed
  std::optional<int> registers;           ///< the most that one of its kernels uses, for each thread
  std::optional<int> spills;              ///< likewise, in 4-byte words of local memory
  std::map<std::string, double> step_ms;  ///< of a forward: the time in each step
  bool lacked_memory = false;             ///< it failed because the device was full
};

struct TuningKey {
  std::string device;    ///< the GPU and the versions of what compiles for it
  std::string kind;      ///< "step", "variant" or "precision"
  std::string subject;   ///< the `first_digest` of what was measured, whichever task it came from
  std::string schedule;  ///< of a step

  auto operator<=>(const TuningKey&) const = default;
};

struct TuningRecord {
  TuningKey key;
  Reading reading;
  std::string precision;  ///< that eager was seen to use
  std::string source;     ///< a digest of the code that ran

  // For people who study the file; nothing looks them up.
  std::string task;
  std::string label;        ///< a step's name, or a variant's decisions
  std::optional<int> rank;  ///< the schedule's place in the cost model's order, from 0
  std::optional<double> estimated_ms;
};

/// Everything the tuner has measured, in a JSON Lines file that is only ever appended to. It holds no paths, so files
/// can be moved between machines and joined with `cat`; the last line for a key counts. Safe to share between threads.
class TuningCache {
 public:
  static constexpr int kFormat = 1;

  /// Lines cut short by a crash, or of another format, are passed over. A file of something else is refused.
  /// With `is_anonymous`, the file gets no task's name and no failure, whose text may quote the task's constants.
  explicit TuningCache(std::string path, bool is_anonymous = false);

  std::optional<TuningRecord> find(const TuningKey& key) const;
  void add(const TuningRecord& record);

 private:
  std::string path_;
  bool is_anonymous_;
  mutable std::mutex mutex_;
  std::map<TuningKey, TuningRecord> records_;
};

}  // namespace kw
