#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "store/database.h"

namespace kw {

enum class JobState { pending, processing, done, cancelled };

struct Job {
  int64_t serial = 0;  ///< never reused, so a replaced job's result cannot land on its successor
  std::string id;
  JobState state = JobState::pending;
  std::string request;  ///< dropped once the job is over
  std::string result;
  std::string submitted_at;
  std::string completed_at;

  // Of a job that `take` gave.
  int64_t waited_ms = 0;
  int64_t interruptions = 0;  ///< how often a server ended while it was running
  std::stop_token stop;       ///< says when it is cancelled or replaced
};

/// Jobs on disk, for one server at a time. A job that was accepted gets exactly one result, however often the server
/// is killed: those that were running are pending again at the next start. Thread-safe.
class JobQueue {
 public:
  enum class Admission { accepted, known, full };

  /// A job that was interrupted this often may be the cause. It runs alone, so that no other shares the blame.
  static constexpr int64_t kSuspectInterruptions = 2;

  /// Throws a UserError if another server has the file. With an empty `path` the jobs are kept in memory.
  JobQueue(const std::string& path, int64_t capacity);

  /// A known id keeps its job, unless `replace` is set.
  Admission submit(const std::string& id, int priority, const std::string& request, bool replace);
  /// Waits for the oldest job of the highest priority. Empty once the queue is closed.
  std::optional<Job> take();
  void finish(const Job& job, const std::string& result);
  /// False if there is no such job, or it is over. One that is running must still be finished.
  bool cancel(const std::string& id);
  /// Waits up to `patience_s` for the job to be over.
  std::optional<Job> find(const std::string& id, double patience_s = 0);
  void forget_older_than(int days);
  /// Hands out no more jobs, and ends every wait.
  void close();

  /// These never wait for the disk.
  int64_t pending() const { return pending_; }
  int64_t processing() const { return processing_; }

 private:
  std::optional<Job> read(const std::string& id);
  bool may_start_next();
  std::stop_source stop_of(const std::optional<Job>& job);

  std::shared_ptr<void> ownership_;
  Database database_;
  int64_t capacity_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable ended_;
  bool closed_ = false;
  bool runs_a_suspect_ = false;
  std::map<int64_t, std::stop_source> running_;  ///< by serial
  std::atomic<int64_t> pending_ = 0;
  std::atomic<int64_t> processing_ = 0;
};

}  // namespace kw
