#include "search/training.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/parallel.h"
#include "base/wall_clock.h"

namespace kw {

namespace {

constexpr int kMostAtOnce = 8;

struct Split {
  std::string frame;
  std::vector<std::string> models;  ///< each segment in PyTorch
  std::vector<std::string> tasks;   ///< the same, with the arguments that a step gives it
};

void from_json(const nlohmann::json& json, Split& split) {
  split = {json.at("frame"), json.at("models"), json.at("tasks")};
}

template <class T>
void append(std::vector<T>& all, const std::vector<T>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

/// They share the budget.
std::vector<Optimized> optimize_segments(Optimizer& optimizer, const Task& task, const Split& split,
                                         OptimizeOptions options) {
  const int at_once = std::min(kMostAtOnce, core_count());
  options.limits.budget_s /= std::max(1.0, std::ceil(static_cast<double>(split.tasks.size()) / at_once));
  options.judge.peers.clear();
  options.judge.profile = false;
  const TaskPrecision precision = task.precision == TaskPrecision::tf32 ? task.precision : TaskPrecision::fp32;
  std::vector<Optimized> segments(split.tasks.size());
  parallel_for(segments.size(), at_once, [&](size_t i) {
    const Source source{fmt::format("segment {} of {}", i + 1, task.source.name), split.tasks[i]};
    segments[i] = optimizer.optimize({.source = source, .precision = precision}, options);
  });
  return segments;
}

/// Adds the plans of the segments that passed to the result's, and gives each one's source.
std::vector<std::string> gather(const std::vector<Optimized>& segments, const Split& split, Optimized& result) {
  std::vector<std::string> sources = split.models;
  Compilation& whole = result.compilation.emplace();
  for (size_t i = 0; i < segments.size(); ++i) {
    const Optimized& segment = segments[i];
    append(result.warnings, segment.warnings);
    if (segment.verdict.status != Status::pass) {
      result.warnings.push_back(fmt::format("segment {} is left to PyTorch: {}", i + 1, segment.verdict.message));
    } else if (segment.compilation && !left_to_library(*segment.compilation)) {
      sources[i] = segment.compilation->source;
      append(whole.steps, segment.compilation->steps);
      append(whole.decisions, segment.compilation->decisions);
      append(whole.library_calls, segment.compilation->library_calls);
      append(whole.own_calls, segment.compilation->own_calls);
      append(whole.explanation, segment.compilation->explanation);
    }
  }
  return sources;
}

}  // namespace

Optimized optimize_training(Optimizer& optimizer, ForkServer& server, Judge& judge, const Task& task,
                            const OptimizeOptions& options) {
  if (options.capture.is_frozen || !options.capture.dynamic_axes.empty())
    throw UserError("--train is for fixed sizes and weights that change: leave out --dynamic and --freeze");
  Optimized result;
  Split split;
  const WallClock clock;
  const double timeout_s = options.judge.timeout_s;
  try {
    options.progress("capture");
    server.spawn({.module = "kernelwright.training.splitting"})
        .call("split", {{"task", task}}, timeout_s)
        .get_to(split);
  } catch (const WorkerFailure& failure) {
    result.verdict = capture_verdict(task, failure);
    return result;
  }
  result.seconds["capture"] = clock.seconds();
  const std::vector<std::string> sources = gather(optimize_segments(optimizer, task, split, options), split, result);
  result.seconds["tune"] = clock.seconds() - result.seconds["capture"];

  JudgeOptions judging = options.judge;
  judging.allow_library = true;
  judging.chip = options.chip;
  const auto judge_with = [&](const std::vector<std::string>& segments, Compilation compilation) {
    compilation.source = server.spawn({.module = "kernelwright.training.joining", .uses_gpu = false})
                             .call("join", {{"frame", split.frame}, {"segments", segments}}, timeout_s);
    result.verdict = judge.judge(task, {"model_new.py", compilation.source}, judging);
    result.compilation = std::move(compilation);
  };
  judge_with(sources, result.compilation.value_or(Compilation{}));
  if (blames_candidate(result.verdict.status) && sources != split.models) {
    result.rejections.push_back({result.compilation.value_or(Compilation{}), result.verdict});
    result.warnings.push_back("the judge rejected the joined segments, so all are left to PyTorch: " +
                              result.verdict.message);
    judge_with(split.models, {});
  }
  result.seconds["judge"] = clock.seconds() - result.seconds["tune"] - result.seconds["capture"];
  return result;
}

}  // namespace kw
