// Hopper's asynchronous parts: barriers in shared memory, the tensor copy engine (TMA), clusters and wgmma.
#pragma once

#include "numbers.cuh"

constexpr int kWarpgroup = 128;

template <class T>
DEVICE T& block_memory() {
  extern __shared__ __align__(1024) u8 dynamic_bytes[];
  return *reinterpret_cast<T*>(dynamic_bytes);
}
DEVICE u32 address_of(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// Tells the compiler that all lanes have the same value, so that what follows from it can use the warp's own registers.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
DEVICE int warp_number() { return uniform(threadIdx.x / 32); }

// The same place in another block of the cluster.
DEVICE u32 address_in(int block, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(block));
  return address;
}
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory");
}
DEVICE void signal_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

// Two warpgroups use the tensor cores in turn, so that one multiplies while the other does its arithmetic.
struct Turns {
  int mine;
  DEVICE explicit Turns(int warpgroup) : mine(warpgroup) {
    if (mine == 1) hand_over();
  }
  DEVICE void take() const { sync_threads(1 + mine, 2 * kWarpgroup); }
  DEVICE void hand_over() const { signal_threads(2 - mine, 2 * kWarpgroup); }
};

template <int kCount>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u64 state;
};
DEVICE void initialize(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address_of(&barrier)), "r"(arrivals) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address_of(&barrier)) : "memory");
}
DEVICE void arrive_in(int block, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(address_in(block, &barrier)) : "memory");
}
DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(address_of(&barrier)), "r"(bytes)
               : "memory");
}
DEVICE void wait_for(Barrier& barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               :
               : "r"(address_of(&barrier)), "r"(parity)
               : "memory");
}

// A place in a ring of buffers.
template <int kSlots>
struct Cursor {
  int slot = 0;
  int lap = 0;  // its parity
  DEVICE void advance(int steps = 1) {
    slot += steps;
    if (slot >= kSlots) slot -= kSlots, lap ^= 1;
  }
  // By any number of laps.
  DEVICE void skip(u32 steps) {
    lap ^= (slot + steps) / kSlots % 2;
    slot = (slot + steps) % kSlots;
  }
};

// The barriers of a ring that producers fill and consumers empty, both in order.
template <int kSlots>
struct Ring {
  Barrier full[kSlots];
  Barrier empty[kSlots];
  DEVICE void open(int producers, int consumers) {
    for (int slot = 0; slot < kSlots; ++slot) initialize(full[slot], producers), initialize(empty[slot], consumers);
  }
  DEVICE void wait_until_full(Cursor<kSlots> at) { wait_for(full[at.slot], at.lap); }
  DEVICE void wait_until_empty(Cursor<kSlots> at) { wait_for(empty[at.slot], at.lap ^ 1); }
  // Once for a warp, in every block of the cluster.
  template <int kCluster = 1>
  DEVICE void release(Cursor<kSlots> at) {
    if (const int lane = threadIdx.x % 32; lane < kCluster)
      kCluster == 1 ? arrive(empty[at.slot]) : arrive_in(lane, empty[at.slot]);
  }
  // For TMA: the barrier on which the slot's bytes must land.
  DEVICE Barrier& claim(Cursor<kSlots> at, int bytes) {
    wait_until_empty(at);
    arrive_expecting(full[at.slot], bytes);
    return full[at.slot];
  }
};

