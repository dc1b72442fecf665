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
void for_each_field(auto& record, const auto& visit) {
  visit("kind", record.key.kind);
  visit("task", record.task);
  visit("label", record.label);
  visit("schedule", record.key.schedule);
  visit("rank", record.rank);
  visit("ms", record.reading.ms);
  visit("estimated_ms", record.estimated_ms);
  visit("registers", record.reading.registers);
  visit("spills", record.reading.spills);
  visit("step_ms", record.reading.step_ms);
  visit("error", record.reading.error);
  visit("lacked_memory", record.reading.lacked_memory);
  visit("precision", record.precision);
  visit("subject", record.key.subject);
  visit("source", record.source);
  visit("device", record.key.device);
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

TuningCache::TuningCache(std::string path, bool is_anonymous) : path_(std::move(path)), is_anonymous_(is_anonymous) {
  for (const Json& line : read_json_lines(path_)) {
    if (!line.contains("format")) throw UserError(fmt::format("{} is not a tuning cache", path_));
    if (line["format"] != kFormat) continue;
    TuningRecord record;
    for_each_field(record, [&](const char* name, auto& value) {
      try {
        if (line.contains(name)) take(line[name], value);
      } catch (const Json::type_error&) {
        throw UserError(fmt::format("{}: {} is no value for \"{}\"", path_, json_line(line[name]), name));
      }
    });
    records_[record.key] = record;
  }
}

std::optional<TuningRecord> TuningCache::find(const TuningKey& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(key);
  return found == records_.end() ? std::nullopt : std::optional(found->second);
}

void TuningCache::add(const TuningRecord& record) {
  Json line = {{"format", kFormat}};
  for_each_field(record, [&]<typename T>(const char* name, const T& value) {
    if (value != T{}) put(line[name], value);
  });
  if (is_anonymous_) line.erase("task");
  const std::scoped_lock lock(mutex_);
  if (!is_anonymous_ || record.reading.error.empty()) append_line(path_, json_line(line));
  records_[record.key] = record;
}

}  // namespace kw
