#pragma once

#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "data/formats/dataset_files.h"
#include "data/formats/export_options.h"
#include "data/formats/preferences.h"
#include "data/tasks/task_facts.h"
#include "data/tasks/task_history.h"

namespace kw {

/// A row that the archive could give. It is made only if it is wanted, since all together need not fit in memory.
struct PossibleRow {
  size_t task = 0;      ///< in Selection::tasks
  std::string variant;  ///< rows of one graph are duplicates if this is equal too
  std::string code;     ///< a digest of its kernels, which with its task tells it from an imported row
  std::function<nlohmann::ordered_json(const TaskFacts&)> make;
  int64_t answer = 0;  ///< the attempt that it offers as good, if any
  double merit = 0;    ///< of duplicates, the highest stays
  std::string author;
  std::string judge;
};

struct SelectedTask {
  Task task;
  std::string key;
  Origin origin;
  bool is_bad = false;
  bool has_run = false;
  bool has_passed = false;
  bool has_admitted_attempt = false;  ///< one that passes the filters of attempts
  int64_t attempts = 0;
  TaskHistory history;
};

/// The answers to one prompt, each with the row that it would give alone.
struct Contest {
  std::vector<Contender> contenders;
  std::vector<PossibleRow> rows;
};

/// The archive's rows in one format that pass the filters.
struct Selection {
  std::vector<SelectedTask> tasks;
  std::map<std::string, size_t> task_by_key;
  std::vector<PossibleRow> rows;
  std::map<std::pair<size_t, std::string>, Contest> contests;  ///< for `preference`, by task and prompt
  DatasetSummary::Counts left_out;
};

Selection select_rows(Archive& archive, const ExportOptions& options);

/// The rows of the selection's contests, in which no refuted attempt is chosen.
std::vector<PossibleRow> preference_rows(Archive& archive, const Selection& selection,
                                         const std::function<bool(int64_t attempt)>& is_refuted);

}  // namespace kw
