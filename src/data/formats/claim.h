#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "data/formats/format.h"
#include "data/formats/parquet.h"
#include "judge/options.h"
#include "store/origin.h"

namespace kw {

/// What one row of a dataset says, in whatever format. None of it is believed until the judge has run.
struct Claim {
  Task task;  ///< its text is empty if the row has none that could run; its name is safe as a file's
  Origin origin;
  std::optional<int> level;

  std::string right;          ///< a candidate that is said to pass
  std::string wrong;          ///< one that is said to fail
  std::string failure_class;  ///< how
  std::string unlabelled;     ///< one of which nothing is said
  std::string hardware;       ///< as the row words it
  std::optional<double> speedup;

  std::string miscount;  ///< a figure that the row's own text refutes
};

/// Throws a UserError that says what the row lacks.
Claim claim_of(DatasetFormat format, const nlohmann::ordered_json& row);

/// A task's text states what `--precision`, `--eval` and `--train` add to it in this last line.
std::string judged_with(const Task& task);

/// A row's task, with what the command line's `flags` add or change.
Task task_with_flags(const Task& row, Task flags);

struct ClaimReader {
  std::function<void(int64_t number, DatasetFormat format, const nlohmann::ordered_json& row, Claim claim)> good;
  std::function<void(int64_t number, const std::string& fault)> bad;
};

/// Reads a table in the format of its first row that has one, and gives the types of its good rows' columns.
/// Throws a UserError if no row has a format.
nlohmann::ordered_json read_claims(const Parquet& parquet, const std::string& path, const ClaimReader& reader);

}  // namespace kw
