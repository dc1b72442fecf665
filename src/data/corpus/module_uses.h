#pragma once

#include <map>
#include <string>

#include "data/corpus/source_tree.h"
#include "data/tasks/task_facts.h"

namespace kw {

/// Imports, in the sandbox, each of the files that may define a model, and builds and calls its models without memory.
/// `files` are by their paths, which start with `root`'s own name. A file that fails gives nothing.
std::vector<ModuleUse> find_uses(const DataContext& context, const std::string& root,
                                 const std::map<std::string, std::string>& files, const FileFilter& is_wanted);

}  // namespace kw
