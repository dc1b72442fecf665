#pragma once

#include "app/settings.h"
#include "data/formats/dataset_files.h"

// What the commands that write datasets share.
namespace kw {

nlohmann::ordered_json summary_json(const DatasetSummary& summary);
std::string describe(const DatasetSummary& summary);

/// Those that `--exclude` names.
std::vector<Task> excluded_tasks(const Settings& settings);

/// Throws a UserError if a dataset may not go there.
DatasetOutput dataset_output(const Settings& settings, const std::string& path);

}  // namespace kw
