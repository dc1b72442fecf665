#pragma once

#include <array>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace kw {

/// One reply of a language model's that passed.
struct PassingDraft {
  int turn = 0;
  int sample = 0;
  std::optional<double> speedup;
};

/// A conversation that got no reply from this turn on, through the endpoint's fault.
struct EndpointFailure {
  int turn = 0;
  int sample = 0;
};

/// What a summary needs from one task's row of results.
struct Score {
  std::string task;
  std::string status;
  bool library_only = false;
  bool is_jax = false;
  bool had_rejection = false;
  bool has_failed_peer = false;
  std::optional<bool> passes_kernelbench;
  std::optional<double> candidate_ms;
  std::optional<double> eager_ms;
  std::map<std::string, double> peer_ms;
  std::optional<double> graph_to_source_ms;
  std::optional<double> seconds;
  int samples = 0;  ///< of a language model, if one was used
  int turns = 0;
  std::vector<PassingDraft> passing_drafts;
  std::vector<EndpointFailure> endpoint_failures;

  /// Whether it is in the shares: the task is sound, and any model had its chance.
  bool counts() const { return status != "bad_task" && (status != "unsupported" || endpoint_failures.empty()); }
};

/// The chance that `k` of `samples`, drawn without replacement, include one of the `passing`.
double pass_at(int k, int samples, int passing);

Score score_of(const nlohmann::ordered_json& row);

/// The speedup over each baseline that was timed: "eager", "compile", "best" of those two, and "best_cudnn_benchmark",
/// the best of all peers. A result that is only library calls is eager, and is given eager's time.
std::map<std::string, double> speedups_of(const Score& score);

inline constexpr std::array kFastThresholds{1.0, 1.5, 2.0};

struct Comparison {
  int timed = 0;  ///< passing tasks that have this baseline; the mean is over them
  double geometric_mean = 0;
  double lowest = 0;
  std::string lowest_task;
  std::array<double, kFastThresholds.size()> fast{};  ///< share of tasks whose own kernels pass and beat the threshold
};

/// A language model's results up to the end of one turn. `pass_at` ends where no task has k samples left.
struct TurnFigures {
  std::vector<double> pass_at;  ///< for k from 1: the chance that one of k samples has passed
  /// The share of tasks where some sample has beaten eager by the threshold; none if nothing was timed.
  std::optional<std::array<double, kFastThresholds.size()>> fast;
};

/// `bad_task`s are counted in `statuses` and left out of every mean and share.
struct Summary {
  int tasks = 0;
  std::map<std::string, int> statuses;
  int library_only = 0;
  int with_rejections = 0;
  int with_failed_peers = 0;
  int pass_kernelbench = 0;
  int endpoint_failures = 0;  ///< conversations, which are left out from the turn that failed
  std::map<std::string, Comparison> against;
  std::vector<TurnFigures> turns;
  std::optional<double> median_seconds;
  std::optional<double> most_graph_to_source_ms;
};

Summary summarise(const std::vector<Score>& scores);

nlohmann::ordered_json summary_json(const Summary& summary);
std::string describe(const Summary& summary);

}  // namespace kw
