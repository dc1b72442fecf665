#include "app/cli/build_folder.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kLedger = "/built.jsonl";

std::string lock_file_in(const std::string& folder) {
  make_parent_folder(folder + kLedger);
  return folder + "/.kernelwright-lock";
}

}  // namespace

BuildFolder::BuildFolder(const std::string& path, const SynthesisOptions& options)
    : path_(path),
      options_(options),
      lock_(lock_file_in(path), O_RDWR | O_CREAT, "write in " + path),
      files_(path + "/tasks") {
  if (!lock_.lock(/*waits=*/false)) throw UserError("another run is building " + path);
  for (const Json& line : read_json_lines(path_ + kLedger)) {
    if (!line.contains("graph")) throw UserError(path_ + kLedger + " is not a build's; give -o another name");
    if (line.at("seed") == options.seed && line.at("small") == options.is_small) continue;
    throw UserError(fmt::format("{} holds {} tasks of --seed {}; give -o another name", path,
                                line.at("small") == true ? "small" : "full-size", line.at("seed").dump()));
  }
}

std::vector<BuiltTask> BuildFolder::finished(Archive& archive) const {
  std::map<uint64_t, BuiltTask> by_graph;
  for (const Json& line : read_json_lines(path_ + kLedger)) {
    BuiltTask task{line.at("graph"), {line.at("task"), line.at("text")}, line.at("attempts")};
    const auto is_kept = [&](int64_t number) {
      return archive.find(number).value_or(Attempt{}).task_source == task.source.text;
    };
    if (std::all_of(task.attempts.begin(), task.attempts.end(), is_kept)) by_graph[task.graph] = task;
  }
  std::vector<BuiltTask> tasks;
  tasks.reserve(by_graph.size());
  for (auto& [graph, task] : by_graph) tasks.push_back(std::move(task));
  return tasks;
}

void BuildFolder::write_task(const Source& task) { files_.write(task.name, task.text); }

void BuildFolder::finish(const BuiltTask& task) {
  append_line(path_ + kLedger, json_line({{"graph", task.graph},
                                          {"seed", options_.seed},
                                          {"small", options_.is_small},
                                          {"task", task.source.name},
                                          {"attempts", task.attempts},
                                          {"text", task.source.text}}));
}

}  // namespace kw
