#include "search/repair/launch_edit.h"

#include <fmt/core.h>

#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

namespace kw {
namespace {

/// The values that `name` is given: by an assignment, as a keyword, as a default, or as a dictionary's key.
std::vector<PythonNode> values_of(PythonNode root, std::string_view name) {
  std::vector<PythonNode> values;
  for (const PythonNode node : root.all()) {
    const PythonNode parent = node.parent();
    if (node.is("pair") && node["key"].child(1).text() == name) values.push_back(node["value"]);
    if (node.field() == "name" && node.text() == name) values.push_back(parent["value"]);
    if (node.field() != "left" || !parent.is("assignment")) continue;
    if (node.text() == name) values.push_back(parent["right"]);
    const std::vector<PythonNode> targets = node.is("pattern_list") ? node.children() : std::vector<PythonNode>{};
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i].text() == name) values.push_back(parent["right"].child(i));
    }
  }
  return values;
}

/// Follows one name to another, `hops` times.
void edit_bindings(PythonNode root, std::string_view name, const SettingChange& change, int hops, TextEdits& edits) {
  for (const PythonNode value : values_of(root, name)) {
    if (value.text() == std::to_string(change.from)) {
      edits.push_back(replacing(value, std::to_string(change.to)));
    } else if (hops > 0 && value.text() != name && !dotted_name(value).empty()) {
      edit_bindings(root, value.text(), change, hops - 1, edits);
    }
  }
}

/// Sets the keyword in each `kernel[grid](...)`. Only a launch option can be added: an argument may be positional.
TextEdits edit_launches(PythonNode root, const SettingChange& change) {
  const bool is_option = change.name.starts_with("num_");
  const bool rounds_up = change.to > change.from && change.to < 2 * change.from && !is_option;
  TextEdits edits;
  for (const PythonNode call : root.all("call")) {
    const PythonNode old = argument_of(call, change.name);
    if (call["function"]["value"].text() != change.kernel || !(old || is_option)) continue;
    edits.push_back(
        setting_keyword(call, change.name,
                        rounds_up ? fmt::format("triton.next_power_of_2({})", old.text()) : std::to_string(change.to)));
  }
  return edits;
}

}  // namespace

std::vector<std::string> edits_for(const std::string& source, const SettingChange& change) {
  const PythonTree tree(source);
  TextEdits narrow;
  edit_bindings(tree.root(), change.name, change, 2, narrow);
  if (narrow.empty()) narrow = edit_launches(tree.root(), change);
  TextEdits wide;
  for (const PythonNode number : tree.root().all("integer")) {
    if (!change.name.starts_with("num_") && number.text() == std::to_string(change.from))
      wide.push_back(replacing(number, std::to_string(change.to)));
  }
  std::vector<std::string> texts;
  for (const TextEdits& edits : {narrow, wide}) {
    std::string text = edited(source, edits);
    if (!edits.empty() && (texts.empty() || text != texts[0])) texts.push_back(std::move(text));
  }
  return texts;
}

}  // namespace kw