// A tensor of four axes, innermost first. Its tiles have rows of 128 bytes, swizzled, and zeros beyond its edges.
struct alignas(64) TensorMap {
  u64 opaque[16];
};
DEVICE void load_tile(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6}], [%1];"
      :
      : "r"(address_of(to)), "r"(address_of(&landed)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
// For what no other block reads: it is the first to leave L2.
DEVICE void stream_tile(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2, {%3, %4, %5, %6}], [%1], policy; }"
      :
      : "r"(address_of(to)), "r"(address_of(&landed)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
// Into both blocks of a cluster of two.
DEVICE void load_tile_twice(void* to, Barrier& landed, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%2, {%3, %4, %5, %6}], [%1], %7;"
      :
      : "r"(address_of(to)), "r"(address_of(&landed)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "h"(u16(3))
      : "memory");
}
// A multiple of 16 bytes, as they lie.
DEVICE void load_bytes(void* to, Barrier& landed, const void* from, int bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];"
               :
               : "r"(address_of(to)), "r"(address_of(&landed)), "l"(from), "r"(bytes)
               : "memory");
}
DEVICE void send_to(int block, Pack<float, 4>& place, Barrier& landed, Pack<float, 4> v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(address_in(block, &place)), "r"(address_in(block, &landed)), "f"(v[0]), "f"(v[1]), "f"(v[2]),
                 "f"(v[3])
               : "memory");
}
DEVICE Pack<float, 4> fetch_from(int block, Pack<float, 4>& place) {
  Pack<float, 4> v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
               : "r"(address_in(block, &place))
               : "memory");
  return v;
}

// Atomically, from shared to global memory. Both waits are for all that this thread has started.
DEVICE void start_adding(float* to, const float* from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               :
               : "l"(to), "r"(address_of(from)), "r"(bytes)
               : "memory");
}
DEVICE void wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void wait_until_added() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory"); }
// A thread that sees the count also sees what was written before each `count_up`.
DEVICE void wait_for_count(const int* counter, int count) {
  asm volatile(
      "{ .reg .pred done; .reg .b32 now; AGAIN: ld.acquire.gpu.global.b32 now, [%0];"
      "setp.eq.s32 done, now, %1; @!done bra AGAIN; } fence.proxy.async.global;"
      :
      : "l"(counter), "r"(count)
      : "memory");
}
DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" : : "l"(counter) : "memory");
}

// Four matrices of 8 by 8, each held as wgmma holds them. Lane i gives the place of row i % 8 of matrix i / 8.
DEVICE void store_matrices(void* row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address_of(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// How wgmma finds a matrix in shared memory. Adding n to it moves 16 n bytes on.
DEVICE u64 matrix_at(u32 address, int leading_bytes, int eight_rows_bytes, bool is_swizzled) {
  return address >> 4 | u64(leading_bytes >> 4) << 16 | u64(eight_rows_bytes >> 4) << 32 | u64(is_swizzled) << 62;
}
// In a cluster, an address also holds its block's number.
DEVICE u32 offset_of(const void* shared) { return address_of(shared) & 0x3ffff; }
DEVICE u64 tile_at(const void* tile, int slab_bytes = 16) { return matrix_at(offset_of(tile), slab_bytes, 1024, true); }

// Ordinary stores to shared memory must go through this before wgmma or TMA reads them.
DEVICE void publish_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kLeftRunning>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeftRunning) : "memory");
}
// Keeps the compiler from moving work on wgmma's registers across the instructions above.
template <int N>
DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N>
DEVICE void pin(u32 (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// wgmma leaves each of four lanes two columns in every eight. Given its pairs from 32 columns, a lane gets eight
// neighbouring columns in exchange, which it can store at once.
DEVICE Pack<u32, 4> gather_columns(Pack<u32, 4> pairs) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 got = __shfl_xor_sync(kAllLanes, is_upper ? pairs[low] : pairs[low + bit], bit);
      pairs[low] = is_upper ? got : pairs[low];
      pairs[low + bit] = is_upper ? pairs[low + bit] : got;
    }
  }
  return pairs;
}

// Rounds and stores one of a thread's two rows of wgmma's results. All lanes call it, also those whose row is no part
// of the tensor.
template <int kColumns, class Element, int N>
DEVICE void store_row(Element* to, bool is_inside, const float (&results)[N], int row, float factor) {
  const int mine = threadIdx.x % 4 * 8;
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    Pack<u32, 4> pairs;
#pragma unroll
    for (int j = 0, i = column / 2 + 2 * row; j < 4; ++j, i += 4)
      pairs[j] = narrow_pair(Element{}, results[i] * factor, results[i + 1] * factor);
    pairs = gather_columns(pairs);
    if (is_inside && (kColumns % 32 == 0 || column + mine < kColumns))
      store(reinterpret_cast<u32*>(to + column + mine), pairs);
  }
}
