#include "judge/reply/python_names.h"

#include <algorithm>

#include "syntax/python_forms.h"

namespace kw {
namespace {

void add_statement(PythonNode statement, GlobalNames& names) {
  std::set<std::string> bound;
  std::set<std::string> read;
  for (const PythonImport& imported : imports_in(statement)) bound.insert(imported.name());
  for (const PythonNode node : statement.all()) {
    names.has_ellipsis |= (node.kind().ends_with("_statement") || node.is("ERROR")) && node.text().ends_with("...");
    const bool is_imported = node.parent().is("dotted_name") || node.parent().is("aliased_import");
    if (node.is("identifier") && !is_label(node) && !is_imported)
      (is_bound_here(node) ? bound : read).emplace(node.text());
  }
  if (!definition_in(statement)) names.defined.insert(bound.begin(), bound.end());
  std::set_difference(read.begin(), read.end(), bound.begin(), bound.end(),
                      std::inserter(names.used, names.used.end()));
}

}  // namespace

GlobalNames global_names(std::string_view code) {
  GlobalNames names;
  const PythonTree tree{std::string(code)};
  for (const PythonNode statement : tree.statements()) add_statement(statement, names);
  // By their tokens, so that one with a syntax error is found too, and the error reported.
  const std::vector<PythonNode> tokens = tree.root().tokens();
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    const size_t at = tokens[i].begin();
    if ((tokens[i].text() != "def" && tokens[i].text() != "class") || (at > 0 && code[at - 1] != '\n')) continue;
    names.defined.emplace(tokens[i + 1].text());
    names.definitions.emplace(tokens[i + 1].text());
  }
  return names;
}

}  // namespace kw
