#include "data/tasks/trace.h"

#include <gtest/gtest.h>

namespace kw {
namespace {

using Sizes = std::vector<int64_t>;

double flops(const std::string& op, const std::vector<Sizes>& operands, const Sizes& result) {
  Trace nodes;
  TracedNode node{.op = op, .shape = result};
  for (const Sizes& shape : operands) {
    node.reads.push_back(nodes.size());
    nodes.push_back({.op = "input", .shape = shape});
  }
  return flops_of(nodes, node);
}

TEST(Flops, CountTheProductsInsideAnOperator) {
  EXPECT_EQ(flops("_trilinear", {{5, 7}, {3, 7, 6}, {5, 6}}, {5, 3}), 2 * 5 * 3 * 7 * 6);
  EXPECT_EQ(flops("addbmm", {{30, 4}, {2, 30, 7}, {2, 7, 4}}, {30, 4}), 2 * 2 * 30 * 7 * 4);
  EXPECT_EQ(flops("_cdist_forward", {{2, 30, 7}, {2, 40, 7}}, {2, 30, 40}), 2 * 2 * 30 * 40 * 7);
  EXPECT_EQ(flops("mkldnn_rnn_layer", {{2, 30, 7}, {36, 7}, {36, 9}, {36}, {36}, {30, 9}, {30, 9}}, {2, 30, 9}),
            2 * 60 * 36 * (7 + 9));
  const Sizes tokens{2, 5, 8};
  EXPECT_EQ(flops("_native_multi_head_attention", {tokens, tokens, tokens, {24, 8}, {24}, {8, 8}, {8}}, tokens),
            2 * 10 * 32 * 8 + 4 * 2 * 5 * 5 * 8);
}

}  // namespace
}  // namespace kw
