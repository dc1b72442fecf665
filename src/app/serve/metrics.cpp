#include "app/serve/metrics.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace kw {

using Json = nlohmann::ordered_json;

void Metrics::Histogram::add(double value) {
  for (size_t i = 0; i < bounds.size(); ++i) counts[i] += value <= bounds[i] ? 1 : 0;
  ++counts.back();
  sum += value;
}

std::string Metrics::Histogram::lines(const std::string& name) const {
  std::string text;
  for (size_t i = 0; i < bounds.size(); ++i)
    text += fmt::format("{}_bucket{{le=\"{}\"}} {}\n", name, bounds[i], counts[i]);
  return text + fmt::format("{0}_bucket{{le=\"+Inf\"}} {1}\n{0}_sum {2}\n{0}_count {1}\n", name, counts.back(), sum);
}

void Metrics::count(Event event) {
  const std::scoped_lock lock(mutex_);
  ++events_[event];
}

void Metrics::add_verdict(const Json& report, double waited_s, double judged_s) {
  const Json& status = report.at("status");
  const Json& diagnosis = report.at("diagnosis");
  const Json kind = diagnosis.empty() ? Json("none") : diagnosis[0].at("kind");
  const std::scoped_lock lock(mutex_);
  ++verdicts_["status=" + status.dump()];
  if (status != "pass") ++failures_[fmt::format("status={},diagnosis={}", status.dump(), kind.dump())];
  cache_hits_ += report.value("cached", false) ? 1 : 0;
  waiting_.add(waited_s);
  judging_.add(judged_s);
  latency_.add(waited_s + judged_s);
  if (status != "bad_task" && status != "unsupported") rewards_.add(report.at("reward"));
  if (report.at("speedup").is_number()) speedups_.add(report.at("speedup"));
}

int64_t Metrics::verdicts() const {
  const std::scoped_lock lock(mutex_);
  return latency_.counts.back();
}

std::string Metrics::text(int64_t pending, int64_t processing) const {
  std::string text;
  const auto family = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP kernelwright_{0} {2}\n# TYPE kernelwright_{0} {1}\n", name, type, help);
  };
  const auto single = [&](std::string_view name, std::string_view type, std::string_view help, auto value) {
    family(name, type, help);
    text += fmt::format("kernelwright_{} {}\n", name, value);
  };
  const auto labelled = [&](std::string_view name, std::string_view help, const auto& counts) {
    family(name, "counter", help);
    for (const auto& [labels, count] : counts) text += fmt::format("kernelwright_{}{{{}}} {}\n", name, labels, count);
  };
  const auto histogram = [&](std::string_view name, std::string_view help, const Histogram& values) {
    family(name, "histogram", help);
    text += values.lines(fmt::format("kernelwright_{}", name));
  };
  const std::scoped_lock lock(mutex_);
  single("jobs_pending", "gauge", "Jobs waiting in the queue.", pending);
  single("jobs_processing", "gauge", "Jobs being judged.", processing);
  single("jobs_accepted_total", "counter", "Jobs accepted.", events_.at(Event::accepted));
  single("jobs_refused_total", "counter", "Jobs refused because the queue was full.", events_.at(Event::refused));
  single("jobs_cancelled_total", "counter", "Jobs cancelled.", events_.at(Event::cancelled));
  single("cache_hits_total", "counter", "Verdicts taken from the cache.", cache_hits_);
  single("judging_seconds_total", "counter", "Wall time of all judging, summed over jobs.", judging_.sum);
  labelled("verdicts_total", "Verdicts given.", verdicts_);
  labelled("failures_total", "Verdicts other than a pass, by their first diagnosis.", failures_);
  histogram("queue_seconds", "From a job's submission to its start.", waiting_);
  histogram("verdict_seconds", "From a job's start to its verdict.", judging_);
  histogram("latency_seconds", "From a job's submission to its verdict.", latency_);
  histogram("reward", "Of the valid samples.", rewards_);
  histogram("speedup", "Of the passes that were timed.", speedups_);
  return text;
}

}  // namespace kw
