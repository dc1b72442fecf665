#include "data/tasks/python_text.h"

#include <algorithm>
#include <cctype>

namespace kw {

namespace {

constexpr size_t npos = std::string_view::npos;
constexpr int kTabWidth = 8;

bool is_word_byte(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; }
bool is_quote(char c) { return c == '"' || c == '\''; }

size_t end_of_string(std::string_view source, size_t start) {
  const bool is_triple = source.substr(start, 3) == std::string(3, source[start]);
  const std::string_view quote = source.substr(start, is_triple ? 3 : 1);
  for (size_t at = start + quote.size(); at < source.size(); ++at) {
    if (source.substr(at, quote.size()) == quote) return at + quote.size();
    if (source[at] == '\n' && !is_triple) return at;
    if (source[at] == '\\') ++at;
  }
  return source.size();
}

PythonToken token_at(std::string_view source, size_t start) {
  size_t end = start;
  while (end < source.size() && is_word_byte(source[end])) ++end;
  const std::string_view word = source.substr(start, end - start);
  const bool may_prefix = word.size() <= 2 && word.find_first_not_of("rRbBfFuU") == npos;
  if (may_prefix && end < source.size() && is_quote(source[end])) {
    return {source.substr(start, end_of_string(source, end) - start)};
  }
  if (word.empty()) return {source.substr(start, 1)};
  return {word, std::isdigit(static_cast<unsigned char>(word[0])) == 0};
}

int bracket_step(const PythonToken& token) {
  if (token == "(" || token == "[" || token == "{") return 1;
  return token == ")" || token == "]" || token == "}" ? -1 : 0;
}

}  // namespace

std::vector<PythonLine> python_lines(std::string_view source) {
  std::vector<PythonLine> lines;
  size_t at = source.starts_with("\xEF\xBB\xBF") ? 3 : 0;
  for (int number = 1; at < source.size();) {
    const size_t start = at;
    PythonLine line{.number = number};
    for (; at < source.size() && (source[at] == ' ' || source[at] == '\t'); ++at) {
      line.indent += source[at] == ' ' ? 1 : kTabWidth - line.indent % kTabWidth;
    }
    for (int depth = 0; at < source.size() && (source[at] != '\n' || depth > 0);) {
      if (source[at] == '#') {
        at = std::min(source.find('\n', at), source.size());
      } else if (source[at] == '\\') {
        at = std::min(source.find('\n', at), source.size() - 1) + 1;
      } else if (std::isspace(static_cast<unsigned char>(source[at])) != 0) {
        ++at;
      } else {
        const PythonToken& token = line.tokens.emplace_back(token_at(source, at));
        depth += bracket_step(token);
        at += token.text.size();
      }
    }
    line.text = source.substr(start, ++at - start);
    number += static_cast<int>(std::count(line.text.begin(), line.text.end(), '\n'));
    if (!line.tokens.empty()) lines.push_back(std::move(line));
  }
  return lines;
}

std::string_view PythonStatement::text() const { return {lines.front().text.begin(), lines.back().text.end()}; }

std::vector<PythonStatement> statements_in(std::span<const PythonLine> lines) {
  std::vector<PythonStatement> statements;
  while (!lines.empty()) {
    size_t decorators = 0;
    while (decorators + 1 < lines.size() && lines[decorators][0] == "@") ++decorators;
    const auto continues = [&](const PythonLine& line) {
      return line.indent > lines[0].indent || line[0] == "else" || line[0] == "elif" || line[0] == "except" ||
             line[0] == "finally";
    };
    size_t end = decorators + 1;
    while (end < lines.size() && continues(lines[end])) ++end;
    statements.push_back({lines.first(end), decorators});
    lines = lines.subspan(end);
  }
  return statements;
}

std::vector<std::string_view> assigned_names(const PythonLine& line) {
  std::vector<std::string_view> names;
  size_t settled = 0;
  for (size_t i = 0; i < line.tokens.size(); ++i) {
    const PythonToken token = line[i];
    const bool is_annotated = i == 1 && token == ":" && std::count(line.tokens.begin(), line.tokens.end(), "=") > 0;
    if (is_annotated) return names;
    if (token == "=" && line[i + 1] != "=") {
      settled = names.size();
    } else if (token.is_name && !line[i - 1].is_name) {
      names.push_back(token.text);
    } else if (token != "," && token != ")" && (token != "(" || line[i - 1].is_name)) {
      break;
    }
  }
  names.resize(settled);
  return names;
}

std::string dotted_name(const PythonLine& line, size_t& position) {
  std::string name(line[position++].text);
  for (; line[position] == "." && line[position + 1].is_name; position += 2) {
    name.append(".").append(line[position + 1].text);
  }
  return name;
}

}  // namespace kw
