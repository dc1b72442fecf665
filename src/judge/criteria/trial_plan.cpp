#include "judge/criteria/trial_plan.h"

#include <fmt/core.h>

#include <algorithm>

namespace kw {

std::vector<TrialPlan> trials_for(const std::set<std::string>& operators, bool coarse,
                                  const std::vector<double>& far_scales) {
  const auto has = [&](std::initializer_list<const char*> names) {
    return std::any_of(names.begin(), names.end(), [&](const char* name) { return operators.contains(name); });
  };
  std::vector<TrialPlan> trials = {{.name = "the task's inputs", .is_varied = false},
                                   {.name = "signed inputs with perturbed weights", .sign = "random"},
                                   {.name = "inputs times 8 with perturbed weights", .scale = 8},
                                   {.name = "new inputs with perturbed weights", .is_substitute = true}};
  // Zeros in a block's padding hide behind any positive value in a maximum, and behind a mean of zero in a variance.
  if (has({"amax", "max", "argmax", "aminmax", "cummax", "topk", "sort", "max_pool2d_with_indices",
           "max_pool3d_with_indices", "reduce_max"})) {
    trials.push_back({.name = "negative inputs", .sign = "negative", .is_probe = true});
  }
  if (has({"amin", "min", "argmin", "aminmax", "cummin", "reduce_min"}))
    trials.push_back({.name = "positive inputs", .sign = "positive", .is_probe = true});
  if (coarse && has({"native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm", "var", "std",
                     "var_mean", "std_mean", "mean"})) {
    trials.push_back({.name = "inputs and weights whose mean is far from zero", .shifts = true, .is_probe = true});
  }
  for (const double scale : far_scales) {
    const std::string inputs = scale == 0 ? "inputs of zero" : fmt::format("signed inputs times {:.0f}", scale);
    trials.push_back({.name = inputs + ", which reach a branch that the task's own do not",
                      .sign = "random",
                      .scale = scale,
                      .is_probe = true});
  }
  return trials;
}

}  // namespace kw
