#include "compiler/anchors/attention/key_parts.h"

#include <limits>

#include "compiler/ir/value.h"

namespace kw {

Graph merged_key_parts(const Node& attention, const std::vector<tile::Buffer>& partials) {
  Builder builder;
  std::vector<Value> given;
  for (const tile::Buffer& partial : partials)
    given.emplace_back(builder, builder.add({Input{static_cast<int>(given.size())}, {}, partial.shape, partial.dtype}));
  const Value peak = given[0].reduced(Reducer::Max, {0});
  const Value fade = map(Op::Exp, given[0] - where(equal(peak, -std::numeric_limits<double>::infinity()), 0, peak));
  const Value total = (given[1] * fade).sum({0});
  const Value inverse = attention.as<Contract>()->zeroes_masked_rows ? where(equal(total, 0), 0, 1 / total) : 1 / total;
  const NodeId result = ((given[2] * fade).sum({0}) * inverse).to(attention.dtype).id();
  return std::move(builder).finish({result});
}

}  // namespace kw
