#include "compiler/ir/value_range.h"

#include <algorithm>
#include <limits>

namespace kw {

namespace {

constexpr int kMostVisits = 256;

using Known = std::optional<Range>;

template <class Number>
Range range_of_type() {
  return {std::numeric_limits<Number>::min(), std::numeric_limits<Number>::max()};
}

/// That of the dtype, but of Int32 for Int64.
Range widest(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return {0, 1};
    case DType::UInt8:
      return range_of_type<uint8_t>();
    case DType::Int8:
      return range_of_type<int8_t>();
    case DType::Int16:
      return range_of_type<int16_t>();
    default:
      return range_of_type<int32_t>();
  }
}

Known either(const Known& a, const Known& b) {
  return a && b ? Known({std::min(a->low, b->low), std::max(a->high, b->high)}) : std::nullopt;
}

Known compared(bool always, bool never) { return Range{always ? 1 : 0, never ? 0 : 1}; }

Known combined(Op op, const Range& a, const Range& b) {
  switch (op) {
    case Op::Add:
      return Range{a.low + b.low, a.high + b.high};
    case Op::Sub:
      return Range{a.low - b.high, a.high - b.low};
    case Op::Mul: {
      const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
      return Range{low, high};
    }
    case Op::TruncDiv:
      return a.low >= 0 && b.low > 0 ? Known({a.low / b.high, a.high / b.low}) : std::nullopt;
    case Op::Fmod:
      return a.low >= 0 && b.low > 0 ? Known({0, std::min(a.high, b.high - 1)}) : std::nullopt;
    case Op::Min:
      return Range{std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max:
      return Range{std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::Lt:
      return compared(a.high < b.low, a.low >= b.high);
    case Op::Le:
      return compared(a.high <= b.low, a.low > b.high);
    default:
      return std::nullopt;
  }
}

class Ranges {
 public:
  explicit Ranges(const Builder& builder) : builder_(builder) {}

  Known of(NodeId id) {
    const Node& node = builder_[id];
    if (is_float(node.dtype)) return std::nullopt;
    const Range most = widest(node.dtype);
    const Known found = ++visits_ <= kMostVisits ? derived(node) : std::nullopt;
    if (found && most.low <= found->low && found->high <= most.high) return found;
    return node.dtype == DType::Int64 ? std::nullopt : Known(most);
  }

 private:
  Known derived(const Node& node) {
    const auto exactly = [](const Scalar& value) { return Range{std::get<int64_t>(value), std::get<int64_t>(value)}; };
    if (const auto* fill = node.as<Fill>()) return exactly(fill->value);
    if (const auto* iota = node.as<Iota>()) return iota->value.range();
    if (node.is<Gather>() || node.is<Copy>()) return of(node.operands[0]);
    if (const auto* view = node.as<View>())
      return view->access.bounds.empty() ? of(node.operands[0]) : either(of(node.operands[0]), exactly(view->fill));
    return node.is<Map>() ? mapped(node, node.as<Map>()->op) : std::nullopt;
  }

  Known mapped(const Node& node, Op op) {
    if (op == Op::Cast) return node.dtype == DType::Bool ? std::nullopt : of(node.operands[0]);
    if (op == Op::Within) return of(node.operands[0]);
    if (op == Op::Where) {
      const Known test = of(node.operands[0]);
      if (test && test->low == test->high) return of(node.operands[test->low != 0 ? 1 : 2]);
      return either(of(node.operands[1]), of(node.operands[2]));
    }
    if (arity(op) != 2) return std::nullopt;
    const Known b = of(node.operands[1]);
    if (op == Op::And && b && b->low >= 0 && node.dtype != DType::Bool) return Range{0, b->high};
    const Known a = b ? of(node.operands[0]) : std::nullopt;
    if (!a || !b) return std::nullopt;
    return op == Op::And && node.dtype == DType::Bool ? combined(Op::Min, *a, *b) : combined(op, *a, *b);
  }

  const Builder& builder_;
  int visits_ = 0;
};

}  // namespace

std::optional<Range> value_range(const Builder& builder, NodeId id) { return Ranges(builder).of(id); }

}  // namespace kw
