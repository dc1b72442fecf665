#pragma once

#include <set>
#include <string>
#include <vector>

namespace kw {

/// One set of inputs and weights on which the two sides are compared.
struct TrialPlan {
  std::string name;
  bool is_varied = true;     ///< weights are perturbed, and inputs that the task fixes are renewed
  std::string sign = "own";  ///< of the inputs; or "random", "negative" or "positive"
  double scale = 1;
  bool shifts = false;         ///< inputs and weights get a mean
  bool is_probe = false;       ///< it looks for a gross fault, at values where accuracy is not asked for
  bool is_substitute = false;  ///< tried only if the reference takes no other variation
};

/// The task's own inputs first. The probes follow from the reference's `operators`, from whether the limits are
/// `coarse`, and from the scales at which its inputs reach a far branch.
std::vector<TrialPlan> trials_for(const std::set<std::string>& operators, bool coarse,
                                  const std::vector<double>& far_scales);

}  // namespace kw
