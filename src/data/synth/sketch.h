#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "data/synth/patterns.h"
#include "data/synth/vocabulary.h"
#include "judge/options.h"

// A task that is being synthesised. Its sizes are named constants, so that one text runs small or at a real size.
namespace kw {

/// The standard's distributions differ between libraries; its engines do not.
class Dice {
 public:
  Dice(uint64_t seed, uint64_t number);

  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(engine_() % (most - least + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T among(const std::vector<T>& options) {
    return options[engine_() % options.size()];
  }

 private:
  std::mt19937_64 engine_;
};

using Sizes = std::map<std::string, int64_t>;

/// The constant that each axis of a tensor is equal to; empty where that is not known.
using Axes = std::vector<std::string>;

struct Sketch {
  /// With one input of these axes, and no step.
  Sketch(Axes first, OperandRange range);

  /// These add steps that leave their result in `x`. False, with the sketch spoilt, if `x` does not suit them.
  bool add(const Phrase& phrase, Dice& dice);
  bool add(const Pattern& pattern, Dice& dice);

  /// Names the axes of `x`, which has this shape at the small sizes.
  void learn_shape(const std::vector<int64_t>& shape);

  /// Unlike each other, so that an extent says which constant it came from.
  Sizes small_sizes() const;
  /// As networks have them. The batch size is still small.
  Sizes real_sizes(Dice& dice) const;

  Task task(const Sizes& sizes, uint64_t seed) const;

  Axes axes;                       ///< of `x`
  std::vector<std::string> words;  ///< a name for each phrase and pattern
  std::vector<std::string> steps;
  std::vector<std::string> outputs;  ///< beside `x`
  std::string half_type;             ///< "float16" or "bfloat16", or empty

 private:
  class Filler;

  std::string declare(const std::string& stem);

  std::vector<std::string> members_;
  std::vector<std::string> inputs_;  ///< assignments
  std::set<std::string> names_;
  std::set<std::string> constants_;
  std::set<std::string> arguments_;   ///< the constants that the constructor takes
  std::set<std::string> attributes_;  ///< those that `forward` reads
  Axes new_axes_;                     ///< the constants of the latest step's layers
};

/// Those of rows of features, sequences, signals, images and volumes.
std::span<const Axes> usual_axes();

}  // namespace kw
