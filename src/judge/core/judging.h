#pragma once

#include <random>
#include <set>

#include "judge/core/reference_worker.h"
#include "judge/criteria/criteria.h"
#include "judge/diagnose/output_diagnosis.h"
#include "judge/protocol/candidate.h"
#include "judge/protocol/reference.h"

namespace kw {

/// Thrown to end a judging with this status.
struct Ruling {
  Status status;
  std::string message;
};

/// What holds for a task under some rules, whichever the candidate.
struct TaskLessons {
  std::optional<Screening> screening;
  std::set<std::string> fatal_requests;  ///< their inputs kill the reference's process or its CUDA context
  bool needs_plain_rounds = false;       ///< the reference has failed on a timed call's renewed inputs
  bool needs_own_reference = false;      ///< it is large, or has failed in a shared worker
  bool has_one_stream = false;           ///< as a trace of the reference has shown
};

/// What an attempt that had to start again has taught the next one.
struct Lessons {
  bool needs_whole_gpu = false;
  bool needs_all_queues = false;  ///< a side uses several streams, which one hardware queue could hold up
  bool must_interpret = false;    ///< a Pallas candidate asks for that, or is written for a TPU
  int waits_for_memory = 0;       ///< that another program holds
  TaskLessons of_task;
};

/// Thrown to start again with new workers.
struct Retry {};

class Backend;
class WorkerSupply;

struct WorkerPair {
  ReferenceWorker reference;
  Worker candidate;
  /// Set if they go on to other judgings: how many they have served before.
  std::optional<int> served;
};

struct TaskSizes : protocol::Footprint {
  bool has_convolution = false;
  bool has_matmul = false;
  bool is_recurrent = false;

  /// cuDNN has streams of its own.
  bool may_use_cudnn() const { return has_convolution || is_recurrent || !complete; }
};

/// What the candidate's own kernels add to the answer, in the trial where they add most.
enum class OwnWork { none, copies, real };

/// For one output, what a right answer stays within, under the rules asked for and under strict.
struct Usual {
  ErrorSize asked;
  ErrorSize strict;
};

/// One attempt to judge one candidate: what its stages share.
struct Judging {
  /// These turn a worker's failure into a Ruling or a Retry. The candidate is stopped whenever it is not being asked.
  template <class Request>
  typename Request::Reply ask_reference(const Request& request, Worker* receiver = nullptr) {
    return reply_to<Request>(call_reference(Request::handler, arguments_of(request), receiver));
  }
  template <class Request>
  typename Request::Reply ask_candidate(const Request& request) {
    return reply_to<Request>(call_candidate(Request::handler, arguments_of(request)));
  }

  /// For a request that gives the reference other inputs than the task's. The reply is empty if it fails, now or in an
  /// earlier attempt under the same `name`.
  template <class Request>
  typename Request::Reply try_on_reference(const std::string& name, const Request& request) {
    const nlohmann::json reply = risk_reference(name, Request::handler, arguments_of(request));
    return reply.is_null() ? typename Request::Reply{} : reply_to<Request>(reply);
  }

  [[noreturn]] void blame_task(const WorkerFailure& failure);
  [[noreturn]] void blame_candidate(const WorkerFailure& failure, bool loading);

  /// The task is not to blame for a short limit that was meant for the candidate.
  double reference_timeout_s() const { return std::max(options.timeout_s, 60.0); }

  /// Of the candidate's last checked call. None if it cannot say.
  Landmarks landmarks();

  /// The weights that stay as the seed made them. The rules of KernelBench and KernelGYM never load any, so under
  /// them a constructor may bake weights into other tensors.
  std::vector<std::string> kept_state() const;

  bool is_usual(size_t output, const ErrorSize& difference) const;

  /// Gives up the lease in hand and waits for another.
  void take_gpu(GpuUse use);
  GpuGate::Lease* held_lease() { return lease ? &*lease : nullptr; }

