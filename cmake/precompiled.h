// What most files include, parsed once for each layer. The functions make Clang instantiate JSON's templates here too.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <variant>
#include <vector>

template <class Json>
void instantiate_json(Json json) {
  json = {{"parsed", Json::parse(json.dump())}, {"number", json.value("number", 1.0)}};
  json["text"] = json.at("text").template get<std::string>();
  for (const auto& item : json.items()) json.push_back(item.value());
}

inline void instantiate_json() {
  instantiate_json(nlohmann::json());
  instantiate_json(nlohmann::ordered_json());
}
