#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

namespace kw {

/// Stands for the end of a range that has none.
inline constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

struct Size;

/// A constant times a product of run-time sizes, of which a fixed extent has none: 128, `batch * 128`.
///
/// Products, exact quotients and equality hold at every size. A sum of extents is an Index. Extents have no order: ask
/// what is certain with `is_at_most`, or what is likely with `typical`.
class Extent {
 public:
  constexpr Extent() = default;
  template <std::integral Number>
  constexpr Extent(Number number) : factor_(static_cast<int64_t>(number)) {}  // NOLINT(google-explicit-constructor)
  explicit Extent(const Size& size);

  /// That of a variable which nothing is known to bound. It is never printed.
  static Extent unbounded();

  int64_t factor() const { return factor_; }
  /// In order of their text, each as often as it is multiplied.
  std::span<const Size* const> sizes() const { return sizes_ != nullptr ? *sizes_ : std::span<const Size* const>(); }
  /// With a factor of one.
  Extent run_time_part() const { return {1, sizes_}; }

  friend bool is_run_time(Extent extent) { return extent.sizes_ != nullptr; }
  friend bool operator==(Extent a, Extent b) { return a.factor_ == b.factor_ && a.sizes_ == b.sizes_; }
  friend Extent operator-(Extent a) { return {-a.factor_, a.sizes_}; }
  friend Extent operator*(Extent a, Extent b) {
    int64_t factor = 0;
    if (__builtin_mul_overflow(a.factor_, b.factor_, &factor)) overflow();
    return {factor, b.sizes_ == nullptr ? a.sizes_ : product(a.sizes_, b.sizes_)};
  }
  /// Exact, unless both are fixed.
  friend Extent operator/(Extent a, Extent b);
  friend Extent gcd(Extent a, Extent b);
  friend void operator+(Extent a, Extent b) = delete;
  friend void operator-(Extent a, Extent b) = delete;
  Extent& operator*=(Extent other) { return *this = *this * other; }
  Extent& operator/=(Extent other) { return *this = *this / other; }

 private:
  /// Sizes and their products are kept once for the whole process, so equal ones have one address.
  using Product = std::vector<const Size*>;

  Extent(int64_t factor, const Product* sizes) : factor_(factor), sizes_(factor != 0 ? sizes : nullptr) {}
  static const Product* product(const Product* a, const Product* b);
  [[noreturn]] static void overflow();

  int64_t factor_ = 0;
  const Product* sizes_ = nullptr;
};

/// A positive number that is known only when the emitted file runs.
struct Size {
  std::string text;     ///< Python: a name, or an expression in parentheses of those in `names`
  int64_t typical = 2;  ///< about its value for the example
  int64_t least = 1;
  int64_t most = kNoLimit;
  std::vector<Extent> terms;  ///< that add up to it, if it is such a sum of other sizes
  std::vector<Extent> names;

  friend bool operator==(const Size& a, const Size& b) = default;
};

using Shape = std::vector<Extent>;
/// That of a tile, or of a tensor on a target that has no run-time sizes.
using FixedShape = std::vector<int64_t>;

/// Thrown where a number is needed and there is a run-time size. An operator whose lowering throws it is left to the
/// library, and a rewrite that does is not made.
class NeedsFixedSize : public InternalError {
 public:
  using InternalError::InternalError;
};

/// Throws NeedsFixedSize for a run-time size.
int64_t fixed(Extent extent);
FixedShape fixed(std::span<const Extent> shape);
Shape extents_of(std::span<const int64_t> numbers);

/// For cost models: its value at the example's sizes.
int64_t typical(Extent extent);
FixedShape typical(std::span<const Extent> shape);
/// For choices that would cost dearly on inputs much larger than the example: its value on such an input.
double generous(Extent extent);

// Whether it is so at every size.
bool is_multiple(Extent extent, Extent divisor);
bool is_at_most(Extent extent, int64_t most);
bool is_bounded(Extent extent);

/// The tiles that it takes to cover `extent`.
Extent tiles_in(Extent extent, Extent tile);

/// Any order that is the same in every process, for normal forms and maps.
int compare(Extent a, Extent b);
struct ExtentOrder {
  bool operator()(Extent a, Extent b) const { return compare(a, b) < 0; }
};

/// As Python: "128", "batch * 128".
std::string spelled(Extent extent);
/// In parentheses if it is a product.
std::string spelled_whole(Extent extent);
/// "batch, 128"
std::string spelled(std::span<const Extent> shape);

/// Adds the named sizes that `extent` is spelled with to `names`, which stay sorted and distinct.
void add_size_names(Extent extent, std::vector<Extent>& names);

Extent element_count(std::span<const Extent> shape);
int64_t element_count(std::span<const int64_t> shape);
Shape contiguous_strides(std::span<const Extent> shape);
int64_t floor_div(int64_t a, int64_t b);
int64_t ceil_div(int64_t a, int64_t b);

}  // namespace kw
