#include "data/corpus/module_uses.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "base/parallel.h"
#include "base/plural.h"
#include "judge/process/wire.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr int64_t kSurveyBytes = int64_t{6} << 30;

struct SeenUse {
  std::string file;
  std::string name;
  std::string imports;
  std::string arguments;
  std::string inputs;
};
KW_RECEIVED(SeenUse, file, name, imports, arguments, inputs)

struct FindUses {
  std::string folder;
  std::string module;
  KW_REQUEST("uses", std::vector<SeenUse>, folder, module)
};

/// The folder that the file is imported from: the nearest above it that is no package.
fs::path import_folder(const std::string& path, const std::map<std::string, std::string>& files) {
  fs::path folder = fs::path(path).parent_path();
  while (!folder.empty() && files.contains(folder / "__init__.py")) folder = folder.parent_path();
  return folder;
}

}  // namespace

std::vector<ModuleUse> find_uses(const DataContext& context, const std::string& root,
                                 const std::map<std::string, std::string>& files, const FileFilter& is_wanted) {
  const fs::path base = fs::path(root).parent_path();
  std::vector<std::string> paths;
  for (const auto& [path, text] : files) {
    if (text.find("nn.") != std::string::npos && text.find("def forward") != std::string::npos && is_wanted(path))
      paths.push_back(path);
  }
  if (paths.empty()) return {};
  context.progress("building the models of " + counted(paths.size(), "file"));
  std::vector<std::vector<ModuleUse>> found(paths.size());
  std::atomic<size_t> next = 0;
  // A package takes long to import, so each job keeps its worker.
  parallel_for(context.jobs, context.jobs, [&](size_t /*job*/) {
    std::optional<Worker> worker;
    for (size_t i = next++; i < paths.size(); i = next++) {
      if (!worker || !worker->alive()) {
        worker = context.server().spawn({.module = "kernelwright.dataset.survey",
                                         .readable = {root},
                                         .memory_bytes = kSurveyBytes,
                                         .uses_gpu = false});
      }
      const fs::path folder = import_folder(paths[i], files);
      std::string module = fs::path(paths[i]).replace_extension().lexically_relative(folder.empty() ? "." : folder);
      std::replace(module.begin(), module.end(), '/', '.');
      try {
        for (const SeenUse& use : ask(*worker, FindUses{base / folder, module}, 3 * context.timeout_s)) {
          found[i].push_back({fs::path(use.file).lexically_relative(base), use.name, folder,
                              fmt::format("import torch\n{}\nbatch_size = 4\ndef get_inputs():\n    return [{}]\n"
                                          "def get_init_inputs():\n    return [{}]\n",
                                          use.imports, use.inputs, use.arguments)});
        }
      } catch (const WorkerFailure&) {  // NOLINT(bugprone-empty-catch): its modules' sizes are guessed instead
      } catch (const MalformedReply&) {
        worker.reset();
      }
    }
  });
  std::vector<ModuleUse> uses;
  for (const std::vector<ModuleUse>& some : found) uses.insert(uses.end(), some.begin(), some.end());
  return uses;
}

}  // namespace kw
