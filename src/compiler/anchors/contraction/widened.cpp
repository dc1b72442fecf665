#include "compiler/anchors/contraction/widened.h"

#include "compiler/space/gathered.h"

namespace kw {

DType held_type(const Graph& graph, const Space& space, int instance) {
  while (space[instance].is_computed()) {
    const bool masks = masks_rows(graph, space[instance].node);
    if (!masks && !is_read_through(graph, space[instance].node)) break;
    instance = space[instance].operands[masks ? 1 : 0];
  }
  const Instance& source = space[instance];
  const DType dtype = graph[source.node].dtype;
  return source.is_load && as_double(source.fill) == 0 && is_float(dtype) && byte_size(dtype) == 2 ? dtype
                                                                                                   : DType::Float32;
}

std::array<DType, 2> factor_types(const Graph& graph, const Space& space, int lhs, int rhs) {
  std::array types{held_type(graph, space, lhs), held_type(graph, space, rhs)};
  if (types[0] == types[1]) return types;
  for (DType& type : types) type = type == DType::BFloat16 ? type : DType::Float32;
  return types;
}

tile::Value mixed_dot(tile::Builder& builder, tile::Value a, tile::Value b) {
  const bool splits_left = builder[a].dtype == DType::Float32;
  tile::Value rest = splits_left ? a : b;
  std::array<tile::Value, 3> parts{};
  for (tile::Value& part : parts) {
    part = builder.name(builder.cast(rest, DType::BFloat16), "part");
    rest = builder.apply(Op::Sub, {rest, part});
  }
  const auto add = [&](tile::Value part, std::optional<tile::Value> sum) {
    return builder.dot(splits_left ? part : a, splits_left ? b : part, sum, Precision::Float32);
  };
  // Beside an infinity the small parts give NaN, and the large one gives the answer.
  const tile::Value small = builder.name(add(parts[1], add(parts[2], std::nullopt)), "small");
  const tile::Value bound = builder.constant_like(small, std::numeric_limits<double>::infinity());
  return add(parts[0], builder.masked(builder.apply(Op::Lt, {builder.apply(Op::Abs, {small}), bound}), small, 0.0));
}

}  // namespace kw
