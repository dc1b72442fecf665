#pragma once

#include <optional>
#include <string_view>

namespace kw {

/// Float8 is e4m3. A cast to it saturates.
enum class DType { Bool, UInt8, Int8, Int16, Int32, Int64, Float8, Float16, BFloat16, Float32, Float64 };

/// PyTorch's name without its prefix: "float32".
std::string_view name_of(DType type);
std::optional<DType> dtype_named(std::string_view name);
int byte_size(DType type);
bool is_float(DType type);
/// The type that arithmetic runs in: float32 for the narrower floats, otherwise the type itself.
DType compute_type(DType type);
/// The smallest type that holds both, as torch.promote_types.
DType promote(DType a, DType b);

}  // namespace kw
