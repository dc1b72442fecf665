#include "judge/verdict.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr int schema = 1;
constexpr size_t shown_log_bytes = 1000;

template <typename T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

/// Text that a worker printed, or that was cut short, need not be UTF-8.
json as_text(const std::string& bytes) {
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

/// A candidate chooses some of a verdict's words, and must not get to steer the terminal.
std::string printable(std::string text) {
  std::erase_if(text, [](char c) { return c != '\n' && c >= 0 && c < ' '; });
  return as_text(text);
}

json milliseconds(const std::optional<Timing>& timing) { return timing ? json(timing->ms) : json(); }

std::string joined(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

std::string describe(const KernelProfile& kernel) {
  std::vector<std::string> facts;
  if (kernel.ms) facts.push_back(fmt::format("{:.4g} ms", *kernel.ms));
  if (kernel.grid.size() == 3)
    facts.push_back(fmt::format("grid {}×{}×{}", kernel.grid[0], kernel.grid[1], kernel.grid[2]));
  for (const std::vector<int64_t>& shape : kernel.block_shapes)
    facts.push_back(fmt::format("block ({})", join_numbers(shape)));
  if (kernel.block.size() == 3)
    facts.push_back(fmt::format("{} threads", kernel.block[0] * kernel.block[1] * kernel.block[2]));
  if (kernel.registers) facts.push_back(fmt::format("{} registers", *kernel.registers));
  if (kernel.spill_bytes) facts.push_back(fmt::format("{} B spilled", *kernel.spill_bytes));
  if (kernel.shared_bytes) facts.push_back(fmt::format("{} B shared", *kernel.shared_bytes));
  if (kernel.roofline_share) facts.push_back(fmt::format("{:.0f}% of the roofline", 100 * *kernel.roofline_share));
  return fmt::format("{:.60}{}: {}", kernel.name, kernel.own ? "" : " (library)", joined(facts));
}

}  // namespace

static void to_json(json& out, const ErrorSize& size) { out = {{"mean", size.mean}, {"worst", size.worst}}; }
static void to_json(json& out, const Interval& interval) { out = json::array({interval.low, interval.high}); }

static void to_json(json& out, const ErrorReport& report) {
  out = {{"output", report.output},
         {"trial", report.trial},
         {"truth", report.truth},
         {"candidate", report.candidate},
         {"reference", or_null(report.reference)},
         {"limit", report.limit}};
}

static void to_json(json& out, const ToleranceReport& report) {
  out = {{"passes", report.passes}, {"reason", report.passes ? json() : as_text(report.reason)}};
}

static void to_json(json& out, const Timing& timing) {
  out = {{"ms", timing.ms},
         {"interval_ms", timing.interval_ms},
         {"device_ms", or_null(timing.device_ms)},
         {"samples", timing.samples}};
}

static void to_json(json& out, const KernelProfile& kernel) {
  out = {{"name", kernel.name},
         {"own", kernel.own},
         {"launches", kernel.launches},
         {"line", or_null(kernel.line)},
         {"ms", or_null(kernel.ms)},
         {"grid", kernel.grid},
         {"block", kernel.block},
         {"block_shapes", kernel.block_shapes},
         {"registers", or_null(kernel.registers)},
         {"spill_bytes", or_null(kernel.spill_bytes)},
         {"shared_bytes", or_null(kernel.shared_bytes)},
         {"roofline_share", or_null(kernel.roofline_share)},
         {"settings", kernel.settings},
         {"listings", kernel.listings},
         {"counters", kernel.counters}};
}

static void to_json(json& out, const JaxRecord& record) {
  const auto text = [](const std::string& value) { return value.empty() ? json() : as_text(value); };
  out = {{"version", record.version},           {"input_shapes", record.input_shapes},
         {"input_dtypes", record.input_dtypes}, {"backend", text(record.backend)},
         {"jaxpr", text(record.jaxpr)},         {"stablehlo", text(record.stablehlo)}};
}

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 9> names = {"pass",    "wrong", "decoy",    "compile_error", "runtime_error",
                                                     "timeout", "crash", "bad_task", "unsupported"};
  return names.at(static_cast<size_t>(status));
}

void to_json(json& out, const Diagnosis& diagnosis) {
  out = {{"kind", diagnosis.kind},
         {"cause", as_text(diagnosis.cause)},
         {"fix", as_text(diagnosis.fix)},
         {"evidence", as_text(diagnosis.evidence)},
         {"line", or_null(diagnosis.line)},
         {"kernel", diagnosis.kernel.empty() ? json() : as_text(diagnosis.kernel)},
         {"code", diagnosis.code.empty() ? json() : as_text(diagnosis.code)}};
}

