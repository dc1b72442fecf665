#include "search/tuning/device_session.h"

#include "search/tuning/protocol.h"

namespace kw {

namespace {

using Json = nlohmann::json;

/// Untimed calls may load cuDNN or build a launcher. A timed one that takes this long has hung, and holds up everyone.
constexpr double kUntimedTimeoutS = 120;
constexpr double kTimedTimeoutS = 20;

}  // namespace

DeviceSession::~DeviceSession() {
  if (!has_task_) return;
  try {
    ask(loan_.worker(), tuning::Finish{}, kTimedTimeoutS);
  } catch (const std::exception&) {
    loan_.discard();
  }
}

Json DeviceSession::call(std::string_view handler, const Json& arguments, GpuUse use) {
  try {
    if (!has_task_) {
      if (ask(loan_.worker(), tuning::Begin{task_}, kUntimedTimeoutS).is_new) {
        // Making a CUDA context disturbs whoever is timing.
        const GpuGate::Lease lease(gate_, lease_ ? GpuUse::none : GpuUse::shared);
        ask(loan_.worker(), tuning::StartDevice{}, kUntimedTimeoutS);
      }
      has_task_ = true;
    }
    if (use != GpuUse::none && !reservation_) reservation_.emplace(gate_, bytes_);
    if (use != use_) {
      lease_.reset();
      lease_.emplace(gate_, use);
      use_ = use;
    }
    return loan_.worker().call(handler, arguments, use == GpuUse::exclusive ? kTimedTimeoutS : kUntimedTimeoutS,
                               lease_ ? &*lease_ : nullptr);
  } catch (const WorkerFailure& failure) {
    if (failure.kind == WorkerFailure::Kind::raised) {
      recover();
    } else {
      has_task_ = false;
    }
    throw;
  }
}

void DeviceSession::recover() {
  try {
    ask(loan_.worker(), tuning::Synchronize{}, kTimedTimeoutS);
  } catch (const WorkerFailure&) {
    loan_.discard();
    has_task_ = false;
  }
}

}  // namespace kw
