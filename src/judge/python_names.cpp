#include "judge/python_names.h"

#include <algorithm>
#include <vector>

#include "base/lines.h"
#include "base/words.h"

namespace kw {
namespace {

struct Token {
  std::string text;
  int depth = 0;  ///< of the brackets around it

  bool is_name() const { return is_in_word(text[0]); }
};

/// A statement, which may go on over several lines.
struct LogicalLine {
  bool is_indented = false;
  std::vector<Token> tokens;
};

size_t token_length(std::string_view rest) {
  if (is_in_word(rest[0])) return std::find_if_not(rest.begin(), rest.end(), is_in_word) - rest.begin();
  if (rest.starts_with("...")) return 3;
  const bool takes_equals = std::string_view("=<>!+-*/%&|^@").find(rest[0]) != std::string_view::npos;
  return takes_equals && rest.substr(1).starts_with('=') ? 2 : 1;
}

std::vector<LogicalLine> logical_lines(std::string_view code) {
  std::vector<LogicalLine> found;
  LiteralMask mask;
  int depth = 0;
  bool goes_on = false;
  for (const std::string& line : lines_of(std::string(code))) {
    if (!goes_on) found.push_back({line.starts_with(' ') || line.starts_with('\t')});
    const std::string bare = mask.apply(line);
    for (size_t at = 0; (at = bare.find_first_not_of(" \t\\", at)) != std::string::npos;) {
      const char first = bare[at];
      const size_t length = token_length(std::string_view(bare).substr(at));
      if (first == ')' || first == ']' || first == '}') depth = std::max(0, depth - 1);
      found.back().tokens.push_back({bare.substr(at, length), depth});
      if (first == '(' || first == '[' || first == '{') ++depth;
      at += length;
    }
    goes_on = depth > 0 || !mask.open_quotes().empty() || bare.ends_with('\\');
  }
  std::erase_if(found, [](const LogicalLine& line) { return line.tokens.empty(); });
  return found;
}

/// The names that one top-level statement binds and reads, at any depth.
struct StatementNames {
  std::set<std::string> bound;
  std::set<std::string> read;

  void add(const std::vector<Token>& tokens) {
    const auto text = [&](size_t i) { return i < tokens.size() ? std::string_view(tokens[i].text) : ""; };
    const bool imports = text(0) == "import" || text(0) == "from";
    size_t targets_end = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens[i].depth == 0 && text(i) == "=") targets_end = i;
    }
    bool among_targets = false;  // of a `for` or a `lambda`
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::string_view before = text(i - 1);
      const std::string_view after = text(i + 1);
      const int depth = tokens[i].depth;
      among_targets = (among_targets || before == "for" || before == "lambda") && text(i) != "in" && text(i) != ":";
      if (!tokens[i].is_name() || before == ".") continue;
      const bool is_listed = before == "(" || before == "," || before == "*";
      const bool is_imported = imports && (is_listed || before == "import") && !is_renamed(tokens, i);
      const bool is_parameter = text(0) == "def" && depth == 1 && is_listed;
      const bool is_assigned = i < targets_end && depth == 0 && (after == "=" || after == "," || after == ":");
      const bool is_announced = before == "def" || before == "class" || before == "as";
      if (is_imported || is_parameter || is_assigned || is_announced || among_targets) {
        bound.insert(tokens[i].text);
      } else if (!imports && !(depth > 0 && after == "=")) {
        read.insert(tokens[i].text);
      }
    }
  }

  /// As `torch` is in `import torch.nn as nn`.
  static bool is_renamed(const std::vector<Token>& tokens, size_t i) {
    while (i + 1 < tokens.size() && tokens[i + 1].text == ".") i += 2;
    return i + 1 < tokens.size() && tokens[i + 1].text == "as";
  }
};

}  // namespace

std::string LiteralMask::apply(std::string_view line) {
  std::string bare(line.size(), ' ');
  for (size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    if (quotes_.empty()) {
      if (c == '#') break;
      if (c != '"' && c != '\'') {
        bare[at] = c;
        continue;
      }
      quotes_.assign(line.substr(at, 3) == std::string(3, c) ? 3 : 1, c);
      at += quotes_.size() - 1;
    } else if (c == '\\') {
      ++at;
    } else if (line.substr(at).starts_with(quotes_)) {
      at += quotes_.size() - 1;
      quotes_.clear();
    }
  }
  if (quotes_.size() == 1 && !line.ends_with('\\')) {
    saw_stray_quote_ = true;
    quotes_.clear();
  }
  return bare;
}

GlobalNames global_names(std::string_view code) {
  GlobalNames names;
  const std::vector<LogicalLine> lines = logical_lines(code);
  for (size_t next = 0; next < lines.size();) {
    const std::vector<Token>& head = lines[next].tokens;
    StatementNames statement;
    do {
      statement.add(lines[next].tokens);
      names.has_ellipsis |= lines[next].tokens.back().text == "...";
    } while (++next < lines.size() && lines[next].is_indented);
    if (head.size() > 1 && (head[0].text == "def" || head[0].text == "class")) {
      names.defined.insert(head[1].text);
      names.definitions.insert(head[1].text);
    } else {
      names.defined.insert(statement.bound.begin(), statement.bound.end());
    }
    std::set_difference(statement.read.begin(), statement.read.end(), statement.bound.begin(), statement.bound.end(),
                        std::inserter(names.used, names.used.end()));
  }
  return names;
}

}  // namespace kw
