#include "compiler/host/host_support.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>
#include <sstream>
#include <string_view>

#include "base/lines.h"
#include "base/text.h"
#include "base/words.h"

namespace kw {

namespace {

/// A top-level statement: an import, or a definition, which two blank lines end.
struct Definition {
  std::string name;
  std::string text;
  bool is_import = false;
};

/// Those that are not attributes.
std::set<std::string> names_in(std::string_view code) {
  std::set<std::string> names;
  for (auto at = code.begin(); (at = std::find_if(at, code.end(), is_in_word)) != code.end();) {
    const auto end = std::find_if_not(at, code.end(), is_in_word);
    if (at == code.begin() || *(at - 1) != '.') names.emplace(at, end);
    at = end;
  }
  return names;
}

/// "from typing import A, B" counts as one statement for each name.
void add_imports(const std::string& line, std::vector<Definition>& all) {
  if (line.starts_with("from kernelwright") || line == "import torch") return;
  const size_t names = line.find("import ") + std::string_view("import ").size();
  for (const std::string& name : names_in(std::string_view(line).substr(names)))
    all.push_back({name, line.substr(0, names) + name + "\n", true});
}

const std::vector<Definition>& definitions() {
  static const std::vector<Definition> table = [] {
    const std::map<std::string_view, std::string> files{
#include "host_texts.inc"
    };
    std::vector<Definition> all{{"math", "import math\n", true}};
    for (const auto& [file, text] : files) {
      size_t end = text.find("\n\n\n");
      for (const std::string& line : lines_of(text.substr(0, end))) {
        if (line.starts_with("import ") || line.starts_with("from ")) add_imports(line, all);
      }
      while (end != std::string::npos) {
        const size_t start = end + 3;
        end = text.find("\n\n\n", start);
        const std::string block = end == std::string::npos ? text.substr(start) : text.substr(start, end + 1 - start);
        size_t name = block.starts_with('@') ? block.find('\n') + 1 : 0;
        if (block.compare(name, 4, "def ") == 0 || block.compare(name, 6, "class ") == 0)
          name = block.find(' ', name) + 1;
        all.push_back({{block.begin() + name, std::find_if_not(block.begin() + name, block.end(), is_in_word)}, block});
      }
    }
    return all;
  }();
  return table;
}

/// The name, and all that its definition leads to.
void add_needed(const std::string& name, std::set<std::string>& needed) {
  const auto& all = definitions();
  const auto found = std::find_if(all.begin(), all.end(), [&](const Definition& it) { return it.name == name; });
  if (found == all.end() || !needed.insert(name).second || found->is_import) return;
  for (const std::string& other : names_in(found->text)) {
    const auto is_used = [&](const char* after) { return found->text.find(other + after) != std::string::npos; };
    // A definition's name may also be a word of a message.
    if (std::isupper(static_cast<unsigned char>(other[0])) != 0 || is_used("(") || is_used("."))
      add_needed(other, needed);
  }
}

}  // namespace

HostSupport host_support(const std::string& code) {
  std::set<std::string> early;
  std::set<std::string> needed;
  for (const Definition& definition : definitions()) {
    const auto has = [&](const std::string& text) { return code.find(text) != std::string::npos; };
    const std::string& name = definition.name;
    if (has("@" + name + "\n")) add_needed(name, early);
    if (definition.is_import ? has(name + ".") && name == "math" : has(name + "(") || has(name + "["))
      add_needed(name, needed);
  }
  HostSupport support;
  for (const auto& [name, text, is_import] : definitions()) {
    if (!early.contains(name) && !needed.contains(name)) continue;
    (is_import ? support.imports : (early.contains(name) ? support.decorators : support.definitions)) +=
        (is_import ? "" : "\n\n") + text;
  }
  return support;
}

const std::vector<std::string>& host_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const Definition& definition : definitions()) all.push_back(definition.name);
    return all;
  }();
  return names;
}

std::string merged_imports(const std::string& lines) {
  constexpr std::array<std::string_view, 4> kPackages{"torch", "triton", "cuda", "jax"};
  // By whether it is a package's, whether it takes names from a module, and the module.
  std::map<std::tuple<bool, bool, std::string>, std::set<std::string>> imports;
  for (const std::string& line : lines_of(lines)) {
    if (line.empty()) continue;
    const bool takes_names = line.starts_with("from ");
    const size_t start = line.find(' ') + 1;
    const size_t names = takes_names ? line.find(" import ") : line.size();
    const std::string module = line.substr(start, names - start);
    const bool is_package =
        std::any_of(kPackages.begin(), kPackages.end(), [&](std::string_view it) { return module.starts_with(it); });
    std::set<std::string>& taken = imports[{is_package, takes_names, module}];
    std::istringstream items(takes_names ? line.substr(names + std::string_view(" import ").size()) : "");
    for (std::string item; std::getline(items >> std::ws, item, ',');) taken.insert(item);
  }
  std::array<std::string, 2> groups;
  for (const auto& [key, taken] : imports) {
    const auto& [is_package, takes_names, module] = key;
    groups.at(is_package ? 1 : 0) +=
        takes_names ? "from " + module + " import " + join(taken, ", ") + "\n" : "import " + module + "\n";
  }
  return groups[0] + (groups[0].empty() ? "" : "\n") + groups[1];
}

}  // namespace kw
