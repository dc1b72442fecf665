// CUDA's threads and built-in functions on the host, for tests. Each thread of a cluster is a fibre. A warp runs until
// it must wait, so warps drift as far apart as their barriers let them.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

using std::atan2, std::ceil, std::cos, std::erf, std::exp, std::fabs, std::floor, std::fmod, std::log, std::pow,
    std::sin;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim, blockDim;

namespace model {

struct Warp {
  long arrived = 0;
  unsigned char slots[2][32][16];
};

struct Block {
  alignas(1024) unsigned char shared[232448];
  Warp warps[32];
  struct {
    int waiting;
    long opened;
  } named[16];
  long votes;
};

struct Thread {
  ucontext_t start;
  jmp_buf resume;
  bool has_started = false, has_ended = false;
  int block, number;
  long exchanges = 0;
  std::deque<std::vector<std::function<void()>>> products{1};  // committed groups, then the open one
  std::vector<std::function<void()>> additions;                // that TMA has yet to read
};

std::vector<Block> blocks;
Thread* self;
jmp_buf scheduler;
long progress;
const char* fault;
std::function<void()> kernel;
std::vector<std::pair<const char*, const char*>> tensors;

void yield() {
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}
void check(bool holds, const char* problem) {
  if (!holds) fault = problem, yield();
}
void check_inside(const void* place, size_t bytes) {
  const auto* first = static_cast<const char*>(place);
  const auto holds = [&](auto range) { return range.first <= first && first + bytes <= range.second; };
  check(std::any_of(tensors.begin(), tensors.end(), holds), "a load outside every tensor");
}
void wait_until(auto is_ready) {
  ++progress;
  while (!is_ready()) yield();
  ++progress;
}
Block& block() { return blocks[self->block]; }

// Gives each lane's value, once all have come.
template <class T>
auto exchange(const T& mine) {
  Warp& warp = block().warps[self->number / 32];
  auto& slots = warp.slots[self->exchanges % 2];
  memcpy(slots[self->number % 32], &mine, sizeof(T));
  ++warp.arrived;
  wait_until([&, needed = 32 * ++self->exchanges] { return warp.arrived >= needed; });
  return [&slots](int lane) { return *reinterpret_cast<T*>(slots[lane]); };
}

void meet(auto& barrier, int count, bool waits) {
  const long before = barrier.opened;
  if (++barrier.waiting == count) barrier = {0, before + 1};
  wait_until([&] { return !waits || barrier.opened > before; });
}

bool run_warp(Thread* lanes, int first_block, std::vector<char>& stacks, size_t first) {
  constexpr size_t kStack = 1 << 16;
  const long at_first = progress;
  for (long before = -1; before != progress && !fault;) {
    before = progress;
    for (volatile int lane = 0; lane < 32 && !fault; lane = lane + 1) {
      self = lanes + lane;
      threadIdx.x = self->number;
      blockIdx.x = first_block + self->block;
      if (self->has_ended || _setjmp(scheduler)) continue;
      if (std::exchange(self->has_started, true)) _longjmp(self->resume, 1);
      getcontext(&self->start);
      self->start.uc_stack = {.ss_sp = &stacks[(first + lane) * kStack], .ss_size = kStack};
      makecontext(
          &self->start, [] { kernel(), self->has_ended = true, ++progress, yield(); }, 0);
      setcontext(&self->start);
    }
  }
  return progress != at_first;
}

template <class... Parameters>
const char* launch(void (*entry)(Parameters...), int grid, int threads, int cluster, char** arguments, char** ranges) {
  kernel = [=] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      const auto read = []<class T>(const char* bytes, T value) { return memcpy(&value, bytes, sizeof(T)), value; };
      entry(read(arguments[I], Parameters{})...);
    }
    (std::index_sequence_for<Parameters...>{});
  };
  for (tensors.clear(); *ranges != nullptr; ranges += 2) tensors.emplace_back(ranges[0], ranges[1]);
  gridDim.x = grid, blockDim.x = threads, fault = nullptr;
  static std::vector<char> stacks(size_t(threads) * cluster << 16);
  for (int first = 0; first < grid && !fault; first += cluster) {
    blocks.assign(cluster, {});
    for (Block& each : blocks) memset(each.shared, 0xff, sizeof(each.shared));
    std::vector<Thread> all(threads * cluster);
    for (size_t i = 0; i < all.size(); ++i) all[i].block = i / threads, all[i].number = i % threads;
    for (bool moves = true; std::exchange(moves, false) && !fault;) {
      for (size_t warp = 0; warp < all.size(); warp += 32) moves |= run_warp(&all[warp], first, stacks, warp);
    }
    if (!fault && !std::all_of(all.begin(), all.end(), [](auto& it) { return it.has_ended; })) fault = "a deadlock";
  }
  return fault;
}

}  // namespace model

template <class T>
constexpr T min(T a, T b) {
  return b < a || a != a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b || a != a ? b : a;
}
float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
#undef assert
#define assert(holds) model::check(holds, "index out of range")
float __fsub_rn(float a, float b) { return a - b; }
float __fmul_rn(float a, float b) { return a * b; }
float __fdiv_rn(float a, float b) { return a / b; }
#define __log2f log2f
int atomicAdd(int* sum, int more) { return std::exchange(*sum, *sum + more); }
float rsqrtf(float x) { return 1 / std::sqrt(x); }
double rsqrt(double x) { return 1 / std::sqrt(x); }
double normcdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }

template <class T>
T __ldg(const T* from) {
  model::check(reinterpret_cast<uintptr_t>(from) % sizeof(T) == 0, "a misaligned load");
  model::check_inside(from, sizeof(T));
  return *from;
}
size_t __cvta_generic_to_shared(const void* place) {
  return static_cast<const unsigned char*>(place) - model::block().shared;
}
template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return model::exchange(value)(lane);
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int apart) {
  return model::exchange(value)(threadIdx.x % 32 ^ apart);
}
unsigned __ballot_sync(unsigned, bool mine) {
  const auto of = model::exchange(mine);
  unsigned all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= unsigned(of(lane)) << lane;
  return all;
}
bool __any_sync(unsigned lanes, bool mine) { return __ballot_sync(lanes, mine) != 0; }
int __ffs(unsigned bits) { return __builtin_ffs(bits); }
void __syncwarp() { model::exchange(0); }
void __syncthreads() { model::meet(model::block().named[0], blockDim.x, true); }
bool __syncthreads_or(bool mine) {
  const long before = model::block().votes;
  __syncthreads();
  model::block().votes += mine;
  __syncthreads();
  const bool any = model::block().votes > before;
  __syncthreads();
  return any;
}
