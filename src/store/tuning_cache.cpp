#include "store/tuning_cache.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// Calls `visit` with the name and value of each field of a line, so that reading and writing cannot drift apart.
void for_each_field(auto& measurement, const auto& visit) {
  visit("kind", measurement.key.kind);
  visit("task", measurement.task);
  visit("label", measurement.label);
  visit("schedule", measurement.key.schedule);
  visit("rank", measurement.rank);
  visit("ms", measurement.reading.ms);
  visit("estimated_ms", measurement.estimated_ms);
  visit("registers", measurement.reading.registers);
  visit("spills", measurement.reading.spills);
  visit("step_ms", measurement.reading.step_ms);
  visit("error", measurement.reading.error);
  visit("precision", measurement.precision);
  visit("subject", measurement.key.subject);
  visit("source", measurement.source);
  visit("device", measurement.key.device);
}

template <typename T>
void put(Json& slot, const std::optional<T>& value) {
  slot = *value;
}
void put(Json& slot, const auto& value) { slot = value; }

template <typename T>
void take(const Json& slot, std::optional<T>& value) {
  value = slot.get<T>();
}
void take(const Json& slot, auto& value) { slot.get_to(value); }

}  // namespace

TuningCache::TuningCache(std::string path) : path_(std::move(path)) {
  for (const Json& line : read_json_lines(path_)) {
    if (!line.contains("format")) throw UserError(fmt::format("{} is not a tuning cache", path_));
    if (line["format"] != kFormat) continue;
    Measurement measurement;
    for_each_field(measurement, [&](const char* name, auto& value) {
      try {
        if (line.contains(name)) take(line[name], value);
      } catch (const Json::type_error&) {
        throw UserError(fmt::format("{}: {} is no value for \"{}\"", path_, json_line(line[name]), name));
      }
    });
    measurements_[measurement.key] = measurement;
  }
}

std::optional<Measurement> TuningCache::find(const MeasurementKey& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = measurements_.find(key);
  return found == measurements_.end() ? std::nullopt : std::optional(found->second);
}

void TuningCache::add(const Measurement& measurement) {
  Json line = {{"format", kFormat}};
  for_each_field(measurement, [&]<typename T>(const char* name, const T& value) {
    if (value != T{}) put(line[name], value);
  });
  const std::scoped_lock lock(mutex_);
  append_line(path_, json_line(line));
  measurements_[measurement.key] = measurement;
}

}  // namespace kw
