#include "app/session/session.h"

#include <fmt/core.h>

#include <algorithm>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

using Json = nlohmann::ordered_json;

Session::Session(const Settings& settings, Reach reach)
    : settings_(settings), archive_(state_folder() + "/archive.sqlite") {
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
    posts_.push_back({config, std::make_shared<Station>(config, settings)});
  }
  // A container may show device files that it cannot use.
  while (posts_.size() > 1 && posts_.back().station->machine().at(is_ascend ? "npu" : "gpu").is_null())
    posts_.pop_back();
}

std::shared_ptr<Station> Session::station_at(const Post& post) {
  const std::scoped_lock lock(mutex_);
  return post.station;
}

Json Session::machine() { return cluster_ ? Json::parse(cluster_->machine) : station_at(posts_.front())->machine(); }

void Session::revive() {
  if (cluster_) return cluster_->check();
  const std::scoped_lock one_at_a_time(reviving_);
  for (Post& post : posts_) {
    const std::shared_ptr<Station> old = station_at(post);
    if (old->has_workers()) continue;
    print_progress("warning: the workers have gone, and are started again");
    const auto station = std::make_shared<Station>(post.config, settings_);
    if (station->machine() != old->machine()) throw UserError("the workers came back without their device");
    const std::scoped_lock lock(mutex_);
    post.station = station;
  }
}

void Session::preload(const std::vector<std::string>& modules) {
  for (const Post& post : posts_) station_at(post)->preload(modules);
}

Outcome Session::run_locally(const Request& request) {
  std::unique_lock lock(mutex_);
  Post& post = *std::min_element(posts_.begin(), posts_.end(), [](auto& a, auto& b) { return a.load < b.load; });
  ++post.load;
  lock.unlock();
  const std::shared_ptr<void> leave(nullptr, [&](void* /*nothing*/) {
    const std::scoped_lock relock(mutex_);
    --post.load;
  });
  return station_at(post)->run(request);
}

Outcome Session::try_out(const Request& request) {
  if (!cluster_) return run_locally(request);
  const int64_t ticket = ++tickets_;
  const std::stop_callback on_stop(request.options.judge.stop, [&] { cluster_->cancel(ticket); });
  return outcome_from(cluster_->run(json_line(request_json(request)), ticket));
}

void Session::check_parent(const Request& request) {
  if (request.parent && !archive_.find(*request.parent)) {
    throw UserError(fmt::format("the archive has no attempt {} to be the parent", *request.parent));
  }
}

Outcome Session::run_in_group(Request request) {
  constexpr int kMostTurns = 1000;
  std::optional<uint64_t>& seed = request.options.judge.seed;
  if (!seed && !request.rollout.group.empty()) {
    int turn = 0;
    for (auto id = request.parent; id && turn < kMostTurns; ++turn) id = archive_.find(*id).value_or(Attempt{}).parent;
    seed = seeds_.seed_for(request.rollout, request.task.source.text, turn);
  }
  return try_out(request);
}

Outcome Session::run(const Request& request) {
  check_parent(request);
  const auto work = [&] { return run_in_group(request); };
  Outcome outcome = request.uses_cache && request.action == Action::judge ? cache_.outcome_for(request, work) : work();
  if (request.weights) outcome.report["reward"] = reward_json(outcome.report, *request.weights).at("score");
  outcome.report["author"] = request.action == Action::optimize ? "compiler" : request.author;
  outcome.report["attempt"] = nullptr;
  if (!request.is_archived || request.options.judge.stop.stop_requested()) return outcome;
  try {
    keep(request, outcome);
  } catch (const UserError& error) {
    // A full disk must not cost the user a verdict that took minutes.
    print_progress(fmt::format("warning: the attempt was not archived: {}", error.what()));
  }
  return outcome;
}

void Session::keep(const Request& request, Outcome& outcome) {
  const Task& task = request.task;
  Json settings = {{"entry_point", task.entry_point},
                   {"overrides", task.overrides},
                   {"precision", name_of(task.precision)},
                   {"eval", task.is_eval}};
  if (task.is_training) settings["train"] = true;
  Json environment = outcome.report.at("machine");
  if (!request.options.chip.empty()) environment["chip"] = request.options.chip;
  const bool compiled = request.action == Action::optimize;
  const bool repaired = !outcome.report.value("changes", Json()).empty();
  Attempt attempt{.task_name = task.source.name,
                  .task_source = task.source.text,
                  .task_settings = json_line(settings),
                  .author = compiled ? "compiler" : request.author,
                  .parent = request.parent,
                  .environment = json_line(environment),
                  .rollout = request.rollout};
  const auto add = [&](const std::string& source, const Json& verdict) {
    attempt.candidate = source;
    attempt.verdict = json_line(verdict);
    return *(attempt.parent = archive_.add(attempt));
  };
  for (size_t i = 0; i < outcome.rejected_sources.size(); ++i) {
    add(outcome.rejected_sources[i], outcome.report.at("rejected").at(i).at("verdict"));
  }
  if (repaired) attempt.author = "repair";
  if (request.action == Action::judge) attempt.feedback = outcome.feedback;
  outcome.report["author"] = attempt.author;
  Json verdict = outcome.report;
  verdict.erase("attempt");
  if (!compiled || !outcome.source.empty()) outcome.report["attempt"] = add(outcome.source, verdict);
}

}  // namespace kw
