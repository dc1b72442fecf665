#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "judge/process/worker.h"

namespace kw {

struct Screening {
  bool is_valid = false;
  std::vector<double> far_scales;  ///< of the inputs, at which they reach a branch that the usual trials do not
};

/// A reference's worker that several judgings of one small task use at once. Each has a seat in it: a model, and
/// memory that it shares with that judging's candidate alone.
struct SharedReference {
  std::mutex mutex;  ///< for one request, and for all that follows
  std::future<Worker> starting;
  std::optional<Worker> worker;
  int seat = 0;  ///< that the last request was for

  std::atomic<bool> is_open = true;  ///< to further judgings

  std::mutex screening_mutex;
  std::optional<Screening> screening;
};

/// Thrown when a shared worker fails. Whose fault that is shows once the judging starts again with its own.
struct SharingFailed {};

/// A judging's hold on its reference's worker.
class ReferenceWorker {
 public:
  explicit ReferenceWorker(Worker own) : own_(std::move(own)) {}
  ReferenceWorker(std::shared_ptr<SharedReference> shared, int seat) : shared_(std::move(shared)), seat_(seat) {}

  /// As `Worker::call`. A descriptor that comes with the reply goes to `receiver`.
  nlohmann::json call(std::string_view handler, const nlohmann::json& arguments, double timeout_s,
                      GpuGate::Lease* lease = nullptr, Worker* receiver = nullptr);

  /// None: any core.
  void pin_to(std::optional<int> core);

  // These leave a shared worker alone.
  void cancel_on(std::stop_token stop);
  void end();
  bool alive() const { return !own_ || own_->alive(); }

  /// Of one that is not shared.
  Worker& own() { return own_.value(); }
  const std::shared_ptr<SharedReference>& shared() const { return shared_; }
  /// Whether another judging has the same worker now. Whoever supplied it holds it too.
  bool is_in_group() const { return shared_.use_count() > 2; }
  int seat() const { return seat_; }

 private:
  std::optional<Worker> own_;
  std::shared_ptr<SharedReference> shared_;
  int seat_ = 0;
};

}  // namespace kw
