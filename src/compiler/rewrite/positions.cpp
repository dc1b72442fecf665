#include "compiler/rewrite/positions.h"

#include <algorithm>

namespace kw {

namespace {

/// Paths through a graph multiply with its depth.
constexpr int kMostVisits = 200;
constexpr size_t kMostSplitAxes = 3;
/// Factors and constants stay below this, so that no range overflows.
constexpr int64_t kLargestNumber = int64_t{1} << 24;

/// Whether its range can be trusted.
bool is_tame(const Index& value) {
  const auto is_small = [](int64_t number) { return number > -kLargestNumber && number < kLargestNumber; };
  return is_small(value.constant()) &&
         std::all_of(value.terms().begin(), value.terms().end(), [&](const Index::Term& it) {
           return is_small(it.factor.factor()) &&
                  (!it.dividend || (is_tame(*it.dividend) && it.dividend->range().low >= 0));
         });
}

class Follower {
 public:
  /// `region` gives the root's axes in terms of themselves, and so says which of their positions count.
  Follower(const Builder& builder, Coordinates region) : builder_(builder), region_(std::move(region)) {}

  std::optional<Index> value(NodeId id, const Coordinates& at) {
    const Node& node = builder_[id];
    if (++visits_ > kMostVisits || (node.dtype != DType::Int64 && node.dtype != DType::Bool)) return std::nullopt;
    std::optional<Index> found;
    if (const auto* fill = node.as<Fill>()) found = std::get<int64_t>(fill->value);
    if (const auto* iota = node.as<Iota>()) found = iota->value.substitute(at);
    if (const auto* view = node.as<View>()) found = viewed(node.operands[0], view->access.at(at), view->fill);
    if (const auto* map = node.as<Map>()) found = mapped(node, map->op, at);
    return found && is_tame(*found) ? found : std::nullopt;
  }

  std::optional<int64_t> constant(const Index& value) const {
    const Index here = value.substitute(region_);
    return here.is_constant() ? std::optional(here.constant()) : std::nullopt;
  }

 private:
  bool is_negative(const Index& value) const {
    return value.stays_below(0) || value.substitute(region_).stays_below(0);
  }

  std::optional<bool> is_less(const Index& a, const Index& b) const {
    if (is_negative(a - b)) return true;
    return is_negative(b - a - 1) ? std::optional(false) : std::nullopt;
  }

  std::optional<bool> is_equal(const Index& a, const Index& b) const {
    if (constant(a - b) == 0) return true;
    return is_negative(a - b) || is_negative(b - a) ? std::optional(false) : std::nullopt;
  }

  std::optional<bool> holds(const Bound& bound) const {
    if (!is_tame(bound.value)) return std::nullopt;
    const std::optional<bool> started = is_less(-1, bound.value);
    const std::optional<bool> is_inside = is_bounded(bound.limit) ? is_less(bound.value, bound.limit) : true;
    if (started == false || is_inside == false) return false;
    return started && is_inside ? std::optional(true) : std::nullopt;
  }

  std::optional<Index> viewed(NodeId operand, const Access& access, const Scalar& fill) {
    for (const Bound& bound : access.bounds) {
      const std::optional<bool> is_read = holds(bound);
      if (!is_read) return std::nullopt;
      if (!*is_read) return std::get<int64_t>(fill);
    }
    return value(operand, access.coordinates);
  }

  static std::optional<Index> truth(std::optional<bool> known, bool negated = false) {
    return known ? std::optional<Index>(int64_t{*known != negated}) : std::nullopt;
  }

  std::optional<Index> mapped(const Node& node, Op op, const Coordinates& at) {
    const std::optional<Index> a = value(node.operands[0], at);
    if (!a) return std::nullopt;
    const bool is_truth = node.dtype == DType::Bool;
    if (op == Op::Where) return a->is_constant() ? value(node.operands[*a != 0 ? 1 : 2], at) : std::nullopt;
    if (op == Op::Cast) return is_truth ? truth(is_equal(*a, 0), true) : a;
    if (op == Op::Not) return is_truth ? Index(1) - *a : *a * -1 - 1;
    const std::optional<Index> b = arity(op) == 2 ? value(node.operands[1], at) : std::nullopt;
    if (!b) return std::nullopt;
    if (op == Op::Eq || op == Op::Ne) return truth(is_equal(*a, *b), op == Op::Ne);
    if (op == Op::Lt || op == Op::Le) return truth(is_less(*a, *b + (op == Op::Le ? 1 : 0)));
    if (op == Op::Within) return is_less(-1, *a) == true && is_less(*a, *b) == true ? a : std::nullopt;
    if (is_truth) return std::nullopt;
    if (op == Op::Add || op == Op::Sub) return op == Op::Add ? *a + *b : *a - *b;
    if (op != Op::Mul) return std::nullopt;
    if (const std::optional<Extent> factor = b->as_extent()) return *a * *factor;
    const std::optional<Extent> factor = a->as_extent();
    return factor ? std::optional(*b * *factor) : std::nullopt;
  }

  const Builder& builder_;
  Coordinates region_;
  int visits_ = 0;
};

}  // namespace

std::optional<Index> position_value(const Builder& builder, NodeId id) {
  const Coordinates axes = axes_of(builder[id].shape);
  return Follower(builder, axes).value(id, axes);
}

std::optional<int64_t> uniform_value(const Builder& builder, NodeId id) {
  const Coordinates axes = axes_of(builder[id].shape);
  std::vector<Coordinates> regions{axes};
  for (size_t axis = axes.size(); axis-- > 0 && regions.size() < size_t{1} << kMostSplitAxes;) {
    if (axes[axis].is_constant()) continue;
    for (size_t i = regions.size(); i-- > 0;) {
      regions.push_back(regions[i]);
      regions.back()[axis] = axes[axis] + 1;
      regions[i][axis] = 0;
    }
  }
  std::optional<int64_t> found;
  for (const Coordinates& region : regions) {
    Follower follower(builder, region);
    const std::optional<Index> value = follower.value(id, axes);
    const std::optional<int64_t> here = value ? follower.constant(*value) : std::nullopt;
    if (!here || (found && here != found)) return std::nullopt;
    found = here;
  }
  return found;
}

}  // namespace kw
