#pragma once

#include <map>
#include <optional>

#include "compiler/host/python.h"
#include "compiler/tile/tiler.h"

namespace kw {

/// Writes the body of a CUDA C++ function that evaluates a kernel's nodes at a few neighbouring points, its lanes: a
/// template's prologue or epilogue. What the lanes read or write side by side becomes one vector access.
class CudaBody {
 public:
  struct Value {
    std::string text;
    bool varies = false;  ///< with the lane
  };

  /// A node that the template computes. Twins of one node are told apart by where they start.
  struct Given {
    NodeId node = -1;
    int64_t start = 0;
    Value value;
  };

  CudaBody(const Graph& graph, const Kernel& kernel, const Names& names, int lanes);

  /// The name of a tensor's pointer.
  static std::string pointer(const Names& names, NodeId tensor) { return names.tensors[tensor] + "_ptr"; }

  Index lane() const { return Index::variable(0, lanes_); }
  /// An `int` that the function has, in [0, extent). It may be any expression without side effects.
  Index variable(const std::string& text, int64_t extent);
  /// `index` under a name, from here on known to lie in [0, extent).
  Index narrowed(const Index& index, int64_t extent, const std::string& name);
  /// Empty if the bounds always hold.
  Value condition(const std::vector<Bound>& bounds);
  /// Returns early unless the bounds hold. False if they differ between lanes.
  bool require(const std::vector<Bound>& bounds, const std::string& otherwise);
  Value text_of(const Index& index);

  /// `pack` is a Pack of the lanes.
  void give(NodeId node, int64_t start, const std::string& pack);
  /// The template's summary of row `row` is this Reduce's result. Only `first_in_row` stores it.
  void give_summary(NodeId reduce, const Index& row, const Bound& first_in_row);
  /// Lets this body take what `earlier`, which has the same variables, computed for the same lanes. `earlier` then
  /// keeps those values in `held`, and leaves its side outputs to this body.
  void follow(CudaBody& earlier);
  void defer_side_outputs() { defers_ = true; }

  Value value(NodeId id, const Coordinates& at);
  /// Coordinates outside the node count as failed bounds.
  Value read(NodeId id, const Access& access, const Scalar& fill);
  void store(NodeId tensor, const Coordinates& at, const Value& value);
  /// Declares a Pack of floats that holds `value`.
  std::string collect(const Value& value, const std::string& name);

  std::string text() const;
  /// The declarations of what `follow` made this body hold.
  const std::vector<std::string>& held() const { return held_; }
  /// Whether the summary was asked for at another row.
  bool has_strayed() const { return has_strayed_; }

 private:
  using Point = std::pair<NodeId, Coordinates>;

  Index add_variable(Value value, int64_t extent);
  Value define(const std::string& type, const std::string& name, const std::string& expression, bool varies);
  std::string fresh(const std::string& name);
  std::vector<Bound> inside(NodeId id, const Access& access) const;
  Value load(NodeId id, const Access& access, const Scalar& fill);
  Value compute(NodeId id, const Coordinates& at);
  Value apply(NodeId id, const Coordinates& at);
  Value gather(NodeId id, const Coordinates& at);
  Value hold(const Point& point);

  const Graph& graph_;
  const Kernel& kernel_;
  const Names& names_;
  int lanes_;
  std::set<NodeId> loaded_;
  bool divides_exactly_ = false;
  Identifiers identifiers_;
  std::vector<Value> variables_;
  std::map<Index, Index> atoms_;
  std::map<Point, Value> known_;
  std::map<std::pair<NodeId, Index>, std::string> packs_;
  std::vector<Given> given_;
  std::string before_;
  std::string in_lanes_;
  std::string after_;

  NodeId summarized_ = -1;
  Index row_;
  Bound first_in_row_;
  bool has_strayed_ = false;
  CudaBody* earlier_ = nullptr;
  bool defers_ = false;
  std::vector<Point> deferred_;
  std::vector<std::string> held_;
};

}  // namespace kw
