#include "search/tuning/device_timer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/parallel.h"
#include "search/tuning/device_session.h"
#include "search/tuning/race.h"

namespace kw {

namespace {

using Json = nlohmann::json;

constexpr double kBuildTimeoutS = 60;
/// A contestant this many times behind the best on its first run, past what a first run may add, is not run again.
constexpr double kHopeless = 3;
constexpr double kFirstRunMs = 100;
/// A forward's time holds the host's work, which strays by tenths of a millisecond. Its race comes first in a turn on
/// the device, so it must also outlast the scrubbing of the memory that the turn before freed.
constexpr RaceRules kForwardRace{.slack_ms = 0.4, .fewest_rounds = 2, .shortest_s = 0.05, .stall_ms = 8};
constexpr RaceRules kStepRace{.slack_ms = 0.005, .fewest_rounds = 1};
constexpr double kNever = std::numeric_limits<double>::infinity();

int64_t bytes_of(const Shape& shape, DType dtype) {
  int64_t bytes = byte_size(dtype);
  for (const int64_t extent : typical(shape)) bytes *= extent;
  return bytes;
}

Json signature_of(const Step& step) {
  Json arguments = Json::array();
  for (const StepArgument& argument : step.arguments) {
    arguments.push_back({{"shape", argument.shape}, {"dtype", name_of(argument.dtype)}});
  }
  return {{"name", step.name}, {"arguments", arguments}, {"sizes", step.sizes}};
}

Json program_of(const Compilation& compilation) {
  Json steps = Json::array();
  for (const Step& step : compilation.steps) steps.push_back(signature_of(step));
  return {{"source", compilation.source}, {"steps", steps}};
}

Json program_of(const Trial& trial) {
  return {{"source", trial.source}, {"steps", Json::array({signature_of(trial.step)})}};
}

/// JSON has no NaN, so workers send null for what is not finite.
Fingerprint fingerprint_in(const Json& json) {
  Fingerprint fingerprint;
  for (const Json& part : json) {
    std::vector<double>& numbers = fingerprint.emplace_back();
    for (const Json& number : part) numbers.push_back(number.is_null() ? std::nan("") : number.get<double>());
  }
  return fingerprint;
}

/// Runs `work` unless the reading has failed already, and puts a worker's failure in the reading.
void attempt(Reading& reading, const std::function<void()>& work) {
  try {
    if (reading.error.empty()) work();
  } catch (const WorkerFailure& failure) {
    reading.ms.reset();
    reading.error = failure.what();
    reading.lacked_memory = failure.lacks_memory;
  }
}

void load(DeviceSession& session, const Json& program, Reading& reading) {
  attempt(reading, [&] { session.call("load", {{"program", program}}, GpuUse::none); });
}

void note_resources(const Json& kernels, Reading& reading) {
  for (const Json& kernel : kernels) {
    reading.registers = std::max(reading.registers.value_or(0), kernel.at("registers").get<int>());
    reading.spills = std::max(reading.spills.value_or(0), kernel.at("spills").get<int>());
  }
}

/// `handler` runs `program` a number of times, and gives each time.
Contestant contestant(DeviceSession& session, const char* handler, const Json& program, Reading& reading) {
  return {&reading.ms, [&session, handler, program, &reading](int repeats) {
            attempt(reading, [&] {
              const Json request = {{"program", program}, {"repeats", repeats}};
              for (const double ms : session.call(handler, request, GpuUse::exclusive)) {
                reading.ms = std::min(ms, reading.ms.value_or(kNever));
              }
            });
          }};
}

void profile_forward(DeviceSession& session, const Json& program, Reading& reading) {
  const Json profiled = session.call("profile_forward", {{"program", program}}, GpuUse::exclusive);
  note_resources(profiled.at("kernels"), reading);
  reading.ms = std::min(profiled.at("ms").get<double>(), reading.ms.value_or(kNever));
  for (const auto& step : profiled.at("step_ms").items()) {
    double& ms = reading.step_ms.try_emplace(step.key(), kNever).first->second;
    ms = std::min(ms, step.value().get<double>());
  }
}

/// A whole file may hold kernels that its trials lack, such as the fallback for extreme values. They are compiled here,
/// on all cores, so as not to hold up a timing worker. That worker reports any error.
void build_whole(WorkerPool& builders, const Task& task, const std::vector<Json>& programs, int capability) {
  constexpr size_t kStepsInRequest = 4;
  std::vector<Json> parts;
  for (const Json& program : programs) {
    for (size_t i = 0; i < program.at("steps").size(); ++i) {
      if (i % kStepsInRequest == 0) parts.push_back({{"source", program.at("source")}});
      parts.back()["steps"].push_back(program.at("steps")[i]);
    }
  }
  parallel_for(parts.size(), builders.size(), [&](size_t i) {
    Reading ignored;
    attempt(ignored, [&] {
      WorkerPool::Loan(builders, task)
          .worker()
          .call("build", {{"program", parts[i]}, {"capability", capability}}, kBuildTimeoutS);
    });
  });
}

}  // namespace

Workshop::Workshop(ForkServer& fork_server, int timing_workers)
    : server(fork_server),
      builders(server, {.module = "kernelwright.tuning.builder", .fills_kernel_cache = true, .uses_gpu = false},
               core_count()),
      timers(server, {.module = "kernelwright.tuning.timer", .fills_kernel_cache = true}, timing_workers),
      jax_timers(server, {.module = "kernelwright.pallas.timer"}, timing_workers) {}

int64_t working_bytes(const SourceGraph& graph) {
  constexpr int64_t kWorkspace = int64_t{1} << 30;
  int64_t inputs = 0;
  int64_t largest = 0;
  for (const SourceInput& input : graph.inputs) inputs += bytes_of(input.tensor.shape, input.tensor.dtype);
  for (const SourceOperator& op : graph.operators) {
    for (const SourceResult& result : op.results) largest = std::max(largest, bytes_of(result.shape, result.dtype));
  }
  // Inputs may be copied once, to another layout or precision; an operator holds up to two tensors and its result.
  return 2 * inputs + std::min<int64_t>(3, std::ssize(graph.operators)) * largest + kWorkspace;
}

DeviceTimer::~DeviceTimer() {
  for (WorkerPool* pool : {&workshop_.timers, &workshop_.jax_timers, &workshop_.builders}) pool->dismiss(task_);
}

std::vector<std::string> DeviceTimer::build(const std::vector<Trial>& trials,
                                            const std::function<bool()>& out_of_time) {
  std::vector<std::string> errors(trials.size());
  // XLA compiles only beside the device, so the timing worker does that, on all its cores.
  if (graph_.jax) return out_of_time() ? std::vector<std::string>{} : errors;
  std::mutex mutex;
  size_t started = 0;
  parallel_for(trials.size(), workshop_.builders.size(), [&](size_t /*turn*/) {
    WorkerPool::Loan loan(workshop_.builders, task_);
    // A trial is picked only once there is a worker for it, so those started are always the first ones.
    std::unique_lock lock(mutex);
    if (out_of_time()) return;
    const size_t i = started++;
    lock.unlock();
    try {
      const Json request = {{"program", program_of(trials[i])}, {"capability", chip_.capability}};
      const int64_t shared = loan.worker().call("build", request, kBuildTimeoutS).at("shared_bytes");
      if (shared > chip_.shared_bytes_per_block) {
        errors[i] = fmt::format("needs {} bytes of shared memory, of {}", shared, chip_.shared_bytes_per_block);
      }
    } catch (const WorkerFailure& failure) {
      errors[i] = failure.what();
    }
  });
  errors.resize(started);
  return errors;
}

std::vector<Reading> DeviceTimer::time_forwards(const std::vector<Compilation>& compilations) {
  std::vector<Reading> readings(compilations.size());
  std::vector<Json> programs;
  programs.reserve(compilations.size());
  for (const Compilation& compilation : compilations) programs.push_back(program_of(compilation));
  if (!graph_.jax) build_whole(workshop_.builders, task_, programs, chip_.capability);
  DeviceSession session(graph_.jax ? workshop_.jax_timers : workshop_.timers, workshop_.server.gpu(), task_,
                        working_bytes(graph_));
  for (size_t i = 0; i < programs.size(); ++i) load(session, programs[i], readings[i]);
  // A library's first call picks its algorithm, which takes long on the host: others may use the device meanwhile.
  for (size_t i = 0; i < compilations.size(); ++i) {
    if (compilations[i].library_calls.empty() && !compilations[i].steps.empty()) continue;
    attempt(readings[i], [&] { session.call("profile_forward", {{"program", programs[i]}}, GpuUse::shared); });
  }
  double best_ms = kNever;
  std::vector<Contestant> field;
  for (size_t i = 0; i < programs.size(); ++i) {
    attempt(readings[i], [&] {
      profile_forward(session, programs[i], readings[i]);
      if (readings[i].ms > kHopeless * best_ms + kFirstRunMs) return;
      profile_forward(session, programs[i], readings[i]);
      best_ms = std::min(best_ms, *readings[i].ms);
      field.push_back(contestant(session, "time_forward", programs[i], readings[i]));
    });
  }
  race(field, kForwardRace);
  return readings;
}

std::vector<TrialResult> DeviceTimer::time_trials(const Compilation& compilation, const std::vector<Trial>& trials) {
  std::vector<TrialResult> results(trials.size());
  const Json whole = program_of(compilation);
  if (!graph_.jax) build_whole(workshop_.builders, task_, std::vector<Json>(1, whole), chip_.capability);
  DeviceSession session(graph_.jax ? workshop_.jax_timers : workshop_.timers, workshop_.server.gpu(), task_,
                        working_bytes(graph_));
  Reading whole_reading;
  load(session, whole, whole_reading);
  for (size_t i = 0; i < trials.size(); ++i) load(session, program_of(trials[i]), results[i].reading);

  for (size_t i = 0; i < trials.size();) {
    const Json place = {{"program", whole}, {"step", trials[i].step.name}};
    // Each call catches them anew only if a fault has cost the worker.
    const auto catch_arguments = [&] { return session.call("catch_arguments", place, GpuUse::exclusive); };
    double best_ms = kNever;
    std::vector<Contestant> field;
    for (; i < trials.size() && trials[i].step.name == place.at("step"); ++i) {
      TrialResult& result = results[i];
      const Json program = program_of(trials[i]);
      attempt(result.reading, [&] {
        result.expected = fingerprint_in(catch_arguments());
        const Json first = session.call("try_step", {{"program", program}}, GpuUse::exclusive);
        result.fingerprint = fingerprint_in(first.at("fingerprint"));
        note_resources(first.at("kernels"), result.reading);
        result.reading.ms = first.at("ms").get<double>();
        if (result.reading.ms > kHopeless * best_ms + kFirstRunMs) return;
        Contestant entry = contestant(session, "time_step", program, result.reading);
        entry.run(1);
        best_ms = std::min(best_ms, result.reading.ms.value_or(kNever));
        field.push_back({entry.ms, [catch_arguments, run = entry.run, &reading = result.reading](int repeats) {
                           attempt(reading, catch_arguments);
                           run(repeats);
                         }});
      });
    }
    race(field, kStepRace);
  }
  return results;
}

}  // namespace kw
