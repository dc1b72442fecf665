// An elementwise kernel. Each thread calls the Problem's `apply(pack)` for one run of neighbouring elements.
#pragma once

#include "numbers.cuh"

template <int kThreads, class Problem>
DEVICE void apply_to_packs(const Problem& problem, int packs) {
  if (const int pack = blockIdx.x * kThreads + threadIdx.x; pack < packs) problem.apply(pack);
}
