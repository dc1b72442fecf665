#include "app/bench/scores.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/plural.h"
#include "data/json_view.h"
#include "judge/verdict.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

template <typename T>
std::optional<T> find(const Json& row, const char* path) {
  const Json& value = value_at(row, path);
  return value.is_null() ? std::nullopt : std::optional<T>(value.get<T>());
}

/// Those that add peers to "best", for any task.
std::set<std::string> wider_baselines(const std::vector<Score>& scores) {
  std::set<std::string> baselines;
  for (const Score& score : scores) {
    for (const auto& [baseline, speedup] : speedups_of(score)) {
      if (baseline.starts_with("best_")) baselines.insert(baseline);
    }
  }
  return baselines;
}

std::map<std::string, Comparison> compare(const std::vector<Score>& scores) {
  std::map<std::string, Comparison> against;
  const auto judged = std::count_if(scores.begin(), scores.end(), [](auto& s) { return s.counts(); });
  const std::set<std::string> wider = wider_baselines(scores);
  for (const Score& score : scores) {
    std::map<std::string, double> speedups = speedups_of(score);
    if (speedups.empty()) continue;
    // Without a convolution no peer has cudnn.benchmark, and the best of the others is the best there is.
    for (const std::string& baseline : wider) speedups.try_emplace(baseline, speedups.at("best"));
    for (const auto& [baseline, speedup] : speedups) {
      Comparison& comparison = against[baseline];
      if (comparison.timed++ == 0 || speedup < comparison.lowest) {
        comparison.lowest = speedup;
        comparison.lowest_task = score.task;
      }
      comparison.geometric_mean += std::log(speedup);
      for (size_t i = 0; i < kFastThresholds.size(); ++i) {
        if (!score.library_only && speedup > kFastThresholds[i]) ++comparison.fast[i];
      }
    }
  }
  for (auto& [baseline, comparison] : against) {
    comparison.geometric_mean = std::exp(comparison.geometric_mean / comparison.timed);
    for (double& share : comparison.fast) share /= static_cast<double>(judged);
  }
  return against;
}

TurnFigures figures_after(int turn, int samples, const std::vector<Score>& scores) {
  TurnFigures figures{std::vector<double>(samples)};
  std::vector<int> tasks(samples);  // that have at least k samples left
  for (const Score& score : scores) {
    // Those that had passed go too: keeping only the winners would flatter the model.
    std::set<int> lost;
    for (const EndpointFailure& failure : score.endpoint_failures) {
      if (failure.turn <= turn) lost.insert(failure.sample);
    }
    const int left = samples - static_cast<int>(lost.size());
    if (!score.counts() || left <= 0) continue;
    std::set<int> passing;
    double best = 0;
    for (const PassingDraft& draft : score.passing_drafts) {
      if (draft.turn > turn || lost.contains(draft.sample)) continue;
      passing.insert(draft.sample);
      best = std::max(best, draft.speedup.value_or(0));
    }
    for (int k = 1; k <= left; ++k) {
      figures.pass_at[k - 1] += pass_at(k, left, static_cast<int>(passing.size()));
      ++tasks[k - 1];
    }
    if (!score.eager_ms && best == 0) continue;
    if (!figures.fast) figures.fast.emplace();
    for (size_t i = 0; i < kFastThresholds.size(); ++i) (*figures.fast)[i] += best > kFastThresholds[i] ? 1 : 0;
  }
  figures.pass_at.resize(std::find(tasks.begin(), tasks.end(), 0) - tasks.begin());
  for (size_t i = 0; i < figures.pass_at.size(); ++i) figures.pass_at[i] /= tasks[i];
  for (size_t i = 0; figures.fast && i < kFastThresholds.size(); ++i) (*figures.fast)[i] /= tasks[0];
  return figures;
}

