#pragma once

#include <set>

#include "compiler/lower/call.h"

namespace kw {

/// Kernels hold no complex type, so an operator on complex tensors is lowered to work on their real and imaginary
/// parts:
///
///     view_as_real(view_as_complex(x) * turns)   becomes   stack(a * c - b * d, a * d + b * c)
///
/// where a and b are slices of x, and c and d of `turns` seen as real. A complex result also gets a node that sees its
/// stacked parts as complex, which is dropped unless the library or the caller reads it.
class ComplexLowerer {
 public:
  /// `real` lowers an operator on real tensors.
  explicit ComplexLowerer(Lowering real) : real_(std::move(real)) {}

  /// Nothing if the operator is to be a library call. `first_result` numbers its first result among the tensors.
  Results lower(const Call& call, int first_result);
  /// Tensor `copy` has the values of `original`.
  void share(int copy, TensorId original);

  struct Parts {
    Value real;
    Value imaginary;
  };

 private:
  std::optional<Parts> parts_of(const Call& call, const SourceValue& value) const;
  std::vector<Parts> part_by_part(const Call& call) const;
  std::vector<Parts> by_formula(const Call& call) const;
  Results to_real(const Call& call) const;

  Lowering real_;
  std::map<int, Parts> parts_;  ///< by tensor, but for inputs and the library's results
  std::set<int> computed_;      ///< those of them that are no views of an input or of the library's result
};

}  // namespace kw
