#include "data/tasks/difficulty.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

namespace kw {

namespace {

constexpr double kMedium = 1.2;
constexpr double kHeavy = 2.75;
constexpr double kFor3d = 1.5;
constexpr double kLevel2 = 3;
constexpr double kLevel3 = 7;
constexpr double kMost = 10;

/// They fuse into one loop, so each adds less than the last, and all together less than one heavy operator.
double points_for_light(int count) { return 2.7 * count / (count + 2); }

/// Points as they are up to the last level, and from there a curve that nears the most without reaching it.
double score_for(double points) {
  const double excess = points - kLevel3;
  return excess <= 0 ? points : kLevel3 + (kMost - kLevel3) * excess / (excess + 4);
}

/// "nn.BatchNorm3d" and "F.batch_norm" both start "batchnorm".
std::string plain_name(const std::string& name) {
  std::string plain;
  for (const unsigned char c : name.substr(name.rfind('.') + 1)) {
    if (c != '_') plain += static_cast<char>(std::tolower(c));
  }
  return plain;
}

}  // namespace

OperatorWeight weight_of(const std::string& name) {
  const std::string plain = plain_name(name);
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(), [&](auto part) { return plain.find(part) != std::string::npos; });
  };
  const auto is = [&](std::initializer_list<std::string_view> words) {
    return std::find(words.begin(), words.end(), plain) != words.end();
  };
  if (has({"conv", "matmul", "attention", "transformer", "lstm", "gru", "rnn", "batchnorm", "instancenorm", "groupnorm",
           "layernorm", "rmsnorm"}) ||
      is({"linear", "lazylinear", "bilinear", "mm", "bmm", "addmm", "addbmm", "baddbmm", "einsum", "tensordot"})) {
    return OperatorWeight::heavy;
  }
  if (has({"pool",   "loss",  "entropy",    "softm",   "norm",     "sum",    "mean",     "prod", "sort",
           "topk",   "index", "gather",     "scatter", "embed",    "onehot", "fold",     "cum",  "median",
           "kthval", "dist",  "similarity", "sample",  "interpol", "argm",   "quantile", "fft",  "kldiv"}) ||
      is({"max", "min", "amax", "amin", "var", "std", "any", "all", "dot", "vecdot", "mv", "inner", "trapezoid"})) {
    return OperatorWeight::medium;
  }
  return OperatorWeight::light;
}

Difficulty difficulty_of(std::vector<std::string> operators) {
  Difficulty difficulty{std::move(operators)};
  std::array<int, 3> counts{};
  for (const std::string& name : difficulty.operators) {
    ++counts.at(static_cast<size_t>(weight_of(name)));
    difficulty.has_3d |= plain_name(name).find("3d") != std::string::npos;
  }
  const auto [light, medium, heavy] = counts;
  const double points =
      1 + points_for_light(light) + kMedium * medium + kHeavy * heavy + (difficulty.has_3d ? kFor3d : 0);
  difficulty.heavy = heavy;
  difficulty.score = std::round(100 * score_for(points)) / 100;
  difficulty.level = difficulty.score >= kLevel3 ? 3 : difficulty.score >= kLevel2 ? 2 : 1;
  return difficulty;
}

nlohmann::ordered_json difficulty_json(const Difficulty& difficulty) {
  return {{"difficulty_level", "L" + std::to_string(difficulty.level)},
          {"difficulty_score", difficulty.score},
          {"has_3d", difficulty.has_3d},
          {"heavy_ops", difficulty.heavy},
          {"num_ops", difficulty.operators.size()}};
}

}  // namespace kw
