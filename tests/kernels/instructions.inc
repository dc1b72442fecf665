// The templates' inline assembly on the host, from the PTX manual. TMA copies as early as it may and wgmma reads as
// late as it may, so a buffer that is freed too soon gives a wrong result.

DEVICE float widen(Half x) { return std::bit_cast<_Float16>(x.bits); }
DEVICE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(Float8 x) {
  const int exponent = x.bits >> 3 & 15, fraction = x.bits & 7;
  const float size =
      (x.bits & 127) == 127 ? NAN : (exponent == 0 ? fraction / 512.f : (8 + fraction << exponent) / 1024.f);
  return x.bits & 128 ? -size : size;
}
DEVICE u32 narrow_pair(Half, float a, float b) {
  return std::bit_cast<u16>(_Float16(a)) | u32(std::bit_cast<u16>(_Float16(b))) << 16;
}
DEVICE u32 narrow_pair(BFloat16, float a, float b) {
  const auto one = [](float x) {
    return x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16;
  };
  return one(a) | one(b) << 16;
}
DEVICE u32 narrow_pair(Float8, float a, float b) {
  const auto one = [](float x) -> u32 {
    const float size = min(fabsf(x), 448.f);
    const int exponent = max(size == 0 ? -6 : std::ilogb(size), -6);
    return x != x ? 127
                  : (exponent + 6) * 8 + u32(std::nearbyint(std::ldexp(size, 3 - exponent))) + std::signbit(x) * 128;
  };
  return one(a) | one(b) << 8;
}
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
DEVICE float fast_inverse(float x) { return 1 / x; }
DEVICE float fast_coarse_tanh(float x) { return __uint_as_float(__float_as_uint(std::tanh(x)) & ~0xfffu); }
DEVICE float nan_max(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float nan_min(float a, float b) { return a < b || a != a ? a : b; }
DEVICE u32 pick_bytes(u32 x, u32 digits) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i, digits >>= 4) {
    const u32 byte = u64(x) >> digits % 8 * 8 & 255;
    picked |= (digits & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return picked;
}

template <class T>
DEVICE T& block_memory() {
  return *reinterpret_cast<T*>(model::block().shared);
}
DEVICE void sync_cluster() { model::meet(model::blocks[0].named[15], blockDim.x * model::blocks.size(), true); }
DEVICE void sync_threads(int name, int threads) { model::meet(model::block().named[name], threads, true); }
DEVICE void signal_threads(int name, int threads) { model::meet(model::block().named[name], threads, false); }
template <int>
DEVICE void give_up_registers() {}
template <int>
DEVICE void claim_registers() {}
DEVICE void publish_barriers() {}
DEVICE void publish_to_tensor_cores() {}
DEVICE void begin_products() {}
template <int N>
DEVICE void pin(float (&)[N]) {}
template <int N>
DEVICE void pin(u32 (&)[N]) {}

namespace model {

struct Phase {
  long bytes : 24, arrivals : 16, pending : 16, parity : 8;
};
template <class T>
T& in(int other, T& mine) {
  return *reinterpret_cast<T*>(blocks.at(other).shared + address_of(&mine));
}
void update(Barrier& barrier, int arrivals, int bytes) {
  auto& phase = reinterpret_cast<Phase&>(barrier);
  check(phase.pending >= arrivals, "too many arrivals at a barrier");
  phase.pending -= arrivals, phase.bytes += bytes, ++progress;
  if (phase.pending == 0 && phase.bytes == 0) phase.pending = phase.arrivals, phase.parity ^= 1;
}
u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

void copy_tile(int other, void* to, Barrier& landed, const TensorMap& map, std::array<i64, 4> at) {
  const auto& [start, width, rows, x, y, z, w, y_stride, z_stride, w_stride] = reinterpret_cast<const i64(&)[10]>(map);
  check(address_of(to) % 1024 == 0, "a swizzled tile that does not start on 1024 bytes");
  for (int byte = 0; byte < rows * 128; byte += width) {
    const i64 column = at[0] + byte % 128 / width, row = at[1] + byte / 128;
    const i64 offset = column + row * y_stride + at[2] * z_stride + at[3] * w_stride;
    const char* from = reinterpret_cast<const char*>(start) + offset * width;
    u8* place = blocks.at(other).shared + swizzled(address_of(to) + byte);
    if (column < x && row < y && at[2] < z && at[3] < w) {
      check_inside(from, width), memcpy(place, from, width);
    } else {
      memset(place, 0, width);
    }
  }
  update(in(other, landed), 0, -rows * 128);
}

template <class T>
float element(u64 matrix, int row, int k, bool is_transposed) {
  const u32 start = (matrix & 0x3fff) << 4, leading = (matrix >> 16 & 0x3fff) << 4,
            eight = (matrix >> 32 & 0x3fff) << 4;
  u32 address = start + row / 8 * eight + row % 8 * 16 + k * sizeof(T) / 16 * leading + k * sizeof(T) % 16;
  if (matrix >> 62 == 1) address = swizzled(start + row / 8 * eight + row % 8 * 128 + k * sizeof(T));
  if (is_transposed) address = swizzled(start + row / 64 * leading + row % 64 * 2 + k / 8 * eight + k % 8 * 128);
  return widen(*reinterpret_cast<T*>(block().shared + address));
}

template <class T, bool kTransposedA, bool kTransposedB, int N, class A>
void product(float (&sums)[N], A a, u64 b, bool adds) {
  constexpr int kDepth = 32 / sizeof(T);
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  std::array<std::array<float, kDepth>, 2> rows;
  if constexpr (std::is_pointer_v<A>) {
    const auto of = exchange(std::array{a[0], a[1], a[2], a[3]});
    for (int i = 0; i < 32; ++i)
      rows[i / 16][i % 16] = widen(T{u16(of(lane / 4 * 4 + i % 8 / 2)[i % 16 / 8 * 2 + i / 16] >> i % 2 * 16)});
  }
  self->products.back().push_back([=, &sums]() mutable {
    if constexpr (!std::is_pointer_v<A>) {
      for (int i = 0; i < 2 * kDepth; ++i)
        rows[i / kDepth][i % kDepth] = element<T>(a, first_row + i / kDepth * 8, i % kDepth, kTransposedA);
    }
    for (int i = 0; i < N / 2; ++i) {
      float *upper = &sums[i / 2 * 4 + i % 2], *lower = upper + 2;
      double first = adds ? *upper : 0, second = adds ? *lower : 0;
      for (int k = 0; k < kDepth; ++k) {
        const double factor = element<T>(b, i / 2 * 8 + lane % 4 * 2 + i % 2, k, kTransposedB);
        first += rows[0][k] * factor, second += rows[1][k] * factor;
      }
      *upper = first, *lower = second;
    }
  });
}

}  // namespace model

DEVICE void initialize(Barrier& barrier, int arrivals) {
  reinterpret_cast<model::Phase&>(barrier) = {0, arrivals, arrivals, 0};
}
DEVICE void arrive(Barrier& barrier) { model::update(barrier, 1, 0); }
DEVICE void arrive_in(int block, Barrier& barrier) { arrive(model::in(block, barrier)); }
DEVICE void arrive_expecting(Barrier& barrier, int bytes) { model::update(barrier, 1, bytes); }
DEVICE void wait_for(Barrier& barrier, int parity) {
  model::wait_until([&] { return reinterpret_cast<model::Phase&>(barrier).parity != parity; });
}
DEVICE void load_tile(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  model::copy_tile(model::self->block, to, landed, map, {x, y, z, w});
}
DEVICE void stream_tile(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  load_tile(to, landed, map, x, y, z, w);
}
DEVICE void load_tile_twice(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  for (const int block : {0, 1}) model::copy_tile(block, to, landed, map, {x, y, z, w});
}
DEVICE void load_bytes(void* to, Barrier& landed, const void* from, int bytes) {
  model::check((address_of(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0, "a misaligned bulk copy");
  model::check_inside(from, bytes), memcpy(to, from, bytes);
  model::update(landed, 0, -bytes);
}
DEVICE void start_adding(float* to, const float* from, int bytes) {
  model::check_inside(to, bytes);
  model::self->additions.push_back([=] { std::transform(to, to + bytes / 4, from, to, std::plus()); });
}
DEVICE void wait_until_read() {
  for (auto& addition : std::exchange(model::self->additions, {})) addition();
}
DEVICE void wait_until_added() { wait_until_read(); }
DEVICE void wait_for_count(const int* counter, int count) {
  model::check_inside(counter, 4);
  model::wait_until([&] { return *counter == count; });
}
DEVICE void count_up(int* counter) { ++*counter, ++model::progress; }
DEVICE void store_matrices(void* row, const u32* pairs) {
  const auto row_of = model::exchange(static_cast<u32*>(row));
  for (int i = 0, lane = threadIdx.x % 32; i < 4; ++i) row_of(8 * i + lane / 4)[lane % 4] = pairs[i];
  __syncwarp();
}
DEVICE void send_to(int block, Pack<float, 4>& place, Barrier& landed, Pack<float, 4> values) {
  model::in(block, place) = values;
  model::update(model::in(block, landed), 0, -16);
}
DEVICE Pack<float, 4> fetch_from(int block, Pack<float, 4>& place) { return model::in(block, place); }
DEVICE void commit_products() { model::self->products.emplace_back(); }
template <int kLeftRunning>
DEVICE void wait_for_products() {
  for (auto& groups = model::self->products; groups.size() > kLeftRunning + 1; groups.pop_front()) {
    for (auto& product : groups.front()) product();
  }
  __syncwarp();
}