void to_json(json& out, const Verdict& verdict) {
  json notes = json::array();
  for (const std::string& note : verdict.notes) notes.push_back(as_text(note));
  out = {{"schema", schema},
         {"status", name_of(verdict.status)},
         {"message", as_text(verdict.message)},
         {"device", verdict.device},
         {"rules", verdict.rules},
         {"precision", verdict.precision},
         {"error", or_null(verdict.error)},
         {"kernelbench", or_null(verdict.kernelbench)},
         {"reference_ms", milliseconds(verdict.reference)},
         {"candidate_ms", milliseconds(verdict.candidate)},
         {"speedup", or_null(verdict.speedup)},
         {"speedup_interval", or_null(verdict.speedup_interval)},
         {"timing", {{"reference", or_null(verdict.reference)}, {"candidate", or_null(verdict.candidate)}}},
         {"peers", verdict.peers},
         {"coverage", or_null(verdict.coverage)},
         {"own_launches", or_null(verdict.own_launches)},
         {"library_calls", verdict.library_calls},
         {"kernels", verdict.kernels},
         {"jax", or_null(verdict.jax)},
         {"diagnosis", verdict.diagnosis},
         {"notes", notes},
         {"log", as_text(verdict.log)},
         {"seconds", verdict.seconds}};
  if (verdict.strict_passed) out["strict_passed"] = *verdict.strict_passed;
}

std::string describe(const Verdict& verdict) {
  std::string text = fmt::format("{}: {}\n", name_of(verdict.status), verdict.message);
  const auto row = [&](std::string_view label, const std::string& value) {
    text += fmt::format("  {:<10} {}\n", label, value);
  };
  row("device", verdict.device);
  if (const auto& error = verdict.error) {
    const auto size = [](const ErrorSize& of) { return fmt::format("mean {:.2g}, worst {:.2g}", of.mean, of.worst); };
    row("error",
        fmt::format("{} against {} ({}, {})", size(error->candidate), error->truth, error->output, error->trial));
    if (error->reference) row(verdict.jax ? "JAX's" : "PyTorch's", size(*error->reference));
    row("limit", size(error->limit));
  }
  if (verdict.reference && verdict.candidate && verdict.speedup && verdict.speedup_interval) {
    row("time", fmt::format("{:.4g} ms, eager {:.4g} ms: {:.2f}× ({:.2f} to {:.2f})", verdict.candidate->ms,
                            verdict.reference->ms, *verdict.speedup, verdict.speedup_interval->low,
                            verdict.speedup_interval->high));
  }
  for (const auto& [name, timing] : verdict.peers) row("peer", fmt::format("{} {:.4g} ms", name, timing.ms));
  if (verdict.coverage)
    row("coverage", fmt::format("{:.0f}% of device time in its own kernels", 100 * *verdict.coverage));
  if (!verdict.library_calls.empty()) row("library", joined(verdict.library_calls));
  for (const KernelProfile& kernel : verdict.kernels) {
    if (kernel.registers || !kernel.block_shapes.empty()) row("kernel", describe(kernel));
  }
  for (const Diagnosis& found : verdict.diagnosis) {
    row("cause", (found.line ? fmt::format("line {}: ", *found.line) : "") + found.cause);
    if (!found.code.empty()) row("code", found.code);
    if (!found.evidence.empty() && verdict.message.find(found.evidence) == std::string::npos)
      row("evidence", found.evidence);
    if (!found.fix.empty()) row("fix", found.fix);
  }
  for (const std::string& note : verdict.notes) row("note", note);
  return printable(text);
}

std::string feedback(const Verdict& verdict) {
  std::string text = fmt::format("{}: {}\n", name_of(verdict.status), verdict.message);
  for (const Diagnosis& found : verdict.diagnosis) {
    if (found.line) text += fmt::format("Line {}: {}\n", *found.line, found.code);
    text += found.cause + '\n';
    if (!found.evidence.empty() && verdict.message.find(found.evidence) == std::string::npos)
      text += fmt::format("Evidence: {}\n", found.evidence);
    if (!found.fix.empty()) text += fmt::format("Fix: {}\n", found.fix);
  }
  if (verdict.status == Status::pass) {
    if (!verdict.library_calls.empty()) text += fmt::format("Left to the library: {}\n", joined(verdict.library_calls));
    for (const KernelProfile& kernel : verdict.kernels) text += kernel.ms ? describe(kernel) + '\n' : "";
  } else if (verdict.diagnosis.empty() && !verdict.log.empty()) {
    text += "Its output ends with:\n" +
            verdict.log.substr(verdict.log.size() - std::min(verdict.log.size(), shown_log_bytes));
  }
  return printable(text);
}

}  // namespace kw
