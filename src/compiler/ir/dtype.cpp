#include "compiler/ir/dtype.h"

#include <array>

namespace kw {

namespace {

struct Description {
  std::string_view name;
  int bytes;
};

constexpr std::array<Description, 11> kTypes{{{"bool", 1},
                                              {"uint8", 1},
                                              {"int8", 1},
                                              {"int16", 2},
                                              {"int32", 4},
                                              {"int64", 8},
                                              {"float8_e4m3fn", 1},
                                              {"float16", 2},
                                              {"bfloat16", 2},
                                              {"float32", 4},
                                              {"float64", 8}}};

}  // namespace

std::string_view name_of(DType type) { return kTypes.at(static_cast<size_t>(type)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int byte_size(DType type) { return kTypes.at(static_cast<size_t>(type)).bytes; }

bool is_float(DType type) { return type >= DType::Float8; }

DType compute_type(DType type) { return is_float(type) && type < DType::Float32 ? DType::Float32 : type; }

DType promote(DType a, DType b) {
  if (a > b) return promote(b, a);
  if (a == DType::UInt8 && b == DType::Int8) return DType::Int16;
  if (a == DType::Float16 && b == DType::BFloat16) return DType::Float32;
  return b;
}

}  // namespace kw
