#include "search/tuning/device_timer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/parallel.h"
#include "search/tuning/device_session.h"
#include "search/tuning/protocol.h"
#include "search/tuning/race.h"

namespace kw {

namespace {

using tuning::Program;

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

tuning::StepSignature signature_of(const Step& step) {
  tuning::StepSignature signature{.name = step.name, .sizes = step.sizes};
  for (const StepArgument& argument : step.arguments) {
    signature.arguments.push_back({argument.shape, std::string(name_of(argument.dtype))});
  }
  return signature;
}

Program program_of(const Compilation& compilation) {
  Program program{.source = compilation.source};
  for (const Step& step : compilation.steps) program.steps.push_back(signature_of(step));
  return program;
}

Program program_of(const Trial& trial) { return {trial.source, {signature_of(trial.step)}}; }

Fingerprint fingerprint_in(const tuning::DrawnNumbers& drawn) {
  Fingerprint fingerprint;
  for (const auto& part : drawn) {
    std::vector<double>& numbers = fingerprint.emplace_back();
    for (const std::optional<double>& number : part) numbers.push_back(number.value_or(std::nan("")));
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

void load(DeviceSession& session, const Program& program, Reading& reading) {
  attempt(reading, [&] { ask(session, tuning::Load{program}, GpuUse::none); });
}

void note_resources(const std::vector<tuning::KernelResources>& kernels, Reading& reading) {
  for (const tuning::KernelResources& kernel : kernels) {
    reading.registers = std::max(reading.registers.value_or(0), kernel.registers);
    reading.spills = std::max(reading.spills.value_or(0), kernel.spills);
  }
}

/// A `Timing` is a request to run `program` a number of times.
template <class Timing>
Contestant contestant(DeviceSession& session, const Program& program, Reading& reading) {
  return {&reading.ms, [&session, program, &reading](int repeats) {
            attempt(reading, [&] {
              for (const double ms : ask(session, Timing{program, repeats}, GpuUse::exclusive)) {
                reading.ms = std::min(ms, reading.ms.value_or(kNever));
              }
            });
          }};
}

void profile_forward(DeviceSession& session, const Program& program, Reading& reading) {
  const tuning::ForwardProfile profile = ask(session, tuning::ProfileForward{program}, GpuUse::exclusive);
  note_resources(profile.kernels, reading);
  reading.ms = std::min(profile.ms, reading.ms.value_or(kNever));
  for (const auto& [step, ms] : profile.step_ms) {
    double& least_ms = reading.step_ms.try_emplace(step, kNever).first->second;
    least_ms = std::min(least_ms, ms);
  }
}

/// A whole file may hold kernels that its trials lack, such as the fallback for extreme values. They are compiled here,
/// on all cores, so as not to hold up a timing worker. That worker reports any error.
void build_whole(WorkerPool& builders, const Task& task, const std::vector<Program>& programs, int capability) {
  constexpr size_t kStepsInRequest = 4;
  std::vector<Program> parts;
  for (const Program& program : programs) {
    for (size_t i = 0; i < program.steps.size(); ++i) {
      if (i % kStepsInRequest == 0) parts.push_back({.source = program.source});
      parts.back().steps.push_back(program.steps[i]);
    }
  }
  parallel_for(parts.size(), builders.size(), [&](size_t i) {
    Reading ignored;
    attempt(ignored, [&] {
      ask(WorkerPool::Loan(builders, task).worker(), tuning::Build{parts[i], capability}, kBuildTimeoutS);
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

void start_timer(Workshop& workshop, const Task& task) noexcept try {
  WorkerPool::Loan loan(workshop.timers, task);
  const GpuGate::Lease lease(workshop.server.gpu(), GpuUse::shared);
  ask(loan.worker(), tuning::StartDevice{}, kBuildTimeoutS);
} catch (const std::exception&) {
  return;
}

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
      const int64_t shared =
          ask(loan.worker(), tuning::Build{program_of(trials[i]), chip_.capability}, kBuildTimeoutS).shared_bytes;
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
  std::vector<Program> programs;
  programs.reserve(compilations.size());
  for (const Compilation& compilation : compilations) programs.push_back(program_of(compilation));
  if (!graph_.jax) build_whole(workshop_.builders, task_, programs, chip_.capability);
  DeviceSession session(graph_.jax ? workshop_.jax_timers : workshop_.timers, workshop_.server.gpu(), task_,
                        working_bytes(graph_));
  for (size_t i = 0; i < programs.size(); ++i) load(session, programs[i], readings[i]);
  // A library's first call picks its algorithm, which takes long on the host: others may use the device meanwhile.
  for (size_t i = 0; i < compilations.size(); ++i) {
    if (compilations[i].library_calls.empty() && !compilations[i].steps.empty()) continue;
    attempt(readings[i], [&] { ask(session, tuning::ProfileForward{programs[i]}, GpuUse::shared); });
  }
  double best_ms = kNever;
  std::vector<Contestant> field;
  for (size_t i = 0; i < programs.size(); ++i) {
    attempt(readings[i], [&] {
      profile_forward(session, programs[i], readings[i]);
      if (readings[i].ms > kHopeless * best_ms + kFirstRunMs) return;
      profile_forward(session, programs[i], readings[i]);
      best_ms = std::min(best_ms, *readings[i].ms);
      field.push_back(contestant<tuning::TimeForward>(session, programs[i], readings[i]));
    });
  }
  race(field, kForwardRace);
  return readings;
}

std::vector<TrialResult> DeviceTimer::time_trials(const Compilation& compilation, const std::vector<Trial>& trials) {
  std::vector<TrialResult> results(trials.size());
  const Program whole = program_of(compilation);
  if (!graph_.jax) build_whole(workshop_.builders, task_, {whole}, chip_.capability);
  DeviceSession session(graph_.jax ? workshop_.jax_timers : workshop_.timers, workshop_.server.gpu(), task_,
                        working_bytes(graph_));
  Reading whole_reading;
  load(session, whole, whole_reading);
  for (size_t i = 0; i < trials.size(); ++i) load(session, program_of(trials[i]), results[i].reading);

  for (size_t i = 0; i < trials.size();) {
    const tuning::CatchArguments place{whole, trials[i].step.name};
    // Each call catches them anew only if a fault has cost the worker.
    const auto catch_arguments = [&] { return ask(session, place, GpuUse::exclusive); };
    double best_ms = kNever;
    std::vector<Contestant> field;
    for (; i < trials.size() && trials[i].step.name == place.step; ++i) {
      TrialResult& result = results[i];
      const Program program = program_of(trials[i]);
      attempt(result.reading, [&] {
        result.expected = fingerprint_in(catch_arguments());
        const tuning::FirstRun first = ask(session, tuning::TryStep{program}, GpuUse::exclusive);
        result.fingerprint = fingerprint_in(first.fingerprint);
        note_resources(first.kernels, result.reading);
        result.reading.ms = first.ms;
        if (result.reading.ms > kHopeless * best_ms + kFirstRunMs) return;
        Contestant entry = contestant<tuning::TimeStep>(session, program, result.reading);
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
