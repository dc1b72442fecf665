#include "compiler/ir/index.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <utility>

namespace kw {
namespace {

/// An expression, and what plain arithmetic makes of it at each sample point.
struct Drawn {
  Index index;
  std::vector<int64_t> values;
};

Drawn draw(std::mt19937& random, const FixedShape& extents, const std::vector<FixedShape>& points, int depth) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  if (depth == 0) {
    const auto id = static_cast<int>(below(3));
    Drawn leaf{Index::variable(id, extents[id]), {}};
    for (const FixedShape& point : points) leaf.values.push_back(point[id]);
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
    a.values[i] = FixedShape{x + y * factor, x + factor, quotient, x - quotient * size,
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
    FixedShape extents;
    for (int axis = 0; axis < 3; ++axis) extents.push_back(1 + static_cast<int64_t>(random() % 24));
    std::vector<FixedShape> points(8);
    for (FixedShape& point : points) {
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

/// As a kernel computes it: at the example's sizes, and with division that truncates.
int64_t truncating(const Index& index, const FixedShape& point) {
  int64_t sum = index.constant();
  for (const Index::Term& term : index.terms()) {
    int64_t atom = term.kind == Index::Kind::Variable ? point[term.variable] : 1;
    if (term.dividend) {
      const int64_t dividend = truncating(*term.dividend, point);
      atom = term.kind == Index::Kind::Quotient ? dividend / typical(term.size) : dividend % typical(term.size);
    }
    sum += typical(term.factor) * atom;
  }
  return sum;
}

Shape random_shape(std::mt19937& random, const Shape& factors) {
  Shape shape(3, 1);
  for (const Extent factor : factors) shape[random() % 3] *= factor;
  return shape;
}

/// Reshapes, flips, pads and transposes. A value below zero is a point that reads the padding.
Drawn through_a_view(std::mt19937& random, const Drawn& position, const Shape& shape) {
  const Coordinates at = unflatten(position.index, shape);
  FixedShape order{0, 1, 2};
  std::swap(order[random() % 3], order[random() % 3]);
  Drawn moved{{}, FixedShape(position.values.size())};
  for (const int64_t axis : order) {
    const bool is_flipped = random() % 3 == 0;
    const int64_t shift = shape[axis] != 1 && random() % 4 == 0 ? static_cast<int64_t>(random() % 5) - 2 : 0;
    moved.index = moved.index * shape[axis] + (is_flipped ? Index(shape[axis]) - 1 - at[axis] : at[axis]) + shift;
    const int64_t extent = typical(shape[axis]);
    const int64_t stride = typical(contiguous_strides(shape)[axis]);
    for (size_t i = 0; i < moved.values.size(); ++i) {
      const int64_t own = position.values[i] / stride % extent;
      const int64_t read = (is_flipped ? extent - 1 - own : own) + shift;
      const bool is_padding = position.values[i] < 0 || moved.values[i] < 0 || read < 0 || read >= extent;
      moved.values[i] = is_padding ? -1 : moved.values[i] * extent + read;
    }
  }
  return moved;
}

TEST(Index, ViewsOfRunTimeSizesHoldUnderTruncatingDivision) {
  std::mt19937 random(1);
  for (int round = 0; round < 1500; ++round) {
    const Shape factors{Extent(Size{"batch", 1 + round % 4}), Extent(Size{"length", 1 + round % 5}), 2, 3};
    const Shape shape = random_shape(random, factors);
    Drawn drawn{flatten(axes_of(shape), shape), FixedShape(typical(element_count(shape)))};
    std::iota(drawn.values.begin(), drawn.values.end(), 0);
    for (int view = 0; view <= round % 3; ++view) drawn = through_a_view(random, drawn, random_shape(random, factors));
    const int64_t rows = typical(shape[1]);
    const int64_t columns = typical(shape[2]);
    for (int64_t i = 0; i < std::ssize(drawn.values); ++i) {
      if (drawn.values[i] < 0) continue;
      ASSERT_EQ(truncating(drawn.index, {i / columns / rows, i / columns % rows, i % columns}), drawn.values[i])
          << "round " << round << ": " << drawn.index.str();
      ASSERT_LE(drawn.index.range().low, drawn.values[i]) << drawn.index.str();
      ASSERT_GE(drawn.index.range().high, drawn.values[i]) << drawn.index.str();
      ASSERT_TRUE(!is_bounded(drawn.index.end()) || drawn.values[i] < typical(drawn.index.end())) << drawn.index.str();
    }
  }
}

TEST(Index, KeepsApartTheMultiplesOfDifferentSizes) {
  const Extent length(Size{"length", 7});
  const Index at = Index::variable(0, length);
  const Index diagonal = flatten(Coordinates{at, at}, Shape{length, length});
  EXPECT_EQ(diagonal.str(), "i0 * length + i0");
  EXPECT_FALSE(is_bounded(diagonal.factor_of(0)));
  EXPECT_TRUE(diagonal.stays_below(length * length));
}

TEST(Index, KnowsTheRangeAndTheTermsOfASize) {
  const Extent length(Size{"length", 7, 3, 512});
  const Extent windows(Size{.text = "windows", .terms = {length, -2}});
  const Index read = Index::variable(0, windows) + Index::variable(1, 3);
  EXPECT_TRUE((Bound{read, length}.always_holds()));
  EXPECT_FALSE((Bound{read + 1, length}.always_holds()));
  EXPECT_TRUE((Bound{Index::variable(0, 3), length}.always_holds()));
  EXPECT_FALSE((Bound{Index::variable(0, 4), length}.always_holds()));
  EXPECT_TRUE(is_at_most(length * 2, 1024));
  EXPECT_FALSE(is_at_most(length * 2, 1023));
}

TEST(Extent, DividesOnlyWhereThatHoldsAtEverySize) {
  const Extent batch(Size{"batch", 8});
  EXPECT_EQ(spelled(batch * batch * 12 / (batch * 4)), "batch * 3");
  EXPECT_THROW(batch / 2, NeedsFixedSize);
  EXPECT_EQ(spelled(tiles_in(batch * 96, 64)), "((batch * 3 + 1) // 2)");
  std::vector<Extent> names;
  add_size_names(tiles_in(batch, 3) * 5, names);
  EXPECT_EQ(names, Shape{batch});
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
