#include "search/tuning/agreement.h"

#include <algorithm>
#include <cmath>

namespace kw {

namespace {

/// Above the rounding of bfloat16, and far below what a missed tile or a wrong index does.
constexpr double kRelativeDistance = 0.02;

bool close(const std::vector<double>& left, const std::vector<double>& right) {
  if (left.size() != right.size()) return false;
  double distance = 0;
  double size = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    if (std::isfinite(left[i]) != std::isfinite(right[i])) return false;
    if (!std::isfinite(left[i])) continue;
    distance += (left[i] - right[i]) * (left[i] - right[i]);
    size += std::max(left[i] * left[i], right[i] * right[i]);
  }
  return distance <= kRelativeDistance * kRelativeDistance * size;
}

bool agree(const Fingerprint& left, const Fingerprint& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(), close);
}

}  // namespace

std::vector<bool> sides_with_majority(const std::vector<Fingerprint>& fingerprints) {
  std::vector<bool> best(fingerprints.size());
  for (const Fingerprint& leader : fingerprints) {
    std::vector<bool> followers;
    followers.reserve(fingerprints.size());
    for (const Fingerprint& other : fingerprints) followers.push_back(agree(leader, other));
    if (std::count(followers.begin(), followers.end(), true) > std::count(best.begin(), best.end(), true)) {
      best = followers;
    }
  }
  return best;
}

}  // namespace kw
