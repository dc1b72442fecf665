#include "compiler/tile/box_access.h"

#include <algorithm>

namespace kw {

namespace {

/// The terms of `index` that differ within a tile, if each is a positive multiple of a tile's lanes.
std::optional<std::vector<Index::Term>> lane_terms(const tile::Builder& b, const Index& index) {
  std::vector<Index::Term> lanes;
  for (const Index::Term& term : index.terms()) {
    const std::vector<int> variables = Index::of(term).variables();
    if (std::all_of(variables.begin(), variables.end(), [&](int value) { return b[value].shape.empty(); })) continue;
    if (term.dividend || fixed(term.factor) < 0 || !b.is_lanes(term.variable)) return std::nullopt;
    lanes.push_back(term);
  }
  return lanes;
}

/// The same bounds as those of a box, if they are one and `offset` is strided.
std::optional<std::vector<Bound>> as_box(tile::Builder& b, const Index& offset, const std::vector<Bound>& bounds) {
  if (!lane_terms(b, offset)) return std::nullopt;
  std::vector<Bound> box;
  for (const Bound& bound : bounds) {
    if (bound.always_holds()) continue;
    const auto lanes = lane_terms(b, bound.value);
    if (!lanes || lanes->size() > 1) return std::nullopt;
    box.push_back(bound);
    if (lanes->empty()) continue;
    const Index::Term& term = lanes->front();
    if (bound.value.range().low < 0 || !offset.uses(term.variable)) return std::nullopt;
    const Index rest = bound.value - Index::of(term);
    const bool only_adds =
        std::all_of(rest.terms().begin(), rest.terms().end(), [](auto& it) { return fixed(it.factor) > 0; });
    if (fixed(term.factor) == 1 && only_adds && rest.constant() >= 0) continue;
    const int64_t limit = ceil_div(fixed(bound.limit), fixed(term.factor));
    const Index start =
        b.named((rest + (limit * fixed(term.factor) - fixed(bound.limit))) / fixed(term.factor), "start");
    box.back() = {start + Index::variable(term.variable, fixed(term.size)), limit};
  }
  return box;
}

/// `offset` where the bounds hold, and elsewhere the first element.
Coordinates always_inside(tile::Builder& b, const Shape& shape, const Index& offset, const std::vector<Bound>& bounds) {
  const tile::Value safe = b.name(b.masked(b.holds(bounds), b.affine(offset), int64_t{0}), "offset");
  return unflatten(tile::Builder::as_index(safe, element_count(shape)), shape);
}

}  // namespace

tile::Value load_box(tile::Builder& builder, int buffer, const Shape& shape, const Coordinates& at,
                     const std::vector<Bound>& bounds, Scalar fill) {
  const Index offset = flatten(at, shape);
  if (const auto box = as_box(builder, offset, bounds)) return builder.load(buffer, at, *box, fill);
  const bool is_inside = Bound{offset, element_count(shape)}.always_holds();
  const tile::Value all = builder.load(buffer, is_inside ? at : always_inside(builder, shape, offset, bounds), {});
  return builder.cast(builder.masked(builder.holds(bounds), all, fill), builder[all].dtype);
}

void store_box(tile::Builder& builder, int buffer, const Shape& shape, const Coordinates& at,
               const std::vector<Bound>& bounds, tile::Value value) {
  const Index offset = flatten(at, shape);
  if (const auto box = as_box(builder, offset, bounds)) return builder.store(buffer, at, *box, value);
  // Addresses that are not strided are stored to one at a time, each under its own mask.
  builder.store(buffer, lane_terms(builder, offset) ? always_inside(builder, shape, offset, bounds) : at, bounds,
                value);
}

}  // namespace kw
