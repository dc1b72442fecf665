#include "compiler/ir/index.h"

#include <fmt/core.h>

#include <algorithm>

#include <optional>
#include <utility>

#include "base/error.h"

namespace kw {

namespace {

using Kind = Index::Kind;
using Term = Index::Term;

int compare_numbers(int64_t a, int64_t b) { return a < b ? -1 : (a > b ? 1 : 0); }

/// Orders terms by everything but their factor's constant.
int compare_atoms(const Term& a, const Term& b) {
  if (a.kind != b.kind) return a.kind < b.kind ? -1 : 1;
  const int order = a.dividend ? compare(*a.dividend, *b.dividend) : compare_numbers(a.variable, b.variable);
  if (order != 0) return order;
  return a.size != b.size ? compare(a.size, b.size) : compare(a.factor.run_time_part(), b.factor.run_time_part());
}

/// value = divisor * whole + rest, with the multiples of the divisor in whole as far as rest is then never negative.
/// With run-time sizes, rest may be all of value, and is negative only where that is.
struct Division {
  Index whole;
  Index rest;
};

Division divide(const Index& value, Extent divisor) {
  Division parts;
  for (Term term : value.terms()) {
    const bool divides = is_multiple(term.factor, divisor);
    if (divides) term.factor /= divisor;
    Index& side = divides ? parts.whole : parts.rest;
    side = side + Index::of(term);
  }
  const int64_t low = parts.rest.range().low;
  if (!is_run_time(divisor) && low != -kNoLimit) {
    const int64_t shift = floor_div(low + value.constant(), fixed(divisor));
    return {parts.whole + shift, parts.rest + (value.constant() - shift * fixed(divisor))};
  }
  parts.rest = parts.rest + value.constant();
  if (parts.rest.range().low >= 0) return parts;
  if (const Index raised = parts.rest + divisor; parts.whole != 0 && raised.range().low >= 0)
    return {parts.whole - 1, raised};
  return {0, value};
}

bool is_remainder(const Index& rest, Extent divisor) { return Bound{rest, divisor}.always_holds(); }

/// A factor g of the divisor with value = g * whole + rest and rest below g: then rest cannot affect the quotient.
std::optional<Extent> common_factor(const Index& value, Extent divisor) {
  for (const Term& term : value.terms()) {
    const Extent factor = gcd(term.factor, divisor);
    if (factor != 1 && factor != divisor && is_remainder(divide(value, factor).rest, factor)) return factor;
  }
  return std::nullopt;
}

Index atom(Kind kind, const Index& dividend, Extent divisor) {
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
  const bool bare = inner.terms().size() == 1 && inner.constant() == 0 && inner.terms()[0].factor.factor() > 0;
  const char* sign = term.kind == Kind::Quotient ? "//" : "%";
  return bare ? fmt::format("{} {} {}", inner.str(name), sign, spelled_whole(term.size))
              : fmt::format("({}) {} {}", inner.str(name), sign, spelled_whole(term.size));
}

}  // namespace

Index::Index(Extent constant) : constant_(is_run_time(constant) ? 0 : constant.factor()) {
  if (is_run_time(constant)) terms_.push_back({constant, Kind::Size});
}

Index Index::variable(int id, Extent extent) {
  return is_at_most(extent, 1) ? Index() : of({1, Kind::Variable, id, extent, {}});
}

Index Index::of(const Term& term) {
  if (term.kind == Kind::Size) return term.factor;
  Index result;
  if (term.factor != 0) result.terms_.push_back(term);
  return result;
}

bool Index::is_fixed() const {
  return std::none_of(terms_.begin(), terms_.end(), [](const Term& term) {
    return is_run_time(term.factor) || is_run_time(term.size) || (term.dividend && !term.dividend->is_fixed());
  });
}

std::optional<Extent> Index::as_extent() const {
  if (terms_.empty()) return constant_;
  const bool is_size = constant_ == 0 && terms_.size() == 1 && terms_[0].kind == Kind::Size;
  return is_size ? std::optional(terms_[0].factor) : std::nullopt;
}

void Index::add_size_names(std::vector<Extent>& names) const {
  for (const Term& term : terms_) {
    kw::add_size_names(term.factor, names);
    if (!term.dividend) continue;
    kw::add_size_names(term.size, names);
    term.dividend->add_size_names(names);
  }
}

int Index::as_variable() const {
  const bool bare = constant_ == 0 && terms_.size() == 1 && terms_[0].factor == 1;
  return bare ? terms_[0].variable : -1;
}

Extent Index::factor_of(int variable) const {
  Extent factor = 0;
  for (const Term& term : terms_) {
    if (term.kind == Kind::Variable && term.variable == variable)
      factor = factor == 0 ? term.factor : Extent::unbounded();
  }
  return factor;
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

Index Index::substitute(const std::function<Index(int, Extent)>& replacement) const {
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
  return substitute([&](int id, Extent) {
    ensure(static_cast<size_t>(id) < values.size(), "an index variable has no value");
    return values[id];
  });
}

int64_t Index::evaluate(std::span<const int64_t> values) const {
  int64_t result = constant_;
  for (const Term& term : terms_) {
    if (!term.dividend) {
      result += fixed(term.factor) * (term.kind == Kind::Size ? 1 : values[term.variable]);
      continue;
    }
    const int64_t inner = term.dividend->evaluate(values);
    const int64_t quotient = floor_div(inner, fixed(term.size));
    result += fixed(term.factor) * (term.kind == Kind::Quotient ? quotient : inner - quotient * fixed(term.size));
  }
  return result;
}

std::string Index::str(const std::function<std::string(int)>& name) const {
  std::vector<Term> ordered = terms_;
  std::stable_sort(ordered.begin(), ordered.end(),
                   [](const Term& a, const Term& b) { return generous(a.factor) > generous(b.factor); });
  // Python binds a leading minus tighter than // and %, so a sum that starts with one starts from its constant.
  const bool constant_first = ordered.empty() || ordered[0].factor.factor() < 0;
  std::string text = constant_first ? std::to_string(constant_) : "";
  for (const Term& term : ordered) {
    const bool is_negative = term.factor.factor() < 0;
    if (!text.empty()) text += is_negative ? " - " : " + ";
    const std::string factor = spelled(is_negative ? -term.factor : term.factor);
    text += term.kind == Kind::Size ? factor : atom_text(term, name) + (factor == "1" ? "" : " * " + factor);
  }
  if (!constant_first && constant_ != 0) text += fmt::format(" {} {}", constant_ < 0 ? '-' : '+', std::abs(constant_));
  return text;
}

/// Undoes a split: x / d * d + x % d is x, and x / d % m * d + x % d is x % (d * m).
void Index::recombine() {
  for (const Term& low : terms_) {
    if (low.kind != Kind::Remainder) continue;
    const Extent high_factor = low.factor * low.size;
    const auto replace = [&](const Index& high, const Index& joined) {
      if (high.is_constant()) return false;
      Index others = *this;
      const auto remove = [&](Term wanted, Extent factor) {
        wanted.factor *= factor;
        return std::erase_if(others.terms_, [&](const Term& term) {
          return term.factor == wanted.factor && compare_atoms(term, wanted) == 0;
        });
      };
      const auto is_found = [&](const Term& term) { return remove(term, high_factor) > 0; };
      if (!std::all_of(high.terms_.begin(), high.terms_.end(), is_found)) return false;
      remove(low, 1);
      *this = others + (joined * low.factor - high_factor * high.constant_);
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
    if (order == 0) term.factor = term.factor.run_time_part() * (term.factor.factor() + (right++)->factor.factor());
    if (term.factor != 0) sum.terms_.push_back(std::move(term));
  }
  if (sum.terms_.size() > 1) sum.recombine();
  return sum;
}

Index operator*(const Index& a, Extent factor) {
  if (factor == 0) return {};
  if (is_run_time(factor)) {
    Index product = factor * a.constant_;
    for (Term term : a.terms_) {
      term.factor *= factor;
      product = product + Index::of(term);
    }
    return product;
  }
  Index product = a;
  product.constant_ *= factor.factor();
  for (Term& term : product.terms_) term.factor *= factor;
  return product;
}

Index operator/(const Index& a, Extent divisor) {
  ensure(divisor.factor() > 0, "an index is divided by a positive size");
  const auto [whole, rest] = divide(a, divisor);
  if (is_remainder(rest, divisor)) return whole;
  if (const auto factor = common_factor(rest, divisor))
    return whole + divide(rest, *factor).whole / (divisor / *factor);
  if (rest.terms_.size() == 1 && rest.terms_[0].factor == 1) {
    const Term& term = rest.terms_[0];
    if (term.kind == Kind::Quotient)
      return whole + (*term.dividend + term.size * rest.constant_) / (term.size * divisor);
    if (term.kind == Kind::Remainder && rest.constant_ == 0 && is_multiple(term.size, divisor)) {
      return whole + *term.dividend / divisor % (term.size / divisor);
    }
  }
  return whole + atom(Kind::Quotient, rest, divisor);
}

Index operator%(const Index& a, Extent divisor) {
  ensure(divisor.factor() > 0, "an index is divided by a positive size");
  Index rest = divide(a, divisor).rest;
  if (is_remainder(rest, divisor)) return rest;
  if (const auto factor = common_factor(rest, divisor)) {
    const Division parts = divide(rest, *factor);
    return parts.whole % (divisor / *factor) * *factor + parts.rest;
  }
  if (rest.terms_.size() == 1 && rest.terms_[0].kind == Kind::Remainder && is_multiple(rest.terms_[0].size, divisor)) {
    const Term& term = rest.terms_[0];
    // No constant makes up for subtracting a run-time size.
    if (term.factor.factor() > 0 || (rest.is_fixed() && !is_run_time(divisor)))
      return (*term.dividend * term.factor + rest.constant_) % divisor;
  }
  return atom(Kind::Remainder, rest, divisor);
}

int compare(const Index& a, const Index& b) {
  if (a.terms_.size() != b.terms_.size()) return a.terms_.size() < b.terms_.size() ? -1 : 1;
  for (size_t i = 0; i < a.terms_.size(); ++i) {
    if (const int order = compare_atoms(a.terms_[i], b.terms_[i])) return order;
    if (const int order = compare(a.terms_[i].factor, b.terms_[i].factor)) return order;
  }
  return compare_numbers(a.constant_, b.constant_);
}

Coordinates axes_of(std::span<const Extent> shape, int first) {
  Coordinates axes;
  for (const Extent extent : shape) axes.push_back(Index::variable(first++, extent));
  return axes;
}

Index flatten(std::span<const Index> at, std::span<const Extent> shape) {
  Index position;
  for (size_t axis = 0; axis < shape.size(); ++axis) position = position * shape[axis] + at[axis];
  return position;
}

Coordinates unflatten(const Index& position, std::span<const Extent> shape) {
  const Shape strides = contiguous_strides(shape);
  Coordinates at(shape.size());
  bool leading = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (is_at_most(shape[axis], 1)) continue;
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
