#pragma once

#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

#include "data/dataset_files.h"
#include "data/export_options.h"
#include "data/task_facts.h"

namespace kw {

/// A row that the archive could give. It is made only if it is wanted, since all together need not fit in memory.
struct PossibleRow {
  size_t task = 0;      ///< in Selection::tasks
  std::string variant;  ///< rows of one graph are duplicates if this is equal too
  std::string code;     ///< a digest of its kernels, which with its task tells it from an imported row
  double merit = 0;     ///< of duplicates, the highest stays
  std::string author;
  std::string judge;
  std::function<nlohmann::ordered_json(const TaskFacts&)> make;
};

struct SelectedTask {
  Task task;
  Origin origin;
  bool is_bad = false;
  bool has_run = false;
  bool has_passed = false;
  bool has_admitted_attempt = false;  ///< one that passes the filters of status and speedup
  int64_t attempts = 0;
};

/// The archive's rows in one format that pass the filters.
struct Selection {
  std::vector<SelectedTask> tasks;
  std::map<std::string, size_t> task_by_key;
  std::vector<PossibleRow> rows;
  DatasetSummary::Counts left_out;
};

Selection select_rows(Archive& archive, const ExportOptions& options);

}  // namespace kw
