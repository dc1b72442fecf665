#pragma once

#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "judge/criteria.h"
#include "judge/worker.h"

namespace kw {

/// Thrown to end a judging with this status.
struct Ruling {
  Status status;
  std::string message;
};

/// What an attempt that had to start again has taught the next one.
struct Lessons {
  bool needs_whole_gpu = false;
  bool needs_all_queues = false;       ///< a side uses several streams, which one hardware queue could hold up
  bool must_interpret = false;         ///< a Pallas candidate asks for that, or is written for a TPU
  std::set<std::string> fatal_trials;  ///< their inputs kill the reference's process or its CUDA context
};

/// Thrown to start again with new workers.
struct Retry {};

struct WorkerPair {
  Worker reference;
  Worker candidate;
};

/// From a run of the task on fake tensors.
struct TaskSizes {
  int64_t input_bytes = 0;
  int64_t state_bytes = 0;
  int64_t output_bytes = 0;
  int64_t peak_bytes = 0;
  bool complete = false;
  bool keeps_batch = false;
  bool has_convolution = false;
  bool has_matmul = false;
  bool is_recurrent = false;
};

/// One attempt to judge one candidate: what its stages share.
struct Judging {
  /// These turn a worker's failure into a Ruling or a Retry. The candidate is stopped whenever it is not being asked.
  nlohmann::json ask_reference(std::string_view handler, const nlohmann::json& arguments = {});
  nlohmann::json ask_candidate(std::string_view handler, const nlohmann::json& arguments = {});

  [[noreturn]] void blame_task(const WorkerFailure& failure);
  [[noreturn]] void blame_candidate(const WorkerFailure& failure, bool loading);

  /// Gives up the lease in hand and waits for another.
  void take_gpu(GpuUse use);
  GpuGate::Lease* held_lease() { return lease ? &*lease : nullptr; }

  /// Adds the time since the last call to `verdict.seconds[name]`.
  void lap(const std::string& name);
  void announce(std::string_view stage) const;
  void note(const std::string& text);
  uint64_t next_seed() { return seeds() >> 16; }
  bool on_gpu() const { return !machine.gpu.empty(); }

  ForkServer& server;
  const Machine& machine;
  const Task& task;
  const Source& candidate;
  const JudgeOptions& options;
  Lessons& lessons;
  Verdict& verdict;

  // Workers end before their memory and their turn on the GPU are given to others.
  std::optional<GpuGate::Reservation> reservation;
  std::optional<GpuGate::Lease> lease;
  std::optional<WorkerPair> workers;

  std::string code;  ///< the candidate without the rest of a reply
  std::mt19937_64 seeds;
  double lap_start = 0;
  TaskSizes sizes;
  int slots = 1;
  bool autotunes = false;
  bool has_many_kernels = false;
  bool is_random = false;
  bool changes_inputs = false;
  bool may_shuffle = false;  ///< the reference tolerates shuffled integer inputs
  std::vector<std::string> updated_buffers;
  std::vector<std::string> shared_state;    ///< what the candidate has a place for
  std::vector<ErrorSize> usual_difference;  ///< for each output, what a right answer stays within
  /// Random outputs that follow another stream than the reference's, each with the largest mean difference to expect.
  std::map<size_t, double> only_in_distribution;
  double output_epsilon = 0;
  int64_t written_bytes = 0;
  bool survives_without_kernels = true;
};

// The stages, in order. Each throws a Ruling when the verdict is settled.

/// Loads both sides, compiles what can be compiled, waits for memory, and opens the memory that the workers share.
void set_up(Judging& judging);

/// Checks the outputs on the task's inputs and on varied ones.
void run_trials(Judging& judging);

/// Calls both sides in turn on new values, checks those outputs too, and on a GPU times them.
void run_timed_rounds(Judging& judging);

/// Finds out which kernels the candidate launches, and whether the answer is their work.
void account_for_kernels(Judging& judging);

/// Adds Triton's account of the last checked call to the verdict. It also works after that call has raised.
void list_triton_kernels(Judging& judging);

/// Reruns the candidate under Nsight Compute, or under compute-sanitizer after an illegal access, where they exist.
void inspect_with_tools(Judging& judging);

/// Judges what the candidate published for `slot` as a trial would. Throws a Ruling if it is wrong.
void check_timed_call(Judging& judging, int slot, uint64_t seed);

/// Throws a Ruling if the candidate has changed its inputs or the guard zones around them.
void check_inputs_intact(Judging& judging);

void from_json(const nlohmann::json& json, ErrorSize& size);

}  // namespace kw
