#pragma once

#include <optional>

#include "compiler/host/python.h"
#include "compiler/targets/triton/triton_ops.h"

namespace kw {

enum class PallasBackEnd { Triton, MosaicGpu, Tpu };

/// How a Pallas file spells types and operations.
struct PallasDialect {
  PallasBackEnd back_end = PallasBackEnd::Triton;
  bool has_64_bits = false;  ///< without them, the graph's int64 positions are int32

  /// "jnp.float32"
  std::string type(DType dtype) const;
  /// A bare number, which takes the dtype of the array beside it.
  Expression number(const Scalar& value, DType dtype) const;
  /// A scalar of this dtype.
  Expression typed(const Scalar& value, DType dtype) const;
  /// `op` on `operands`, the last of which is of dtype `from`. Those that are `literals` are spelled here.
  Expression operation(Op op, DType from, DType to, std::vector<Expression> operands,
                       const std::vector<std::optional<Scalar>>& literals) const;
};

/// Keeps the names that a Pallas file imports or defines from being shadowed.
Identifiers pallas_identifiers(PallasBackEnd back_end);

/// The imports that `code` needs, and the functions of ours that it calls.
std::string pallas_imports(const std::string& code, const PallasDialect& dialect);
std::string pallas_settings(const std::string& code, const PallasDialect& dialect);
std::string pallas_functions(const std::string& code, const PallasDialect& dialect);

}  // namespace kw
