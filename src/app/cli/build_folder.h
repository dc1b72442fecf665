#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/open_file.h"
#include "base/written_files.h"
#include "data/generation_options.h"
#include "judge/options.h"
#include "store/archive.h"

namespace kw {

/// One graph's task, and what was archived for it.
struct BuiltTask {
  uint64_t graph = 0;
  Source source;
  std::vector<int64_t> attempts;  ///< the compiler's, and those with a fault that showed
};

/// The folder of a `dataset build`: its tasks, and in `built.jsonl` a line for each that is finished. Thread-safe.
class BuildFolder {
 public:
  /// Throws a UserError if another run has the folder, or its tasks are of another seed or size.
  BuildFolder(const std::string& path, const SynthesisOptions& options);

  /// By their graphs' numbers. A task whose attempts this archive does not hold is not finished.
  std::vector<BuiltTask> finished(Archive& archive) const;

  /// Before the long work on it, since it may be refused.
  void write_task(const Source& task);
  void finish(const BuiltTask& task);

 private:
  std::string path_;
  SynthesisOptions options_;
  OpenFile lock_;
  WrittenFiles files_;
};

}  // namespace kw
