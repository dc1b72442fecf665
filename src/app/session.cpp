#include "app/session.h"

#include <fmt/core.h>

#include <algorithm>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

using Json = nlohmann::ordered_json;

Session::Session(const Settings& settings, Reach reach) : archive_(state_folder() + "/archive.sqlite") {
  if (!settings.ray_address.empty()) {
    cluster_ = settings.join_cluster(settings.ray_address, server_config(settings).use_gpu);
    return;
  }
  const bool is_ascend = is_for_ascend(settings);
  std::vector<std::string> gpus = is_ascend ? visible_npus() : visible_gpus();
  if (reach == Reach::one_gpu || settings.no_gpu || gpus.size() < 2) gpus = {""};
  for (const std::string& gpu : gpus) {
    ForkServerConfig config = server_config(settings);
    if (!gpu.empty()) (is_ascend ? config.npu : config.gpu) = gpu;
    stations_.push_back(std::make_unique<Station>(config, settings.cache_path, jobs_per_station(settings)));
  }
  // A container may show device files that it cannot use.
  while (stations_.size() > 1 && stations_.back()->machine().at(is_ascend ? "npu" : "gpu").is_null())
    stations_.pop_back();
  loads_.resize(stations_.size());
}

Json Session::machine() { return cluster_ ? Json::parse(cluster_->machine) : stations_.front()->machine(); }

Outcome Session::run_locally(const Request& request) {
  std::unique_lock lock(mutex_);
  const auto load = std::min_element(loads_.begin(), loads_.end());
  ++*load;
  lock.unlock();
  const std::shared_ptr<void> leave(nullptr, [&](void* /*nothing*/) {
    const std::scoped_lock relock(mutex_);
    --*load;
  });
  return stations_[load - loads_.begin()]->run(request);
}

Outcome Session::try_out(const Request& request) {
  return cluster_ ? outcome_from(cluster_->run(json_line(request_json(request)))) : run_locally(request);
}

Outcome Session::run(const Request& request) {
  if (request.parent && !archive_.find(*request.parent)) {
    throw UserError(fmt::format("the archive has no attempt {} to be the parent", *request.parent));
  }
  Outcome outcome = try_out(request);
  try {
    keep(request, outcome);
  } catch (const UserError& error) {
    // A full disk must not cost the user a verdict that took minutes.
    print_progress(fmt::format("warning: the attempt was not archived: {}", error.what()));
    outcome.report["attempt"] = nullptr;
  }
  return outcome;
}

void Session::keep(const Request& request, Outcome& outcome) {
  const Task& task = request.task;
  const Json settings = {{"entry_point", task.entry_point},
                         {"overrides", task.overrides},
                         {"precision", name_of(task.precision)},
                         {"eval", task.is_eval}};
  Json environment = outcome.report.at("machine");
  if (!request.options.chip.empty()) environment["chip"] = request.options.chip;
  const bool compiled = request.action == Action::optimize;
  const bool repaired = !outcome.report.value("changes", Json()).empty();
  Attempt attempt{.task_name = task.source.name,
                  .task_source = task.source.text,
                  .task_settings = json_line(settings),
                  .author = compiled ? "compiler" : request.author,
                  .parent = request.parent,
                  .environment = json_line(environment)};
  const auto add = [&](const std::string& source, const Json& verdict) {
    attempt.candidate = source;
    attempt.verdict = json_line(verdict);
    return *(attempt.parent = archive_.add(attempt));
  };
  for (size_t i = 0; i < outcome.rejected_sources.size(); ++i) {
    add(outcome.rejected_sources[i], outcome.report.at("rejected").at(i).at("verdict"));
  }
  if (repaired) attempt.author = "repair";
  outcome.report["author"] = attempt.author;
  outcome.report["attempt"] = compiled && outcome.source.empty() ? Json() : Json(add(outcome.source, outcome.report));
}

}  // namespace kw