  /// Adds the time since the last call to `verdict.seconds[name]`.
  void lap(const std::string& name);
  void announce(std::string_view stage) const;
  void note(const std::string& text);
  uint64_t next_seed() { return seeds() >> 16; }
  bool is_in_gpu_group() const { return on_gpu() && workers && workers->reference.is_in_group(); }
  bool reuses_workers() const { return workers && workers->served; }
  /// Whether many other judgings are likely to be waiting for the GPU.
  bool is_in_crowd() const { return is_in_gpu_group() || (on_gpu() && (is_among_many || reuses_workers())); }
  bool on_gpu() const { return !machine.gpu.empty(); }
  /// Whether the candidate runs on neither a GPU nor another accelerator.
  bool is_interpreted() const;

  const Backend& backend;
  ForkServer& server;
  const Machine& machine;
  const Task& task;
  const Source& candidate;
  const JudgeOptions& options;
  Lessons& lessons;
  Verdict& verdict;
  WorkerSupply& supply;

  // Workers end before their memory and their turn on the GPU are given to others.
  std::optional<GpuGate::Reservation> reservation;
  std::optional<GpuGate::Lease> lease;
  std::optional<WorkerPair> workers;

  std::string code;  ///< the candidate without the rest of a reply
  bool has_code = true;
  bool is_among_many = false;  ///< several other judgings were in progress when it began
  std::mt19937_64 seeds;
  double lap_start = 0;
  TaskSizes sizes;
  int slots = 1;
  bool autotunes = false;
  bool may_hang = true;
  double answered_trials_s = 0;  ///< the candidate's time before the call under way, once it has answered a trial
  int kernel_count = 0;
  int64_t needed_bytes = 0;  ///< of device memory, as predicted

  // Of the reference.
  std::set<std::string> operators;
  bool is_random = false;
  bool is_stateful = false;
  bool is_coarse = false;  ///< its dtype or the rules leave room for an error of a percent
  bool uses_choices = false;
  bool has_jumps = false;
  bool has_overwrites = false;
  bool has_branches = false;
  bool changes_inputs = false;
  bool has_nonfinite_outputs = false;
  std::vector<std::string> updated_state;

  // Of the candidate.
  std::set<std::string> shared_state;      ///< what it has a place for
  std::map<std::string, int> baked_state;  ///< what its constructor computes other tensors from, and on which line
  std::vector<Usual> usual;
  /// Random outputs that follow another stream than the reference's, each with the largest mean difference to expect.
  std::map<size_t, double> only_in_distribution;
  int64_t written_bytes = 0;
  OwnWork work = OwnWork::none;
  bool may_pass_strict = false;  ///< under other rules, if that is to be reported

 private:
  nlohmann::json call_reference(std::string_view handler, const nlohmann::json& arguments, Worker* receiver);
  nlohmann::json risk_reference(const std::string& name, std::string_view handler, const nlohmann::json& arguments);
  nlohmann::json call_candidate(std::string_view handler, const nlohmann::json& arguments);
};

// The stages, in order. Each throws a Ruling when the verdict is settled.

/// Loads both sides, compiles what can be compiled, waits for memory, and opens the memory that the workers share.
void set_up(Judging& judging);

/// Part of `set_up`. Decides from the task and the rules alone whether the task can tell a right answer from a
/// constant.
void screen_task(Judging& judging);

/// Checks the outputs on the task's inputs and on varied ones.
void run_trials(Judging& judging);

/// Calls both sides in turn on new values, checks those outputs too, and on a GPU times them.
void run_timed_rounds(Judging& judging);

/// Finds out which kernels the candidate launches, and whether the answer is their work.
void account_for_kernels(Judging& judging);

/// Reruns the candidate under Nsight Compute, or under compute-sanitizer after an illegal access, where they exist.
void inspect_with_tools(Judging& judging);

/// Judges what the candidate published for `slot` as a trial would. Throws a Ruling if it is wrong.
void check_timed_call(Judging& judging, int slot, uint64_t seed);

/// A new model in the candidate's worker, with the weights that the reference has now.
void build_candidate(Judging& judging);

/// Throws a Ruling if the candidate has changed an input that the reference does not, or a guard zone.
void check_inputs_intact(Judging& judging);

/// Puts both sides' times in the verdict, with the speedup.
void report_times(Verdict& verdict, const Timing& reference, const Timing& candidate);

}  // namespace kw
