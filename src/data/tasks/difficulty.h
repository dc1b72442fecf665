#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace kw {

/// What a kernel for an operator must do: map each element, combine or move many, or contract and normalise.
enum class OperatorWeight { light, medium, heavy };

/// By its name, as `operators_in` gives it.
OperatorWeight weight_of(const std::string& name);

struct Difficulty {
  std::vector<std::string> operators;
  int heavy = 0;
  bool has_3d = false;
  double score = 0;  ///< from 1, and below 10
  int level = 0;     ///< 1 to 3
};

Difficulty difficulty_of(std::vector<std::string> operators);

/// `difficulty_level`, `difficulty_score`, `has_3d`, `heavy_ops` and `num_ops`.
nlohmann::ordered_json difficulty_json(const Difficulty& difficulty);

}  // namespace kw
