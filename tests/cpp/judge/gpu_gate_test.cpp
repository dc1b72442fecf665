#include "judge/gpu_gate.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace kw {
namespace {

TEST(GpuGate, TimingIsAloneAndMemoryIsNeverOverbooked) {
  GpuGate gate;
  gate.add_capacity(100);
  std::atomic<int> sharing = 0;
  std::atomic<int> timing = 0;
  std::atomic<int64_t> booked = 0;
  const auto work = [&](int64_t bytes) {
    for (int i = 0; i < 200; ++i) {
      const GpuGate::Reservation memory(gate, bytes);
      EXPECT_LE(booked += bytes, std::max<int64_t>(100, bytes));
      const bool times = (i + bytes) % 3 == 0;
      const GpuGate::Lease lease(gate, times ? GpuUse::exclusive : GpuUse::shared);
      ++(times ? timing : sharing);
      std::this_thread::yield();
      EXPECT_EQ(timing, times ? 1 : 0);
      EXPECT_TRUE(!times || sharing == 0);
      --(times ? timing : sharing);
      booked -= bytes;
    }
  };
  std::vector<std::jthread> threads;
  for (const int64_t bytes : {1, 2, 3, 20, 40, 70, 150}) threads.emplace_back(work, bytes);
}

}  // namespace
}  // namespace kw
