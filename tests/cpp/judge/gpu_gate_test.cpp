#include "judge/process/gpu_gate.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <optional>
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

/// Two gates with one lock file are as two processes.
class SharedGpu : public testing::Test {
 protected:
  void SetUp() override {
    for (GpuGate* gate : {&first, &second}) {
      gate->add_capacity(8 * gibibyte);
      gate->share_through(path);
    }
  }
  void TearDown() override { unlink(path.c_str()); }

  /// Whether `take` gets through only once `held` is given up.
  template <typename Held>
  static bool waits_for(std::optional<Held>& held, const std::function<void()>& take) {
    std::future<void> taking = std::async(std::launch::async, take);
    const bool waited = taking.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
    held.reset();
    taking.get();
    return waited;
  }

  static constexpr int64_t gibibyte = int64_t{1} << 30;
  std::string path = testing::TempDir() + "kernelwright-gate-" + std::to_string(getpid());
  GpuGate first;
  GpuGate second;
};

TEST_F(SharedGpu, ProcessesTimeInTurn) {
  std::optional<GpuGate::Lease> held(std::in_place, first, GpuUse::shared);
  { const GpuGate::Lease beside(second, GpuUse::shared); }
  EXPECT_TRUE(waits_for(held, [&] { const GpuGate::Lease timing(second, GpuUse::exclusive); }));
  held.emplace(first, GpuUse::exclusive);
  EXPECT_TRUE(waits_for(held, [&] { const GpuGate::Lease working(second, GpuUse::shared); }));
}

TEST_F(SharedGpu, ProcessesDoNotOverbookMemory) {
  std::optional<GpuGate::Reservation> held(std::in_place, first, 5 * gibibyte);
  { const GpuGate::Reservation beside(second, 2 * gibibyte); }
  EXPECT_TRUE(waits_for(held, [&] { const GpuGate::Reservation more(second, 4 * gibibyte); }));
  held.emplace(first, gibibyte);
  EXPECT_TRUE(waits_for(held, [&] { const GpuGate::Reservation all(second, 80 * gibibyte); }));
}

TEST_F(SharedGpu, AWaitForMemoryCanBeCancelled) {
  const GpuGate::Reservation held(first, 5 * gibibyte);
  std::stop_source source;
  source.request_stop();
  EXPECT_THROW(GpuGate::Reservation(first, 5 * gibibyte, source.get_token()), Cancelled);
}

}  // namespace
}  // namespace kw
