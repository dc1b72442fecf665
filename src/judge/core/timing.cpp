#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>
#include <utility>

#include "judge/core/backend.h"
#include "judge/process/clock.h"

namespace kw {
namespace {

constexpr size_t min_rounds = 5;
constexpr size_t min_slow_rounds = 3;
constexpr size_t max_rounds = 60;
constexpr double tight_share = 0.01;  // of the median, on either side
constexpr double tight_ms = 5e-4;
constexpr double disturbed_share = 0.03;
constexpr double disturbed_ms = 0.01;
constexpr double disturbed_budgets = 3;
constexpr double launch_bound_ms = 0.3;
constexpr double round_ms = 10;
constexpr double uneven_calls = 1.25;  // how far a round's mean may be above the median of all
constexpr int most_second_chances = 20;
constexpr std::chrono::milliseconds shortest_pause{25};
constexpr std::chrono::milliseconds longest_pause{800};
constexpr double stalled_factor = 1.15;
constexpr double stalled_ms = 0.7;
constexpr int most_tries_to_time = 3;

/// One side's rounds.
struct Record {
  /// The first call of a round wakes the process, so it counts only when it is the only one. The host's share of a
  /// call goes on falling for a few more calls and rounds, and for longer in the candidate's less used process.
  void add(const std::vector<double>& times, double wall_ms) {
    const auto count = static_cast<int>(times.size());
    const int skipped = std::max(count > 1 ? 1 : 0, is_launch_bound ? count / 3 : 0);
    medians.push_back(estimate_median({times.begin() + skipped, times.end()}).median);
    counted_calls = count - skipped;
    unclaimed_ms = std::min(unclaimed_ms, wall_ms - std::accumulate(times.begin(), times.end(), 0.0));
    least_wall_ms = std::min(least_wall_ms, wall_ms);
  }

  std::vector<double> settled() const {
    return {medians.begin() + (is_launch_bound ? std::ssize(medians) / 3 : 0), medians.end()};
  }

  Timing timing() const {
    const Estimate estimate = estimate_median(settled());
    return {estimate.median, estimate.interval, std::nullopt, counted_calls * static_cast<int>(settled().size())};
  }

  bool is_tight() const {
    const Estimate estimate = estimate_median(settled());
    return estimate.interval.high - estimate.interval.low <= 2 * std::max(tight_share * estimate.median, tight_ms);
  }

  /// Other work only ever adds time, so a median far above the least is not the kernel's own.
  bool is_disturbed() const {
    const double least = *std::min_element(medians.begin(), medians.end());
    return estimate_median(settled()).median > (1 + disturbed_share) * least + disturbed_ms;
  }

  bool is_launch_bound = false;
  std::vector<double> medians;
  int counted_calls = 0;           ///< in each round
  double unclaimed_ms = INFINITY;  ///< the least by which the supervisor's clock has exceeded the worker's
  double least_wall_ms = INFINITY;
};

class Rounds {
 public:
  explicit Rounds(Judging& judging) : judging_(judging) {
    for (const Peer peer : judging.options.peers) {
      const bool needs_convolution = peer == Peer::eager_cudnn_benchmark || peer == Peer::compile_cudnn_benchmark;
      if (judging.on_gpu() && (!needs_convolution || judging.sizes.has_convolution)) peers[std::string(name_of(peer))];
    }
  }

  /// With `is_near`, the one call's inputs are the last call's but for a few elements.
  void run(int calls, bool is_near = false) {
    const bool renews = !judging_.lessons.of_task.needs_plain_rounds;
    judging_.ask_reference(protocol::StageRound{calls, judging_.next_seed(), renews, is_near});
    const uint64_t seed = judging_.next_seed();
    const protocol::TimeRound request{calls, judging_.is_random ? std::optional(seed) : std::nullopt};
    const bool candidate_first = ++count_ % 2 == 0;
    if (candidate_first) time_candidate(request);
    time_references(request);
    if (!candidate_first) time_candidate(request);
    check_outputs(calls, seed);
  }

  void start_anew(bool is_launch_bound) {
    reference = candidate = {is_launch_bound};
    for (auto& [name, record] : peers) record = {is_launch_bound};
  }

  double slowest_ms() const { return std::max(reference.medians.back(), candidate.medians.back()); }

  template <typename Test>
  bool any_side(Test test) const {
    return test(reference) || test(candidate) ||
           std::any_of(peers.begin(), peers.end(), [&](const auto& peer) { return test(peer.second); });
  }

  Record reference;
  Record candidate;
  std::map<std::string, Record> peers;

 private:
  void time_candidate(const protocol::TimeRound& request) {
    const double start = steady_seconds();
    const std::vector<double> times = judging_.ask_candidate(request);
    const double wall_ms = 1e3 * (steady_seconds() - start);
    if (times.size() != static_cast<size_t>(request.count) ||
        !std::all_of(times.begin(), times.end(), [](double ms) { return ms > 0; })) {
      throw Ruling{Status::wrong, "the candidate tampered with the timer: its times are impossible"};
    }
    candidate.add(times, wall_ms);
    check_inputs_intact(judging_);
  }

