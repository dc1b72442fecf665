#pragma once

#include <functional>

#include "compiler/space/kernel.h"
#include "compiler/tile/frame.h"

namespace kw {

/// A name for each node's tensor, and for its value inside a kernel: empty for one not worth a line of its own.
struct Names {
  std::vector<std::string> tensors;
  std::vector<std::string> values;
};

/// Lowers a space's loads, elementwise work and stores to tile statements, at the positions that a Frame has. It serves
/// a whole kernel, and a template's prologue or epilogue.
class Evaluator {
 public:
  /// The program's buffer for each tensor.
  using Buffers = std::map<NodeId, int>;

  /// `anchor` writes an instance that reduces, scans or contracts.
  Evaluator(tile::Builder& builder, Buffers& buffers, const Graph& graph, const Kernel& kernel, const Space& space,
            const Names& names, std::function<State(Frame&, int)> anchor);

  int buffer(NodeId tensor);
  State evaluate(Frame& frame, int id);
  tile::Value value(Frame& frame, int id) { return evaluate(frame, id)[0]; }
  /// Names and remembers an instance's value, and stores it if it is a side output.
  State keep(Frame& frame, int id, const State& state);
  /// A side output that is the same all along `axis` is stored only where `bound` holds.
  void store_once_along(int axis, Bound bound) {
    once_along_ = axis;
    only_where_ = std::move(bound);
  }
  tile::Value lies_within(tile::Value position, tile::Value extent);

  void store_root(const Frame& frame, const State& state);
  /// Stores the state of one of the root's parts, where `bounds` hold. Gives the buffers of all parts' states.
  std::vector<tile::Buffer> store_partials(const Frame& frame, const State& state, const Index& part, Extent parts,
                                           std::vector<Bound> bounds);

  bool moves_boxes = false;                  ///< as Schedule's
  tile::Reuse reuse = tile::Reuse::Unknown;  ///< of the large tensors that are loaded from here on

 private:
  void store_in(int target, const Shape& shape, const Coordinates& at, const std::vector<Bound>& bounds,
                tile::Value value);
  void store(NodeId node, const State& state, const Coordinates& at, const std::vector<Bound>& bounds);
  tile::Value read(Frame& frame, const Instance& instance);
  State compute(Frame& frame, int id);
  tile::Value write_check(const Frame& frame, const Instance& instance, tile::Value position, tile::Value extent);
  tile::Value write_gather(Frame& frame, const Instance& instance);

  tile::Builder& b_;
  Buffers& buffers_;
  const Graph& graph_;
  const Kernel& kernel_;
  const Space& space_;
  const Names& names_;
  std::function<State(Frame&, int)> anchor_;
  std::set<int> stored_;
  int once_along_ = -1;
  Bound only_where_;
};

}  // namespace kw
