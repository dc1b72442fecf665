#pragma once

#include "kernels/source.h"

namespace kw::sm90 {

struct RowForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
  int64_t block_rows = 1;   ///< that a cluster takes at a time
  int64_t most_blocks = 0;  ///< for any number of rows
};

/// `reduction` is "kSum", "kMax" or "kMoments", and `lanes` divides the columns. The likeliest to be fastest first.
/// Each serves any number of rows, and with `may_grow` of columns.
std::vector<RowForm> row_forms(const std::string& reduction, int64_t rows, int64_t columns, int lanes, int cores,
                               bool may_grow = false);

}  // namespace kw::sm90
