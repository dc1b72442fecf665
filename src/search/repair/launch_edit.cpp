#include "search/repair/launch_edit.h"

#include <fmt/core.h>

#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

namespace kw {
namespace {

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
