#include "data/tasks/task_history.h"

#include "data/json_view.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

Json or_null(std::optional<double> number) { return number ? Json(*number) : Json(); }

}  // namespace

void TaskHistory::add(const Record& record, bool is_sample) {
  if (is_sample) {
    Tally& tally = tallies_[{record.author, record.rollout.run}];
    ++tally.attempts;
    tally.passes += record.earned_pass() ? 1 : 0;
  }
  const std::optional<double> eager_ms = number_at(record.verdict, "reference_ms");
  const bool is_compilers = record.author == "compiler" && record.status == "pass";
  if (!eager_ms || (compiler_speedup_ && !is_compilers)) return;
  device_ = text_at(record.verdict, "device");
  eager_ms_ = eager_ms;
  if (is_compilers) compiler_speedup_ = record.earned_pass() ? number_at(record.verdict, "speedup") : 1;
}

std::optional<double> TaskHistory::pass_rate() const {
  Tally all;
  for (const auto& [who, tally] : tallies_) all = {all.attempts + tally.attempts, all.passes + tally.passes};
  if (all.attempts == 0) return std::nullopt;
  return static_cast<double>(all.passes) / static_cast<double>(all.attempts);
}

Json TaskHistory::columns(const TaskFacts& facts) const {
  Json rates = Json::array();
  for (const auto& [who, tally] : tallies_) {
    rates.push_back({{"author", who.first},
                     {"run", text_or_null(who.second)},
                     {"attempts", tally.attempts},
                     {"passes", tally.passes}});
  }
  std::optional<double> roofline;
  if (const Chip* chip = gpu_named_in(device_); chip != nullptr && eager_ms_ && facts.bytes > 0) {
    const double peak = facts.has_half_inputs() ? chip->half_flops : chip->tf32_flops;
    roofline = *eager_ms_ * 1e-3 / std::max(facts.bytes / chip->memory_bytes_per_s, facts.flops / peak);
  }
  return {{"pass_rate", or_null(pass_rate())},
          {"pass_rates", rates},
          {"timed_on", text_or_null(device_)},
          {"compiler_speedup", or_null(compiler_speedup_)},
          {"roofline_speedup", or_null(roofline)}};
}

Json TaskHistory::column_types() {
  return Json::parse(R"({
    "pass_rate": "double", "pass_rates": [{"author": "string", "run": "string", "attempts": "int64", "passes": "int64"}],
    "timed_on": "string", "compiler_speedup": "double", "roofline_speedup": "double"})");
}

}  // namespace kw
