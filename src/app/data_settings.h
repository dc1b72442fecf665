#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/formats/export_options.h"
#include "data/generation_options.h"

namespace kw {

struct BenchSettings {
  std::optional<double> time_limit_s;
  std::string redo;  ///< "", "failed" or "all"
};

/// For `dataset`, `corpus` and `report`.
struct DataSettings {
  ExportOptions exporting;
  std::vector<std::string> exclude;
  SynthesisOptions synthesis;
  InjectionOptions injection;
  double least_room = 1.5;
  size_t break_every = 3;  ///< a fault takes as long to judge as a pair
  bool resumes = false;
  std::optional<double> time_limit_s;

  bool only_kernels = false;
  std::vector<std::string> words;
  std::string language;
  int most_hits = 10;

  std::vector<std::string> authors;
  size_t most_attempts = 1000;
};

}  // namespace kw
