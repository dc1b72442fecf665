#pragma once

#include <optional>

#include "compiler/tile/schedule.h"

namespace kw {

inline constexpr int64_t kSmallestDot = 16;

/// A dot's shape, and the warps that share it.
struct DotShape {
  int64_t rows = 0;
  int64_t columns = 0;
  int warps = 4;
};

/// Estimates how long a contraction's kernel takes, from its matrix units' work, its loads and its epilogue, and from
/// how many programs share a core and so hide each other's waits. It only has to rank schedules well enough to prune.
class ContractionCost {
 public:
  ContractionCost(const Graph& graph, const Kernel& kernel, const Space& space, const Sides& sides, const Chip& chip);

  /// It multiplies float32 tiles, which pass through registers.
  bool is_wide() const { return is_wide_; }
  bool is_fp8() const { return element_bytes_ == 1; }
  bool is_gathered() const { return is_gathered_; }
  bool has_twins() const { return twins_ > 1; }

  /// Nothing for a schedule that does not fit in a core's shared memory or, unless it may spill, its registers.
  std::optional<double> seconds(const Schedule& schedule, const DotShape& shape, bool may_spill) const;

 private:
  /// What one program takes of a core.
  struct Footprint {
    int64_t streamed = 0;  ///< rows and columns that are loaded anew for each tile
    int64_t held = 0;      ///< those that are loaded once for all of its tiles
    int64_t shared_bytes = 0;
    int64_t least_registers = 0;
    double likely_registers = 0;
  };

  Footprint footprint(const Schedule& schedule, const DotShape& shape) const;
  double depth_run(const Schedule& schedule) const;
  double addressing_instructions(const Schedule& schedule) const;

  const Space& space_;
  const Sides& sides_;
  const Chip& chip_;
  bool is_wide_ = false;
  std::array<bool, 2> is_rounded_{};
  std::array<bool, 2> is_across_{};  ///< an operand's neighbours in memory are not those along the sum
  bool has_pixels_ = false;          ///< it is a convolution of packed operands
  bool is_gathered_ = false;         ///< loads one element at a time
  int64_t vector_ = 8;               ///< elements in one load of a packed operand
  bool is_promoted_ = false;         ///< each dot is added to the sum outside the matrix unit
  int terms_ = 1;
  int twins_ = 1;
  int element_bytes_ = 2;
  double bytes_ = 0;
  double instructions_ = 4;  ///< for each result
  int pair_reductions_ = 0;
};

}  // namespace kw
