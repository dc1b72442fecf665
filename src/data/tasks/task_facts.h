#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/tasks/skeleton.h"
#include "judge/options.h"
#include "judge/process/worker.h"
#include "store/archive.h"

namespace kw {

/// What one forward pass of a task does, whatever its text looks like.
struct TaskFacts {
  std::string graph;    ///< a digest of the operators that lead to the outputs, with their arguments and shapes
  std::string outline;  ///< of only the operators and how they are connected: the same at every size
  Skeleton skeleton;
  double flops = 0;
  double bytes = 0;  ///< of the inputs, weights and outputs, each moved once
  std::vector<std::vector<int64_t>> input_shapes;
  std::vector<std::string> input_dtypes;
  std::string failure;  ///< why it could not be traced; the digests are then of its text, less comments and spacing

  bool has_half_inputs() const;
};

/// Tasks, with those that have their outlines or are their near duplicates.
class Kin {
 public:
  void add(const TaskFacts& facts) {
    outlines_.insert(facts.outline);
    skeletons_.add(facts.skeleton);
  }
  bool includes(const TaskFacts& facts) const {
    return outlines_.contains(facts.outline) || skeletons_.has_one_like(facts.skeleton);
  }

 private:
  std::set<std::string> outlines_;
  Skeletons skeletons_;
};

/// From a reply of `kernelwright.dataset.observer.trace`.
TaskFacts facts_of_trace(const nlohmann::json& trace);

Worker start_observer(ForkServer& server);
TaskFacts trace_task(Worker& observer, const Task& task, double timeout_s);

/// What long work on many tasks needs.
struct DataContext {
  Archive& archive;
  std::function<ForkServer&()> server;  ///< starts it at the first call
  int jobs = 1;
  double timeout_s = 0;
  std::function<void(const std::string&)> progress;
};

/// A text that is equal for tasks of the same text and settings.
std::string identity_of(const Task& task);

/// Traces each task once, in the sandbox, and keeps the facts in the archive.
class FactBook {
 public:
  explicit FactBook(const DataContext& context) : context_(context) {}

  void learn(const std::vector<Task>& tasks);
  /// Spares `learn` a task whose facts are known.
  void add(const Task& task, const TaskFacts& facts);
  /// Of a task that has been learnt.
  const TaskFacts& of(const Task& task) const { return of(key_of(task)); }
  const TaskFacts& of(const std::string& key) const { return facts_.at(key); }

  /// The digest of its identity.
  static std::string key_of(const Task& task);

 private:
  const DataContext& context_;
  std::map<std::string, TaskFacts> facts_;
};

/// How a task's outputs behave on two draws of its inputs.
struct TaskRun {
  std::vector<int64_t> shape;  ///< of the first output
  double least = 0;
  double most = 0;
  double change = 0;  ///< from one draw to the other, as a share of their size
  std::string fault;  ///< why no kernel could be judged against it; empty if one could
};

/// With `most_noise`, the outputs must also be within that share of float64's, and change clearly with the inputs.
TaskRun screen_task(Worker& observer, const Task& task, std::optional<double> most_noise, double timeout_s);

}  // namespace kw
