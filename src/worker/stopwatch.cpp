#include "worker/stopwatch.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <stdexcept>

namespace kw {
namespace {

using Clock = std::chrono::steady_clock;

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(fmt::format("the CUDA driver has no {}", name));
  return symbol;
}

template <typename... Arguments>
class DriverCall {
 public:
  explicit DriverCall(const char* name) : function_(reinterpret_cast<int (*)(Arguments...)>(driver_symbol(name))) {}

  int attempt(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    if (const int status = attempt(arguments...); status != 0) {
      const char* text = "unknown";
      DriverCall<int, const char**>("cuGetErrorString").attempt(status, &text);
      throw std::runtime_error(fmt::format("CUDA error: {}", text != nullptr ? text : "unknown"));
    }
  }

 private:
  int (*function_)(Arguments...);
};

struct Driver {
  DriverCall<> synchronize{"cuCtxSynchronize"};
  DriverCall<> unpin_l2{"cuCtxResetPersistingL2Cache"};
  DriverCall<uint64_t, unsigned, size_t, void*> fill{"cuMemsetD32Async"};
  DriverCall<void**, unsigned> create_event{"cuEventCreate"};
  DriverCall<void*> destroy_event{"cuEventDestroy_v2"};
  DriverCall<void*, void*> record{"cuEventRecord"};
  DriverCall<float*, void*, void*> elapsed{"cuEventElapsedTime"};
};

const Driver& cuda() {
  static const Driver driver;
  return driver;
}

struct DestroyEvent {
  void operator()(void* event) const { cuda().destroy_event.attempt(event); }
};
using Event = std::unique_ptr<void, DestroyEvent>;

Event make_event() {
  void* event = nullptr;
  cuda().create_event(&event, 0);
  return Event(event);
}

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

}  // namespace

void Stopwatch::flush() const { cuda().fill(flush_address_, 0, flush_bytes_ / 4, nullptr); }

double Stopwatch::whole_ms(const std::function<void()>& call) const {
  cuda().synchronize();
  cuda().unpin_l2.attempt();  // devices that cannot pin refuse this
  flush();
  cuda().synchronize();
  const auto start = Clock::now();
  call();
  cuda().synchronize();
  return ms_since(start);
}

std::vector<double> Stopwatch::device_ms(const std::function<void()>& call, int repeats,
                                         const std::function<void()>& reset) const {
  constexpr double flush_ms = 0.04;
  constexpr int max_flushes = 64;
  const Event before = make_event();
  const Event after = make_event();
  std::vector<double> times;
  int flushes = 8;
  for (int i = 0; i < repeats; ++i) {
    for (int j = 0; j < flushes; ++j) flush();
    const auto start = Clock::now();
    cuda().record(before.get(), nullptr);
    call();
    cuda().record(after.get(), nullptr);
    flushes = std::min(max_flushes, 2 + static_cast<int>(1.5 * ms_since(start) / flush_ms));
    cuda().synchronize();
    float ms = 0;
    cuda().elapsed(&ms, before.get(), after.get());
    times.push_back(ms);
    reset();
  }
  return times;
}

}  // namespace kw
