// The program behind ncu.csv (an H200), sanitizer.txt (an H100) and ptxas.txt.
// Each kernel has one known fault, but for `copy` and `padded`.
#include <cuda_runtime.h>

constexpr int side = 4096;

__global__ void copy(const float* x, float* y) { y[blockIdx.x * 256 + threadIdx.x] = x[blockIdx.x * 256 + threadIdx.x]; }

__global__ void strided(const float* x, float* y) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  y[i] = x[i % side * side + i / side];
}

template <int pad>
__device__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][32 + pad];
  tile[threadIdx.y][threadIdx.x] = x[(blockIdx.y * 32 + threadIdx.y) * side + blockIdx.x * 32 + threadIdx.x];
  __syncthreads();
  y[(blockIdx.x * 32 + threadIdx.y) * side + blockIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
__global__ void conflicted(const float* x, float* y) { transpose<0>(x, y); }
__global__ void padded(const float* x, float* y) { transpose<1>(x, y); }

__global__ void lonely(const float* x, float* y) {
  for (int i = blockIdx.x * 64 + threadIdx.x; i < 1 << 20; i += 256) y[i] = x[i];
}

__global__ void __launch_bounds__(1024, 2) spilling(const float* x, float* y) {
  float held[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) held[i] = x[i * 1024 + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 96; ++i) y[i * 1024 + threadIdx.x] = held[i] * held[95 - i];
}

int main(int count, char**) {
  float *x, *y;
  cudaMalloc(&x, 4 * side * side);
  cudaMalloc(&y, 4 * side * side);
  if (count > 1) {
    cudaMalloc(&y, 4 * 250);
    copy<<<1, 256>>>(x, y);
  } else {
    copy<<<side * side / 256, 256>>>(x, y);
    strided<<<side * side / 256, 256>>>(x, y);
    conflicted<<<dim3(side / 32, side / 32), dim3(32, 32)>>>(x, y);
    padded<<<dim3(side / 32, side / 32), dim3(32, 32)>>>(x, y);
    lonely<<<4, 64>>>(x, y);
  }
  return cudaDeviceSynchronize();
}
