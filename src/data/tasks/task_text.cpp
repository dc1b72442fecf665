#include "data/tasks/task_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "data/formats/claim.h"
#include "data/tasks/python_text.h"

namespace kw {

namespace {

/// Calls that hold, make or describe tensors, and compute nothing from the inputs.
const std::set<std::string_view> kNoOperators{
    "Module", "Parameter", "Sequential", "ModuleList", "ModuleDict", "Tensor",  "Size",  "tensor", "empty",
    "zeros",  "ones",      "full",       "rand",       "randn",      "randint", "eye",   "arange", "no_grad",
    "device", "size",      "dim",        "numel",      "item",       "to",      "cuda",  "float",  "long",
    "append", "items",     "values",     "keys",       "contiguous", "view",    "clone", "detach", "__init__"};

/// Empty if `name(...)` is not an operator.
std::string operator_called(std::string name) {
  for (const auto& [prefix, usual] :
       {std::pair<std::string_view, std::string_view>{"torch.nn.", "nn."}, {"nn.functional.", "F."}}) {
    if (name.starts_with(prefix)) name.replace(0, prefix.size(), usual);
  }
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos || kNoOperators.contains(name.substr(dot + 1))) return "";
  const std::string root = name.substr(0, name.find('.'));
  if (root == "self" || root == "math" || root == "np" || name.starts_with("nn.init.")) return "";
  return root == "nn" || root == "F" || root == "torch" ? name : "torch.Tensor" + name.substr(dot);
}

std::vector<std::string> calls_in(const PythonLine& line) {
  std::vector<std::string> calls;
  for (size_t at = 0; at < line.tokens.size();) {
    const bool is_method = line[at - 1] == ".";
    const bool is_name = line[at].is_name;
    const std::string name = is_name ? dotted_name(line, at) : std::string(line[at++].text);
    if (is_name && line[at] == "(") calls.push_back(is_method ? "." + name : name);
  }
  return calls;
}

std::string with_newline(std::string_view text) { return std::string(text) + (text.ends_with('\n') ? "" : "\n"); }

}  // namespace

std::string settled_text(const Task& task) {
  std::string text = task.source.text;
  const std::vector<PythonLine> lines = python_lines(task.source.text);
  for (auto line = lines.rbegin(); line != lines.rend(); ++line) {
    const std::vector<std::string_view> names = assigned_names(*line);
    std::string added;
    for (const std::string_view name : names) {
      const auto value = task.overrides.find(std::string(name));
      if (line->indent == 0 && value != task.overrides.end()) added += fmt::format("{} = {}\n", name, value->second);
    }
    if (added.empty()) continue;
    text.replace(line->text.data() - task.source.text.data(), line->text.size(),
                 (names.size() == 1 && (*line)[1] != "," ? "" : with_newline(line->text)) + added);
  }
  return text + judged_with(task);
}

std::string entry_point_in(const Task& task) {
  if (!task.entry_point.empty()) return task.entry_point;
  const std::string_view keyword = is_jax(task) ? "def" : "class";
  std::string last = "Model";
  for (const PythonLine& line : python_lines(task.source.text)) {
    if (line.indent > 0) continue;
    if (line[0] == "class" && line[1] == "Model") return "Model";
    if (line[0] == keyword && line[2] == "(" && !line[1].text.starts_with("get_")) last = line[1].text;
  }
  return last;
}

std::string in_kernelbook_dialect(const std::string& source) {
  const std::vector<PythonLine> lines = python_lines(source);
  for (const PythonStatement& statement : statements_in(lines)) {
    if (statement.defines("def") != "get_init_inputs") continue;
    std::string text = source;
    for (auto line = statement.lines.rbegin(); line != statement.lines.rend(); ++line) {
      const auto keyword = std::find(line->tokens.begin(), line->tokens.end(), "return");
      if (keyword >= line->tokens.end() - 1 || (*line)[line->tokens.size() - 2] == "}") continue;
      const std::string_view value(keyword[1].text.begin(), line->tokens.back().text.end());
      const bool is_list = value.starts_with('[') && value.ends_with(']');
      text.replace(value.data() - source.data(), value.size(),
                   is_list ? fmt::format("[{}, {{}}]", value) : fmt::format("[list(({}) or []), {{}}]", value));
    }
    return text;
  }
  return with_newline(source) + "\n\ndef get_init_inputs():\n    return [[], {}]\n";
}

std::string in_ascend_dialect(const std::string& source, bool for_ascend) {
  if (imports(source, "torch_npu") == for_ascend) return source;
  std::string text = source;
  for (const PythonLine& line : python_lines(source)) {
    const auto start = static_cast<size_t>(line.text.data() - source.data());
    if (line.indent > 0 || (line[0] != "import" && line[0] != "from")) continue;
    if (for_ascend && line[1] == "torch") return text.insert(start + line.text.size(), "import torch_npu\n");
    if (!for_ascend && line[1] == "torch_npu" && line.tokens.size() == 2) return text.erase(start, line.text.size());
  }
  return for_ascend ? "import torch_npu\n" + text : text;
}

std::vector<std::string> operators_in(const std::string& text) {
  const std::vector<PythonLine> lines = python_lines(text);
  std::map<std::string, std::string> layers;  // "self.conv" to "nn.Conv2d"
  std::vector<std::string> called;
  std::vector<std::string> constructed;
  for (const PythonStatement& statement : statements_in(lines)) {
    if (statement.body().empty() || statement.defines("def").starts_with("get_")) continue;
    bool in_constructor = false;
    for (const PythonLine& line : statement.body()) {
      if (line[0] == "def") in_constructor = line[1] == "__init__";
      for (const std::string& call : calls_in(line)) {
        const std::string name = layers.contains(call) ? layers[call] : operator_called(call);
        if (name.empty() || (in_constructor && !name.starts_with("nn."))) continue;
        (in_constructor ? constructed : called).push_back(name);
        if (in_constructor && line[0] == "self") layers.emplace(fmt::format("self.{}", line[2].text), name);
      }
    }
  }
  called.insert(called.end(), constructed.begin(), constructed.end());
  std::set<std::string> seen;
  std::erase_if(called, [&](const std::string& name) { return !seen.insert(name).second; });
  return called;
}

bool imports(const std::string& text, std::string_view package) {
  if (text.find(package) == std::string::npos) return false;
  const std::vector<PythonLine> lines = python_lines(text);
  return std::any_of(lines.begin(), lines.end(), [&](const PythonLine& line) {
    return (line[0] == "import" || line[0] == "from") &&
           std::count(line.tokens.begin(), line.tokens.end(), package) > 0;
  });
}

std::string language_of(Target target) {
  if (target == Target::Cuda) return "CUDA";
  if (target == Target::Pallas) return "Pallas";
  return target == Target::Ascend ? "Triton-Ascend" : "Triton";
}

Target target_in(const std::string& candidate) {
  const auto has = [&](std::string_view word) { return candidate.find(word) != std::string::npos; };
  if (imports(candidate, "jax")) return Target::Pallas;
  if (imports(candidate, "torch_npu") || has("multibuffer")) return Target::Ascend;
  return has("__global__") ? Target::Cuda : Target::Triton;
}

}  // namespace kw
