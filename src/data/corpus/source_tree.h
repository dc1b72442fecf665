#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace kw {

/// By a file's path, whether its modules are wanted.
using FileFilter = std::function<bool(const std::string& path)>;

/// How one of a tree's models builds and calls a module.
struct ModuleUse {
  std::string path;  ///< of the module's file
  std::string name;
  std::string folder;  ///< from which `text` imports
  std::string text;    ///< a file that defines `get_inputs` and `get_init_inputs`
};

/// A module class, with all that it needs from its tree, as one file.
struct ExtractedModule {
  std::string path;
  std::string name;
  int line = 0;
  std::string own_text;              ///< the class alone
  std::string text;                  ///< empty if it needs too much of the tree
  std::vector<std::string> as_used;  ///< likewise, each with the inputs and arguments of a use
};

/// The `nn.Module`s that Python files define, given by path. Nothing is imported or run: names are followed through
/// the files' imports, and a name that two files use for different things gets a suffix.
std::vector<ExtractedModule> extract_modules(const std::map<std::string, std::string>& files,
                                             const std::vector<ModuleUse>& uses = {}, const FileFilter& is_wanted = {});

}  // namespace kw
