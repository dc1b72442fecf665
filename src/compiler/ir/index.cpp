#include "compiler/ir/index.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "base/error.h"

namespace kw {

namespace {

using Kind = Index::Kind;
using Term = Index::Term;

int compare_numbers(int64_t a, int64_t b) { return a < b ? -1 : (a > b ? 1 : 0); }

/// Orders terms by everything but their factor.
int compare_atoms(const Term& a, const Term& b) {
  if (a.kind != b.kind) return a.kind < b.kind ? -1 : 1;
  const int order = a.dividend ? compare(*a.dividend, *b.dividend) : compare_numbers(a.variable, b.variable);
  return order != 0 ? order : compare_numbers(a.size, b.size);
}

/// value = divisor * whole + rest, with the multiples of the divisor in whole as far as rest is then never negative.
/// With run-time sizes, rest may be all of value, and is negative only where that is.
struct Division {
  Index whole;
  Index rest;
};

Division divide(const Index& value, int64_t divisor) {
  Division parts;
  for (Term term : value.terms()) {
    const bool divides = term.factor % divisor == 0;
    if (divides) term.factor /= divisor;
    Index& side = divides ? parts.whole : parts.rest;
    side = side + Index::of(term);
  }
  const int64_t low = parts.rest.range().low;
  const int64_t shift = is_run_time(divisor) || is_run_time(low) ? 0 : floor_div(low + value.constant(), divisor);
  parts = {parts.whole + shift, parts.rest + (value.constant() - shift * divisor)};
  if (SizeScope::current() == nullptr || parts.rest.range().low >= 0) return parts;
  if (const Index raised = parts.rest + divisor; parts.whole != 0 && raised.range().low >= 0)
    return {parts.whole - 1, raised};
  return {0, value};
}

bool is_remainder(const Index& rest, int64_t divisor) {
  return rest.stays_below(divisor) && (SizeScope::current() == nullptr || rest.range().low >= 0);
}

/// A factor g of the divisor with value = g * whole + rest and rest below g: then rest cannot affect the quotient.
std::optional<int64_t> common_factor(const Index& value, int64_t divisor) {
  for (const Term& term : value.terms()) {
    const int64_t factor = std::gcd(term.factor, divisor);
    if (factor > 1 && factor < divisor && is_remainder(divide(value, factor).rest, factor)) return factor;
  }
  return std::nullopt;
}

Index atom(Kind kind, const Index& dividend, int64_t divisor) {
  return Index::of({1, kind, -1, divisor, std::make_shared<const Index>(dividend)});
}

void collect_variables(const Index& value, std::vector<int>& found) {
  for (const Term& term : value.terms()) {
    if (term.kind == Kind::Variable) {
      found.push_back(term.variable);
    } else if (term.dividend) {
      collect_variables(*term.dividend, found);
    }
  }
}

std::string atom_text(const Term& term, const std::function<std::string(int)>& name) {
  if (term.kind == Kind::Variable) return name ? name(term.variable) : fmt::format("i{}", term.variable);
  const Index& inner = *term.dividend;
  const bool bare = inner.terms().size() == 1 && inner.constant() == 0 && inner.terms()[0].factor > 0;
  const char* sign = term.kind == Kind::Quotient ? "//" : "%";
  return bare ? fmt::format("{} {} {}", inner.str(name), sign, spelled_whole(term.size))
              : fmt::format("({}) {} {}", inner.str(name), sign, spelled_whole(term.size));
}

}  // namespace

int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (!__builtin_mul_overflow(count, extent, &count)) continue;
    throw UserError(SizeScope::current() != nullptr
                        ? "an operator has too many run-time sizes: name fewer with --dynamic-axes"
                        : "an operator has more elements than 64 bits can count");
  }
  return count;
}

Shape contiguous_strides(std::span<const int64_t> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  return strides;
}

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

Index::Index(int64_t constant) : constant_(constant) {
  if (is_run_time(constant))
    terms_.push_back({std::exchange(constant_, 0), Kind::Size, -1, run_time_part(constant), {}});
}

Index Index::variable(int id, int64_t extent) {
  return extent <= 1 ? Index() : of({1, Kind::Variable, id, extent, {}});
}

Index Index::of(const Term& term) {
  if (term.kind == Kind::Size) return term.factor;
  Index result;
  if (term.factor != 0) result.terms_.push_back(term);
  return result;
}

int Index::as_variable() const {
  const bool bare = constant_ == 0 && terms_.size() == 1 && terms_[0].factor == 1;
  return bare ? terms_[0].variable : -1;
}

