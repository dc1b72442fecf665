#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// Python text, and the name by which messages refer to it.
struct Source {
  std::string name;
  std::string text;
};

/// Reads a file as UTF-8 with plain newlines and no byte-order mark. Throws a UserError that names the file and cause.
Source read_source(const std::string& path);

/// `fp32` is the task as written. `tf32` allows TF32 in matmuls; `bf16` and `fp16` cast the model and its inputs.
enum class TaskPrecision { fp32, tf32, bf16, fp16 };

struct Task {
  Source source;
  std::string entry_point;                       ///< empty: `Model`, or else the file's last module class
  std::map<std::string, std::string> overrides;  ///< `--set`: constant to Python literal
  TaskPrecision precision = TaskPrecision::fp32;
  bool is_eval = false;      ///< `--eval`: the model and the candidate are put in eval mode
  bool is_training = false;  ///< `--train`: a call is a forward and a backward pass, and gives the gradients too
  /// Of the tensors among the inputs, which are cropped or repeated to fit. Empty: as the task draws them.
  std::vector<std::vector<int64_t>> input_shapes;
};

/// Whether it is a JAX task: it imports JAX or names its `input_shapes`, and does not import PyTorch.
bool is_jax(const Task& task);

inline constexpr std::string_view kInstallJax =
    "this is a JAX task, and JAX is not installed: pip install 'kernelwright[jax]'";

/// The name of the class that a candidate defines.
std::string candidate_class(const Task& task);

/// What `kernelwright.worker.loading.task.load_task` takes.
void to_json(nlohmann::json& json, const Task& task);

enum class Rules { strict, kernelbench, kernelgym };

/// Other ways to run the reference, timed in turn with it and the candidate.
enum class Peer { compile, eager_cudnn_benchmark, compile_cudnn_benchmark, reduce_overhead };

std::string_view name_of(TaskPrecision precision);
std::string_view name_of(Rules rules);
std::string_view name_of(Peer peer);

/// The smallest of the named sets that has them all.
std::string_view name_of(const std::vector<Peer>& peers);

/// These throw a UserError that lists the known names.
TaskPrecision precision_named(std::string_view name);
Rules rules_named(std::string_view name);
std::vector<Peer> peers_named(std::string_view name);

struct JudgeOptions {
  Rules rules = Rules::strict;
  double timeout_s =
      300;  ///< for all the candidate's work, and for each step of the reference's; waiting for the GPU is free
  bool allow_library = false;
  bool profile = false;
  /// Only a failure is of interest. A candidate that gets through the trials is not timed, and is `unsupported`.
  bool seeks_failure = false;
  bool reports_strict = false;  ///< the verdict also says whether the candidate passes the strict rules
  std::string chip;             ///< without a GPU: compile the kernels for this chip too
  std::vector<Peer> peers;
  /// The candidate is the compiler's, so its worker may share the cache of kernels that the tuner built for this task.
  bool uses_tuners_cache = false;
  double timing_s = 0.3;         ///< timing ends after this long even if its interval is still wide
  std::optional<uint64_t> seed;  ///< of the inputs; by default a new one that no candidate can know
  std::function<void(std::string_view)> progress;
  std::stop_token stop;  ///< ends the judging within a moment; its verdict is then `unsupported`

  /// The longest that one launch may take to interpret.
  double launch_budget_s() const { return timeout_s / 6; }
};

}  // namespace kw
