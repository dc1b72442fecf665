#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "data/record.h"
#include "data/tasks/task_facts.h"
#include "store/corpus.h"

// One row of each format, from what the archive holds. What was not measured is null.
namespace kw {

/// The number after "level" in the task's path, else the one that its row `stated`, else its band of difficulty.
int level_of(const Task& task, std::optional<int> stated = std::nullopt);

nlohmann::ordered_json kernelbook_row(const Record& record, const Origin& origin);

nlohmann::ordered_json verl_row(const Task& task, const Origin& origin, bool for_ascend);
/// Rewrites another's row for the other edition. Its unknown columns stay.
void change_edition(nlohmann::ordered_json& row, const Task& task, bool for_ascend);

struct ArchiveContext {
  const TaskFacts& facts;
  const Origin& origin;
  std::optional<Record> parent;
  int64_t task_number = 0;  ///< unless its name starts with one
  int64_t generation = 0;   ///< earlier attempts on the task
};
nlohmann::ordered_json archive_row(const Record& record, const ArchiveContext& context);

/// `fault` is null for a failure that nobody arranged.
nlohmann::ordered_json repair_row(const Record& failure, const Record& fix, const InjectedFault* fault);

nlohmann::ordered_json corpus_row(const Origin& origin, const CorpusFile& file);

}  // namespace kw
