#include "compiler/ir/index.h"

#include <gtest/gtest.h>

#include <random>

namespace kw {
namespace {

/// An expression, and what plain arithmetic makes of it at each sample point.
struct Drawn {
  Index index;
  std::vector<int64_t> values;
};

Drawn draw(std::mt19937& random, const Shape& extents, const std::vector<Shape>& points, int depth) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  if (depth == 0) {
    const auto id = static_cast<int>(below(3));
    Drawn leaf{Index::variable(id, extents[id]), {}};
    for (const Shape& point : points) leaf.values.push_back(point[id]);
    return leaf;
  }
  Drawn a = draw(random, extents, points, depth - 1);
  const Drawn b = below(3) == 0 ? a : draw(random, extents, points, static_cast<int>(below(depth)));
  const int64_t size = 1 + below(8);
  const int64_t factor = below(13) - 4;
  const int64_t kind = below(5);
  const Coordinates built{a.index + b.index * factor, a.index + factor, a.index / size, a.index % size,
                          a.index / size * size + b.index % size};
  a.index = built[kind];
  for (size_t i = 0; i < points.size(); ++i) {
    const int64_t x = a.values[i];
    const int64_t y = b.values[i];
    const int64_t quotient = floor_div(x, size);
    a.values[i] = Shape{x + y * factor, x + factor, quotient, x - quotient * size,
                        quotient * size + y - floor_div(y, size) * size}[kind];
  }
  return a;
}

void expect_no_negative_dividend(const Index& index) {
  for (const Index::Term& term : index.terms()) {
    if (!term.dividend) continue;
    EXPECT_GE(term.dividend->range().low, 0) << index.str();
    expect_no_negative_dividend(*term.dividend);
  }
}

TEST(Index, SimplifyingKeepsValueAndRange) {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    Shape extents;
    for (int axis = 0; axis < 3; ++axis) extents.push_back(1 + static_cast<int64_t>(random() % 24));
    std::vector<Shape> points(8);
    for (Shape& point : points) {
      for (const int64_t extent : extents) point.push_back(static_cast<int64_t>(random() % extent));
    }
    const Drawn drawn = draw(random, extents, points, 5);
    expect_no_negative_dividend(drawn.index);
    for (size_t i = 0; i < points.size(); ++i) {
      ASSERT_EQ(drawn.index.evaluate(points[i]), drawn.values[i]) << drawn.index.str();
      ASSERT_LE(drawn.index.range().low, drawn.values[i]);
      ASSERT_GE(drawn.index.range().high, drawn.values[i]);
    }
  }
}

TEST(Index, FlattenUndoesUnflatten) {
  const Shape shape{3, 1, 126, 7, 4};
  const Index position = Index::variable(0, 16384);
  EXPECT_EQ(flatten(unflatten(position, shape), shape).str(), "i0");
  EXPECT_EQ(unflatten(flatten(axes_of(shape), shape), shape), axes_of(shape));
}

TEST(Index, PrintsPythonWithoutALeadingMinus) {
  EXPECT_EQ((Index(9) - Index::variable(0, 20) / 2).str(), "9 - i0 // 2");
}

}  // namespace
}  // namespace kw
