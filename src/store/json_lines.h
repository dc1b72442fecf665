#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace kw {

/// The objects in an append-only JSON Lines file; none if it does not exist yet. A line that a crash cut short is
/// passed over. A file that is not JSON Lines is a UserError, so that nothing is ever appended to it.
std::vector<nlohmann::ordered_json> read_json_lines(const std::string& path);

/// One line of JSON. Bytes that are not UTF-8, as a file name or a compiler's message may hold, are replaced.
std::string json_line(const nlohmann::ordered_json& value);

}  // namespace kw
