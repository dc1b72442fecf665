#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "app/bench/bench_folder.h"
#include "app/bench/bench_inputs.h"
#include "app/bench/scores.h"
#include "app/bench/task_folder.h"
#include "app/cli/commands.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "app/session/assistant.h"
#include "app/session/session.h"
#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/wall_clock.h"
#include "data/formats/claim.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kUnreadable = "unreadable";

mode_t kind_of(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

std::vector<TaskFile> selected_tasks(const Settings& settings) {
  std::vector<TaskFile> tasks =
      tasks_at(settings.parquet, settings.task_path, {settings.output, settings.candidate_path});
  for (const std::string& pattern : settings.only) {
    if (std::none_of(tasks.begin(), tasks.end(), [&](const TaskFile& task) { return selects(pattern, task.name); })) {
      throw UserError(fmt::format("--only {} selects no task in {}", pattern, settings.task_path));
    }
  }
  std::erase_if(tasks, [&](const TaskFile& task) { return !is_chosen(settings.only, settings.skip, task.name); });
  if (tasks.empty()) throw UserError("--skip leaves no task");
  return tasks;
}

std::string describe_row(const Json& row) {
  const Score score = score_of(row);
  std::string text = fmt::format("{:<13} {:<44}", score.status, score.task);
  if (score.status != "pass" || !score.candidate_ms) return fmt::format("{} {}\n", text, row.value("message", ""));
  text += fmt::format(" {:9.4f} ms", *score.candidate_ms);
  for (const auto& [baseline, speedup] : speedups_of(score)) text += fmt::format("  {:.2f}x {}", speedup, baseline);
  return text + (score.library_only ? "  (library only)\n" : "\n");
}

class Bench {
 public:
  explicit Bench(const Settings& settings)
      : settings_(settings),
        tasks_(selected_tasks(settings)),
        folder_(settings.output),
        inputs_(settings),
        assistant_(settings.model),
        session_(settings, Session::Reach::every_gpu),
        jobs_(session_.stations() * jobs_per_station(settings)) {}

  int run() {
    std::vector<const TaskFile*> pending;
    for (const TaskFile& task : tasks_) {
      const Json* row = finished_row(task);
      row != nullptr ? show(*row) : pending.push_back(&task);
    }
    print_progress(fmt::format("{} to do, {} at a time; {} done before", counted(pending.size(), "task"), jobs_,
                               tasks_.size() - pending.size()));
    if (pending.empty() || only_summarises()) return conclude();
    for (const TaskFile* task : pending) {
      if (optimizes()) folder_.check_kernels(task->name);
    }

    // Neighbours are alike, all heavy on the GPU or all on the compiler. Mixed, they keep both busy.
    std::shuffle(pending.begin(), pending.end(), std::mt19937());
    std::future<void> work = std::async(std::launch::async, [&] {
      // What another run on this folder is doing is left until the rest is done.
      for (const bool waits : {false, true}) {
        parallel_for(pending.size(), jobs_, [&](size_t i) {
          if (pending[i] != nullptr && settle(*pending[i], waits)) pending[i] = nullptr;
        });
      }
    });
    if (settings_.bench.time_limit_s) {
      const std::chrono::duration<double> left(*settings_.bench.time_limit_s - clock_.seconds());
      if (work.wait_for(left) == std::future_status::timeout) {
        // Every file is whole at any moment, and workers end with their supervisor.
        const std::scoped_lock lock(mutex_);
        std::_Exit(conclude());
      }
    }
    work.get();
    return conclude();
  }

 private:
  bool optimizes() const { return settings_.candidate_path.empty(); }

  bool only_summarises() const { return settings_.bench.time_limit_s == 0; }
  double timeout_s() const { return settings_.request.options.judge.timeout_s; }

  /// Its candidate has no name if there should be one and is none. Throws a UserError if a file cannot be read.
  Request request_for(const TaskFile& file) const {
    Request request = settings_.request;
    request.action = optimizes() ? Action::optimize : Action::judge;
    if (file.row) {
      request.task = task_with_flags(*file.row, request.task);
    } else {
      request.task.source = read_source(file.path);
    }
    for (const char* extension : {".py", ""}) {
      const std::string path = fmt::format("{}/{}{}", settings_.candidate_path, file.name, extension);
      if (optimizes() || kind_of(path) != S_IFREG) continue;
      request.candidate = read_source(path);
      break;
    }
    return request;
  }

  /// A machine without a GPU takes any GPU's row, so that results can be summarised anywhere.
  bool is_from_here(const Json& row) {
    if (machine_.is_null()) machine_ = session_.machine();
    const Json& there = row.at("machine");
    const auto agrees = [&](const char* field) { return there.value(field, Json()) == machine_.value(field, Json()); };
    const bool is_same_device = agrees("gpu") && agrees("npu");
    if (!is_same_device && !(machine_.at("gpu").is_null() && machine_.at("npu").is_null())) return false;
    if (only_summarises()) return true;
    if (!agrees("kernelwright") || there.value("build", "") != build_) return false;
    return !is_same_device || (agrees("torch") && agrees("triton") && agrees("jax") && agrees("triton_ascend") &&
                               agrees("cuda") && agrees("driver"));
  }

  bool stands(const BenchFolder::Line& line) const {
    const Score score = score_of(line.row);
    const bool passed = score.status == "pass";
    // More time changes nothing for a pass.
    const double had_s = line.row.value("timeout", timeout_s());
    if (passed ? had_s > timeout_s() : had_s != timeout_s()) return only_summarises();
    if (!score.endpoint_failures.empty() || line.row.value("interrupted", false)) return only_summarises();
    if (line.is_new || settings_.bench.redo.empty()) return true;
    return settings_.bench.redo == "failed" && passed && line.row.value("warnings", Json()).empty();
  }

  const Json* finished_row(const TaskFile& file) {
    const std::vector<const BenchFolder::Line*> lines = folder_.lines_of(file.name);
    if (lines.empty()) return nullptr;
    std::set<std::string> inputs;
    try {
      const Request request = request_for(file);
      inputs = {inputs_.digest_of(request), only_summarises() ? inputs_.first_digest_of(request) : ""};
    } catch (const UserError&) {
      inputs = {kUnreadable};
    }
    const std::scoped_lock lock(mutex_);
    std::string kernels;  // that the folder holds now
    for (const BenchFolder::Line* line : lines) {
      const std::string named = line->row.value("output_digest", "");
      if (kernels.empty()) kernels = named;
      if (!inputs.contains(line->row.value("inputs", "none")) || !is_from_here(line->row)) continue;
      const bool has_its_kernels = named.empty() || named == kernels || only_summarises();
      return has_its_kernels && stands(*line) ? &line->row : nullptr;
    }
    return nullptr;
  }

  /// False if another run has the task and `waits` is not set.
  bool settle(const TaskFile& file, bool waits) {
    const std::shared_ptr<void> claim = folder_.claim(file.name, waits);
    if (!claim) return false;
    folder_.refresh();
    const Json* anothers = finished_row(file);
    const Json row = anothers != nullptr ? *anothers : row_for(file);
    const std::scoped_lock lock(mutex_);
    if (anothers == nullptr) folder_.add(row);
    show(row);
    print_progress(fmt::format("{} of {} done", scores_.size(), tasks_.size()));
    return true;
  }

  Outcome outcome_for(const TaskFile& file, Request request) {
    const auto tell = [&](const std::string& line) { print_progress(fmt::format("{}: {}", file.name, line)); };
    request.options.progress = [&](const std::string& line) {
      if (settings_.verbose) tell(line);
    };
    if (optimizes()) {
      Outcome outcome = assistant_.run(session_, request);
      for (const Json& warning : outcome.report.value("warnings", Json())) {
        if (!settings_.verbose) tell("warning: " + warning.get<std::string>());
      }
      folder_.keep_files(file.name, outcome);
      return outcome;
    }
    if (!request.candidate.name.empty()) return session_.run(request);
    return outcome_of({.status = Status::compile_error,
                       .message = fmt::format("there is no candidate {}/{}.py", settings_.candidate_path, file.name)});
  }

  Json row_for(const TaskFile& file) {
    const WallClock clock;
    Json row = {{"task", file.name}};
    std::string inputs = kUnreadable;
    try {
      const Request request = request_for(file);
      inputs = inputs_.digest_of(request);
      row.update(outcome_for(file, request).report);
    } catch (const std::exception& error) {
      // Kernelwright's own failure, or an unreadable file: the task's row says so, and the run goes on.
      row.update(verdict_json({.status = Status::unsupported, .message = error.what()}));
      row["interrupted"] = true;
    }
    row["library_only"] = row.at("own_launches") == 0;
    row["peer_ms"] = Json::object();
    for (const auto& peer : row.at("peers").items()) row.at("peer_ms")[peer.key()] = peer.value().at("ms");
    row["speedups"] = speedups_of(score_of(row));
    row["wall_seconds"] = clock.seconds();
    if (!row.contains("machine")) row["machine"] = session_.machine();
    row["machine"]["build"] = build_;
    row["timeout"] = timeout_s();
    row["inputs"] = inputs;
    return row;
  }

  void show(const Json& row) {
    settings_.json ? print_json(row) : print(describe_row(row));
    scores_.push_back(score_of(row));
    if (std::find(machines_.begin(), machines_.end(), row.at("machine")) == machines_.end()) {
      machines_.push_back(row.at("machine"));
    }
  }

  int conclude() {
    std::map<std::string, std::vector<Score>> folders;
    for (const Score& score : scores_) {
      const size_t slash = score.task.rfind('/');
      folders[slash == std::string::npos ? "." : score.task.substr(0, slash)].push_back(score);
    }
    const size_t remaining = tasks_.size() - scores_.size();
    Json summary = summary_json(summarise(scores_));
    summary["remaining"] = remaining;
    summary["precision"] = name_of(settings_.request.task.precision);
    summary["rules"] = name_of(settings_.request.options.judge.rules);
    summary["machines"] = machines_;
    std::string text;
    for (const auto& [folder, scores] : folders) {
      if (folders.size() == 1) break;
      summary["folders"][folder] = summary_json(summarise(scores));
      text += fmt::format("\n{}: {}", folder, describe(summarise(scores)));
    }
    text += "\n" + describe(summarise(scores_));
    for (const Json& machine : machines_) {
      const Json device = machine.at("gpu").is_null() ? machine.value("npu", Json()) : machine.at("gpu");
      text += fmt::format("on {}, torch {}, triton {}{}\n", device.is_null() ? "no GPU" : device.get<std::string>(),
                          machine.value("torch", ""), machine.value("triton", ""),
                          machine.value("build", "") == build_ ? "" : ", by another build of Kernelwright");
    }
    if (remaining > 0)
      text += fmt::format("stopped at the time limit with {} to do; run it again to go on\n", remaining);
    folder_.write_summary(summary);
    settings_.json ? print_json({{"summary", summary}}) : print(text);
    const bool all_pass = std::all_of(scores_.begin(), scores_.end(), [](auto& s) { return s.status == "pass"; });
    return all_pass && remaining == 0 ? kExitPass : kExitOtherVerdict;
  }

  WallClock clock_;
  const Settings& settings_;
  std::vector<TaskFile> tasks_;
  BenchFolder folder_;
  BenchInputs inputs_;
  std::string build_ = build_digest();
  Assistant assistant_;
  Session session_;
  int jobs_;

  std::mutex mutex_;
  Json machine_;
  std::vector<Score> scores_;
  Json machines_ = Json::array();
};

}  // namespace

int run_bench(const Settings& settings) {
  if (!settings.candidate_path.empty() && kind_of(settings.candidate_path) != S_IFDIR) {
    throw UserError(fmt::format("--candidates {} is not a folder", settings.candidate_path));
  }
  check_output_folder(settings.output);
  check_output_file(settings.output + "/results.jsonl", {settings.task_path, settings.cache_path});
  return Bench(settings).run();
}

}  // namespace kw
