#include "data/corpus/indexing.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/source_text.h"
#include "base/text.h"
#include "data/corpus/kernel_finder.h"
#include "data/corpus/module_trials.h"
#include "data/corpus/module_uses.h"
#include "data/corpus/repository.h"
#include "data/tasks/task_text.h"
#include "syntax/python_tree.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMostFileBytes = 2 << 20;
constexpr size_t kMostExampleBytes = 6000;
constexpr size_t kReportEvery = 25;

struct TreeFile {
  CorpusFile source;
  size_t repository = 0;
};

class Walk {
 public:
  Walk(const DataContext& context, const fs::path& root) : context_(context), root_(root) {
    repositories.push_back(origin_of_folder(root));
    visit(root, 0);
  }

  std::vector<Origin> repositories;
  std::map<std::string, TreeFile> files;

 private:
  /// Links are not followed: they may lead out of the tree, to files that are not the user's to publish.
  void visit(const fs::path& folder, size_t repository) {
    std::error_code error;
    const std::set<fs::path> entries(fs::directory_iterator(folder, error), fs::directory_iterator{});
    if (error) context_.progress(fmt::format("warning: cannot read {}: {}", folder.string(), error.message()));
    for (const fs::path& entry : entries) {
      const fs::file_status status = fs::symlink_status(entry, error);
      if (entry.filename().string().starts_with('.')) continue;
      if (fs::is_regular_file(status) && is_source_file(entry)) read(entry, repository);
      if (!fs::is_directory(status) || fs::exists(entry / "pyvenv.cfg", error)) continue;
      // A repository's own folders share its origin; a plain folder may hold several repositories or packages.
      const bool may_differ = fs::exists(entry / ".git", error) || fs::exists(entry / "LICENSE", error) ||
                              repositories[repository].licences.empty();
      const Origin inner = may_differ ? origin_of_folder(entry) : repositories[repository];
      const bool differs = (!inner.licences.empty() && inner.licences != repositories[repository].licences) ||
                           fs::exists(entry / ".git", error);
      if (differs) repositories.push_back(inner);
      visit(entry, differs ? repositories.size() - 1 : repository);
    }
  }

  void read(const fs::path& path, size_t repository) {
    try {
      std::error_code reported_by_reading;
      if (fs::file_size(path, reported_by_reading) > kMostFileBytes) throw UserError(path.string() + " is over 2 MiB");
      const std::string text = read_source(path).text;
      const std::string name = path.lexically_relative(root_.parent_path());
      files[name] = {{name, decode_source(read_file(path), path), kernels_in(name, text)}, repository};
    } catch (const UserError& error) {
      context_.progress(fmt::format("warning: skipped: {}", error.what()));
    }
  }

  const DataContext& context_;
  fs::path root_;
};

std::string credit_for(const std::string& path, const Origin& origin) {
  std::string credit = fmt::format("From {} in {} ({})", path, origin.repository,
                                   origin.licences.empty() ? "licence not known" : join(origin.licences, ", "));
  // A file's name is anyone's choice of bytes, and this is a comment in code.
  std::replace_if(
      credit.begin(), credit.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return credit;
}

std::vector<FoundModule> try_modules(const DataContext& context, const fs::path& root, Walk& walk,
                                     const FileFilter& is_tried) {
  std::map<std::string, std::string> python;
  for (const auto& [path, file] : walk.files) {
    if (path.ends_with(".py")) python[path] = file.source.content;
  }
  const std::vector<ExtractedModule> modules =
      extract_modules(python, find_uses(context, root, python, is_tried), is_tried);
  if (modules.empty()) return {};
  context.progress("trying " + counted(modules.size(), "module as a task", "modules as tasks"));
  ForkServer& server = context.server();
  std::vector<TriedModule> tried(modules.size());
  const auto origin = [&](size_t i) { return walk.repositories[walk.files.at(modules[i].path).repository]; };
  std::atomic<size_t> done = 0;
  parallel_for(modules.size(), context.jobs, [&](size_t i) {
    tried[i] = try_module(server, modules[i], credit_for(modules[i].path, origin(i)) + ".", context.timeout_s);
    if (const size_t count = ++done; count % kReportEvery == 0) context.progress(fmt::format("{} tried", count));
  });
  std::vector<FoundModule> found;
  for (size_t i = 0; i < modules.size(); ++i) {
    const ExtractedModule& module = modules[i];
    const Task& task = tried[i].task;
    found.push_back({module.name, module.path, task.source.text, tried[i].fault, tried[i].is_as_used});
    if (!tried[i].fault.empty()) continue;
    context.archive.add_task({task.source.name, task.source.text, task.entry_point, origin(i)});
    walk.files.at(module.path).source.excerpts.push_back({module.name, "task", module.line, module.own_text});
  }
  return found;
}

/// The last word of each operator that the task calls.
std::string words_of(const Task& task) {
  std::string words;
  for (const std::string& name : operators_in(task.source.text)) words += name.substr(name.rfind('.') + 1) + " ";
  const PythonTree tree(task.source.text);
  for (const PythonNode token : tree.root().tokens()) {
    if (token.text() == "Linear" || (token.is("@") && token.field() == "operator")) return words + "matmul";
  }
  return words;
}

}  // namespace

IndexedTree index_tree(const DataContext& context, Corpus& corpus, const std::string& folder,
                       const FileFilter& is_tried) {
  std::error_code missing;
  if (!fs::is_directory(folder, missing)) throw UserError(folder + " is not a folder");
  const fs::path root = fs::canonical(folder);
  Walk walk(context, root);
  if (walk.files.empty()) throw UserError(folder + " holds no Python, C++ or CUDA files");
  IndexedTree tree{.files = std::ssize(walk.files)};
  std::set<size_t> used;
  for (const auto& [path, file] : walk.files) {
    for (const Excerpt& kernel : file.source.excerpts) ++tree.kernels[kernel.language];
    if (used.insert(file.repository).second) tree.repositories.push_back(walk.repositories[file.repository]);
  }
  tree.modules = try_modules(context, root, walk, is_tried);
  corpus.replace(root, /*is_dataset=*/false, [&](const Corpus::AddFile& add) {
    for (const auto& [path, file] : walk.files) add(walk.repositories[file.repository], file.source);
  });
  return tree;
}

std::string examples_for(Corpus& corpus, const Task& task, Target target, int count) {
  constexpr int kLookedAt = 50;
  const char* language = is_jax(task) ? "pallas" : target == Target::Cuda ? "cuda" : "triton";
  std::string text;
  for (const CorpusHit& hit : corpus.search(words_of(task), language, count + kLookedAt)) {
    if (hit.excerpt.text.size() > kMostExampleBytes || count-- <= 0) continue;
    text += fmt::format("{}:\n\n```\n{}```\n\n", credit_for(hit.path, hit.origin), hit.excerpt.text);
  }
  return text.empty() ? "" : "\nKernels for similar work, to learn from. They have not been checked.\n\n" + text;
}

}  // namespace kw
