#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kw {

struct SynthesisOptions {
  int count = 100;
  uint64_t seed = 0;
  std::optional<int64_t> batch_size;  ///< none: as each task needs
  bool is_small = false;
};

struct InjectionOptions {
  std::vector<std::string> chips{"h100", "b200"};
  std::vector<int> blocks;              ///< none: 32 to 256, taken by the chips in turn
  std::vector<std::string> operations;  ///< words in subjects' names; none is all
  std::vector<std::string> kinds;

  // For the archive's kernels.
  bool from_archive = false;
  std::vector<std::string> authors;
  int per_kernel = 4;  ///< faults that are to show in each
};

}  // namespace kw