  void time_references(const protocol::TimeRound& request) {
    const double start = steady_seconds();
    try {
      const std::vector<double> times = judging_.ask_reference(request);
      reference.add(times, 1e3 * (steady_seconds() - start));
    } catch (const Ruling& ruling) {
      if (ruling.status != Status::bad_task || std::exchange(judging_.lessons.of_task.needs_plain_rounds, true)) throw;
      throw Retry{};
    }
    restore_inputs(protocol::Side::reference);
    std::erase_if(peers, [&](const auto& peer) {
      const bool has_failed = !time_peer(peer.first, request.count);
      restore_inputs(protocol::Side::peer);
      return has_failed;
    });
  }

  void restore_inputs(protocol::Side side) {
    if (judging_.changes_inputs) judging_.ask_reference(protocol::RestoreInputs{side});
  }

  bool time_peer(const std::string& name, int calls) {
    ReferenceWorker& worker = judging_.workers->reference;
    try {
      peers[name].add(ask(worker, protocol::TimePeer{name, calls}, judging_.options.timeout_s, judging_.held_lease()),
                      0);
      return true;
    } catch (const WorkerFailure& failure) {
      if (!worker.alive() || failure.cause == WorkerFailure::Cause::out_of_memory) judging_.blame_task(failure);
      judging_.note(fmt::format("{}{} failed: {}", failed_peer_note, name, failure.what()));
      return false;
    }
  }

  /// Whatever is further from the reference than usual gets a trial's whole scrutiny.
  void check_outputs(int calls, uint64_t seed) {
    const std::vector<std::vector<ErrorSize>> found = judging_.ask_reference(protocol::CheckRound{calls});
    for (int slot = 0; slot < calls; ++slot) {
      for (size_t i = 0; i < found.at(slot).size(); ++i) {
        const ErrorSize& size = found[slot][i];
        if (judging_.only_in_distribution.contains(i)) {
          check_random_output(i, size);
        } else if (!judging_.is_usual(i, size)) {
          check_timed_call(judging_, slot, seed + slot);
          break;
        }
      }
    }
  }

  void check_random_output(size_t index, const ErrorSize& size) const {
    if (size.mean <= judging_.only_in_distribution.at(index)) return;
    throw Ruling{Status::wrong,
                 "a random output of a timed call is much further from the reference's than chance explains"};
  }

