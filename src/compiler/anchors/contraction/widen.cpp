#include "compiler/anchors/contraction/widen.h"

#include <algorithm>

namespace kw {

std::optional<Slide> find_slide(const Node& contraction) {
  const Contract& how = *contraction.as<Contract>();
  const int rank = static_cast<int>(contraction.shape.size());
  const int position = rank - 1;
  const Coordinates& at = how.lhs.coordinates;
  const auto slides = [&](const Index& index) { return index.uses(position); };
  if (rank == 0 || how.rhs.uses(position) || std::count_if(at.begin(), at.end(), slides) != 1) return std::nullopt;
  const auto found = std::find_if(at.begin(), at.end(), slides);
  const std::vector<int> variables = found->variables();
  if (variables.size() != 2 || found->terms().size() != 2 || variables[1] < rank) return std::nullopt;

  const int tap = variables[1];
  if (!found->is_fixed()) return std::nullopt;
  const Slide slide{static_cast<size_t>(found - at.begin()),
                    tap,
                    fixed(how.summed[tap - rank]),
                    fixed(found->factor_of(position)),
                    fixed(found->factor_of(tap)),
                    is_at_most(how.summed.back(), 4) ? 2 : 1};
  const auto uses_tap = [&](const Index& index) { return index.uses(tap); };
  const Coordinates& weights = how.rhs.coordinates;
  const bool is_plain =
      std::count_if(at.begin(), at.end(), uses_tap) == 1 &&
      std::count_if(weights.begin(), weights.end(), uses_tap) == 1 &&
      std::count(weights.begin(), weights.end(), Index::variable(tap, slide.taps)) == 1 &&
      std::none_of(how.rhs.bounds.begin(), how.rhs.bounds.end(), [&](const Bound& it) { return uses_tap(it.value); }) &&
      std::all_of(how.lhs.bounds.begin(), how.lhs.bounds.end(),
                  [&](const Bound& it) { return it.value == *found || !(uses_tap(it.value) || slides(it.value)); });
  const bool overlaps = slide.stride > 0 && slide.stride < slide.taps && std::abs(slide.direction) == 1;
  return is_plain && overlaps ? std::optional(slide) : std::nullopt;
}

Node widened(Builder& builder, const Node& contraction, const Slide& slide, int64_t width) {
  Node node = contraction;
  Contract& how = std::get<Contract>(node.operation);
  const int rank = static_cast<int>(node.shape.size());
  const int64_t span = slide.span(width);
  const Index position = Index::variable(rank - 1, node.shape.back());
  const Index place = Index::variable(slide.tap, span);
  how.summed[slide.tap - rank] = span;

  // The input is padded to all that the long windows reach, and to an even length, so that no load needs a mask.
  const Index original = how.lhs.coordinates[slide.lhs_axis];
  Shape shape = builder[node.operands[0]].shape;
  int64_t limit = fixed(shape[slide.lhs_axis]);
  for (const Bound& bound : how.lhs.bounds)
    limit = bound.value == original ? std::min(limit, fixed(bound.limit)) : limit;
  shape[slide.lhs_axis] =
      ceil_div((ceil_div(fixed(node.shape.back()), width) - 1) * width * slide.stride + span, 2) * 2;
  Access input{axes_of(shape)};
  input.coordinates[slide.lhs_axis] = input.coordinates[slide.lhs_axis] + original.range().low;
  input.bounds.push_back({input.coordinates[slide.lhs_axis], limit});
  node.operands[0] = builder.view(node.operands[0], shape, input);
  std::erase_if(how.lhs.bounds, [&](const Bound& bound) { return bound.value == original; });
  how.lhs.coordinates[slide.lhs_axis] = position / width * (width * slide.stride) + place;

  // The weights get a leading axis for the shift.
  Coordinates& weights = how.rhs.coordinates;
  const auto tap_axis =
      std::find(weights.begin(), weights.end(), Index::variable(slide.tap, slide.taps)) - weights.begin();
  shape = builder[node.operands[1]].shape;
  shape[tap_axis] = span;
  Access shifted{axes_of(shape, 1)};
  const Index within = shifted.coordinates[tap_axis] - Index::variable(0, width) * slide.stride;
  shifted.coordinates[tap_axis] = slide.direction > 0 ? within : Index(slide.taps - 1) - within;
  shifted.bounds.push_back({within, slide.taps});
  shape.insert(shape.begin(), width);
  node.operands[1] = builder.view(node.operands[1], shape, shifted);
  weights[tap_axis] = place;
  weights.insert(weights.begin(), position % width);
  return node;
}

}  // namespace kw
