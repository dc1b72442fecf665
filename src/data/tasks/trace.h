#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <numeric>
#include <string>
#include <vector>

namespace kw {

/// A tensor that one forward pass read or made. It reads only earlier nodes.
struct TracedNode {
  std::string op;  ///< the same in place or not; "input" or "state" for what no operator made
  std::vector<size_t> reads;
  std::vector<int64_t> shape;
  std::string dtype;
  std::string settings;
  int width = 0;
  int part = 0;
  bool is_view = false;

  double elements() const { return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()); }
  double bytes() const { return elements() * width; }
  double extent(size_t from_end) const { return from_end < shape.size() ? shape[shape.size() - 1 - from_end] : 1; }
  bool is_copy() const { return op == "clone" || op == "detach" || op == "alias" || op == "lift_fresh"; }
  bool is_reshape() const { return op == "view" || op == "_unsafe_view" || op == "expand" || op.ends_with("squeeze"); }
};

using Trace = std::vector<TracedNode>;

/// From the `nodes` of a reply of `kernelwright.dataset.observer.trace`.
Trace nodes_in(const nlohmann::json& listed);

/// Two for each product of a contraction; for other operators one for each element of the largest tensor.
double flops_of(const Trace& nodes, const TracedNode& node);

}  // namespace kw