Json turns_json(const std::vector<TurnFigures>& turns) {
  Json list = Json::array();
  for (const TurnFigures& figures : turns) {
    Json entry = {{"turn", list.size() + 1}};
    for (size_t k = 1; k <= figures.pass_at.size(); ++k) entry[fmt::format("pass@{}", k)] = figures.pass_at[k - 1];
    for (size_t i = 0; i < kFastThresholds.size(); ++i) {
      entry[fmt::format("fast_{:g}", kFastThresholds[i])] = figures.fast ? Json((*figures.fast)[i]) : Json();
    }
    list.push_back(entry);
  }
  return list;
}

std::string describe_turns(const std::vector<TurnFigures>& turns) {
  std::string text;
  for (const Json& entry : turns_json(turns)) {
    text += fmt::format("the model after turn {}:", entry.at("turn").get<int>());
    for (const auto& figure : entry.items()) {
      if (figure.value().is_number_float())
        text += fmt::format("  {} {:.0f}%", figure.key(), 100 * figure.value().get<double>());
    }
    text += "\n";
  }
  return text;
}

}  // namespace

double pass_at(int k, int samples, int passing) {
  double all_fail = 1;
  for (int drawn = 0; drawn < k; ++drawn) all_fail *= std::max(0, samples - passing - drawn) / double(samples - drawn);
  return 1 - all_fail;
}

Score score_of(const Json& row) {
  Score score{.task = row.at("task"),
              .status = row.at("status"),
              .library_only = row.value("library_only", false),
              .is_jax = !row.value("jax", Json()).is_null(),
              .had_rejection = !row.value("rejected", Json()).empty(),
              .passes_kernelbench = find<bool>(row, "kernelbench.passes"),
              .candidate_ms = find<double>(row, "candidate_ms"),
              .eager_ms = find<double>(row, "reference_ms"),
              .graph_to_source_ms = find<double>(row, "graph_to_source_ms"),
              .seconds = find<double>(row, "wall_seconds")};
  for (const Json& note : row.value("notes", Json())) {
    score.has_failed_peer |= note.get<std::string>().starts_with(failed_peer_note);
  }
  if (row.contains("peer_ms")) row.at("peer_ms").get_to(score.peer_ms);
  if (!row.contains("llm")) return score;
  score.samples = row["llm"].at("samples");
  score.turns = row["llm"].at("turns");
  for (const Json& failure : row["llm"].value("endpoint_failures", Json())) {
    score.endpoint_failures.push_back({failure.at("turn"), failure.at("sample")});
  }
  for (const Json& draft : row["llm"].at("drafts")) {
    if (draft.at("status") != "pass") continue;
    score.passing_drafts.push_back({draft.at("turn"), draft.at("sample"), find<double>(draft, "speedup")});
  }
  return score;
}

std::map<std::string, double> speedups_of(const Score& score) {
  if (score.status != "pass" || !score.candidate_ms || !score.eager_ms) return {};
  const auto compiled = score.peer_ms.find("compile");
  // Every JAX candidate runs under `jax.jit`.
  const double library_ms = score.is_jax && compiled != score.peer_ms.end() ? compiled->second : *score.eager_ms;
  const double ms = score.library_only ? library_ms : *score.candidate_ms;
  std::map<std::string, double> speedups{{"eager", *score.eager_ms / ms}};
  double best = speedups["eager"];
  if (compiled != score.peer_ms.end()) {
    best = std::min(best, speedups["compile"] = compiled->second / ms);
  }
  speedups["best"] = best;
  for (const auto& [peer, peer_ms] : score.peer_ms) {
    if (peer == "compile") continue;
    const char* baseline = peer == "reduce_overhead" ? "best_reduce_overhead" : "best_cudnn_benchmark";
    double& least = speedups.try_emplace(baseline, best).first->second;
    least = std::min(least, peer_ms / ms);
  }
  return speedups;
}

