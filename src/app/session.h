#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "app/outcome.h"
#include "app/settings.h"
#include "app/station.h"
#include "store/archive.h"

namespace kw {

/// Runs requests on this machine's GPUs or a cluster's, and keeps every attempt in the archive. Thread-safe.
class Session {
 public:
  enum class Reach { one_gpu, every_gpu };

  Session(const Settings& settings, Reach reach);

  /// The number of GPUs; a machine without any counts as one.
  int stations() const { return cluster_ ? cluster_->stations : static_cast<int>(stations_.size()); }
  /// The first station's GPU and versions.
  nlohmann::ordered_json machine();

  /// Adds `attempt` and `author` to the report. Throws a UserError if the workers or the cluster have gone.
  Outcome run(const Request& request);
  /// Likewise, but nothing is archived.
  Outcome try_out(const Request& request);

 private:
  Outcome run_locally(const Request& request);
  void keep(const Request& request, Outcome& outcome);

  Archive archive_;
  std::optional<Cluster> cluster_;
  std::vector<std::unique_ptr<Station>> stations_;
  std::mutex mutex_;
  std::vector<int> loads_;  ///< requests in progress at each station
};

}  // namespace kw
