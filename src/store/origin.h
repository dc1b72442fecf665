#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kw {

/// Where a task or a source file came from. What is not known is empty.
struct Origin {
  std::string repository;
  std::string link;
  std::string commit;
  std::vector<std::string> licences;  ///< SPDX names
  std::optional<int64_t> stars;
  bool is_synthetic = false;  ///< a rule or a model wrote it
};

/// As JSON, for a database.
std::string origin_text(const Origin& origin);
Origin origin_from(const std::string& text);

}  // namespace kw
