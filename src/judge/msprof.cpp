#include "judge/msprof.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <set>

namespace kw {
namespace {

using Row = std::vector<std::string>;

std::string trimmed(const std::string& field) {
  constexpr const char* padding = " \t\r\"";
  const size_t start = field.find_first_not_of(padding);
  return start == std::string::npos ? "" : field.substr(start, field.find_last_not_of(padding) + 1 - start);
}

/// Takes one record off `text`. A field may hold separators and newlines between quotes.
Row take_row(std::string_view& text, char separator) {
  Row row(1);
  bool is_quoted = false;
  size_t at = 0;
  for (; at < text.size() && (is_quoted || (text[at] != '\n' && text[at] != '\r')); ++at) {
    is_quoted ^= text[at] == '"';
    text[at] == separator && !is_quoted ? row.push_back("") : row.back().push_back(text[at]);
  }
  text.remove_prefix(std::min(at + 1, text.size()));
  std::transform(row.begin(), row.end(), row.begin(), trimmed);
  return row;
}

/// "Task Duration(us)" gives "task_duration_us".
std::string column_key(const std::string& title) {
  std::string key;
  for (const unsigned char c : title) {
    if (std::isalnum(c) != 0) {
      key += static_cast<char>(std::tolower(c));
    } else if (!key.empty() && key.back() != '_') {
      key += '_';
    }
  }
  return key.substr(0, key.find_last_not_of('_') + 1);
}

/// A row, read by its columns' names, which differ between msprof's tables and versions.
struct Record {
  std::string text(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) {
      const size_t column = std::find(header.begin(), header.end(), name) - header.begin();
      if (column < std::min(header.size(), row.size())) return row[column];
    }
    return "";
  }

  /// Nothing for NA, N/A and the like.
  std::optional<double> number(std::initializer_list<std::string_view> names) const {
    std::string digits = text(names);
    std::replace(digits.begin(), digits.end(), ',', '.');  // msprof does not group thousands
    double value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return error == std::errc() && value >= 0 && value < 1e15 ? std::optional(value) : std::nullopt;
  }

  const Row& header;
  Row row;
};

NpuTask task_from(const Record& record) {
  NpuTask task{record.text({"op_name", "name"}), record.text({"task_type", "accelerator_core"}),
               record.text({"input_shapes"}), record.number({"task_duration_us", "duration_us"}).value_or(0),
               static_cast<int64_t>(record.number({"block_dim", "block_num"}).value_or(0))};
  for (const std::string& column : record.header) {
    const std::optional<double> ratio = column.ends_with("_ratio") ? record.number({column}) : std::nullopt;
    if (ratio) task.ratios[column == "aic_cube_ratio" ? "aic_mac_ratio" : column] = *ratio;
  }
  // The utilization is the time of the cores that work over that of all the chip's.
  const double working = record.number({"aicore_time_us"}).value_or(0) * static_cast<double>(task.programs);
  const double one_core = record.number({"cube_utilization"}).value_or(0) / 100 * task.us;
  if (one_core > 0 && working / one_core < 1000) task.cube_cores = static_cast<int>(std::lround(working / one_core));
  return task;
}

/// A row is one cube core or one vector core, and has figures only for its own kind.
NpuTask task_from_cores(const std::vector<Record>& records) {
  NpuTask task{.unit = "AI_VECTOR_CORE"};
  for (const std::string kind : {"aiv", "aic"}) {
    std::vector<NpuTask> cores;
    std::set<std::string> blocks;
    double slowest = 0;
    for (const Record& record : records) {
      NpuTask core = task_from(record);
      core.us = record.number({kind + "_time_us"}).value_or(0);
      if (core.us == 0) continue;
      std::erase_if(core.ratios, [&](const auto& ratio) { return !ratio.first.starts_with(kind); });
      slowest = std::max(slowest, core.us);
      blocks.insert(record.text({"block_id"}));
      cores.push_back(std::move(core));
    }
    if (cores.empty()) continue;
    NpuTask all = merged(cores);
    if (kind == "aic") task.unit = task.us > 0 ? "MIX_AIC" : "AI_CORE";
    if (slowest > task.us) task.evenness = all.us / static_cast<double>(cores.size()) / slowest;
    task.us = std::max(task.us, slowest);
    task.programs = std::ssize(blocks);
    task.ratios.merge(all.ratios);
  }
  return task;
}

/// Nothing unless the first row of `text` is one of msprof's headers.
std::optional<std::vector<NpuTask>> table_at(std::string_view text, char separator) {
  Row header = take_row(text, separator);
  std::transform(header.begin(), header.end(), header.begin(), column_key);
  const auto has = [&](std::initializer_list<std::string_view> names) {
    return !Record{header, header}.text(names).empty();
  };
  const bool is_by_core = has({"sub_block_id"});
  if (!is_by_core && !(has({"op_name", "name"}) && has({"task_duration_us", "duration_us"}))) return std::nullopt;
  std::vector<Record> records;
  while (!text.empty()) records.push_back({header, take_row(text, separator)});
  std::vector<NpuTask> tasks;
  if (is_by_core) {
    tasks.push_back(task_from_cores(records));
  } else {
    for (const Record& record : records) tasks.push_back(task_from(record));
  }
  std::erase_if(tasks, [&](const NpuTask& task) { return task.us == 0 || (task.name.empty() && !is_by_core); });
  return tasks;
}

}  // namespace

std::optional<std::vector<NpuTask>> parse_msprof(std::string_view text) {
  constexpr int most_lines_above_header = 20;
  for (int line = 0; line <= most_lines_above_header && !text.empty(); ++line) {
    for (const char separator : {',', ';', '\t'}) {
      if (auto tasks = table_at(text, separator)) return tasks;
    }
    text.remove_prefix(std::min(text.find_first_of("\r\n"), text.size() - 1) + 1);
  }
  return std::nullopt;
}

NpuTask merged(const std::vector<NpuTask>& runs) {
  NpuTask all = runs.at(0);
  all.us = 0;
  all.ratios.clear();
  std::map<std::string, double> measured_us;
  for (const NpuTask& run : runs) {
    all.us += run.us;
    for (const auto& [pipe, ratio] : run.ratios) {
      all.ratios[pipe] += ratio * run.us;
      measured_us[pipe] += run.us;
    }
  }
  for (auto& [pipe, ratio] : all.ratios) ratio /= measured_us[pipe];
  return all;
}

}  // namespace kw
