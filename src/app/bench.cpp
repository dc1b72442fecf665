#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>

#include "app/assistant.h"
#include "app/data_commands.h"
#include "app/output.h"
#include "app/scores.h"
#include "app/session.h"
#include "app/task_folder.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"
#include "base/wall_clock.h"
#include "data/claim.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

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
        results_path_(settings.output + "/results.jsonl"),
        earlier_(read_json_lines(results_path_)),
        assistant_(settings.model),
        session_(settings, Session::Reach::every_gpu),
        jobs_(session_.stations() * jobs_per_station(settings)) {}

  int run() {
    std::vector<TaskFile> pending;
    for (const TaskFile& task : tasks_) {
      const Json* row = finished_row(task);
      row != nullptr ? show(*row) : pending.push_back(task);
    }
    print_progress(fmt::format("{} tasks to do, {} at a time; {} done before", pending.size(), jobs_,
                               tasks_.size() - pending.size()));
    if (pending.empty() || settings_.bench.time_limit_s == 0) return conclude();

    // Neighbours are alike, all heavy on the GPU or all on the compiler. Mixed, they keep both busy.
    std::shuffle(pending.begin(), pending.end(), std::mt19937());
    std::future<void> work = std::async(std::launch::async, [&] {
      parallel_for(pending.size(), jobs_, [&](size_t i) { record(row_for(pending[i])); });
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

  Request request_for(const TaskFile& file) const {
    if (!file.row) return read_request(settings_, Action::optimize, file.path);
    Request request = settings_.request;
    request.action = Action::optimize;
    request.task = task_with_flags(*file.row, request.task);
    return request;
  }

  std::optional<Source> candidate_for(const TaskFile& file) const {
    for (const char* extension : {".py", ""}) {
      const std::string path = fmt::format("{}/{}{}", settings_.candidate_path, file.name, extension);
      if (!optimizes() && kind_of(path) == S_IFREG) return read_source(path);
    }
    return std::nullopt;
  }

  /// Of all that a row depends on but the machine and the tuning effort. It holds no path.
  std::string inputs_digest(const TaskFile& file) const {
    try {
      const Task task = request_for(file).task;
      const JudgeOptions& judging = settings_.request.options.judge;
      Json inputs = {task.source.text,
                     task.entry_point,
                     task.overrides,
                     name_of(task.precision),
                     judging.peers,
                     name_of(judging.rules),
                     optimizes(),
                     judging.allow_library,
                     candidate_for(file).value_or(Source{}).text};
      if (task.is_eval) inputs.push_back("eval");
      const CaptureOptions& capture = settings_.request.options.capture;
      if (capture.is_frozen || !capture.dynamic_axes.empty())
        inputs.push_back({capture.is_frozen, capture.dynamic_axes});
      if (const ModelSettings& model = settings_.model; !model.endpoint.url.empty()) {
        inputs.push_back({model.endpoint.model, model.from_scratch, model.limits.samples, model.limits.turns});
      }
      return digest(json_line(inputs));
    } catch (const UserError&) {
      return "unreadable";
    }
  }

  /// A machine without a GPU takes any machine's row, so that results can be summarised anywhere.
  const Json* finished_row(const TaskFile& file) {
    const std::string inputs = inputs_digest(file);
    const auto row = std::find_if(earlier_.rbegin(), earlier_.rend(), [&](const Json& earlier) {
      if (earlier.value("task", "") != file.name || earlier.value("inputs", "") != inputs) return false;
      const Json gpu = session_.machine().at("gpu");
      return gpu.is_null() || earlier.at("machine").at("gpu") == gpu;
    });
    if (row == earlier_.rend() || settings_.bench.redo == "all") return nullptr;
    const Score score = score_of(*row);
    const bool failed = score.status != "pass" || !row->value("warnings", Json()).empty();
    return settings_.bench.redo == "failed" && failed ? nullptr : &*row;
  }

  Outcome outcome_for(const TaskFile& file) {
    Request request = request_for(file);
    request.options.progress = [&](const std::string& line) {
      if (settings_.verbose || line.starts_with("warning")) print_progress(fmt::format("{}: {}", file.name, line));
    };
    if (optimizes()) return keep_files(file, assistant_.run(session_, request));
    const std::optional<Source> candidate = candidate_for(file);
    if (!candidate) {
      return outcome_of(
          {.status = Status::compile_error,
           .message = fmt::format("there is no candidate {}/{}.py", settings_.candidate_path, file.name)});
    }
    request.action = Action::judge;
    request.candidate = *candidate;
    return session_.run(request);
  }

  Outcome keep_files(const TaskFile& file, Outcome outcome) const {
    const auto keep = [&](Json& entry, const std::string& name, const std::string& source) {
      write_file(settings_.output + "/" + name, source);
      entry["output"] = name;
    };
    if (!outcome.source.empty()) keep(outcome.report, fmt::format("kernels/{}.py", file.name), outcome.source);
    for (size_t i = 0; i < outcome.rejected_sources.size(); ++i) {
      keep(outcome.report["rejected"][i], fmt::format("rejected/{}.{}.py", file.name, i + 1),
           outcome.rejected_sources[i]);
    }
    return outcome;
  }

  Json row_for(const TaskFile& file) {
    const WallClock clock;
    Json row = {{"task", file.name}};
    try {
      row.update(outcome_for(file).report);
    } catch (const std::exception& error) {
      // Kernelwright's own failure, or an unreadable file: the task's row says so, and the run goes on.
      row.update(verdict_json({.status = Status::unsupported, .message = error.what()}));
    }
    row["library_only"] = row.at("own_launches") == 0;
    row["peer_ms"] = Json::object();
    for (const auto& peer : row.at("peers").items()) row.at("peer_ms")[peer.key()] = peer.value().at("ms");
    row["speedups"] = speedups_of(score_of(row));
    row["wall_seconds"] = clock.seconds();
    if (!row.contains("machine")) row["machine"] = session_.machine();
    row["inputs"] = inputs_digest(file);
    return row;
  }

  void show(const Json& row) {
    settings_.json ? print_json(row) : print(describe_row(row));
    scores_.push_back(score_of(row));
    if (std::find(machines_.begin(), machines_.end(), row.at("machine")) == machines_.end()) {
      machines_.push_back(row.at("machine"));
    }
  }

  void record(const Json& row) {
    const std::scoped_lock lock(mutex_);
    append_line(results_path_, json_line(row));
    show(row);
    print_progress(fmt::format("{} of {} done", scores_.size(), tasks_.size()));
  }

  int conclude() const {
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
      text += fmt::format("on {}, torch {}, triton {}\n", device.is_null() ? "no GPU" : device.get<std::string>(),
                          machine.value("torch", ""), machine.value("triton", ""));
    }
    if (remaining > 0)
      text += fmt::format("stopped at the time limit with {} to do; run it again to go on\n", remaining);
    write_file(settings_.output + "/summary.json", json_line(summary) + "\n");
    settings_.json ? print_json({{"summary", summary}}) : print(text);
    const bool all_pass = std::all_of(scores_.begin(), scores_.end(), [](auto& s) { return s.status == "pass"; });
    return all_pass && remaining == 0 ? kExitPass : kExitOtherVerdict;
  }

  WallClock clock_;
  const Settings& settings_;
  std::vector<TaskFile> tasks_;
  std::string results_path_;
  std::vector<Json> earlier_;
  Assistant assistant_;
  Session session_;
  int jobs_;

  std::mutex mutex_;
  std::vector<Score> scores_;
  Json machines_ = Json::array();
};

}  // namespace

int run_bench(const Settings& settings) {
  if (!settings.candidate_path.empty() && kind_of(settings.candidate_path) != S_IFDIR) {
    throw UserError(fmt::format("--candidates {} is not a folder", settings.candidate_path));
  }
  if (const mode_t kind = kind_of(settings.output); kind != 0 && kind != S_IFDIR) {
    throw UserError(fmt::format("-o {} is not a folder", settings.output));
  }
  return Bench(settings).run();
}

}  // namespace kw
