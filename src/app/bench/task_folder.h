#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/formats/parquet.h"
#include "judge/options.h"

namespace kw {

struct TaskFile {
  std::string name;  ///< its path inside the folder, less ".py": "level1/19_ReLU"
  std::string path;
  std::optional<Task> row;  ///< if it is a row of the dataset at `path`
};

/// The task files in a folder and its subfolders, but for those under `excluded`, with numbers in numeric order.
/// A task file mentions `get_inputs` and ends in ".py" or has no extension. `path` may also be one file.
std::vector<TaskFile> find_tasks(const std::string& path, const std::vector<std::string>& excluded);

/// Those, or the tasks in a dataset's rows, named by the row's number and its own name. Rows without one are reported.
/// Throws a UserError if there are none.
std::vector<TaskFile> tasks_at(const Parquet& parquet, const std::string& path,
                               const std::vector<std::string>& excluded);

/// Whether `pattern` selects the task `name`. It is a number or a range ("7", "10-20") of the number that starts the
/// file's name, a glob of that name, or a word in it. A folder or a glob of folders may come first: "level2/10-20".
bool selects(const std::string& pattern, const std::string& name);

/// Whether one of `only`, if there are any, selects it, and none of `skip`.
bool is_chosen(const std::vector<std::string>& only, const std::vector<std::string>& skip, const std::string& name);

}  // namespace kw
