#include <fmt/core.h>

#include <algorithm>
#include <set>

#include <cmath>
#include "app/cli/build_folder.h"
#include "app/cli/commands.h"
#include "app/cli/data_session.h"
#include "app/cli/dataset_output.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/turnstile.h"
#include "base/wall_clock.h"
#include "data/faults/archive_faults.h"
#include "data/formats/exporting.h"
#include "data/json_view.h"
#include "data/synth/synthesis.h"
#include "judge/criteria/criteria.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr double kReportEveryS = 5;

struct Edition {
  const char* folder;
  DatasetFormat format;
  bool conversations = false;
};

constexpr Edition kEditions[] = {{"chat", DatasetFormat::chat},
                                 {"conversations", DatasetFormat::chat, true},
                                 {"kernelbook", DatasetFormat::kernelbook},
                                 {"verl", DatasetFormat::verl},
                                 {"archive", DatasetFormat::archive},
                                 {"repair", DatasetFormat::repair},
                                 {"preference", DatasetFormat::preference}};

/// What the finished tasks have come to.
struct Yield {
  int64_t tasks = 0;
  int64_t pairs = 0;
  int64_t faults = 0;
  int64_t broken_programs = 0;
  std::vector<double> speedups;
  std::vector<int64_t> attempts;

  void add(const BuiltTask& task, Archive& archive) {
    const int64_t faults_before = faults;
    for (const int64_t number : task.attempts) {
      const Record record = read_record(archive, number);
      attempts.push_back(number);
      faults += record.is_injected() ? 1 : 0;
      if (record.is_injected() || !record.earned_pass()) continue;
      ++pairs;
      if (const std::optional<double> speedup = number_at(record.verdict, "speedup")) speedups.push_back(*speedup);
    }
    ++tasks;
    broken_programs += faults > faults_before ? 1 : 0;
  }

  std::string text() const {
    const std::string speed =
        speedups.empty() ? "" : fmt::format(" at a median of {:.2f}× eager", estimate_median(speedups).median);
    return fmt::format("{}, {} with kernels that pass{}; {} in {}", counted(tasks, "task"), pairs, speed,
                       counted(faults, "fault"), counted(broken_programs, "program"));
  }

  Json json() const {
    return {{"tasks", tasks},
            {"pairs", pairs},
            {"timed", speedups.size()},
            {"median_speedup", speedups.empty() ? Json() : Json(estimate_median(speedups).median)},
            {"faults", faults},
            {"broken_programs", broken_programs}};
  }
};

/// Each job takes one task all the way, so that the cores and the GPU are busy at once.
class DatasetBuild {
 public:
  explicit DatasetBuild(const Settings& settings)
      : settings_(settings),
        session_(settings),
        excluded_(excluded_tasks(settings)),
        folder_(settings.output, synthesis_) {
    quiet_.progress = [](const std::string& /*line*/) {};
    // Refuses a bad output before the long work.
    for (const Edition& edition : kEditions)
      DatasetFiles(settings.parquet, output_for(edition), edition.format, {}).close();
  }

  int run() {
    if (!has_gpu_) print_progress("there is no GPU, so the tasks are shrunken, and nothing is timed");
    resume();
    const int64_t left = std::max<int64_t>(0, synthesis_.count - yield_.tasks);
    // On a GPU a job waits for its turn about a third of the time.
    const int jobs = session_.judging_jobs() * (has_gpu_ && !settings_.jobs ? 3 : 2) / 2;
    print_progress(fmt::format("{} to do, {} at a time; {} done before", counted(left, "task"), jobs, yield_.tasks));
    parallel_for(left, jobs, [&, done = static_cast<size_t>(yield_.tasks)](size_t place) {
      if (std::optional<BuiltTask> task = next_task()) work_on(*task, (done + place) % settings_.data.break_every == 0);
    });
    session_.end_sessions();
    return write_datasets();
  }

 private:
  DatasetOutput output_for(const Edition& edition) const {
    return dataset_output(settings_, settings_.output + "/" + edition.folder);
  }

  SynthesisOptions synthesis_options() const {
    if (!has_gpu_ && settings_.data.exporting.least_speedup) throw UserError("--min-speedup needs a GPU");
    SynthesisOptions options = settings_.data.synthesis;
    options.is_small |= !has_gpu_;
    return options;
  }

  void resume() {
    std::vector<Task> tasks = excluded_;
    for (const BuiltTask& task : folder_.finished(session_.archive())) {
      graphs_.insert(task.graph);
      tasks.push_back({task.source});
      yield_.add(task, session_.archive());
    }
    FactBook facts(session_.context());
    facts.learn(tasks);
    for (const Task& task : tasks) taken_.add(facts.of(task));
  }

  /// One that is no near duplicate of another, or of one that is excluded. Nothing once the time is over.
  std::optional<BuiltTask> next_task() {
    for (size_t barren = 0; clock_.seconds() < settings_.data.time_limit_s.value_or(INFINITY);) {
      std::unique_lock lock(mutex_);
      while (!graphs_.insert(next_graph_).second) ++next_graph_;
      const uint64_t graph = next_graph_;
      lock.unlock();
      std::unique_lock core(cores_);
      const GrownTask grown = grow_task(quiet_, synthesis_, graph);
      core.unlock();
      if (!grown.facts.outline.empty() && grown.made.estimated_room < settings_.data.least_room) continue;
      lock.lock();
      if (grown.facts.outline.empty() || taken_.includes(grown.facts)) {
        if (++barren == kMostBarrenGraphs) throw UserError("no new graph passes the screening: " + grown.fault);
        continue;
      }
      taken_.add(grown.facts);
      const Source& source = grown.made.task.source;
      if (!synthesis_.is_small) FactBook(quiet_).add(grown.made.task, grown.facts);
      return BuiltTask{graph, {fmt::format("{}_{}", graph + 1, source.name), source.text}};
    }
    return std::nullopt;
  }

