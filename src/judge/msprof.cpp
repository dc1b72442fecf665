#include "judge/msprof.h"

#include <algorithm>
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
  for (; at < text.size() && (is_quoted || text[at] != '\n'); ++at) {
    is_quoted ^= text[at] == '"';
    text[at] == separator && !is_quoted ? row.push_back("") : row.back().push_back(text[at]);
  }
  text.remove_prefix(std::min(at + 1, text.size()));
  std::transform(row.begin(), row.end(), row.begin(), trimmed);
  return row;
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
    const std::string digits = text(names);
    double value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return error == std::errc() && value >= 0 && value < 1e15 ? std::optional(value) : std::nullopt;
  }

  const Row& header;
  Row row;
};

NpuTask task_from(const Record& record) {
  NpuTask task{record.text({"Op Name", "Name"}), record.text({"Task Type", "Accelerator Core"}),
               record.text({"Input Shapes"}), record.number({"Task Duration(us)", "Duration(us)"}).value_or(0),
               static_cast<int64_t>(record.number({"Block Dim", "Block Num"}).value_or(0))};
  for (const std::string& column : record.header) {
    const std::optional<double> ratio = column.ends_with("_ratio") ? record.number({column}) : std::nullopt;
    if (ratio) task.ratios[column == "aic_cube_ratio" ? "aic_mac_ratio" : column] = *ratio;
  }
  // The utilization is the time of the cores that work over that of all the chip's.
  const double working = record.number({"aicore_time(us)"}).value_or(0) * static_cast<double>(task.programs);
  const double one_core = record.number({"cube_utilization(%)"}).value_or(0) / 100 * task.us;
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
      core.us = record.number({kind + "_time(us)"}).value_or(0);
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

}  // namespace

std::optional<std::vector<NpuTask>> parse_msprof(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  text.remove_prefix(std::min(text.find_first_not_of("\r\n"), text.size()));
  const size_t first_separator = text.find_first_of(",;\t");
  if (first_separator == std::string_view::npos) return std::nullopt;
  const char separator = text[first_separator];
  const Row header = take_row(text, separator);
  const Record names{header, header};
  const bool is_by_core = !names.text({"sub_block_id"}).empty();
  if (!is_by_core &&
      (names.text({"Op Name", "Name"}).empty() || names.text({"Task Duration(us)", "Duration(us)"}).empty()))
    return std::nullopt;
  std::vector<Record> records;
  while (!text.empty()) records.push_back({header, take_row(text, separator)});
  std::vector<NpuTask> tasks;
  if (is_by_core) {
    tasks.push_back(task_from_cores(records));
  } else {
    for (const Record& record : records) tasks.push_back(task_from(record));
  }
  std::erase_if(tasks, [](const NpuTask& task) { return task.us == 0; });
  return tasks;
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
