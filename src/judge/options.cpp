#include "judge/options.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/source_text.h"
#include "syntax/python_forms.h"

namespace kw {
namespace {

constexpr size_t max_source_bytes = size_t{8} << 20;
constexpr std::array<std::string_view, 4> precision_names = {"fp32", "tf32", "bf16", "fp16"};
constexpr std::array<std::string_view, 3> rules_names = {"strict", "kernelbench", "kernelgym"};
constexpr std::array<std::string_view, 4> peer_names = {"compile", "eager_cudnn_benchmark", "compile_cudnn_benchmark",
                                                        "reduce_overhead"};
constexpr std::array<std::string_view, 5> peer_set_names = {"none", "compile", "graphs", "cudnn", "all"};

template <typename Enum, size_t count>
Enum named(std::string_view name, const std::array<std::string_view, count>& names, std::string_view what) {
  std::string known;
  for (size_t i = 0; i < count; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
    known += fmt::format("{}{}", i == 0 ? "" : ", ", names[i]);
  }
  throw UserError(fmt::format("unknown {} '{}': choose from {}", what, name, known));
}

std::string with_plain_newlines(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes.substr(i, 2) != "\r\n") text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  return text;
}

bool is_utf8_text(const std::string& text) {
  const nlohmann::json value = text;
  using Handler = nlohmann::json::error_handler_t;
  return text.find('\0') == std::string::npos &&
         value.dump(-1, ' ', false, Handler::ignore) == value.dump(-1, ' ', false, Handler::replace);
}

}  // namespace

Source read_source(const std::string& path) {
  const std::string bytes = read_file(path);
  if (bytes.size() > max_source_bytes) throw UserError(fmt::format("{}: a source file may have at most 8 MiB", path));
  Source source{path, with_plain_newlines(decode_source(bytes, path))};
  if (!is_utf8_text(source.text)) {
    std::istringstream lines(source.text);
    int number = 1;
    for (std::string line; std::getline(lines, line) && is_utf8_text(line);) ++number;
    throw UserError(fmt::format("{}:{}: this is not UTF-8 text; save the file as UTF-8", path, number));
  }
  return source;
}

bool is_jax(const Task& task) {
  const std::string& text = task.source.text;
  if (text.find("jax") == std::string::npos && text.find("input_shapes") == std::string::npos) return false;
  const PythonTree tree(with_plain_newlines(text));
  bool found = false;
  for (const PythonImport& imported : imports_in(tree.root())) {
    if (imported.package() == "torch") return false;
    found |= imported.package() == "jax";
  }
  for (const PythonNode statement : tree.statements()) {
    for (const std::string_view name : assigned_names(statement)) found |= name == "input_shapes";
  }
  return found;
}

std::string candidate_class(const Task& task) {
  return (task.entry_point.empty() ? "Model" : task.entry_point) + "New";
}

void to_json(nlohmann::json& json, const Task& task) {
  json = {
      {"name", task.source.name},    {"text", with_plain_newlines(task.source.text)}, {"entry_point", task.entry_point},
      {"overrides", task.overrides}, {"precision", name_of(task.precision)},          {"eval", task.is_eval}};
  if (!task.input_shapes.empty()) json["input_shapes"] = task.input_shapes;
  if (task.is_training) json["train"] = true;
  if (is_jax(task)) json["jax"] = true;
}

std::string_view name_of(TaskPrecision precision) { return precision_names.at(static_cast<size_t>(precision)); }
std::string_view name_of(Rules rules) { return rules_names.at(static_cast<size_t>(rules)); }
std::string_view name_of(Peer peer) { return peer_names.at(static_cast<size_t>(peer)); }
TaskPrecision precision_named(std::string_view name) {
  return named<TaskPrecision>(name, precision_names, "precision");
}
Rules rules_named(std::string_view name) { return named<Rules>(name, rules_names, "rules"); }

std::vector<Peer> peers_named(std::string_view name) {
  if (named<size_t>(name, peer_set_names, "peers") == 0) return {};
  std::vector<Peer> peers{Peer::compile};
  if (name == "cudnn" || name == "all")
    peers.insert(peers.end(), {Peer::eager_cudnn_benchmark, Peer::compile_cudnn_benchmark});
  if (name == "graphs" || name == "all") peers.push_back(Peer::reduce_overhead);
  return peers;
}

std::string_view name_of(const std::vector<Peer>& peers) {
  return *std::find_if(peer_set_names.begin(), peer_set_names.end(), [&](std::string_view name) {
    const std::vector<Peer> set = peers_named(name);
    return std::all_of(peers.begin(), peers.end(), [&](Peer it) { return std::count(set.begin(), set.end(), it) > 0; });
  });
}

}  // namespace kw
