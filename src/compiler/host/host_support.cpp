#include "compiler/host/host_support.h"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>
#include <string_view>

#include "base/lines.h"
#include "base/text.h"

namespace kw {

namespace {

const Definitions& definitions() {
  static const Definitions table{
#include "host_definitions.inc"
  };
  return table;
}

}  // namespace

CopiedPython host_support(const std::set<std::string>& names) { return definitions_of(names, definitions()); }

const std::vector<std::string>& host_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const Definition& definition : definitions()) all.push_back(definition.name);
    return all;
  }();
  return names;
}

std::string merged_imports(const std::string& lines) {
  constexpr std::array<std::string_view, 5> kPackages{"torch", "triton", "cuda", "jax", "numpy"};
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
