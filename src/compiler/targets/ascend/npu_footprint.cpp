#include "compiler/targets/ascend/npu_footprint.h"

#include <algorithm>
#include <set>

#include "compiler/ir/operations.h"

namespace kw {

namespace {

using tile::Statement;
using tile::Value;

/// The tiles that an operation needs beside its operands and its result, once it is made of vector instructions.
int temporaries_of(Op op) {
  switch (op) {
    case Op::Pow:
    case Op::Atan2:
      return 8;
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
    case Op::Div:
    case Op::Neg:
    case Op::Abs:
    case Op::Exp:
    case Op::Log:
    case Op::Sqrt:
    case Op::Bitcast:
      return 0;
    default:
      return info_of(op).instructions > 1 || op == Op::Round || op == Op::TruncDiv ? 5 : 2;
  }
}

void flatten_loops(const std::vector<Statement>& body, std::vector<const Statement*>& order,
                   std::vector<std::pair<size_t, size_t>>& loops) {
  for (const Statement& statement : body) {
    order.push_back(&statement);
    if (const auto* loop = statement.as<tile::Loop>()) {
      const size_t start = order.size() - 1;
      flatten_loops(loop->body, order, loops);
      loops.emplace_back(start, order.size() - 1);
    }
  }
}

class Planner {
 public:
  Planner(const tile::Program& program, const NpuLimits& limits)
      : program_(program), limits_(limits), values_(program.values.size()) {
    flatten_loops(program.body, order_, loops_);
    for (size_t at = 0; at < order_.size(); ++at) classify(at);
    for (const Statement* statement : order_) note_spreading(*statement);
    for (const auto& [start, end] : loops_) keep_carried(start, end);
    for (size_t at = order_.size(); at-- > 0;) keep_operands(at);
    for (const auto& [start, end] : loops_) keep_through(start, end);
  }

  NpuFootprint footprint() const {
    NpuFootprint total;
    int64_t peak = 0;
    for (size_t at = 0; at < order_.size(); ++at) {
      const Statement& statement = *order_[at];
      if (statement.as<tile::Dot>() != nullptr) {
        total.l1 += 2 * (bytes(statement.operands[0]) + bytes(statement.operands[1]));
        total.l0c += bytes(statement.result);
      }
      total.unified += 2 * moved_bytes(statement);
      int64_t live = scratch_bytes(statement);
      for (Value value = 0; value < std::ssize(values_); ++value) {
        const Use& use = values_[value];
        if (use.is_held && !use.is_loaded && use.first <= at && at <= use.last) live += bytes(value);
      }
      peak = std::max(peak, live);
    }
    total.unified += peak;
    return total;
  }

 private:
  struct Use {
    bool is_strided = false;  ///< a start plus multiples of lanes, or a mask that bounds such values from above
    bool is_loaded = false;
    bool is_held = false;
    size_t first = 0;
    size_t last = 0;
  };

  const FixedShape& shape(Value value) const { return program_.values[value].shape; }

  /// A mask is widened on its way to and from memory, and between types.
  int64_t bytes(const FixedShape& extents, DType dtype) const {
    if (extents.empty()) return 0;
    if (spread_.contains(extents)) return element_count(extents) * limits_.vector_row_bytes;
    const int64_t row = extents.back() * std::max(byte_size(dtype), 2);
    const int64_t rows = element_count(extents) / extents.back();
    return rows * ceil_div(row, limits_.vector_row_bytes) * limits_.vector_row_bytes;
  }
  int64_t bytes(Value value) const { return bytes(shape(value), program_.values[value].dtype); }

  bool reads_strided(const Statement& statement, size_t from = 0) const {
    const std::vector<Value> read = reads(statement);
    return std::all_of(read.begin() + static_cast<int>(from), read.end(),
                       [&](Value value) { return shape(value).empty() || values_[value].is_strided; });
  }

  /// Whether a load or a store is one transfer. Any other is a loop over a tile of addresses.
  bool is_transfer(const Statement& access) const {
    return reads_strided(access, access.as<tile::Store>() != nullptr ? 1 : 0);
  }

  void classify(size_t at) {
    const Statement& statement = *order_[at];
    if (statement.result < 0) return;
    Use& use = values_[statement.result];
    use.first = at;
    use.is_loaded = statement.as<tile::Load>() != nullptr;
    if (const auto* affine = statement.as<tile::Affine>()) {
      const auto& terms = affine->index.terms();
      use.is_strided = std::none_of(terms.begin(), terms.end(), [](const auto& term) { return !!term.dividend; });
    } else if (const auto* apply = statement.as<tile::Apply>()) {
      const FixedShape& bounded = shape(statement.operands[0]);
      const bool is_line = std::count_if(bounded.begin(), bounded.end(), [](int64_t size) { return size > 1; }) == 1;
      use.is_strided = apply->op == Op::And || (apply->op == Op::Lt && is_line);
    } else {
      use.is_strided = statement.as<tile::Lanes>() != nullptr;
    }
    use.is_strided = use.is_strided && reads_strided(statement);
  }

