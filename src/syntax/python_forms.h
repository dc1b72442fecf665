#pragma once

#include <string>
#include <vector>

#include "syntax/python_tree.h"

// The common forms of a syntax tree, read for what they mean.
namespace kw {

/// The function or class that a statement defines, under any decorators; else the empty node.
PythonNode definition_in(PythonNode statement);

/// "a.b.c" for a name or its attributes; empty for any other expression.
std::string dotted_name(PythonNode expression);

/// The last word of a name or an attribute: "load" for `tl.load`.
std::string_view last_word(PythonNode expression);

/// A call's argument, by its keyword or else by its position among those without one.
PythonNode argument_of(PythonNode call, std::string_view keyword, size_t position = SIZE_MAX);

/// Whether an identifier follows a dot or is an argument's keyword, and so names no variable.
bool is_label(PythonNode identifier);

/// Whether an identifier is given its value here, other than by an import.
bool is_bound_here(PythonNode identifier);

/// The names that an assignment statement binds; none for any other statement.
std::vector<std::string_view> assigned_names(PythonNode statement);

/// The values that `name` is given: by an assignment, as a keyword, as a default, or as a dictionary's key.
std::vector<PythonNode> values_of(PythonNode root, std::string_view name);

bool is_import(PythonNode node);

/// One name of an import statement.
struct PythonImport {
  PythonNode statement;
  std::string module;  ///< with any leading dots
  std::string member;  ///< empty for the module itself; "*" for all
  std::string alias;

  /// The name that it binds.
  std::string name() const;
  /// The first word of its module.
  std::string package() const { return module.substr(0, module.find('.')); }
};

/// Of all the statements inside `node`, at any depth.
std::vector<PythonImport> imports_in(PythonNode node);

}  // namespace kw
