#pragma once

#include <functional>
#include <set>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

/// One axis of a kernel's iteration space. Its number is its variable in the space's index expressions.
struct Axis {
  Extent extent = 1;
  bool in_output = false;     ///< the root's coordinates use it
  bool summed = false;        ///< a contraction sums over it
  int chosen_by = -1;         ///< for a gather: the instance whose value this axis takes
  std::vector<int> reducers;  ///< the instances that reduce or scan along it

  /// A kernel spreads these over its grid, tiles and loops.
  bool is_tiled() const { return !summed && chosen_by < 0; }
};

/// A graph node, evaluated at coordinates that are expressions of the space's axes.
struct Instance {
  NodeId node = -1;
  Coordinates at;
  bool is_load = false;
  std::vector<int> operands;  ///< instances
  std::vector<Bound> bounds;  ///< of a load or of padding: where one fails, the value is `fill`
  Scalar fill = int64_t{0};
  std::vector<int> own_axes;  ///< reduced, scanned or summed here
  Index position;             ///< an Iota's value, or the position among a Reduce's or Scan's elements
  std::vector<int> uses;      ///< the axes that the value depends on, sorted

  /// Neither a load nor the padding around another instance, which is credited to the node that reads it.
  bool is_computed() const { return !is_load && bounds.empty(); }
  bool depends_on(int axis) const;
};

/// Everything that one kernel computes, over one set of axes.
///
/// It is found by asking for the root's value at every coordinate and following the question back through the nodes
/// that the kernel fuses. An axis is split wherever an access divides it, so pooling windows, groups of channels and
/// the phases of a transposed convolution all become axes of their own. A reduction takes over axes that its result is
/// broadcast along, which is what lets a softmax read its row once.
struct Space {
  std::vector<Axis> axes;
  std::vector<Instance> instances;  ///< operands first
  int root = -1;
  Coordinates root_at;
  /// Where an extent was split by a factor that does not divide it, the points that are real.
  std::vector<Bound> guards;

  const Instance& operator[](int instance) const { return instances[instance]; }
  std::vector<int> instances_of(NodeId node) const;
  Extent points(const std::vector<int>& of_axes) const;
  std::vector<int> tiled_axes() const;
};

/// Which operand of a Guarded node a space follows.
enum class Branch { Fast, Exact };

/// `is_loaded` says which nodes are read from memory; it is not asked about the root.
Space find_space(const Graph& graph, NodeId root, const std::function<bool(NodeId)>& is_loaded,
                 Branch branch = Branch::Fast);

/// The space of a node read through an access, and zero where a bound fails. Its first axes are the access's variables,
/// which have these extents and are never split.
Space space_through(const Graph& graph, NodeId node, const Access& access, const Shape& extents,
                    const std::function<bool(NodeId)>& is_loaded);

/// The instances that compute a node of kind T.
template <class T>
std::vector<int> computed(const Graph& graph, const Space& space) {
  std::vector<int> found;
  for (size_t id = 0; id < space.instances.size(); ++id) {
    const Instance& instance = space.instances[id];
    if (instance.is_computed() && graph[instance.node].is<T>()) found.push_back(static_cast<int>(id));
  }
  return found;
}

/// `instance` and everything it is computed from.
std::set<int> closure(const Space& space, int instance);

/// The variables of all of `at`, sorted.
std::vector<int> variables_of(const Coordinates& at);

}  // namespace kw
