#pragma once

#include "compiler/targets/cuda/cuda.h"
#include "compiler/targets/cuda/cuda_problem.h"

/// The schedules of each template in src/kernels, which has a file of its own. They are empty unless it fits.
namespace kw {

std::vector<CudaSchedule> cuda_elementwise(const CudaJob& job);

/// For a kernel without a contraction: as many lanes as make 16 bytes of its largest tensors, and divide `along`.
int streaming_lanes(const CudaJob& job, Extent along);
double streaming_seconds(const CudaJob& job);

namespace sm90 {

std::vector<CudaSchedule> attention_schedules(const CudaJob& job);
std::vector<CudaSchedule> matmul_schedules(const CudaJob& job);
std::vector<CudaSchedule> convolution_schedules(const CudaJob& job);
std::vector<CudaSchedule> recurrence_schedules(const CudaJob& job);
std::vector<CudaSchedule> row_schedules(const CudaJob& job);

}  // namespace sm90

}  // namespace kw
