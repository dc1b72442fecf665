#pragma once

#include "compiler/targets/cuda/cuda.h"

/// What the writers of each template's calls share. Each has a file of its own.
namespace kw {

/// A kernel with what its names and limits come from.
struct CudaJob {
  const Graph& graph;
  const Kernel& kernel;
  const Names& names;
  const Chip& chip;
};

/// A template's Problem: a struct of the pointers that `members` use, followed by those members.
struct CudaProblem {
  CudaProblem(const CudaJob& job, const std::string& members);

  std::string declaration;
  std::string value;  ///< that makes one from the kernel's parameters
  std::vector<std::string> parameters;
  std::vector<std::string> arguments;  ///< in Python
};

/// The Python for a tensor that TMA reads. Sizes and strides are innermost first, and the first stride, 1, is left out.
std::string tiles_argument(const std::string& tensor, int64_t rows, const Shape& sizes, const Shape& strides,
                           int64_t start);

/// `position` spread over `axes` in row-major order, written into `point`.
void spread(const Space& space, const std::vector<int>& axes, const Index& position, Coordinates& point);

std::vector<CudaSchedule> cuda_attention(const CudaJob& job);
std::vector<CudaSchedule> cuda_matmul(const CudaJob& job);
std::vector<CudaSchedule> cuda_convolution(const CudaJob& job);
std::vector<CudaSchedule> cuda_recurrence(const CudaJob& job);
std::vector<CudaSchedule> cuda_rows(const CudaJob& job);
std::vector<CudaSchedule> cuda_elementwise(const CudaJob& job);

}  // namespace kw
