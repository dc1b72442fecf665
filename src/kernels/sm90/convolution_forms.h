#pragma once

#include "kernels/source.h"

namespace kw::sm90 {

/// A convolution as a line of positions: see convolution.cuh.
struct LineShape {
  std::string element;  ///< of the source
  bool splits = false;
  int64_t positions = 1;
  int64_t variants = 1;
  int columns = 8;  ///< of one variant: a multiple of 8
  int64_t channels = 1;
  std::vector<int64_t> reaches;  ///< of the taps, ascending
  double instructions = 0;       ///< to finish one result
  double input_share = 1;        ///< of the inputs, what no other variant reads at the same time
  double ragged_ends = 0;        ///< runs of results that end inside a sector, for each unit and column
  int span = 1;                  ///< columns that one thread finishes together
  bool may_grow = false;         ///< `positions` is only an example
};

struct LineForm {
  Instantiation instantiation;
  std::string name;
  int64_t runs = 1;  ///< into which the line is cut, each with a block for every variant
  double seconds = 0;
};

/// Empty if the weights and a ring do not fit in shared memory together.
std::vector<LineForm> line_forms(const LineShape& shape, int cores);

}  // namespace kw::sm90
