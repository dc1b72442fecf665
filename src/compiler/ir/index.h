#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/extent.h"

namespace kw {

/// Both ends are included. One that moves with a run-time size is -kNoLimit or kNoLimit.
struct Range {
  int64_t low = 0;
  int64_t high = 0;
};

/// An integer expression in normal form: a constant plus multiples of variables, quotients and remainders.
///
/// Variables carry their extent, so every expression knows its range and the operators simplify as they build.
/// Division rounds down, and a dividend is never negative, so targets may use truncating division. With run-time sizes
/// that holds only where what the caller divided is not negative; elsewhere the value means nothing.
class Index {
 public:
  /// A Size is its factor alone, which has run-time sizes. An atom has one term for each product of sizes.
  enum class Kind { Variable, Quotient, Remainder, Size };

  struct Term {
    Extent factor = 1;
    Kind kind = Kind::Variable;
    int variable = -1;                      ///< of a Variable
    Extent size = 1;                        ///< a Variable's extent, or the divisor
    std::shared_ptr<const Index> dividend;  ///< of a Quotient or Remainder
  };

  Index(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  Index(Extent constant);                               // NOLINT(google-explicit-constructor)

  /// Ranges over [0, extent). With an extent of one it is the constant 0.
  static Index variable(int id, Extent extent);
  static Index of(const Term& term);

  int64_t constant() const { return constant_; }
  const std::vector<Term>& terms() const { return terms_; }
  bool is_constant() const { return terms_.empty(); }
  /// Whether it has no run-time size, even as a variable's extent.
  bool is_fixed() const;
  /// The extent that this expression is, if it has no variable and is no sum.
  std::optional<Extent> as_extent() const;
  /// The variable that this expression is, or -1.
  int as_variable() const;
  /// The multiple of a variable outside any quotient or remainder. Unbounded if that is a sum of extents.
  Extent factor_of(int variable) const;
  bool uses(int variable) const;
  /// Sorted, each once.
  std::vector<int> variables() const;
  Range range() const;
  /// An extent that it stays below: the least one, where that is known.
  Extent end() const;
  bool stays_below(Extent limit) const;
  /// Adds the names that `str` writes.
  void add_size_names(std::vector<Extent>& names) const;

  /// `replacement` gets each variable's id and extent.
  Index substitute(const std::function<Index(int, Extent)>& replacement) const;
  /// Variable i becomes values[i].
  Index substitute(std::span<const Index> values) const;
  int64_t evaluate(std::span<const int64_t> values) const;
  /// Python syntax. Variables are i0, i1, ... unless `name` is given.
  std::string str(const std::function<std::string(int)>& name = {}) const;

  friend Index operator+(const Index& a, const Index& b);
  friend Index operator-(const Index& a, const Index& b) { return a + b * -1; }
  friend Index operator*(const Index& a, Extent factor);
  friend Index operator/(const Index& a, Extent divisor);
  friend Index operator%(const Index& a, Extent divisor);
  friend int compare(const Index& a, const Index& b);
  friend bool operator==(const Index& a, const Index& b) { return compare(a, b) == 0; }
  friend bool operator<(const Index& a, const Index& b) { return compare(a, b) < 0; }

 private:
  void recombine();

  int64_t constant_ = 0;
  std::vector<Term> terms_;
};

using Coordinates = std::vector<Index>;

/// Variables `first`, `first + 1`, ... with the extents of `shape`.
Coordinates axes_of(std::span<const Extent> shape, int first = 0);
/// The row-major position of `at` in `shape`.
Index flatten(std::span<const Index> at, std::span<const Extent> shape);
/// The inverse of flatten. A position past the end shows in the first coordinate whose extent is not one.
Coordinates unflatten(const Index& position, std::span<const Extent> shape);
Coordinates substitute(std::span<const Index> expressions, std::span<const Index> values);

/// How far `offset` moves, on average, for each step of `axis`.
double stride_of(const Index& offset, int axis);

/// The condition 0 <= value < limit, which may be unbounded. Divisibility is `value % d` with a limit of 1.
struct Bound {
  Index value;
  Extent limit = 0;

  bool always_holds() const;
  bool never_holds() const;
  friend bool operator==(const Bound& a, const Bound& b) { return a.limit == b.limit && a.value == b.value; }
};

/// Where a point of some iteration space reads its operand. Where a bound fails, nothing is read.
/// Wherever all bounds hold, the coordinates lie inside the operand.
struct Access {
  Coordinates coordinates;
  std::vector<Bound> bounds;

  /// The same access at `point`, without the bounds that then always hold.
  Access at(std::span<const Index> point) const;
  bool uses(int variable) const;
  friend bool operator==(const Access& a, const Access& b) = default;
};

}  // namespace kw
