#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// The outline of Python source, read without running it. Any text has one. All views point into the source.
namespace kw {

struct PythonToken {
  std::string_view text;  ///< a name, a number, a whole string, or one other character
  bool is_name = false;

  bool operator==(std::string_view other) const { return text == other; }
};

/// A logical line: brackets, strings and backslashes join physical ones. Blank lines and comments have none.
struct PythonLine {
  std::string_view text;
  int number = 0;
  int indent = 0;
  std::vector<PythonToken> tokens;

  /// Empty past the end, and so before the start.
  PythonToken operator[](size_t position) const { return position < tokens.size() ? tokens[position] : PythonToken{}; }
};

std::vector<PythonLine> python_lines(std::string_view source);

/// A statement with its decorators, its body, and any `else`, `except` or `finally`.
struct PythonStatement {
  std::span<const PythonLine> lines;
  size_t decorators = 0;

  const PythonLine& head() const { return lines[decorators]; }
  std::span<const PythonLine> body() const { return lines.subspan(decorators + 1); }
  std::string_view text() const;
  /// The name after `keyword`, which is "def" or "class"; empty for any other statement.
  std::string_view defines(std::string_view keyword) const { return head()[0] == keyword ? head()[1].text : ""; }
};

/// The outermost statements of `lines`.
std::vector<PythonStatement> statements_in(std::span<const PythonLine> lines);

/// The names that an assignment binds; none for any other line.
std::vector<std::string_view> assigned_names(const PythonLine& line);

/// Reads `a.b.c` from `position`, and leaves that after it.
std::string dotted_name(const PythonLine& line, size_t& position);

}  // namespace kw
