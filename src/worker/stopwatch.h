#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace kw {

/// Times calls on the current CUDA context, each from a cold L2. The driver is loaded on first use.
class Stopwatch {
 public:
  /// Writing the device buffer at `flush_address` must displace all of L2.
  Stopwatch(uint64_t flush_address, uint64_t flush_bytes) : flush_address_(flush_address), flush_bytes_(flush_bytes) {}

  /// Milliseconds from an idle device until every stream is idle again, the host's part included.
  double whole_ms(const std::function<void()>& call) const;

  /// Milliseconds between two events on the default stream, while the host is kept ahead of the device. Each
  /// call is followed by `reset`, which is not timed.
  std::vector<double> device_ms(const std::function<void()>& call, int repeats,
                                const std::function<void()>& reset) const;

 private:
  void flush() const;

  uint64_t flush_address_;
  uint64_t flush_bytes_;
};

}  // namespace kw