Summary summarise(const std::vector<Score>& scores) {
  Summary summary{.tasks = static_cast<int>(scores.size()), .against = compare(scores)};
  std::vector<double> seconds;
  for (const Score& score : scores) {
    ++summary.statuses[score.status];
    summary.endpoint_failures += static_cast<int>(score.endpoint_failures.size());
    if (score.had_rejection) ++summary.with_rejections;
    if (score.has_failed_peer) ++summary.with_failed_peers;
    if (score.status == "pass" && score.library_only) ++summary.library_only;
    if (score.status == "pass" && score.passes_kernelbench.value_or(false)) ++summary.pass_kernelbench;
    for (int turn = static_cast<int>(summary.turns.size()) + 1; turn <= score.turns; ++turn) {
      summary.turns.push_back(figures_after(turn, score.samples, scores));
    }
    if (score.seconds) seconds.push_back(*score.seconds);
    summary.most_graph_to_source_ms = std::max(summary.most_graph_to_source_ms, score.graph_to_source_ms);
  }
  std::sort(seconds.begin(), seconds.end());
  if (!seconds.empty()) summary.median_seconds = (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
  return summary;
}

Json summary_json(const Summary& summary) {
  Json against = Json::object();
  for (const auto& [baseline, comparison] : summary.against) {
    Json& entry = against[baseline] = {{"timed", comparison.timed},
                                       {"geometric_mean", comparison.geometric_mean},
                                       {"lowest", comparison.lowest},
                                       {"lowest_task", comparison.lowest_task}};
    for (size_t i = 0; i < kFastThresholds.size(); ++i) {
      entry[fmt::format("fast_{:g}", kFastThresholds[i])] = comparison.fast[i];
    }
  }
  const auto number = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  return {{"tasks", summary.tasks},
          {"statuses", summary.statuses},
          {"library_only", summary.library_only},
          {"with_rejections", summary.with_rejections},
          {"with_failed_peers", summary.with_failed_peers},
          {"pass_kernelbench", summary.pass_kernelbench},
          {"endpoint_failures", summary.endpoint_failures},
          {"against", against},
          {"turns", turns_json(summary.turns)},
          {"median_wall_seconds", number(summary.median_seconds)},
          {"most_graph_to_source_ms", number(summary.most_graph_to_source_ms)}};
}

std::string describe(const Summary& summary) {
  std::string text = counted(summary.tasks, "task");
  for (const auto& [status, count] : summary.statuses) text += fmt::format(", {} {}", count, status);
  text += fmt::format("\nof those that pass, {} library calls only and {} KernelBench's tolerance\n",
                      counted(summary.library_only, "is", "are"),
                      counted(summary.pass_kernelbench, "also passes", "also pass"));
  if (summary.with_rejections > 0) {
    text += fmt::format("the judge rejected the compiler's first choice for {}\n", summary.with_rejections);
  }
  if (summary.with_failed_peers > 0) {
    text += fmt::format("a peer failed on {}, where the best is of the others; the notes in results.jsonl say why\n",
                        counted(summary.with_failed_peers, "task"));
  }
  if (summary.endpoint_failures > 0) {
    text += fmt::format("the endpoint failed in {}, which the figures leave out; run it again to redo those tasks\n",
                        counted(summary.endpoint_failures, "conversation"));
  }
  text += describe_turns(summary.turns);
  if (summary.against.empty()) return text + "nothing was timed\n";
  text += fmt::format("{:<22}{:>6}{:>9}", "against", "timed", "geomean");
  for (const double threshold : kFastThresholds) text += fmt::format("{:>10}", fmt::format("fast_{:g}", threshold));
  text += "  lowest\n";
  for (const auto& [baseline, comparison] : summary.against) {
    text += fmt::format("{:<22}{:>6}{:>8.3f}x", baseline, comparison.timed, comparison.geometric_mean);
    for (const double share : comparison.fast) text += fmt::format("{:>9.0f}%", 100 * share);
    text += fmt::format("  {:.3f}x {}\n", comparison.lowest, comparison.lowest_task);
  }
  return text;
}

}  // namespace kw
