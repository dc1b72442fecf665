#include "data/difficulty.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

namespace kw {

namespace {

// In hundredths of a point, so that sums are exact.
constexpr int kBase = 100;
constexpr std::array kByWeight{90, 120, 275};
constexpr int kFor3d = 150;
constexpr int kMost = 1000;
constexpr std::array kLevelStarts{300, 700};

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
  int points = kBase;
  for (const std::string& name : difficulty.operators) {
    const OperatorWeight weight = weight_of(name);
    points += kByWeight.at(static_cast<size_t>(weight));
    difficulty.heavy += weight == OperatorWeight::heavy ? 1 : 0;
    difficulty.has_3d |= plain_name(name).find("3d") != std::string::npos;
  }
  points = std::min(kMost, points + (difficulty.has_3d ? kFor3d : 0));
  difficulty.score = points / 100.0;
  difficulty.level = 1 + (points >= kLevelStarts[0] ? 1 : 0) + (points >= kLevelStarts[1] ? 1 : 0);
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
