#include "app/cli/dataset_output.h"

#include <fmt/core.h>

#include <filesystem>

#include "app/bench/task_folder.h"
#include "app/cli/output_guard.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/formats/table.h"

namespace kw {

using Json = nlohmann::ordered_json;

Json summary_json(const DatasetSummary& summary) {
  return {{"rows", summary.rows},         {"splits", summary.splits},
          {"files", summary.files},       {"card", summary.card.empty() ? Json() : Json(summary.card)},
          {"imported", summary.imported}, {"left_out", summary.left_out}};
}

std::string describe(const DatasetSummary& summary) {
  std::string text = summary.rows == 0 ? "There are no such rows, so nothing was written.\n"
                                       : fmt::format("Wrote {} to {}, and the card {}.\n", counted(summary.rows, "row"),
                                                     join(summary.files, ", "), summary.card);
  for (const auto& [source, count] : summary.imported) text += fmt::format("  {} from {}\n", count, source);
  for (const auto& [reason, count] : summary.left_out) text += fmt::format("  {} left out: {}\n", count, reason);
  return text;
}

std::vector<Task> excluded_tasks(const Settings& settings) {
  std::vector<Task> tasks;
  for (const std::string& path : settings.data.exclude) {
    for (const TaskFile& file : tasks_at(settings.parquet, path, {})) {
      tasks.push_back(file.row ? *file.row : Task{read_source(file.path)});
    }
  }
  return tasks;
}

DatasetOutput dataset_output(const Settings& settings, const std::string& path) {
  if (!names_a_table(path) && !std::filesystem::is_regular_file(path)) check_output_folder(path);
  return {path, [&](const std::string& file) { check_output_file(file, settings.data.exclude); }};
}

}  // namespace kw
