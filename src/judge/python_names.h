#pragma once

#include <set>
#include <string>
#include <string_view>

// What can be told of Python text that need not parse, without running a Python.
namespace kw {

/// Follows strings and comments from line to line.
class LiteralMask {
 public:
  /// The line, with spaces in place of its strings and its comment.
  std::string apply(std::string_view line);
  /// The quotes that began a string which is still open; empty if there is none.
  std::string_view open_quotes() const { return quotes_; }
  /// Whether some string ended with its line, as an apostrophe in prose makes one do.
  bool saw_stray_quote() const { return saw_stray_quote_; }

 private:
  std::string quotes_;
  bool saw_stray_quote_ = false;
};

struct GlobalNames {
  std::set<std::string> defined;
  std::set<std::string> definitions;  ///< those of `defined` that are functions or classes
  std::set<std::string> used;         ///< read in a statement that does not bind them; keywords and built-ins too
  bool has_ellipsis = false;          ///< `...` stands for a part that was left out
};

GlobalNames global_names(std::string_view code);

}  // namespace kw
