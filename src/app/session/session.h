#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "app/session/group_seeds.h"
#include "app/session/outcome.h"
#include "app/session/station.h"
#include "app/session/verdict_cache.h"
#include "app/settings.h"
#include "store/archive.h"

namespace kw {

/// Runs requests on this machine's GPUs or a cluster's, and keeps every attempt in the archive. Thread-safe.
class Session {
 public:
  enum class Reach { one_gpu, every_gpu };

  Session(const Settings& settings, Reach reach);

  /// The number of GPUs; a machine without any counts as one.
  int stations() const { return cluster_ ? cluster_->stations : static_cast<int>(posts_.size()); }
  /// The first station's GPU and versions.
  nlohmann::ordered_json machine();

  /// Adds `attempt` and `author` to the report. Throws a UserError if the request cannot be met, or the workers or the
  /// cluster have gone.
  Outcome run(const Request& request);
  /// Likewise, but nothing is archived or cached.
  Outcome try_out(const Request& request);

  /// Throws a UserError if the request's parent is not in the archive.
  void check_parent(const Request& request);
  /// Whether `run` would answer from the cache.
  bool knows_verdict(const Request& request) { return request.uses_cache && cache_.has(request); }
  /// Starts the workers anew wherever they have gone. Throws a UserError if that fails.
  void revive();
  /// As `WorkerSpec::preloaded`, on this machine.
  void preload(const std::vector<std::string>& modules);

 private:
  struct Post {
    ForkServerConfig config;
    std::shared_ptr<Station> station;
    int load = 0;  ///< requests in progress
  };

  std::shared_ptr<Station> station_at(const Post& post);
  Outcome run_locally(const Request& request);
  Outcome run_in_group(Request request);
  void keep(const Request& request, Outcome& outcome);

  Settings settings_;
  Archive archive_;
  VerdictCache cache_;
  GroupSeeds seeds_;
  std::optional<Cluster> cluster_;
  std::atomic<int64_t> tickets_ = 0;
  std::mutex reviving_;
  std::mutex mutex_;  ///< of each post's station and load
  std::vector<Post> posts_;
};

}  // namespace kw
