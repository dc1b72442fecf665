#include "judge/diagnose/msprof.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "judge/diagnose/profile_table.h"

namespace kw {
namespace {

constexpr ProfileTable::Layout kLayout{
    .is_header =
        [](const ProfileTable& table) {
          return table.has({"sub_block_id"}) ||
                 (table.has({"op_name", "name"}) && table.has({"task_duration_us", "duration_us"}));
        },
    .holds_numbers =
        [](const std::string& key) {
          return key.ends_with("_ratio") || key == "cube_utilization" ||
                 (key.ends_with("_us") && key.find("start_time") == std::string::npos);
        }};

struct Record {
  std::string text(ProfileTable::Names names) const { return table.text(row, names); }
  std::optional<double> number(ProfileTable::Names names) const { return table.number(row, names); }

  std::optional<double> ratio(const std::string& column) const {
    constexpr double kMostShare = 2;  // counters overlap a little
    const std::optional<double> share = table.number(row, {column}, /*percent=*/0.01);
    if (share > kMostShare && (column.starts_with("aic_") || column.starts_with("aiv_"))) {
      table.refuse(row, {column}, "is no share of the time; a percentage needs its sign");
    }
    return share;
  }

  const ProfileTable& table;
  const CsvRow& row;
};

NpuTask task_from(const Record& record) {
  NpuTask task{record.text({"op_name", "name"}), record.text({"task_type", "accelerator_core"}),
               record.text({"input_shapes"}), record.number({"task_duration_us", "duration_us"}).value_or(0),
               static_cast<int64_t>(record.number({"block_dim", "block_num"}).value_or(0))};
  for (const std::string& column : record.table.keys()) {
    const std::optional<double> ratio = column.ends_with("_ratio") ? record.ratio(column) : std::nullopt;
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

}  // namespace

std::optional<std::vector<NpuTask>> read_msprof(std::string_view text) {
  const std::optional<ProfileTable> table = ProfileTable::find(text, kLayout);
  if (!table) return std::nullopt;
  const bool is_by_core = table->has({"sub_block_id"});
  const ProfileTable::Names unit{"sub_block_id", "task_type", "accelerator_core"};
  std::vector<Record> records;
  for (const CsvRow& row : table->rows()) {
    // A row of totals ran on no unit.
    if (!table->has(unit) || !table->text(row, unit).empty()) records.push_back({*table, row});
  }
  std::vector<NpuTask> tasks;
  if (is_by_core) {
    tasks.push_back(task_from_cores(records));
  } else {
    for (const Record& record : records) tasks.push_back(task_from(record));
  }
  std::erase_if(tasks, [&](const NpuTask& task) { return task.us == 0 || (task.name.empty() && !is_by_core); });
  return tasks;
}

std::optional<std::vector<NpuTask>> parse_msprof(std::string_view text) {
  try {
    return read_msprof(text);
  } catch (const UserError&) {
    return std::nullopt;
  }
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
