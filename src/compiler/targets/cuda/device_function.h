#pragma once

#include "compiler/targets/cuda/cuda_printer.h"
#include "compiler/tile/evaluator.h"

namespace kw {

/// A prologue or an epilogue that is being written: the tile program of what a thread, or a few, do in one call of a
/// Problem's function. Its tile is laid out as CudaPrinter says. A template binds the space's axes to the function's
/// parameters, gives what it has computed itself, and asks for the rest.
class DeviceFunction {
 public:
  /// A reduction folds the tile's axes that are longer than one in `folded`.
  DeviceFunction(const CudaJob& job, const Space& space, FixedShape tile = {1}, FixedShape folded = {});

  /// An `int` parameter, divided by `divisor`, which then lies in [0, extent).
  Index parameter(const std::string& name, Extent extent, int64_t divisor = 1);
  Index lanes(int axis = 0);
  /// `index` under a name, from here on known to lie in [0, extent).
  Index narrowed(const Index& index, Extent extent, const std::string& name);
  /// An instance's value is this parameter, a Pack of floats for the lanes.
  void give(int instance, const std::string& pack);
  tile::Value value(int instance) { return evaluator.evaluate(frame, instance)[0]; }
  /// The same, without the roundings to half precision on the way from the instance `from`.
  tile::Value unrounded_value(int instance, int from);
  tile::Value holds(const std::vector<Bound>& bounds);

  void store_root();
  /// For a root that is a reduction, of which the tile has one part. Gives the buffers that take the parts' states.
  std::vector<tile::Buffer> store_root_part(const Index& part, Extent parts);

  // Each of these ends the program, and gives a function's body.

  std::string effects(CudaProblem& problem);
  /// `before` goes in front of the value, which is the same in all lanes.
  std::string returning(CudaProblem& problem, tile::Value value, const std::string& before = "");
  std::string returning_lanes(CudaProblem& problem, tile::Value value);
  /// Its two lanes, rounded to a half-precision type.
  std::string returning_pair(CudaProblem& problem, tile::Value value, DType dtype);

  tile::Builder builder;
  Frame frame;
  Evaluator evaluator;

 private:
  Accumulator accumulator_of(int instance);
  State reduced(int instance);
  std::string collected(CudaProblem& problem, tile::Value value, bool is_narrowed);

  const CudaJob& job_;
  const Space& space_;
  FixedShape tile_;
  FixedShape folded_;
  Evaluator::Buffers buffers_;
  std::set<tile::Value> coarse_;  ///< what would have been rounded
};

}  // namespace kw
