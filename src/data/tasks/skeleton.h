#pragma once

#include <set>
#include <string>
#include <vector>

#include "data/tasks/trace.h"

// Near duplicates. `gelu(linear(x)) * 2`, `gelu(x @ w.T) / 0.5 + 1` and `tanh(gelu(linear(x)))` teach the same kernel.
namespace kw {

/// A graph's operators on its inputs and how they are connected, without views, casts, weights, scales and offsets,
/// and with one name for those that differ only in spelling.
struct Skeleton {
  std::string digest;                ///< empty if nothing is left
  std::vector<std::string> shorter;  ///< the digests without each of its elementwise operators, if two others remain
};

/// `live` are the nodes that lead to `outputs`, operands first.
Skeleton skeleton_of(const Trace& nodes, const std::vector<size_t>& live, const std::vector<size_t>& outputs);

class Skeletons {
 public:
  void add(const Skeleton& skeleton);
  /// Whether one is the same, or has one elementwise operator more or fewer.
  bool has_one_like(const Skeleton& skeleton) const;

 private:
  std::set<std::string> digests_;
  std::set<std::string> shorter_;
};

}  // namespace kw
