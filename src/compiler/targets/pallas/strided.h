#pragma once

#include <optional>

#include "compiler/ir/index.h"

namespace kw {

/// An access as array operations: a slice of each of the tensor's axes, then a reshape to the extents of `variables`.
struct Strided {
  struct Cut {
    int64_t start = 0;
    int64_t count = 1;
    int64_t step = 1;
  };

  std::vector<Cut> cuts;       ///< empty if the whole tensor is read
  std::vector<int> variables;  ///< outermost in memory first
  FixedShape extents;          ///< theirs
};

/// Nothing if `at` divides a variable, runs backwards, uses one twice, or leaves uneven gaps or overlaps.
std::optional<Strided> as_strided(const Coordinates& at, const FixedShape& shape);

}  // namespace kw
