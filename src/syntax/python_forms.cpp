#include "syntax/python_forms.h"

namespace kw {

PythonNode definition_in(PythonNode statement) {
  if (statement.is("decorated_definition")) return statement["definition"];
  return statement.is("function_definition") || statement.is("class_definition") ? statement : PythonNode();
}

std::string dotted_name(PythonNode expression) {
  PythonNode first = expression;
  while (first.is("attribute")) first = first["object"];
  std::string name;
  for (const PythonNode token : first.is("identifier") ? expression.tokens() : std::vector<PythonNode>{}) {
    name += token.text();
  }
  return name;
}

std::string_view last_word(PythonNode expression) {
  return expression.is("identifier") ? expression.text() : expression["attribute"].text();
}

PythonNode argument_of(PythonNode call, std::string_view keyword, size_t position) {
  for (const PythonNode argument : call["arguments"].children()) {
    if (!argument.is("keyword_argument")) {
      if (position-- == 0) return argument;
    } else if (argument["name"].text() == keyword) {
      return argument["value"];
    }
  }
  return {};
}

bool is_label(PythonNode identifier) {
  return identifier.field() == "attribute" ||
         (identifier.field() == "name" && identifier.parent().is("keyword_argument"));
}

bool is_bound_here(PythonNode identifier) {
  const PythonNode parent = identifier.parent();
  if (identifier.field() == "name") return !parent.is("keyword_argument");
  if (identifier.field() == "left") {
    return parent.is("assignment") || parent.is("for_statement") || parent.is("for_in_clause");
  }
  return parent.is("pattern_list") || parent.is("tuple_pattern") || parent.is("list_pattern") ||
         parent.is("list_splat_pattern") || parent.is("dictionary_splat_pattern") || parent.is("as_pattern_target") ||
         parent.is("parameters") || parent.is("lambda_parameters") || parent.is("typed_parameter");
}

std::vector<std::string_view> assigned_names(PythonNode statement) {
  std::vector<std::string_view> names;
  for (PythonNode link = statement.child(0); link.is("assignment") && link["right"]; link = link["right"]) {
    for (const PythonNode name : link["left"].all("identifier")) {
      if (is_bound_here(name)) names.push_back(name.text());
    }
  }
  return names;
}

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

bool is_import(PythonNode node) {
  return node.is("import_statement") || node.is("import_from_statement") || node.is("future_import_statement");
}

std::string PythonImport::name() const { return !alias.empty() ? alias : member.empty() ? package() : member; }

std::vector<PythonImport> imports_in(PythonNode node) {
  std::vector<PythonImport> found;
  for (const PythonNode statement : node.all()) {
    if (!is_import(statement)) continue;
    const std::string from(statement.is("future_import_statement") ? "__future__" : statement["module_name"].text());
    for (const PythonNode item : statement.children()) {
      if (item.field() != "name" && !item.is("wildcard_import")) continue;
      const std::string name((item.is("aliased_import") ? item["name"] : item).text());
      const std::string alias(item["alias"].text());
      found.push_back({statement, from.empty() ? name : from, from.empty() ? "" : name, alias});
    }
  }
  return found;
}

}  // namespace kw