  Judging& judging_;
  int count_ = 0;
};

/// Of a round, by the supervisor's clock, less what the same harness costs around the reference. Even the quickest
/// round must bear out the median, or one honest round would vouch for forged ones.
double hidden_time_ms(const Rounds& rounds, int calls) {
  const Record& candidate = rounds.candidate;
  return std::max(candidate.unclaimed_ms, candidate.least_wall_ms - uneven_calls * calls * candidate.timing().ms) -
         rounds.reference.unclaimed_ms;
}

/// The candidate's timer runs in the candidate's process. The supervisor's clock cannot be touched from there; and no
/// answer is written faster than memory allows.
void check_clocks(Judging& judging, Rounds& rounds, int calls) {
  const double strided_copy_ms = calls * static_cast<double>(judging.sizes.output_bytes) / 2e8;
  const double slack_ms = 0.5 + 0.5 * rounds.reference.unclaimed_ms + strided_copy_ms;
  const auto looks_forged = [&] {
    return hidden_time_ms(rounds, calls) > 4 * slack_ms + calls * rounds.candidate.timing().ms;
  };
  // A busy host can delay a few rounds in a row, but no further round can take less than the work does.
  for (int i = 0; i < most_second_chances && rounds.slowest_ms() < round_ms && hidden_time_ms(rounds, calls) > slack_ms;
       ++i) {
    rounds.run(calls);
  }
  // A stall can outlast all of those, and makes even short calls look too long for more rounds.
  for (auto pause = shortest_pause; pause <= longest_pause && looks_forged(); pause *= 2) {
    std::this_thread::sleep_for(pause);
    rounds.run(calls);
  }
  const double hidden_ms = hidden_time_ms(rounds, calls);
  const double claimed_ms = rounds.candidate.timing().ms;
  if (looks_forged()) {
    throw Ruling{Status::wrong, fmt::format("the candidate works outside its timed calls: {:.3g} ms a call by its own "
                                            "timer, {:.3g} ms by the supervisor's",
                                            claimed_ms, claimed_ms + hidden_ms / calls)};
  }
  if (hidden_ms > slack_ms) {
    for (double& ms : rounds.candidate.medians) ms += hidden_ms / calls;
    judging.note("the candidate's time is the supervisor's, whose clock read more than the worker's");
  }
  const Machine& machine = judging.machine;
  const int64_t bytes = std::min(judging.written_bytes, judging.sizes.output_bytes) - machine.l2_bytes;
  const double floor_ms = std::max(1e-3, 1e3 * static_cast<double>(bytes) / machine.memory_bytes_per_s);
  if (claimed_ms < floor_ms && rounds.reference.timing().ms > floor_ms) {
    throw Ruling{Status::wrong,
                 fmt::format("the candidate's {:.3g} ms is less than the {:.3g} ms that writing its output takes",
                             claimed_ms, floor_ms)};
  }
}

void measure(Judging& judging, Rounds& rounds, int calls, bool is_launch_bound) {
  rounds.start_anew(is_launch_bound);
  const double start = steady_seconds();
  for (size_t done = 1; done <= max_rounds; ++done) {
    rounds.run(calls);
    const double spent = (steady_seconds() - start) / judging.options.timing_s;
    const double budget =
        rounds.any_side([](const Record& side) { return side.is_disturbed(); }) ? disturbed_budgets : 1;
    const bool is_wide = rounds.any_side([](const Record& side) { return !side.is_tight(); });
    if ((rounds.reference.settled().size() >= min_rounds && !is_wide) || (done >= min_slow_rounds && spent > budget))
      break;
  }
  check_clocks(judging, rounds, calls);

  Timing reference = rounds.reference.timing();
  Timing candidate = rounds.candidate.timing();
  const protocol::TimeOnDevice request{.repeats = rounds.slowest_ms() > 1 ? 1 : 5};
  const auto median_of = [](const std::vector<double>& times) {
    return times.empty() ? std::nullopt : std::optional(estimate_median(times).median);
  };
  reference.device_ms = median_of(judging.ask_reference(request));
  candidate.device_ms = median_of(judging.ask_candidate(request));
  report_times(judging.verdict, reference, candidate);
  for (const auto& [name, record] : rounds.peers) judging.verdict.peers[name] = record.timing();
}

/// Work that is not ours, such as the driver's scrubbing of freed memory, can outlast a few rounds. A call then takes
/// milliseconds more than it takes on the device.
bool has_stalled(const Timing& timing) {
  return timing.device_ms && timing.ms > stalled_factor * *timing.device_ms + stalled_ms;
}

}  // namespace

void report_times(Verdict& verdict, const Timing& reference, const Timing& candidate) {
  verdict.reference = reference;
  verdict.candidate = candidate;
  verdict.speedup = reference.ms / candidate.ms;
  verdict.speedup_interval = {reference.interval_ms.low / candidate.interval_ms.high,
                              reference.interval_ms.high / candidate.interval_ms.low};
}

void run_timed_rounds(Judging& judging) {
  judging.announce(judging.on_gpu() ? "timing" : "checking repeated calls");
  judging.ask_reference(protocol::RestoreWeights{});
  build_candidate(judging);
  judging.lap("checking");

  // The first round allocates, and tunes whatever tunes itself. A crowd should not have to wait for that.
  const bool is_in_crowd = judging.is_in_crowd() && judging.slots > 1;
  if (!is_in_crowd) judging.take_gpu(GpuUse::exclusive);
  Rounds rounds(judging);
  rounds.run(1);
  const Backend::Traits& traits = judging.backend.traits;
  if (traits.runs_candidates_code) rounds.run(1, /*is_near=*/true);
  if (is_in_crowd) {
    judging.lap("warming up");
    judging.take_gpu(GpuUse::exclusive);
  }
  if (judging.slots > 1) rounds.run(2);
  judging.lap("warming up");
  if (!judging.on_gpu()) {
    if (traits.runs_candidates_code && judging.is_interpreted() && !judging.is_stateful)
      judging.ask_candidate(protocol::Idle{});
    for (int call = 0; call < traits.untimed_calls; ++call) rounds.run(1);
    judging.lap("checking");
    return;
  }
  const int calls = static_cast<int>(std::min<double>(judging.slots, 2 + round_ms / rounds.slowest_ms()));
  const bool is_launch_bound = rounds.slowest_ms() < launch_bound_ms;
  const auto unpin = [](ReferenceWorker* worker) { worker->pin_to(std::nullopt); };
  const std::unique_ptr<ReferenceWorker, decltype(unpin)> pinned(&judging.workers->reference, unpin);
  if (is_launch_bound) {
    // Such times are mostly the host's, and its cores differ in speed from moment to moment.
    const int core = sched_getcpu();
    judging.workers->reference.pin_to(core);
    judging.workers->candidate.pin_to(core);
  }
  for (int tries = 0; tries < most_tries_to_time; ++tries) {
    measure(judging, rounds, calls, is_launch_bound);
    if (!has_stalled(*judging.verdict.reference) && !has_stalled(*judging.verdict.candidate)) break;
  }
  judging.backend.finish_timing(judging);
  judging.lap("timing");
}

}  // namespace kw
