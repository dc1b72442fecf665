#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "judge/process/wire.h"

// What both sides' workers answer, under every back end.
namespace kw::protocol {

using Extents = std::vector<int64_t>;
using Names = std::vector<std::string>;
using Milliseconds = std::vector<double>;

struct TensorForm {
  std::string name;
  Extents shape;
  std::string dtype;
};
KW_RECEIVED(TensorForm, name, shape, dtype)

/// Where each tensor lies in the memory that the two workers share.
struct Layout {
  nlohmann::json whole;  ///< the workers' own business, which goes from one to the other unread
  bool changes_inputs = false;
  Names updated_state;
};
void from_json(const nlohmann::json& json, Layout& layout);
void to_json(nlohmann::json& json, const Layout& layout);

/// Loads what the first call would.
struct WarmUp {
  KW_REQUEST("warm_up", void)
};

struct TimeRound {
  int count = 0;
  std::optional<uint64_t> seed;  ///< of a random model
  KW_REQUEST("time_round", Milliseconds, count, seed)
};

/// A call's time between two events on the device.
struct TimeOnDevice {
  int repeats = 0;
  KW_REQUEST("device_ms", Milliseconds, repeats)
};

struct DeviceLaunch {
  std::string name;
  double ms = 0;
  std::optional<int64_t> stream;
  Extents grid;
  Extents block;
  std::optional<int> registers;
  std::optional<int64_t> shared_bytes;
};
KW_RECEIVED(DeviceLaunch, name, ms, stream, grid, block, registers, shared_bytes)

struct TraceDevice {
  KW_REQUEST("trace", std::vector<DeviceLaunch>)
};

}  // namespace kw::protocol
