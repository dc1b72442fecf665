#include <fmt/core.h>

#include <filesystem>

#include "app/bench/task_folder.h"
#include "app/cli/commands.h"
#include "app/cli/data_session.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "base/error.h"
#include "base/plural.h"
#include "base/text.h"
#include "base/written_files.h"
#include "data/corpus/indexing.h"
#include "data/json_view.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

std::string licences_of(const Origin& origin) {
  return origin.licences.empty() ? "licence not known" : join(origin.licences, ", ");
}

}  // namespace

int run_corpus_add(const Settings& settings) {
  check_output_folder(settings.output);
  WrittenFiles folder(settings.output);
  DataSession session(settings);
  Corpus corpus(corpus_path());
  const auto is_tried = [&](const std::string& path) {
    const std::string name = std::filesystem::path(path).replace_extension();
    return !settings.data.only_kernels && is_chosen(settings.only, settings.skip, name);
  };
  const IndexedTree tree = index_tree(session.context(), corpus, settings.task_path, is_tried);
  Json json = {{"repositories", Json::array()},
               {"files", tree.files},
               {"kernels", tree.kernels},
               {"tasks", 0},
               {"modules", Json::array()}};
  std::string text;
  for (const Origin& origin : tree.repositories) {
    json["repositories"].push_back(Json::parse(origin_text(origin)));
    text += printable(fmt::format("{} ({})", origin.repository, licences_of(origin))) + "\n";
  }
  int tasks = 0;
  bool all_written = true;
  for (const FoundModule& module : tree.modules) {
    const std::string name = std::filesystem::path(module.path).replace_extension() / (module.name + ".py");
    const std::string path = std::filesystem::path(settings.output) / name;
    bool is_written = module.fault.empty() && !settings.output.empty();
    try {
      if (is_written) folder.write(name, module.task);
    } catch (const UserError& error) {
      print_progress(fmt::format("warning: not written: {}", error.what()));
      is_written = all_written = false;
    }
    tasks += module.fault.empty() ? 1 : 0;
    json["modules"].push_back({{"name", module.name},
                               {"path", module.path},
                               {"fault", text_or_null(module.fault)},
                               {"as_used", module.is_as_used},
                               {"output", is_written ? Json(path) : Json()}});
    if (settings.verbose && !module.fault.empty()) {
      text += printable(fmt::format("{} in {} is no task: {}", module.name, module.path, module.fault)) + "\n";
    }
  }
  json["tasks"] = tasks;
  text += counted(tree.files, "file");
  for (const auto& [language, count] : tree.kernels) text += ", " + counted(count, language + " kernel");
  if (tree.kernels.empty()) text += ", no kernels";
  if (!tree.modules.empty())
    text += fmt::format("; {} from {}", counted(tasks, "task"), counted(tree.modules.size(), "module"));
  settings.json ? print_json(json) : print(text + "\n");
  return all_written ? kExitPass : kExitUsage;
}

int run_corpus_search(const Settings& settings) {
  const DataSettings& data = settings.data;
  Json listed = Json::array();
  std::string text;
  for (const auto& [excerpt, path, origin] :
       Corpus(corpus_path()).search(join(data.words, " "), data.language, data.most_hits)) {
    listed.push_back({{"name", excerpt.name},
                      {"language", excerpt.language},
                      {"path", path},
                      {"line", excerpt.line},
                      {"repository", origin.repository},
                      {"licences", origin.licences},
                      {"text", excerpt.text}});
    text +=
        fmt::format("{}  {}  {}:{}  ({})\n", excerpt.name, excerpt.language, path, excerpt.line, licences_of(origin));
    if (settings.verbose) text += "\n" + excerpt.text + "\n";
  }
  if (listed.empty()) text = "Nothing matches. `kernelwright corpus add DIR` adds source trees.\n";
  settings.json ? print_json({{"results", listed}}) : print(printable(text));
  return kExitPass;
}

}  // namespace kw
