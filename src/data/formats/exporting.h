#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/answers.h"
#include "data/formats/dataset_files.h"
#include "data/formats/export_options.h"
#include "data/tasks/task_facts.h"

namespace kw {

/// Writes the imported rows of the format as they came, then rows made from the archive's attempts and tasks.
/// No row is a near duplicate of one of `excluded`.
DatasetSummary export_dataset(const DataContext& context, AnswerBook& answers, const Parquet& parquet,
                              const ExportOptions& options, const std::vector<Task>& excluded,
                              const DatasetOutput& output);

}  // namespace kw
