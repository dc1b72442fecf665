#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

/// Hands out Python identifiers that differ from each other, from keywords, and from what emitted files import.
class Identifiers {
 public:
  void reserve(const std::string& name) { taken_.insert(name); }
  /// Keeps every word of this Python from being shadowed.
  void reserve_words(const std::string& code);
  /// `wanted`, or that with a number after it.
  std::string fresh(const std::string& wanted) { return *taken_.insert(first_free(wanted)).first; }
  /// What `fresh` would give.
  std::string first_free(const std::string& wanted);
  bool is_taken(const std::string& name) const;

 private:
  std::set<std::string> taken_;
  std::map<std::string, int> last_number_;
};

/// "(3,)", "(2, 3)".
std::string python_tuple(const Shape& numbers);
std::string python_tuple(const FixedShape& numbers);
/// "torch.float32"
std::string torch_type(DType dtype);
std::string python_literal(const Scalar& value);
/// `text` as a string literal.
std::string python_string(std::string_view text);

/// `head(arguments)tail` at an indent, over several lines if it would not fit in one.
std::string call_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& arguments,
                       const std::string& tail = "");
/// `head[items]tail`, likewise.
std::string list_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& items,
                       const std::string& tail = "");
/// `head{items}tail`, likewise.
std::string dict_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& items,
                       const std::string& tail = "");

}  // namespace kw
