#pragma once

#include <optional>

#include "compiler/ir/builder.h"

namespace kw {

/// A convolution's window sliding along the result's last axis: the left operand's coordinate on `lhs_axis` is
/// stride * position + direction * tap + a constant.
struct Slide {
  size_t lhs_axis = 0;
  int tap = 0;  ///< its variable
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t direction = 1;
  int64_t vector = 1;  ///< input positions in one 16-byte load

  /// The input positions that `width` neighbouring results read between them, in whole loads.
  int64_t span(int64_t width) const { return ceil_div(stride * (width - 1) + taps, vector) * vector; }
};

/// Nothing unless neighbouring results' windows overlap.
std::optional<Slide> find_slide(const Node& contraction);

/// The same contraction, with each row of its matrix product giving `width` neighbouring results.
///
/// Their windows are read once, as one longer window, and the weights are repeated at each shift with zeros around
/// them. That multiplies more, but a convolution with few channels is limited by its many short loads, which become
/// fewer and longer. The zeros would spread an infinity to its neighbours, so the result is only for use under a guard.
Node widened(Builder& builder, const Node& contraction, const Slide& slide, int64_t width);

}  // namespace kw
