#include "judge/core/reference_worker.h"

#include <utility>

#include "judge/protocol/reference.h"

namespace kw {
namespace {

/// Others wait for the worker meanwhile, and may hold the GPU as they do.
constexpr double longest_shared_call_s = 20;

}  // namespace

nlohmann::json ReferenceWorker::call(std::string_view handler, const nlohmann::json& arguments, double timeout_s,
                                     GpuGate::Lease* lease, Worker* receiver) {
  const auto call_in = [&](Worker& worker) {
    nlohmann::json reply = worker.call(handler, arguments, timeout_s, lease);
    if (receiver != nullptr) worker.pass_descriptor_to(*receiver);
    return reply;
  };
  if (own_) return call_in(*own_);
  // To give the lease up here, and wait for it again, would be to wait for those who wait for this worker.
  lease = nullptr;
  timeout_s = std::min(timeout_s, longest_shared_call_s);
  const std::lock_guard lock(shared_->mutex);
  try {
    if (shared_->starting.valid()) shared_->worker = shared_->starting.get();
    if (shared_->worker) {
      if (std::exchange(shared_->seat, seat_) != seat_) ask(*shared_->worker, protocol::TakeSeat{seat_}, timeout_s);
      return call_in(*shared_->worker);
    }
  } catch (const WorkerFailure&) {
    shared_->worker.reset();
  }
  shared_->is_open = false;
  throw SharingFailed{};
}

void ReferenceWorker::pin_to(std::optional<int> core) {
  const auto pin = [&](std::optional<Worker>& worker) {
    if (worker) core ? worker->pin_to(*core) : worker->unpin();
  };
  if (own_) return pin(own_);
  const std::lock_guard lock(shared_->mutex);
  pin(shared_->worker);
}

void ReferenceWorker::cancel_on(std::stop_token stop) {
  if (own_) own_->cancel_on(std::move(stop));
}

void ReferenceWorker::end() {
  if (own_) own_->end();
}

}  // namespace kw
