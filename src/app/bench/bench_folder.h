#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "app/session/outcome.h"
#include "base/open_file.h"
#include "base/written_files.h"

namespace kw {

/// The output folder of `bench`, which several runs may share. Thread-safe.
class BenchFolder {
 public:
  /// Throws a UserError if its results.jsonl or summary.json is something else.
  explicit BenchFolder(const std::string& path);

  struct Line {
    nlohmann::ordered_json row;
    bool is_new = false;  ///< written since this run began
  };

  /// The task's lines, the latest first. They stay where they are.
  std::vector<const Line*> lines_of(const std::string& task);
  /// Takes in what other runs have added.
  void refresh();

  /// Keeps other runs off the task while the result lives. Null if one has it and `waits` is not set.
  std::shared_ptr<void> claim(const std::string& task, bool waits);

  /// Throws a UserError if the task's kernels would replace a file of the user's.
  void check_kernels(const std::string& task) { files_.check(kernels_of(task)); }
  /// Writes the emitted and rejected files, and names them in the report.
  void keep_files(const std::string& task, Outcome& outcome);

  void add(const nlohmann::ordered_json& row);
  void write_summary(const nlohmann::ordered_json& summary);

 private:
  static std::string kernels_of(const std::string& task) { return "kernels/" + task + ".py"; }
  void enter(nlohmann::ordered_json row, bool is_new);
  void adopt_earlier_files();

  std::string path_;
  std::string results_path_;
  WrittenFiles files_;
  std::mutex mutex_;
  size_t bytes_read_ = 0;
  std::map<std::string, std::list<Line>> lines_;
  std::unique_ptr<OpenFile> claims_;
};

}  // namespace kw
