#pragma once

#include "compiler/ir/scalar.h"

namespace kw {

/// What the compiler knows of an elementwise operation. Targets spell one that they have no rule for by its name, as
/// their libraries do: `libdevice.tan`, `jnp.tan`, `tanf`.
struct OpInfo {
  enum Property {
    kNone = 0,
    kCompares = 1,    ///< it gives Bool
    kRounds = 2,      ///< to a whole number, where its operand's last bit shows
    kNeverFalls = 4,  ///< and it gives NaN for nothing but NaN
  };

  Op op;
  std::string_view name;
  int arity;
  int instructions;  ///< roughly, for each element on a GPU
  int properties;
  /// Its value, or null where it takes no such operands. Both are null for one that takes any and computes nothing.
  double (*of_floats)(double a, double b);
  int64_t (*of_integers)(int64_t a, int64_t b);

  bool has(Property property) const { return (properties & property) != 0; }
  bool takes(bool floats) const {
    return floats ? of_floats != nullptr || of_integers == nullptr : of_integers != nullptr || of_floats == nullptr;
  }
};

const OpInfo& info_of(Op op);

}  // namespace kw
