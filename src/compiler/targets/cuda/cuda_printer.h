#pragma once

#include <set>

#include "compiler/targets/cuda/cuda_problem.h"
#include "compiler/targets/cuda/lanes.h"

namespace kw {

/// Prints a tile program without loops as the body of a CUDA C++ function: a template's prologue or epilogue.
///
/// A thread holds all of the tile's first axis, and goes over it in an unrolled loop. What its lanes read or write side
/// by side becomes one vector access, and a fold along them ends the loop. Any further axes lie across neighbouring
/// threads of a warp, innermost first. Only what is asked for is printed.
class CudaPrinter {
 public:
  CudaPrinter(const tile::Program& program, FixedShape tile, CudaProblem& problem);

  /// Takes what `earlier` computed from memory, which that then keeps in the struct `held`.
  void follow(CudaPrinter& earlier) { earlier_ = &earlier; }
  /// The declarations of what a follower made this printer hold.
  const std::vector<std::string>& held() const { return held_; }

  /// These need only half precision.
  void coarsen(std::set<tile::Value> values) { coarse_ = std::move(values); }

  /// The stores and assertions.
  void print_effects();
  /// A value that is the same in all lanes.
  std::string scalar(tile::Value value) { return code(value).text; }
  /// Declares a Pack of floats that holds `value`, before any last rounding to a narrower type if it `is_narrowed`.
  void collect(tile::Value value, const std::string& name, bool is_narrowed = false);

  std::string text() const;

 private:
  struct Code {
    std::string text;
    bool varies = false;  ///< with the lane
    size_t stage = 0;     ///< the first in which it can be read
  };

  /// One loop over the lanes.
  struct Stage {
    std::string before;
    std::string inside;
    std::string after;
  };

  const tile::ValueInfo& info(tile::Value value) const { return program_.values[value]; }
  Stage& stage(size_t position);
  std::string fresh(const std::string& name);
  std::string define(const std::string& type, const std::string& name, const Code& expression);
  /// Sets a line that belongs in the loop if `where` varies, and otherwise after it.
  void line(const Code& where, const std::string& text);

  const Code& code(tile::Value value);
  /// Where a statement that reads these can stand.
  Code place_for(const std::vector<tile::Value>& values);
  /// A value's text in a stage, which may be later than its own.
  std::string text_in(size_t position, tile::Value value);
  std::string text_in(size_t position, const Index& index);
  Code compute(const tile::Statement& statement);
  Code defined(tile::Value value, Code expression);
  Code hold(tile::Value value);
  Code apply(const tile::Statement& statement, Op op);
  /// How many neighbouring lanes a load or a store can move at once.
  int64_t vector_lanes(const tile::Statement& access, const Index& offset) const;
  Code load(const tile::Statement& statement, const tile::Load& load);
  Code fold(const tile::Statement& statement, const tile::Fold& fold);
  void store(const tile::Statement& statement, const tile::Store& store);
  /// What a value is rounded from, if it is a float32 cast to a narrower type.
  tile::Value unrounded(tile::Value value) const;

  const tile::Program& program_;
  FixedShape tile_;
  CudaProblem& problem_;
  LaneAnalysis lanes_;
  bool divides_exactly_ = false;
  std::set<tile::Value> coarse_;
  std::set<tile::Value> from_memory_;
  std::set<std::string> names_;
  std::map<tile::Value, Code> codes_;
  std::map<tile::Value, std::string> arrays_;   ///< that carry values into later stages
  std::map<std::string, std::string> vectors_;  ///< by the expression that loads them
  std::vector<Stage> stages_;
  CudaPrinter* earlier_ = nullptr;
  std::vector<std::string> held_;
};

}  // namespace kw
