#include "app/cli/data_session.h"

#include "app/output.h"
#include "base/files.h"
#include "base/parallel.h"
#include "data/json_view.h"
#include "data/record.h"

namespace kw {

DataSession::DataSession(const Settings& settings)
    : settings_(settings),
      archive_(state_folder() + "/archive.sqlite"),
      context_{archive_,
               [this]() -> ForkServer& {
                 const std::scoped_lock lock(mutex_);
                 ForkServerConfig config = server_config(settings_);
                 config.use_gpu = false;
                 if (!observers_) observers_ = std::make_unique<ForkServer>(config);
                 return *observers_;
               },
               settings.jobs.value_or(core_count()), settings.request.options.judge.timeout_s, print_progress} {}

Session& DataSession::session(bool without_gpu) {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Session>& session = without_gpu ? interpreting_ : local_;
  Settings settings = settings_;
  settings.no_gpu |= without_gpu;
  if (!session) session = std::make_unique<Session>(settings, Session::Reach::every_gpu);
  return *session;
}

void DataSession::end_sessions() {
  const std::scoped_lock lock(mutex_);
  local_.reset();
  interpreting_.reset();
}

std::string DataSession::local_chip() {
  const Chip* chip = gpu_named_in(text_at(session(false).machine(), "gpu"));
  return chip == nullptr ? "" : std::string(chip->name);
}

int DataSession::judging_jobs() { return session(false).stations() * jobs_per_station(settings_); }

Hear DataSession::hear() {
  return [this](const Hearing& hearing) {
    Request request = settings_.request;
    request.task = hearing.task;
    request.candidate = {"candidate.py", hearing.candidate};
    request.author = hearing.author;
    request.parent = hearing.parent;
    if (!hearing.chip.empty()) request.options.chip = hearing.chip;
    request.options.judge.profile |= hearing.needs_counters;
    request.options.judge.seeks_failure = hearing.seeks_failure;
    request.options.judge.allow_library |= hearing.author.empty();
    const bool has_gpu = !session(false).machine().at("gpu").is_null();
    Session& chosen = session(has_gpu && !hearing.chip.empty() && hearing.chip != local_chip());
    return (hearing.author.empty() ? chosen.try_out(request) : chosen.run(request)).report;
  };
}

}  // namespace kw
