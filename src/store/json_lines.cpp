#include "store/json_lines.h"

#include <fmt/core.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"

namespace kw {

using Json = nlohmann::ordered_json;

std::vector<Json> read_json_lines(const std::string& path) {
  std::vector<Json> objects;
  if (access(path.c_str(), F_OK) != 0) return objects;
  std::istringstream lines(read_file(path));
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    Json value = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    const size_t first = line.find_first_not_of(" \t\r");
    if (value.is_object()) {
      objects.push_back(std::move(value));
    } else if (first != std::string::npos && line[first] != '{') {
      throw UserError(fmt::format("{}:{}: expected a JSON object on each line; is this the right file?", path, number));
    }
  }
  return objects;
}

std::string json_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace kw
