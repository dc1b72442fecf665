#include "compiler/host/definitions.h"

#include <algorithm>

#include "base/words.h"

namespace kw {

namespace {

void add_needed(const std::string& name, const Definitions& table, std::set<std::string>& needed) {
  const auto found = std::ranges::find(table, name, &Definition::name);
  if (found == table.end() || !needed.insert(name).second) return;
  for (const std::string& other : found->reads) add_needed(other, table, needed);
}

}  // namespace

CopiedPython definitions_of(const std::set<std::string>& names, const Definitions& table) {
  std::set<std::string> needed;
  for (const std::string& name : names) add_needed(name, table, needed);
  CopiedPython copied;
  for (const Definition& definition : table) {
    if (!needed.contains(definition.name)) continue;
    (definition.is_import ? copied.imports : copied.definitions) +=
        (definition.is_import ? "" : "\n\n") + definition.text;
  }
  return copied;
}

CopiedPython definitions_in(std::string_view code, const Definitions& table) {
  constexpr std::string_view kQuotes = R"(""")";
  std::set<std::string> names;
  for (size_t at = 0, end = 0; at < code.size(); at = end) {
    if (code.substr(at).starts_with(kQuotes)) {
      end = std::min(code.find(kQuotes, at + kQuotes.size()), code.size()) + kQuotes.size();
      continue;
    }
    end = std::find_if_not(code.begin() + at + 1, code.end(), is_in_word) - code.begin();
    if (!is_in_word(code[at]) && code[at] != '.') end = at + 1;
    if (is_in_word(code[at])) names.emplace(code.substr(at, end - at));
  }
  return definitions_of(names, table);
}

}  // namespace kw
