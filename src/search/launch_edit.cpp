#include "search/launch_edit.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <string_view>

namespace kw {
namespace {

struct Token {
  size_t offset;
  std::string_view text;
};

using Tokens = std::vector<Token>;

/// Offset to the length of what is replaced there, and its replacement.
using Edits = std::map<size_t, std::pair<size_t, std::string>>;

bool in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.'; }

/// Words and single marks. Comments and quotation marks are dropped, so a dictionary's key reads as a name.
Tokens split(std::string_view source) {
  Tokens tokens;
  for (size_t at = 0; at < source.size();) {
    size_t end = at + 1;
    while (in_word(source[at]) && end < source.size() && in_word(source[end])) ++end;
    if (source[at] == '#') {
      end = std::min(source.find('\n', at), source.size());
    } else if (std::string_view(" \t\n\"'").find(source[at]) == std::string_view::npos) {
      tokens.push_back({at, source.substr(at, end - at)});
    }
    at = end;
  }
  return tokens;
}

std::string_view text_at(const Tokens& tokens, size_t index) { return index < tokens.size() ? tokens[index].text : ""; }

/// The first token from `index` on that is one of `marks`, or closes an outer bracket, outside inner brackets.
size_t skip_to(const Tokens& tokens, size_t index, std::string_view marks) {
  for (int depth = 0; index < tokens.size(); ++index) {
    const char mark = tokens[index].text[0];
    const bool closes = mark == ')' || mark == ']' || mark == '}';
    if (depth == 0 && (closes || marks.find(mark) != std::string_view::npos)) break;
    depth += closes ? -1 : static_cast<int>(mark == '(' || mark == '[' || mark == '{');
  }
  return index;
}

/// Finds `name = value`, `name: tl.constexpr = value` and `"name": value`, following one name to another.
void edit_bindings(const Tokens& tokens, std::string_view name, const SettingChange& change, int hops, Edits& edits) {
  const std::string old_value = std::to_string(change.from);
  for (size_t i = 0; i + 2 < tokens.size(); ++i) {
    if (tokens[i].text != name || (tokens[i + 1].text != "=" && tokens[i + 1].text != ":")) continue;
    const size_t at = i + (tokens[i + 2].text.ends_with("constexpr") && text_at(tokens, i + 3) == "=" ? 4 : 2);
    const std::string_view value = text_at(tokens, at);
    if (value == old_value) {
      edits[tokens[at].offset] = {value.size(), std::to_string(change.to)};
    } else if (hops > 0 && value != name && !value.empty() && std::isalpha(static_cast<unsigned char>(value[0])) != 0) {
      edit_bindings(tokens, value, change, hops - 1, edits);
    }
  }
}

/// Sets the keyword in each `kernel[grid](...)`. Only a launch option can be added: an argument may be positional.
Edits edit_launches(const Tokens& tokens, const SettingChange& change) {
  Edits edits;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i].text != change.kernel || text_at(tokens, i + 1) != "[") continue;
    const size_t open = skip_to(tokens, i + 2, "") + 1;
    const size_t close = skip_to(tokens, open + 1, "");
    if (text_at(tokens, open) != "(" || close >= tokens.size()) continue;
    size_t keyword = open + 1;
    while (keyword < close && (tokens[keyword].text != change.name || tokens[keyword + 1].text != "=")) {
      keyword = skip_to(tokens, keyword, ",") + 1;
    }
    const size_t value_end = keyword < close ? skip_to(tokens, keyword, ",") : close;
    const size_t end = tokens[value_end - 1].offset + tokens[value_end - 1].text.size();
    if (keyword + 2 < close) {
      const size_t start = tokens[keyword + 2].offset;
      const std::string old_text(tokens[keyword + 2].text.data(), end - start);
      const bool rounds_up = change.to > change.from && change.to < 2 * change.from && !change.name.starts_with("num_");
      edits[start] = {end - start,
                      rounds_up ? fmt::format("triton.next_power_of_2({})", old_text) : std::to_string(change.to)};
    } else if (change.name.starts_with("num_")) {
      edits[end] = {0, fmt::format("{} {}={}", tokens[close - 1].text == "," ? "" : ",", change.name, change.to)};
    }
  }
  return edits;
}

std::string applied(std::string source, const Edits& edits) {
  for (auto edit = edits.rbegin(); edit != edits.rend(); ++edit)
    source.replace(edit->first, edit->second.first, edit->second.second);
  return source;
}

}  // namespace

std::vector<std::string> ways_to_change(const std::string& source, const SettingChange& change) {
  const Tokens tokens = split(source);
  Edits narrow;
  edit_bindings(tokens, change.name, change, 2, narrow);
  if (narrow.empty()) narrow = edit_launches(tokens, change);
  Edits wide;
  for (const Token& token : change.name.starts_with("num_") ? Tokens{} : tokens) {
    if (token.text == std::to_string(change.from)) wide[token.offset] = {token.text.size(), std::to_string(change.to)};
  }
  std::vector<std::string> ways;
  if (!narrow.empty()) ways.push_back(applied(source, narrow));
  if (!wide.empty() && wide != narrow) ways.push_back(applied(source, wide));
  return ways;
}

}  // namespace kw
