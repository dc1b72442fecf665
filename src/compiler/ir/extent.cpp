#include "compiler/ir/extent.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include "base/text.h"

namespace kw {

namespace {

using Product = std::vector<const Size*>;

/// A size that the example has small may be this large in use.
constexpr int64_t kGenerousSize = 1024;

bool precedes(const Size* a, const Size* b) { return a->text != b->text ? a->text < b->text : a < b; }

class Interned {
 public:
  static const Size* size(const Size& wanted) {
    Interned& all = instance();
    const std::lock_guard lock(all.mutex_);
    std::list<Size>& alike = all.sizes_[{wanted.text, wanted.typical}];
    const auto found = std::find(alike.begin(), alike.end(), wanted);
    return found != alike.end() ? &*found : &alike.emplace_back(wanted);
  }

  static const Product* product(Product wanted) {
    if (wanted.empty()) return nullptr;
    Interned& all = instance();
    const std::lock_guard lock(all.mutex_);
    return &*all.products_.insert(std::move(wanted)).first;
  }

 private:
  static Interned& instance() {
    static Interned all;
    return all;
  }

  std::mutex mutex_;
  std::map<std::pair<std::string, int64_t>, std::list<Size>> sizes_;
  std::set<Product> products_;
};

/// Its value where each size has `field`'s, or kNoLimit if that is more than can be counted.
int64_t value_at(Extent extent, int64_t Size::*field) {
  int64_t value = extent.factor();
  for (const Size* size : extent.sizes()) {
    if (__builtin_mul_overflow(value, size->*field, &value)) return extent.factor() < 0 ? -kNoLimit : kNoLimit;
  }
  return value;
}

}  // namespace

Extent::Extent(const Size& size) : Extent(1, Interned::product({Interned::size(size)})) {}

Extent Extent::unbounded() {
  static const Extent kUnbounded(Size{.typical = kGenerousSize});
  return kUnbounded;
}

const Product* Extent::product(const Product* a, const Product* b) {
  if (a == nullptr) return b;
  Product both;
  std::merge(a->begin(), a->end(), b->begin(), b->end(), std::back_inserter(both), precedes);
  return Interned::product(std::move(both));
}

void Extent::overflow() { throw UserError("an operator has more elements than 64 bits can count"); }

Extent operator/(Extent a, Extent b) {
  if ((!is_run_time(a) && !is_run_time(b)) || !is_multiple(a, b)) return fixed(a) / fixed(b);
  Product left;
  std::set_difference(a.sizes().begin(), a.sizes().end(), b.sizes().begin(), b.sizes().end(), std::back_inserter(left),
                      precedes);
  return {a.factor_ / b.factor_, Interned::product(std::move(left))};
}

Extent gcd(Extent a, Extent b) {
  Product shared;
  std::set_intersection(a.sizes().begin(), a.sizes().end(), b.sizes().begin(), b.sizes().end(),
                        std::back_inserter(shared), precedes);
  return {std::gcd(a.factor_, b.factor_), Interned::product(std::move(shared))};
}

int64_t fixed(Extent extent) {
  if (is_run_time(extent))
    throw NeedsFixedSize("a size is needed that is known only at run time: " +
                         (is_bounded(extent) ? spelled(extent) : "any"));
  return extent.factor();
}

FixedShape fixed(std::span<const Extent> shape) {
  FixedShape numbers;
  for (const Extent extent : shape) numbers.push_back(fixed(extent));
  return numbers;
}

Shape extents_of(std::span<const int64_t> numbers) { return {numbers.begin(), numbers.end()}; }

int64_t typical(Extent extent) { return value_at(extent, &Size::typical); }

FixedShape typical(std::span<const Extent> shape) {
  FixedShape numbers;
  for (const Extent extent : shape) numbers.push_back(typical(extent));
  return numbers;
}

double generous(Extent extent) {
  auto value = static_cast<double>(extent.factor());
  for (const Size* size : extent.sizes())
    value *= static_cast<double>(std::max(size->typical, std::min(kGenerousSize, size->most)));
  return value;
}

bool is_multiple(Extent extent, Extent divisor) {
  if (extent.factor() % divisor.factor() != 0) return false;
  return !is_run_time(divisor) || extent == 0 ||
         (is_bounded(divisor) && std::includes(extent.sizes().begin(), extent.sizes().end(), divisor.sizes().begin(),
                                               divisor.sizes().end(), precedes));
}

bool is_at_most(Extent extent, int64_t most) {
  return value_at(extent, extent.factor() < 0 ? &Size::least : &Size::most) <= most;
}

bool is_bounded(Extent extent) { return !is_run_time(extent) || !extent.sizes()[0]->text.empty(); }

Extent tiles_in(Extent extent, Extent tile) {
  if (!is_run_time(extent) && !is_run_time(tile)) return ceil_div(extent.factor(), tile.factor());
  if (!is_bounded(extent)) return extent;
  const Extent shared = gcd(extent, tile);
  extent /= shared;
  tile /= shared;
  if (tile == 1 || extent == 1) return extent;
  const std::string rounding = is_run_time(tile) ? spelled(tile) + " - 1" : std::to_string(tile.factor() - 1);
  Size tiles{fmt::format("(({} + {}) // {})", spelled(extent), rounding, spelled_whole(tile)),
             ceil_div(typical(extent), typical(tile))};
  add_size_names(extent * tile, tiles.names);
  return Extent(tiles);
}

int compare(Extent a, Extent b) {
  if (a.run_time_part() == b.run_time_part()) return a.factor() < b.factor() ? -1 : (a.factor() > b.factor() ? 1 : 0);
  return std::lexicographical_compare(a.sizes().begin(), a.sizes().end(), b.sizes().begin(), b.sizes().end(), precedes)
             ? -1
             : 1;
}

std::string spelled(Extent extent) {
  if (!is_run_time(extent)) return std::to_string(extent.factor());
  ensure(is_bounded(extent), "an unbounded extent is never written");
  const std::string sizes = join(extent.sizes(), " * ", [](const Size* size) { return size->text; });
  return extent.factor() == 1 ? sizes : fmt::format("{} * {}", sizes, extent.factor());
}

std::string spelled_whole(Extent extent) {
  const size_t factors = extent.sizes().size() + (extent.factor() == 1 ? 0 : 1);
  return factors > 1 ? "(" + spelled(extent) + ")" : spelled(extent);
}

std::string spelled(std::span<const Extent> shape) {
  return join(shape, ", ", [](Extent extent) { return spelled(extent); });
}

void add_size_names(Extent extent, std::vector<Extent>& names) {
  for (const Size* size : extent.sizes()) {
    for (const Extent name : size->names.empty() ? Shape{Extent(*size)} : size->names) {
      const auto place = std::lower_bound(names.begin(), names.end(), name, ExtentOrder());
      if (is_bounded(name) && (place == names.end() || *place != name)) names.insert(place, name);
    }
  }
}

Extent element_count(std::span<const Extent> shape) {
  return std::accumulate(shape.begin(), shape.end(), Extent(1), std::multiplies<>());
}

int64_t element_count(std::span<const int64_t> shape) {
  return fixed(std::accumulate(shape.begin(), shape.end(), Extent(1), std::multiplies<>()));
}

Shape contiguous_strides(std::span<const Extent> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * (shape[axis] == 0 ? 1 : shape[axis]);
  return strides;
}

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

}  // namespace kw
