#include "search/device_timer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/parallel.h"
#include "search/device_session.h"

namespace kw {

namespace {

using Json = nlohmann::json;

constexpr double kBuildTimeoutS = 60;
/// A contestant is repeated for about this long, within these counts, unless it is this many times behind the best.
constexpr double kRepeatMs = 6;
constexpr int kFewestRepeats = 2;
constexpr int kMostRepeats = 15;
constexpr double kHopeless = 1.6;
/// A first run may also pay this much for the allocator and cold host code.
constexpr double kFirstRunMs = 100;
constexpr double kNever = std::numeric_limits<double>::infinity();

int64_t bytes_of(const Shape& shape, DType dtype) {
  int64_t bytes = byte_size(dtype);
  for (const int64_t extent : shape) bytes *= extent;
  return bytes;
}

Json signature_of(const Step& step) {
  Json arguments = Json::array();
  for (const SourceTensor& argument : step.arguments) {
    arguments.push_back({{"shape", argument.shape}, {"dtype", name_of(argument.dtype)}});
  }
  return {{"name", step.name}, {"arguments", arguments}};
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

int repeats_for(double ms) {
  return static_cast<int>(std::clamp<double>(kRepeatMs / ms, kFewestRepeats, kMostRepeats));
}

/// Interference only ever adds time, so of two middle values this takes the lower.
double low_median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times.at((times.size() - 1) / 2);
}

/// Runs `work` unless the reading has failed already, and puts a worker's failure in the reading.
void attempt(Reading& reading, const std::function<void()>& work) {
  try {
    if (reading.error.empty()) work();
  } catch (const WorkerFailure& failure) {
    reading.ms.reset();
    reading.error = failure.what();
  }
}

void load(DeviceSession& session, const Json& program, Reading& reading) {
  attempt(reading, [&] {
    for (const Json& kernel : session.call("load", {{"program", program}}, GpuUse::none)) {
      reading.registers = std::max(reading.registers.value_or(0), kernel.at("registers").get<int>());
      reading.spills = std::max(reading.spills.value_or(0), kernel.at("spills").get<int>());
    }
  });
}

void time_forward(DeviceSession& session, const Json& program, double best_ms, Reading& reading) {
  Json request = {{"program", program}};
  const auto profile = [&] {
    const Json profiled = session.call("profile_forward", request, GpuUse::exclusive);
    reading.step_ms = profiled.at("step_ms");
    return *(reading.ms = profiled.at("ms").get<double>());
  };
  // A plan is at untuned schedules, so it may be further behind than a schedule and still win.
  const double hopeless_ms = 2 * kHopeless * best_ms;
  if (profile() > hopeless_ms + kFirstRunMs || profile() > hopeless_ms) return;
  request["repeats"] = repeats_for(*reading.ms);
  reading.ms = low_median(session.call("time_forward", request, GpuUse::exclusive));
}

/// A whole file may hold kernels that its trials lack, such as the fallback for extreme values. They are compiled here,
/// on all cores, so as not to hold up a timing worker. That worker reports any error.
void build_whole(WorkerPool& builders, const std::vector<Json>& programs, int capability) {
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
      WorkerPool::Loan(builders).worker().call("build", {{"program", parts[i]}, {"capability", capability}},
                                               kBuildTimeoutS);
    });
  });
}

}  // namespace

Workshop::Workshop(ForkServer& fork_server, int timing_workers)
    : server(fork_server),
      builders(server, {.module = "kernelwright.tuning.builder", .fills_kernel_cache = true, .uses_gpu = false},
               core_count()),
      timers(server, {.module = "kernelwright.tuning.timer", .fills_kernel_cache = true}, timing_workers) {}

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

std::vector<std::string> DeviceTimer::build(const std::vector<Trial>& trials,
                                            const std::function<bool()>& out_of_time) {
  std::vector<std::string> errors(trials.size());
  std::mutex mutex;
  size_t started = 0;
  parallel_for(trials.size(), workshop_.builders.size(), [&](size_t /*turn*/) {
    WorkerPool::Loan loan(workshop_.builders);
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
  build_whole(workshop_.builders, programs, chip_.capability);
  DeviceSession session(workshop_.timers, workshop_.server.gpu(), task_, working_bytes(graph_));
  for (size_t i = 0; i < programs.size(); ++i) load(session, programs[i], readings[i]);
  // A library's first call picks its algorithm, which takes long on the host: others may use the device meanwhile.
  for (size_t i = 0; i < compilations.size(); ++i) {
    if (compilations[i].library_calls.empty() && !compilations[i].steps.empty()) continue;
    attempt(readings[i], [&] { session.call("profile_forward", {{"program", programs[i]}}, GpuUse::shared); });
  }
  double best_ms = kNever;
  for (size_t i = 0; i < programs.size(); ++i) {
    attempt(readings[i], [&] {
      time_forward(session, programs[i], best_ms, readings[i]);
      best_ms = std::min(best_ms, *readings[i].ms);
    });
  }
  return readings;
}

std::vector<TrialResult> DeviceTimer::time_trials(const Compilation& compilation, const std::vector<Trial>& trials) {
  std::vector<TrialResult> results(trials.size());
  const Json whole = program_of(compilation);
  build_whole(workshop_.builders, std::vector<Json>(1, whole), chip_.capability);
  DeviceSession session(workshop_.timers, workshop_.server.gpu(), task_, working_bytes(graph_));
  Reading whole_reading;
  load(session, whole, whole_reading);
  for (size_t i = 0; i < trials.size(); ++i) load(session, program_of(trials[i]), results[i].reading);

  std::map<std::string, double> best_ms;
  for (size_t i = 0; i < trials.size(); ++i) {
    TrialResult& result = results[i];
    attempt(result.reading, [&] {
      Json request = {{"program", whole}, {"step", trials[i].step.name}};
      result.expected = fingerprint_in(session.call("catch_arguments", request, GpuUse::exclusive));
      request = {{"program", program_of(trials[i])}};
      const Json first = session.call("try_step", request, GpuUse::exclusive);
      result.fingerprint = fingerprint_in(first.at("fingerprint"));
      double ms = first.at("ms");
      double& best = best_ms.try_emplace(trials[i].step.key, kNever).first->second;
      if (ms <= kHopeless * best + kFirstRunMs) {
        request["repeats"] = ms <= kHopeless * best ? repeats_for(ms) : 1;
        ms = low_median(session.call("time_step", request, GpuUse::exclusive));
      }
      best = std::min(best, ms);
      result.reading.ms = ms;
    });
  }
  return results;
}

}  // namespace kw
