// The range of an Index, with fixed extents and with run-time sizes.

#include <algorithm>
#include <map>
#include <optional>

#include "compiler/ir/index.h"

namespace kw {

namespace {

using Kind = Index::Kind;

/// A sum of extents, or no bound at all.
class Polynomial {
 public:
  explicit Polynomial(Extent term) { add(term); }

  /// Adds `other` times `factor`.
  Polynomial plus(const Polynomial& other, Extent factor) const {
    Polynomial sum = *this;
    sum.is_bounded_ = is_bounded_ && other.is_bounded_;
    for (const auto& [sizes, multiple] : other.multiples_) sum.add(sizes * multiple * factor);
    return sum;
  }

  Polynomial plus(Extent term) const { return plus(Polynomial(term), 1); }

  /// Its least value, if it only grows with the sizes, as they are named or as the sums that some of them are.
  std::optional<int64_t> least() const {
    if (const std::optional<int64_t> found = start_if_growing()) return found;
    return substituted([](const Size& size) { return size.terms.empty() ? Shape{Extent(size)} : size.terms; })
        .start_if_growing();
  }

  /// At every size within the sizes' ranges.
  bool is_positive() const {
    // Here each size that has a limit stands for how far it is below that.
    const auto from_most = [](const Size& size) {
      return size.most == kNoLimit ? Shape{size.least, Extent(size)} : Shape{size.most, -Extent(size)};
    };
    return least().value_or(0) > 0 || substituted(from_most).constant_if_growing().value_or(0) > 0;
  }

  std::optional<int64_t> most() const {
    const std::optional<int64_t> found = Polynomial(0).plus(*this, -1).least();
    return found ? std::optional(-*found) : std::nullopt;
  }

  std::optional<Extent> as_extent() const {
    if (!is_bounded_ || multiples_.size() != 1 || multiples_.begin()->second < 0) return std::nullopt;
    return multiples_.begin()->first * multiples_.begin()->second;
  }

 private:
  void add(Extent term) {
    if (!is_bounded(term)) {
      is_bounded_ = false;
    } else if ((multiples_[term.run_time_part()] += term.factor()) == 0) {
      multiples_.erase(term.run_time_part());
    }
  }

  /// With each size replaced by the sum of `terms_of` it.
  template <class Terms>
  Polynomial substituted(const Terms& terms_of) const {
    Polynomial sum = Polynomial(is_bounded_ ? 0 : Extent::unbounded());
    for (const auto& [sizes, multiple] : multiples_) {
      Polynomial product(multiple);
      for (const Size* size : sizes.sizes()) {
        Polynomial next(0);
        for (const Extent term : terms_of(*size)) next = next.plus(product, term);
        product = next;
      }
      sum = sum.plus(product, 1);
    }
    return sum;
  }

  std::optional<int64_t> start_if_growing() const {
    // Here each size stands for how far it is above its least.
    return substituted([](const Size& size) { return Shape{size.least, Extent(size)}; }).constant_if_growing();
  }

  std::optional<int64_t> constant_if_growing() const {
    const auto falls = [](const auto& term) { return term.first != 1 && term.second < 0; };
    if (!is_bounded_ || std::any_of(multiples_.begin(), multiples_.end(), falls)) return std::nullopt;
    return multiples_.contains(1) ? multiples_.at(1) : 0;
  }

  std::map<Extent, int64_t, ExtentOrder> multiples_;  ///< by the product of their sizes
  bool is_bounded_ = true;
};

/// The values of a term without its factor: from `low` to before `end`.
struct Span {
  int64_t low = 0;
  Extent end;
};

Span span_of(const Index::Term& term) {
  if (term.kind == Kind::Size) return {1, 2};
  if (term.kind != Kind::Quotient) return {0, term.size};
  if (term.dividend->is_fixed() && !is_run_time(term.size)) {
    const Range inner = term.dividend->range();
    return {floor_div(inner.low, term.size.factor()), floor_div(inner.high, term.size.factor()) + 1};
  }
  const Extent count = term.dividend->end();
  if (!is_run_time(count)) return {0, std::max<int64_t>(count.factor() - 1, 0) / term.size.factor() + 1};
  return {0, is_multiple(count, term.size) ? count / term.size : Extent::unbounded()};
}

Polynomial end_of(const Index& index, bool is_high) {
  Polynomial end(index.constant());
  for (const Index::Term& term : index.terms()) {
    const Span span = span_of(term);
    end = end.plus((term.factor.factor() > 0) == is_high ? Polynomial(span.end).plus(-1) : Polynomial(span.low),
                   term.factor);
  }
  return end;
}

}  // namespace

Range Index::range() const {
  if (!is_fixed())
    return {end_of(*this, false).least().value_or(-kNoLimit), end_of(*this, true).most().value_or(kNoLimit)};
  Range total{constant_, constant_};
  for (const Term& term : terms_) {
    const Span span = span_of(term);
    const int64_t factor = term.factor.factor();
    const int64_t high = span.end.factor() - 1;
    total.low += factor * (factor > 0 ? span.low : high);
    total.high += factor * (factor > 0 ? high : span.low);
  }
  return total;
}

Extent Index::end() const {
  if (is_fixed()) return range().high + 1;
  const Polynomial past = end_of(*this, true).plus(1);
  if (const std::optional<int64_t> most = past.most()) return *most;
  return past.as_extent().value_or(Extent::unbounded());
}

bool Index::stays_below(Extent limit) const {
  if (is_fixed() && !is_run_time(limit)) return range().high < limit.factor();
  return !is_bounded(limit) || Polynomial(limit).plus(end_of(*this, true), -1).is_positive();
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

bool Bound::always_holds() const {
  const Range range = value.range();
  return range.low >= 0 && (range.high < limit.factor() || value.stays_below(limit));
}

bool Bound::never_holds() const {
  const Range range = value.range();
  return range.high < 0 || is_at_most(limit, std::max<int64_t>(range.low, 0));
}

}  // namespace kw
