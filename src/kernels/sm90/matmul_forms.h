#pragma once

#include "kernels/source.h"

namespace kw::sm90 {

struct MatmulShape {
  std::string element;  ///< of A; "float" is split, against two Halves of B
  bool has_twins = false;
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  bool may_grow = false;  ///< those are only an example
  /// Contiguous across the sum, which only half precision may be.
  bool is_a_transposed = false;
  bool is_b_transposed = false;
  double instructions = 2;  ///< to finish one result
  int64_t span = 1;         ///< columns that are finished together
};

struct MatmulForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
  int64_t busy_blocks = 0;  ///< at the shape's sizes
  int a_lines = 0;          ///< of 128 bytes, that TMA loads at a time
  int b_lines = 0;
  double seconds = 0;
};

/// In columns.
int widest_tile(const MatmulShape& shape);

/// The likeliest to be fastest first.
std::vector<MatmulForm> matmul_forms(const MatmulShape& shape, int cores);

}  // namespace kw::sm90
