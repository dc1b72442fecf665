#pragma once

#include "kernels/source.h"

/// The kernels behind `kernelwright.ops`, whose sizes are arguments. Where there are several, the likeliest to be
/// fastest is first. `alignment` divides every offset, in elements, at which a row or a part of one starts.
namespace kw {

/// A kernel and its grid for one problem.
struct CudaLaunch {
  CudaKernel kernel;
  int64_t blocks = 0;
  int tile_rows = 0;  ///< of the tiles that TMA loads of the second operand; the first's have 128
};

/// Parameters: the tiles of x and of both weights; their three scales; out; the scales' steps; tokens, columns, depth.
std::vector<CudaLaunch> swiglu_launches(const std::string& out, int64_t tokens, int64_t columns, int64_t depth,
                                        int cores);

/// Parameters: x, residual, weight, bias, out, sum, rows, columns, alpha, epsilon.
std::vector<CudaLaunch> add_norm_launches(const std::string& element, const std::string& weight, bool centres,
                                          int64_t rows, int64_t columns, int cores);

/// Parameters: x, shared_scale, out, scales, rows, columns.
std::vector<CudaLaunch> quantize_launches(const std::string& element, int64_t rows, int64_t columns, int cores);

struct RopeShape {
  int64_t batches = 1;
  int64_t query_heads = 1;
  int64_t key_heads = 1;
  int64_t length = 1;
  int64_t head_size = 2;
  int64_t pairs = 1;
  int64_t alignment = 1;
};

/// Parameters: for q and then k, the tensor, its result, its heads and the strides of both; the fields of Angles;
/// length, head_size, pairs.
CudaLaunch rope_launch(const std::string& element, const std::string& angle, bool is_interleaved,
                       const RopeShape& shape);

}  // namespace kw