  /// A transfer whose last axis is not contiguous gives each element a row of its own, and tiles of its shape follow.
  void note_spreading(const Statement& access) {
    const auto* load = access.as<tile::Load>();
    const auto* store = access.as<tile::Store>();
    if ((load == nullptr && store == nullptr) || !is_transfer(access)) return;
    const FixedShape box = spanned(access);
    const auto last = std::find_if(box.rbegin(), box.rend(), [](int64_t extent) { return extent > 1; });
    if (last == box.rend()) return;
    const auto& terms = (load != nullptr ? load->offset : store->offset).terms();
    const bool is_contiguous = std::any_of(terms.begin(), terms.end(), [&](const Index::Term& term) {
      return fixed(term.factor) == 1 && !shape(term.variable).empty() &&
             shape(term.variable).rbegin()[last - box.rbegin()] > 1;
    });
    if (!is_contiguous) spread_.insert(box);
  }

  void keep(Value value, size_t until) {
    values_[value].is_held = true;
    values_[value].last = std::max(values_[value].last, until);
  }

  void keep_operands(size_t at) {
    const Statement& statement = *order_[at];
    const bool is_store = statement.as<tile::Store>() != nullptr;
    if (statement.as<tile::Loop>() != nullptr) return;
    if (statement.as<tile::Assert>() != nullptr) return keep(statement.operands[0], at);
    if ((is_store || statement.as<tile::Load>() != nullptr) && is_transfer(statement)) {
      if (is_store) keep(statement.operands[0], at);
    } else if (is_store || !values_[statement.result].is_strided || values_[statement.result].is_held) {
      for (const Value read : reads(statement)) keep(read, at);
    }
  }

  /// What a loop reads from outside it lives until its end.
  void keep_through(size_t start, size_t end) {
    for (Use& use : values_) {
      if (use.first < start && use.last > start) use.last = std::max(use.last, end);
    }
  }

  void keep_carried(size_t start, size_t end) {
    for (const tile::Carried& carried : order_[start]->as<tile::Loop>()->carried) {
      values_[carried.current].first = values_[carried.last].first = start;
      keep(carried.next, end);
      keep(carried.last, end);
    }
  }

  int64_t moved_bytes(const Statement& statement) const {
    if (statement.as<tile::Store>() != nullptr) return bytes(spanned(statement), dtype_of(statement.operands[0]));
    const bool arrives = statement.as<tile::Load>() != nullptr || statement.as<tile::Dot>() != nullptr;
    return arrives ? bytes(statement.result) : 0;
  }

  DType dtype_of(Value value) const { return program_.values[value].dtype; }

  FixedShape spanned(const Statement& statement) const {
    FixedShape joint;
    for (const Value read : reads(statement)) {
      joint.resize(std::max(joint.size(), shape(read).size()), 1);
      for (size_t axis = 0; axis < shape(read).size(); ++axis) joint[axis] = std::max(joint[axis], shape(read)[axis]);
    }
    return joint;
  }

  int64_t scratch_bytes(const Statement& statement) const {
    if (statement.as<tile::Dot>() != nullptr || statement.as<tile::Loop>() != nullptr) return 0;
    const int64_t tile = bytes(spanned(statement), DType::Float32);
    if (statement.as<tile::Load>() != nullptr || statement.as<tile::Store>() != nullptr)
      return is_transfer(statement) ? 0 : 6 * tile;
    if (!values_[statement.result].is_held) return 0;
    const auto* apply = statement.as<tile::Apply>();
    if (apply == nullptr) return 2 * tile;
    const auto is_spread = [&](Value value) {
      return !shape(value).empty() && shape(value) != shape(statement.result);
    };
    const int64_t spread = std::count_if(statement.operands.begin(), statement.operands.end(), is_spread);
    return (temporaries_of(apply->op) + spread) * std::max(tile, bytes(statement.result));
  }

  const tile::Program& program_;
  const NpuLimits& limits_;
  std::vector<const Statement*> order_;
  std::vector<std::pair<size_t, size_t>> loops_;  ///< the positions of each one's head and last statement
  std::vector<Use> values_;
  std::set<FixedShape> spread_;
};

}  // namespace

NpuFootprint npu_footprint(const tile::Program& program, const NpuLimits& limits) {
  return Planner(program, limits).footprint();
}

bool has_dot(const tile::Program& program) {
  std::vector<const Statement*> order;
  std::vector<std::pair<size_t, size_t>> loops;
  flatten_loops(program.body, order, loops);
  return std::any_of(order.begin(), order.end(), [](const Statement* it) { return it->as<tile::Dot>() != nullptr; });
}

}  // namespace kw
