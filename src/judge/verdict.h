#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// `bad_task` and `unsupported` are never the candidate's fault.
enum class Status { pass, wrong, decoy, compile_error, runtime_error, timeout, crash, bad_task, unsupported };

std::string_view name_of(Status status);

/// Absolute errors over the elements of one output.
struct ErrorSize {
  double mean = 0;
  double worst = 0;
};

/// The output that came closest to its limit, or went furthest past it.
struct ErrorReport {
  std::string output;
  std::string trial;
  std::string truth;  ///< what the errors are measured against
  ErrorSize candidate;
  std::optional<ErrorSize> reference;
  ErrorSize limit;
};

/// Whether the outputs on the task's own inputs are within KernelBench's `allclose` of the reference's.
struct ToleranceReport {
  bool passes = false;
  std::string reason;  ///< why not
};

struct Interval {
  double low = 0;
  double high = 0;
};

/// The median time of one call with a cold L2, the host's launch cost included.
struct Timing {
  double ms = 0;
  Interval interval_ms;  ///< 95% confidence
  std::optional<double> device_ms;
  int samples = 0;
};

/// What the note on a peer that failed starts with.
inline constexpr std::string_view failed_peer_note = "the peer ";

struct Diagnosis {
  std::string kind;
  std::string cause;
  std::string fix;
  std::string evidence;
  std::optional<int> line;  ///< of the candidate
  std::string kernel;
  std::string code;  ///< the text of that line
};

struct KernelProfile {
  std::string name;
  bool own = false;  ///< the candidate's, not a library's
  int launches = 0;
  std::optional<int> line;
  std::optional<double> ms;  ///< all launches of one call together
  std::vector<int64_t> grid;
  std::vector<int64_t> block;
  std::vector<std::vector<int64_t>> block_shapes;  ///< of a Pallas kernel's operands, then its results
  std::optional<int> registers;
  std::optional<int> spill_bytes;
  std::optional<int64_t> shared_bytes;
  std::optional<int64_t> argument_bytes;  ///< of the tensors given to all its launches
  std::optional<double> roofline_share;
  std::map<std::string, int64_t> settings;      ///< integer constexpr arguments, num_warps and num_stages
  std::map<std::string, std::string> listings;  ///< ttir, ttgir, ptx, sass, ptxas
  std::map<std::string, double> counters;       ///< Nsight Compute's
};

/// What is recorded of a JAX task and its candidate.
struct JaxRecord {
  std::string version;
  std::vector<std::vector<int64_t>> input_shapes;
  std::vector<std::string> input_dtypes;
  std::string backend;    ///< that the kernels were lowered for: "triton", "mosaic_gpu" or "mosaic_tpu"; else empty
  std::string jaxpr;      ///< the candidate's
  std::string stablehlo;  ///< likewise, for that back end
};

/// What the judge found. What was not measured is empty, and `null` in JSON.
struct Verdict {
  Status status = Status::unsupported;
  std::string message;
  std::string device;  ///< the GPU's name, or "interpreter"
  std::string rules;
  std::string precision;
  std::optional<ErrorReport> error;
  std::optional<ToleranceReport> kernelbench;
  std::optional<bool> strict_passed;  ///< if the options ask
  std::optional<Timing> reference;    ///< eager PyTorch, or JAX without jit
  std::optional<Timing> candidate;
  std::map<std::string, Timing> peers;  ///< by name_of(Peer); one that failed is absent, and a note says why
  std::optional<double> speedup;        ///< over eager
  std::optional<Interval> speedup_interval;
  std::optional<double> coverage;  ///< share of device time in the candidate's own kernels
  std::optional<int> own_launches;
  std::vector<std::string> library_calls;
  std::vector<KernelProfile> kernels;
  std::optional<JaxRecord> jax;
  std::vector<Diagnosis> diagnosis;
  std::vector<std::string> notes;         ///< what limits this verdict: a skipped trial, a gap in the sandbox
  std::string log;                        ///< the end of what the candidate printed, when it failed
  std::map<std::string, double> seconds;  ///< where the judging's own time went
};

void to_json(nlohmann::json& json, const Diagnosis& diagnosis);
void to_json(nlohmann::json& json, const Verdict& verdict);

/// The verdict for a terminal: a few lines, ending in a newline.
std::string describe(const Verdict& verdict);

/// The verdict for the model that wrote the candidate: only what helps it with the next one.
std::string feedback(const Verdict& verdict);

}  // namespace kw
