// The range of an Index, with fixed extents and with run-time sizes.

#include <map>
#include <optional>

#include "compiler/ir/index.h"

namespace kw {

namespace {

using Kind = Index::Kind;

/// A sum of products of run-time sizes, or no bound at all.
class Polynomial {
 public:
  explicit Polynomial(int64_t product) { add(product); }
  static Polynomial unbounded() { return Polynomial(kUnbounded); }

  /// Adds `other` times a product.
  Polynomial plus(const Polynomial& other, int64_t factor) const {
    Polynomial sum = *this;
    sum.is_bounded_ = is_bounded_ && other.is_bounded_;
    for (const auto& [sizes, multiple] : other.multiples_) sum.add(sizes * multiple * factor);
    return sum;
  }

  /// Whether each negative term is outweighed by terms that have all its sizes, which are at least one.
  bool is_never_negative() const {
    std::map<int64_t, int64_t> left = multiples_;
    for (auto owed = left.rbegin(); owed != left.rend(); ++owed) {
      for (auto& [sizes, multiple] : left) {
        const int64_t paid = sizes % owed->first == 0 ? std::min(multiple, -owed->second) : 0;
        if (paid <= 0) continue;
        multiple -= paid;
        owed->second += paid;
      }
      if (owed->second < 0) return false;
    }
    return is_bounded_;
  }

  /// Its value where every size is one, if it only ever moves from there in the direction of `sign`.
  std::optional<int64_t> extreme(int sign) const {
    int64_t start = 0;
    for (const auto& [sizes, multiple] : multiples_) start += multiple;
    return Polynomial(-sign * start).plus(*this, sign).is_never_negative() ? std::optional(start) : std::nullopt;
  }

  std::optional<int64_t> as_product() const {
    if (!is_bounded_ || multiples_.size() != 1 || multiples_.begin()->second < 0) return std::nullopt;
    return multiples_.begin()->first * multiples_.begin()->second;
  }

 private:
  void add(int64_t product) {
    const int64_t sizes = run_time_part(product);
    if (sizes % kUnbounded == 0) {
      is_bounded_ = false;
    } else if ((multiples_[sizes] += product / sizes) == 0) {
      multiples_.erase(sizes);
    }
  }

  std::map<int64_t, int64_t> multiples_;  ///< by the product of their sizes' stand-ins
  bool is_bounded_ = true;
};

Range atom_range(const Index::Term& term) {
  if (term.kind == Kind::Size) return {1, 1};
  if (term.kind != Kind::Quotient) return {0, term.size - 1};
  const Range inner = term.dividend->range();
  if (SizeScope::current() == nullptr) return {floor_div(inner.low, term.size), floor_div(inner.high, term.size)};
  const int64_t count = inner.high + 1;
  if (!is_run_time(count)) return {0, std::max<int64_t>(inner.high, 0) / fixed_part(term.size)};
  return {0, (count % term.size == 0 ? count / term.size : kUnbounded) - 1};
}

Polynomial end_of(const Index& index, bool is_high) {
  Polynomial end(index.constant());
  for (const Index::Term& term : index.terms()) {
    const Range range = atom_range(term);
    if ((term.factor > 0) == is_high) {
      end = end.plus(Polynomial(range.high + 1).plus(Polynomial(1), -1), term.factor);
    } else {
      end = end.plus(Polynomial(range.low), term.factor);
    }
  }
  return end;
}

}  // namespace

Range Index::range() const {
  if (SizeScope::current() != nullptr) {
    const Polynomial high = end_of(*this, true);
    const int64_t count = high.plus(Polynomial(1), 1).as_product().value_or(kUnbounded);
    return {end_of(*this, false).extreme(1).value_or(-kUnbounded), high.extreme(-1).value_or(count - 1)};
  }
  Range total{constant_, constant_};
  for (const Term& term : terms_) {
    const Range range = atom_range(term);
    total.low += term.factor * (term.factor > 0 ? range.low : range.high);
    total.high += term.factor * (term.factor > 0 ? range.high : range.low);
  }
  return total;
}

bool Index::stays_below(int64_t limit) const {
  if (SizeScope::current() == nullptr) return range().high < limit;
  if (limit == kUnbounded) return true;
  return Polynomial(limit).plus(Polynomial(1), -1).plus(end_of(*this, true), -1).is_never_negative();
}

double stride_of(const Index& offset, int axis) {
  double stride = 0;
  for (const Index::Term& term : offset.terms()) {
    const auto factor = static_cast<double>(std::abs(typical(term.factor)));
    if (!term.dividend) {
      stride += term.variable == axis ? factor : 0;
    } else if (term.dividend->uses(axis)) {
      const double inner = factor * stride_of(*term.dividend, axis);
      stride += term.kind == Index::Kind::Quotient ? inner / static_cast<double>(typical(term.size)) : inner;
    }
  }
  return stride;
}

bool Bound::always_holds() const { return value.range().low >= 0 && value.stays_below(limit); }

bool Bound::never_holds() const {
  const Range range = value.range();
  return range.high < 0 || (range.low >= limit && !is_run_time(limit)) || limit <= 0;
}

}  // namespace kw
