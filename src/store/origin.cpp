#include "store/origin.h"

#include <nlohmann/json.hpp>

#include "store/json_lines.h"

namespace kw {

using Json = nlohmann::ordered_json;

std::string origin_text(const Origin& origin) {
  return json_line({{"repository", origin.repository},
                    {"link", origin.link},
                    {"commit", origin.commit},
                    {"licences", origin.licences},
                    {"stars", origin.stars ? Json(*origin.stars) : Json()},
                    {"synthetic", origin.is_synthetic}});
}

Origin origin_from(const std::string& text) {
  const Json json = Json::parse(text);
  const Json& stars = json.at("stars");
  return {json.at("repository"),
          json.at("link"),
          json.at("commit"),
          json.at("licences"),
          stars.is_null() ? std::nullopt : std::optional(stars.get<int64_t>()),
          json.at("synthetic")};
}

}  // namespace kw
