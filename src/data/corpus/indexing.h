#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "data/corpus/source_tree.h"
#include "data/tasks/task_facts.h"
#include "hardware/target.h"
#include "store/corpus.h"

namespace kw {

struct FoundModule {
  std::string name;
  std::string path;
  std::string task;   ///< its text; empty if it did not become one
  std::string fault;  ///< why not
  bool is_as_used = false;
};

struct IndexedTree {
  std::vector<Origin> repositories;
  int64_t files = 0;
  std::map<std::string, int64_t> kernels;  ///< by language
  std::vector<FoundModule> modules;
};

/// Puts a folder's source files and their kernels in the corpus, in place of what it had from there. Each module
/// of the files that `is_tried` takes is tried as a task, and those that run go into the archive too.
IndexedTree index_tree(const DataContext& context, Corpus& corpus, const std::string& folder,
                       const FileFilter& is_tried);

/// Kernels like the task's, as a paragraph for a prompt; empty if the corpus has none.
std::string examples_for(Corpus& corpus, const Task& task, Target target, int count);

}  // namespace kw
