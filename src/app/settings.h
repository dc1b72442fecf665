#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "app/data_settings.h"
#include "app/session/request.h"
#include "app/session/reward.h"
#include "data/formats/parquet.h"
#include "search/writing/chat.h"
#include "search/writing/writing.h"

namespace kw {

/// Stations on other machines. Ray's objects live in Python, so this is all that C++ sees of them.
struct Cluster {
  int stations = 0;
  std::string machine;  ///< JSON, of one of them
  /// A Request to its Outcome, both as text. The ticket is a number by which it can be cancelled.
  std::function<std::string(const std::string& request, int64_t ticket)> run;
  std::function<void(int64_t ticket)> cancel;
  std::function<void()> check;  ///< throws a UserError if no station answers
};

using JoinCluster = std::function<Cluster(const std::string& address, bool use_gpu)>;

struct ServeSettings {
  std::string host = "127.0.0.1";
  int port = 10907;
  bool no_token = false;
  std::string queue_path;  ///< empty: in the state folder, by port
  int64_t capacity = 1'000'000;
  int keep_days = 7;
  std::optional<double> wait_s;  ///< none: each route's own
  bool no_cache = false;
  bool allows_profile = false;
  bool allows_corpus = false;
  RewardWeights weights;
};

struct ModelSettings {
  ChatEndpoint endpoint;  ///< no model is used if its URL is empty
  std::string key_variable = "OPENAI_API_KEY";
  std::string prompt_path;
  bool from_scratch = false;
  int examples = 0;  ///< from the corpus
  WritingLimits limits;
};

/// What the command line asked for. Each command reads the fields that it has flags for.
struct Settings {
  std::string python;  ///< the interpreter that workers run in
  JoinCluster join_cluster;
  Parquet parquet;

  std::string task_path;
  std::string candidate_path;
  std::string output;
  std::string cache_path;          ///< empty: in the state folder
  bool tunes_anonymously = false;  ///< see TuningCache
  bool json = false;
  bool verbose = false;
  bool no_gpu = false;
  std::string gpu;                  ///< the one to use, as CUDA_VISIBLE_DEVICES names it; empty for the first
  std::optional<int> jobs = 1;      ///< for each station; none: as many as keep one busy
  bool runs_own_code_only = false;  ///< see ForkServerConfig::reuses_workers
  std::string ray_address;
  std::vector<std::string> allow_read;

  Request request;  ///< all but its action and sources
  Choices choices;
  ModelSettings model;
  ServeSettings serve;
  DataSettings data;
  BenchSettings bench;

  // Which tasks to take.
  std::vector<std::string> only;
  std::vector<std::string> skip;
};

/// The settings' request, for the task and the candidate in these files. There is no candidate to optimize.
Request read_request(const Settings& settings, Action action, const std::string& task_path,
                     const std::string& candidate_path = "");

/// By the chip, the target, or else a machine that has NPUs and no GPU.
bool is_for_ascend(const Settings& settings);

ForkServerConfig server_config(const Settings& settings);

/// Each as CUDA_VISIBLE_DEVICES would name it. Finding them does not start CUDA.
std::vector<std::string> visible_gpus();
/// Likewise, for ASCEND_RT_VISIBLE_DEVICES.
std::vector<std::string> visible_npus();

int jobs_per_station(const Settings& settings);

}  // namespace kw
