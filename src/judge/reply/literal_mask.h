#pragma once

#include <string>
#include <string_view>

namespace kw {

/// Follows strings and comments from line to line, in a reply that mixes Python with prose. A parser needs to be
/// told where the code ends, and this finds that.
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

}  // namespace kw