  /// Some operators have kernels only at fixed sizes. Finding that out takes no GPU.
  bool gains_from_fixed_sizes(Request request, const Record& pass) {
    const size_t calls = value_at(pass.verdict, "library_calls").size();
    if (calls == 0) return false;
    request.action = Action::compile;
    const Outcome outcome = session_.session().try_out(request);
    return !outcome.source.empty() && value_at(outcome.report, "library_calls").size() < calls;
  }

  /// With its batch and sequence sizes as arguments, if that gives kernels that pass and leaves no more to the library.
  std::optional<Record> compile(BuiltTask& task) {
    Request request = settings_.request;
    request.action = Action::optimize;
    request.task = {task.source};
    request.explain = true;
    request.options.target = Target::Triton;
    request.options.capture.is_lean = true;
    request.options.is_repeatable = request.options.limits.budget_s == 0;
    std::optional<Record> pass;
    for (const std::vector<std::string>& axes : {std::vector<std::string>{"auto"}, {}}) {
      request.options.capture.dynamic_axes = axes;
      if (pass && !gains_from_fixed_sizes(request, *pass)) break;
      const Outcome outcome = session_.session().run(request);
      const std::optional<int64_t> attempt = outcome.find<int64_t>("attempt");
      const Record record = attempt ? read_record(session_.archive(), *attempt) : Record{};
      if (attempt && (record.earned_pass() || !pass)) task.attempts = {*attempt};
      if (record.earned_pass()) pass = record;
      if (!attempt && outcome.is(Status::pass)) throw UserError("the build cannot go on without the archive");
      if (outcome.is(Status::bad_task) && attempt) break;
    }
    return pass;
  }

  void work_on(BuiltTask& task, bool gets_faults) {
    folder_.write_task(task.source);
    session_.archive().add_task({task.source.name, task.source.text, "", {.is_synthetic = true}});
    if (const std::optional<Record> pass = compile(task); pass && gets_faults) {
      for (const Injection& fault : inject_into(session_.archive(), session_.hear(), *pass, settings_.data.injection)) {
        if (!fault.symptom.empty()) task.attempts.push_back(fault.attempt);
      }
    }
    FactBook(quiet_).learn({{task.source}});  // for the exports, while other jobs have the GPU
    const std::scoped_lock lock(mutex_);
    folder_.finish(task);
    yield_.add(task, session_.archive());
    if (clock_.seconds() < reported_s_ + kReportEveryS) return;
    reported_s_ = clock_.seconds();
    print_progress(yield_.text());
  }

  int write_datasets() {
    Json json = yield_.json();
    json.update({{"small", synthesis_.is_small}, {"datasets", Json::object()}});
    std::string text = yield_.text() + ".\n";
    std::sort(yield_.attempts.begin(), yield_.attempts.end());
    for (const Edition& edition : kEditions) {
      if (yield_.attempts.empty()) break;
      print_progress(fmt::format("writing {}", edition.folder));
      ExportOptions options = settings_.data.exporting;
      options.format = edition.format;
      options.from = {"own"};
      options.attempts = yield_.attempts;
      options.conversations = edition.conversations;
      options.with_plans &= edition.format == DatasetFormat::chat && !edition.conversations;
      const DatasetOutput output = output_for(edition);
      const DatasetSummary summary =
          export_dataset(session_.context(), session_.answers(), settings_.parquet, options, excluded_, output);
      json["datasets"][edition.folder] = summary_json(summary);
      text += fmt::format("  {:>10} in {}\n", counted(summary.rows, "row"), output.path);
    }
    const int64_t remaining = std::max<int64_t>(0, synthesis_.count - yield_.tasks);
    json["remaining"] = remaining;
    if (!has_gpu_)
      text += "There is no GPU, so the tasks are shrunken, the labels are the interpreter's, and nothing was timed.\n";
    if (remaining > 0)
      text += fmt::format("Stopped at the time limit with {} to do; run it again to go on.\n", remaining);
    settings_.json ? print_json(json) : print(text);
    return remaining == 0 && yield_.pairs > 0 ? kExitPass : kExitOtherVerdict;
  }

  WallClock clock_;
  const Settings& settings_;
  DataSession session_;
  std::vector<Task> excluded_;
  bool has_gpu_ = !session_.session().machine().at("gpu").is_null();
  SynthesisOptions synthesis_ = synthesis_options();
  BuildFolder folder_;
  DataContext quiet_ = session_.context();
  Turnstile cores_{core_count()};  ///< a cluster has more jobs than this machine could make tasks for at once

  std::mutex mutex_;
  std::set<uint64_t> graphs_;
  uint64_t next_graph_ = 0;
  Kin taken_;
  Yield yield_;
  double reported_s_ = 0;
};

}  // namespace

int run_dataset_build(const Settings& settings) {
  check_output_folder(settings.output);
  return DatasetBuild(settings).run();
}

}  // namespace kw