int64_t Index::factor_of(int variable) const {
  for (const Term& term : terms_) {
    if (term.kind == Kind::Variable && term.variable == variable) return term.factor;
  }
  return 0;
}

bool Index::uses(int variable) const {
  return std::any_of(terms_.begin(), terms_.end(), [&](const Term& term) {
    return term.kind == Kind::Variable ? term.variable == variable : term.dividend && term.dividend->uses(variable);
  });
}

std::vector<int> Index::variables() const {
  std::vector<int> found;
  collect_variables(*this, found);
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

Index Index::substitute(const std::function<Index(int, int64_t)>& replacement) const {
  Index result = constant_;
  for (const Term& term : terms_) {
    if (term.kind == Kind::Variable) {
      result = result + replacement(term.variable, term.size) * term.factor;
    } else if (term.kind == Kind::Size) {
      result = result + term.factor;
    } else {
      const Index inner = term.dividend->substitute(replacement);
      result = result + (term.kind == Kind::Quotient ? inner / term.size : inner % term.size) * term.factor;
    }
  }
  return result;
}

Index Index::substitute(std::span<const Index> values) const {
  return substitute([&](int id, int64_t) {
    ensure(static_cast<size_t>(id) < values.size(), "an index variable has no value");
    return values[id];
  });
}

int64_t Index::evaluate(std::span<const int64_t> values) const {
  int64_t result = constant_;
  for (const Term& term : terms_) {
    if (!term.dividend) {
      result += term.factor * (term.kind == Kind::Size ? 1 : values[term.variable]);
      continue;
    }
    const int64_t inner = term.dividend->evaluate(values);
    const int64_t quotient = floor_div(inner, term.size);
    result += term.factor * (term.kind == Kind::Quotient ? quotient : inner - quotient * term.size);
  }
  return result;
}

std::string Index::str(const std::function<std::string(int)>& name) const {
  std::vector<Term> ordered = terms_;
  std::stable_sort(ordered.begin(), ordered.end(), [](const Term& a, const Term& b) { return a.factor > b.factor; });
  // Python binds a leading minus tighter than // and %, so a sum that starts with one starts from its constant.
  const bool constant_first = ordered.empty() || ordered[0].factor < 0;
  std::string text = constant_first ? std::to_string(constant_) : "";
  for (const Term& term : ordered) {
    if (!text.empty()) text += term.factor < 0 ? " - " : " + ";
    const std::string factor = spelled(std::abs(term.factor));
    text += term.kind == Kind::Size ? factor : atom_text(term, name) + (factor == "1" ? "" : " * " + factor);
  }
  if (!constant_first && constant_ != 0) text += fmt::format(" {} {}", constant_ < 0 ? '-' : '+', std::abs(constant_));
  return text;
}

/// Undoes a split: x / d * d + x % d is x, and x / d % m * d + x % d is x % (d * m).
void Index::recombine() {
  for (const Term& low : terms_) {
    if (low.kind != Kind::Remainder) continue;
    const int64_t high_factor = low.factor * low.size;
    const auto has = [&](const Term& wanted) {
      return std::any_of(terms_.begin(), terms_.end(), [&](const Term& term) {
        return term.factor == wanted.factor * high_factor && compare_atoms(term, wanted) == 0;
      });
    };
    const auto replace = [&](const Index& high, const Index& joined) {
      if (high.is_constant() || !std::all_of(high.terms_.begin(), high.terms_.end(), has)) return false;
      Index others = constant_ - high.constant_ * high_factor;
      for (const Term& term : terms_) {
        const auto same = [&](const Term& part) { return compare_atoms(part, term) == 0; };
        if (!same(low) && std::none_of(high.terms_.begin(), high.terms_.end(), same)) others.terms_.push_back(term);
      }
      *this = others + joined * low.factor;
      return true;
    };
    for (const Term& high : terms_) {
      if (high.factor != high_factor || !high.dividend) continue;
      const Index quotient = *low.dividend / low.size;
      if (high.kind == Kind::Quotient ? replace(quotient, *low.dividend)
                                      : replace(quotient % high.size, *low.dividend % (low.size * high.size))) {
        return;
      }
    }
  }
}

Index operator+(const Index& a, const Index& b) {
  Index sum = a.constant_ + b.constant_;
  auto left = a.terms_.begin();
  auto right = b.terms_.begin();
  while (left != a.terms_.end() || right != b.terms_.end()) {
    const int order = left == a.terms_.end() ? 1 : (right == b.terms_.end() ? -1 : compare_atoms(*left, *right));
    Term term = order <= 0 ? *left++ : *right++;
    if (order == 0) term.factor += (right++)->factor;
    if (term.factor != 0) sum.terms_.push_back(std::move(term));
  }
  if (sum.terms_.size() > 1) sum.recombine();
  return sum;
}

Index operator*(const Index& a, int64_t factor) {
  if (factor == 0) return {};
  if (is_run_time(factor)) {
    Index product = a.constant_ * factor;
    for (Term term : a.terms_) {
      term.factor *= factor;
      product = product + Index::of(term);
    }
    return product;
  }
  Index product = a;
  product.constant_ *= factor;
  for (Term& term : product.terms_) term.factor *= factor;
  return product;
}

Index operator/(const Index& a, int64_t divisor) {
  ensure(divisor > 0, "an index is divided by a positive size");
  const auto [whole, rest] = divide(a, divisor);
  if (is_remainder(rest, divisor)) return whole;
  if (const auto factor = common_factor(rest, divisor))
    return whole + divide(rest, *factor).whole / (divisor / *factor);
  if (rest.terms_.size() == 1 && rest.terms_[0].factor == 1) {
    const Term& term = rest.terms_[0];
    if (term.kind == Kind::Quotient)
      return whole + (*term.dividend + rest.constant_ * term.size) / (term.size * divisor);
    if (term.kind == Kind::Remainder && rest.constant_ == 0 && term.size % divisor == 0) {
      return whole + *term.dividend / divisor % (term.size / divisor);
    }
  }
  return whole + atom(Kind::Quotient, rest, divisor);
}

Index operator%(const Index& a, int64_t divisor) {
  ensure(divisor > 0, "an index is divided by a positive size");
  Index rest = divide(a, divisor).rest;
  if (is_remainder(rest, divisor)) return rest;
  if (const auto factor = common_factor(rest, divisor)) {
    const Division parts = divide(rest, *factor);
    return parts.whole % (divisor / *factor) * *factor + parts.rest;
  }
  if (rest.terms_.size() == 1 && rest.terms_[0].kind == Kind::Remainder && rest.terms_[0].size % divisor == 0) {
    const Term& term = rest.terms_[0];
    // No constant makes up for subtracting a run-time size.
    if (term.factor > 0 || SizeScope::current() == nullptr)
      return (*term.dividend * term.factor + rest.constant_) % divisor;
  }
  return atom(Kind::Remainder, rest, divisor);
}

int compare(const Index& a, const Index& b) {
  if (a.terms_.size() != b.terms_.size()) return a.terms_.size() < b.terms_.size() ? -1 : 1;
  for (size_t i = 0; i < a.terms_.size(); ++i) {
    if (const int order = compare_atoms(a.terms_[i], b.terms_[i])) return order;
    if (const int order = compare_numbers(a.terms_[i].factor, b.terms_[i].factor)) return order;
  }
  return compare_numbers(a.constant_, b.constant_);
}

Coordinates axes_of(std::span<const int64_t> shape, int first) {
  Coordinates axes;
  for (const int64_t extent : shape) axes.push_back(Index::variable(first++, extent));
  return axes;
}

Index flatten(std::span<const Index> at, std::span<const int64_t> shape) {
  Index position;
  for (size_t axis = 0; axis < shape.size(); ++axis) position = position * shape[axis] + at[axis];
  return position;
}

Coordinates unflatten(const Index& position, std::span<const int64_t> shape) {
  const Shape strides = contiguous_strides(shape);
  Coordinates at(shape.size());
  bool leading = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] <= 1) continue;
    at[axis] = leading ? position / strides[axis] : position / strides[axis] % shape[axis];
    leading = false;
  }
  return at;
}

Coordinates substitute(std::span<const Index> expressions, std::span<const Index> values) {
  Coordinates result;
  for (const Index& expression : expressions) result.push_back(expression.substitute(values));
  return result;
}

Access Access::at(std::span<const Index> point) const {
  Access result{substitute(coordinates, point), {}};
  for (const Bound& bound : bounds) {
    Bound moved{bound.value.substitute(point), bound.limit};
    const bool known = std::find(result.bounds.begin(), result.bounds.end(), moved) != result.bounds.end();
    if (!known && !moved.always_holds()) result.bounds.push_back(std::move(moved));
  }
  return result;
}

bool Access::uses(int variable) const {
  return std::any_of(coordinates.begin(), coordinates.end(), [&](const Index& at) { return at.uses(variable); }) ||
         std::any_of(bounds.begin(), bounds.end(), [&](const Bound& bound) { return bound.value.uses(variable); });
}

}  // namespace kw
