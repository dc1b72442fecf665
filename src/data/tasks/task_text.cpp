#include "data/tasks/task_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "data/formats/claim.h"
#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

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

/// In the order of their opening brackets.
std::vector<PythonNode> calls_in(PythonNode node) {
  std::vector<PythonNode> calls = node.all("call");
  std::sort(calls.begin(), calls.end(), [](auto a, auto b) { return a["function"].end() < b["function"].end(); });
  return calls;
}

/// "F.gelu", or ".flip" for a method of what is no name.
std::string callee_of(PythonNode call) {
  const std::string name = dotted_name(call["function"]);
  return name.empty() && call["function"].is("attribute") ? fmt::format(".{}", last_word(call["function"])) : name;
}

std::string with_newline(std::string_view text) { return std::string(text) + (text.ends_with('\n') ? "" : "\n"); }

}  // namespace

std::string settled_text(const Task& task) {
  if (task.overrides.empty()) return task.source.text + judged_with(task);
  const PythonTree tree(task.source.text);
  const std::vector<PythonNode> statements = tree.statements();
  TextEdits edits;
  for (size_t i = 0; i < statements.size(); ++i) {
    const PythonNode statement = statements[i];
    const std::vector<std::string_view> names = assigned_names(statement);
    std::string added;
    for (const std::string_view name : names) {
      const auto value = task.overrides.find(std::string(name));
      if (value != task.overrides.end()) added += fmt::format("{} = {}\n", name, value->second);
    }
    if (added.empty()) continue;
    const TextEdit lines = replacing_lines(statement, added);
    const bool is_alone = (i == 0 || statements[i - 1].end() < lines.begin) &&
                          (i + 1 == statements.size() || statements[i + 1].begin() >= lines.end);
    const bool is_only_target = names.size() == 1 && statement.child(0)["left"].is("identifier");
    edits.push_back(is_alone && is_only_target
                        ? lines
                        : inserting(lines.end, (statement.lines().ends_with('\n') ? "" : "\n") + added));
  }
  return edited(task.source.text, edits) + judged_with(task);
}

std::string entry_point_in(const Task& task) {
  if (!task.entry_point.empty()) return task.entry_point;
  const bool is_function = is_jax(task);
  const PythonTree tree(task.source.text);
  std::string last = "Model";
  for (const PythonNode statement : tree.statements()) {
    const PythonNode definition = definition_in(statement);
    const std::string_view name = definition["name"].text();
    if (definition.is("class_definition") && name == "Model") return "Model";
    if (definition[is_function ? "parameters" : "superclasses"] && !name.starts_with("get_")) last = name;
  }
  return last;
}

std::string in_kernelbook_dialect(const std::string& source) {
  const PythonTree tree(source);
  for (const PythonNode statement : tree.statements()) {
    if (definition_in(statement)["name"].text() != "get_init_inputs") continue;
    TextEdits edits;
    for (const PythonNode returned : statement.all("return_statement")) {
      const PythonNode value = returned.child(0);
      if (!value || (value.children().size() == 2 && value.child(1).is("dictionary"))) continue;
      edits.push_back(replacing(value, value.is("list") || value.is("list_comprehension")
                                           ? fmt::format("[{}, {{}}]", value.text())
                                           : fmt::format("[list(({}) or []), {{}}]", value.text())));
    }
    return edited(source, edits);
  }
  return with_newline(source) + "\n\ndef get_init_inputs():\n    return [[], {}]\n";
}

std::string in_ascend_dialect(const std::string& source, bool for_ascend) {
  if (imports(source, "torch_npu") == for_ascend) return source;
  const PythonTree tree(source);
  for (const PythonImport& imported : imports_in(tree.root())) {
    const PythonNode statement = imported.statement;
    if (statement.parent() != tree.root()) continue;
    if (for_ascend && imported.package() == "torch")
      return edited(source, {replacing_lines(statement, with_newline(statement.lines()) + "import torch_npu\n")});
    if (!for_ascend && statement.text() == "import torch_npu") return edited(source, {replacing_lines(statement, "")});
  }
  return for_ascend ? "import torch_npu\n" + source : source;
}

std::vector<std::string> operators_in(const std::string& text) {
  const PythonTree tree(text);
  std::map<std::string, std::string> layers;  // "self.conv" to "nn.Conv2d"
  std::vector<std::string> called;
  std::vector<std::string> constructed;
  for (const PythonNode statement : tree.statements()) {
    if (definition_in(statement)["name"].text().starts_with("get_")) continue;
    for (const PythonNode call : calls_in(statement)) {
      if (!call.enclosing("block")) continue;
      const bool in_constructor = call.enclosing("function_definition")["name"].text() == "__init__";
      const std::string callee = callee_of(call);
      const std::string name = layers.contains(callee) ? layers[callee] : operator_called(callee);
      if (name.empty() || (in_constructor && !name.starts_with("nn."))) continue;
      (in_constructor ? constructed : called).push_back(name);
      const std::string target = dotted_name(call.enclosing("assignment")["left"]);
      if (in_constructor && target.starts_with("self.")) layers.emplace(target, name);
    }
  }
  called.insert(called.end(), constructed.begin(), constructed.end());
  std::set<std::string> seen;
  std::erase_if(called, [&](const std::string& name) { return !seen.insert(name).second; });
  return called;
}

bool imports(const std::string& text, std::string_view package) {
  if (text.find(package) == std::string::npos) return false;
  const PythonTree tree(text);
  const std::vector<PythonImport> found = imports_in(tree.root());
  return std::any_of(found.begin(), found.end(), [&](const PythonImport& it) { return it.package() == package; });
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
