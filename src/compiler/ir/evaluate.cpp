#include "compiler/ir/evaluate.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "compiler/ir/arithmetic.h"

namespace kw {

namespace {

using Point = std::vector<int64_t>;

/// Visits the points of a shape in row-major order.
template <class Visit>
void for_each_point(const Shape& extents, const Visit& visit) {
  const FixedShape shape = fixed(extents);
  Point point(shape.size());
  for (int64_t left = element_count(shape); left > 0; --left) {
    visit(point);
    for (size_t axis = shape.size(); axis-- > 0 && ++point[axis] == shape[axis];) point[axis] = 0;
  }
}

int64_t position_in(const Shape& shape, const Point& point) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    ensure(point[axis] >= 0 && point[axis] < fixed(shape[axis]), "a node reads outside its operand");
    position = position * fixed(shape[axis]) + point[axis];
  }
  return position;
}

/// One step of Sum, Product, Max or Min.
Scalar combine(Reducer reducer, const Scalar& a, const Scalar& b, DType dtype) {
  constexpr std::array kOps{Op::Add, Op::Mul, Op::Max, Op::Min};
  const DType wide = is_float(dtype) ? DType::Float64 : dtype;
  return apply(kOps.at(static_cast<size_t>(reducer)), std::array{a, b}, wide, wide);
}

Scalar fold(Reducer reducer, const Elements& row, DType dtype) {
  Scalar total = row[0];
  for (size_t i = 1; i < row.size(); ++i) total = combine(reducer, total, row[i], dtype);
  return total;
}

std::array<Scalar, 2> fold_to_pair(Reducer reducer, const Elements& row, DType dtype) {
  if (reducer == Reducer::ArgMax || reducer == Reducer::ArgMin) {
    const Scalar best = fold(reducer == Reducer::ArgMax ? Reducer::Max : Reducer::Min, row, dtype);
    const auto is_best = [&](const Scalar& x) { return x == best || std::isnan(as_double(x)); };
    return {best, std::find_if(row.begin(), row.end(), is_best) - row.begin()};
  }
  double total = 0;
  if (reducer == Reducer::Moments) {
    const double mean = as_double(fold(Reducer::Sum, row, dtype)) / static_cast<double>(row.size());
    for (const Scalar& x : row) total += (as_double(x) - mean) * (as_double(x) - mean);
    return {mean, total};
  }
  const double top = as_double(fold(Reducer::Max, row, dtype));
  const double shift = std::isinf(top) ? 0 : top;
  for (const Scalar& x : row) total += std::exp(as_double(x) - shift);
  return {shift, total};
}

/// Computes one node from the values before it. A pair's value is its first half followed by its second.
class Step {
 public:
  Step(const Graph& graph, const Node& node, const std::vector<Elements>& values, std::span<const Elements> inputs)
      : graph_(graph), node_(node), values_(values), inputs_(inputs) {}

  Elements operator()(const Input& input) const {
    const auto position = static_cast<size_t>(input.position);
    ensure(position < inputs_.size() && inputs_[position].size() == size(), "an input has the wrong size");
    return inputs_[position];
  }

  Elements operator()(const Fill& fill) const {
    return tabulate([&](const Point&) { return fill.value; });
  }

  Elements operator()(const Iota& iota) const {
    return tabulate([&](const Point& point) { return Scalar(iota.value.evaluate(point)); });
  }

  Elements operator()(const Map& map) const {
    Elements result;
    Elements operands(node_.operands.size());
    for (size_t i = 0; i < size(); ++i) {
      for (size_t k = 0; k < operands.size(); ++k) operands[k] = value(k)[i];
      result.push_back(apply(map.op, operands, graph_[node_.operands.back()].dtype, node_.dtype));
    }
    return result;
  }

  Elements operator()(const View& view) const {
    return tabulate([&](const Point& point) { return read(0, view.access, point, view.fill); });
  }

  Elements operator()(const Reduce& reduce) const {
    std::vector<Elements> rows(size());
    size_t next = 0;
    for_each_point(shape(0), [&](Point point) {
      for (const int axis : reduce.axes) point[axis] = 0;
      rows[position_in(node_.shape, point)].push_back(value(0)[next++]);
    });
    Elements result(size() * (gives_pair(reduce.reducer) ? 2 : 1));
    for (size_t i = 0; i < size(); ++i) {
      if (gives_pair(reduce.reducer)) {
        const auto pair = fold_to_pair(reduce.reducer, rows[i], node_.dtype);
        result[i] = pair[0];
        result[size() + i] = pair[1];
      } else {
        result[i] = fold(reduce.reducer, rows[i], node_.dtype);
      }
    }
    return result;
  }

  Elements operator()(const Scan& scan) const {
    Elements result = value(0);
    const int64_t stride = fixed(contiguous_strides(node_.shape)[scan.axis]);
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      if (i / stride % fixed(node_.shape[scan.axis]) == 0) continue;
      result[i] = combine(scan.reducer, result[i - stride], result[i], node_.dtype);
    }
    return result;
  }

  /// A unit's next hidden and cell state. `gate` gives the inputs' and the hidden state's share of a gate.
  template <class Gate>
  static std::array<double, 2> advance(Cell cell, const Gate& gate, double hidden, double memory) {
    const auto sum = [&](int which) { return gate(which).first + gate(which).second; };
    const auto opening = [&](int which) { return 1 / (1 + std::exp(-sum(which))); };
    if (cell == Cell::Tanh) return {std::tanh(sum(0))};
    if (cell == Cell::Relu) return {std::max(sum(0), 0.0)};
    if (cell == Cell::Gru)
      return {std::lerp(std::tanh(gate(2).first + opening(0) * gate(2).second), hidden, opening(1))};
    const double next = opening(1) * memory + opening(0) * std::tanh(sum(2));
    return {opening(3) * std::tanh(next), next};
  }

  Elements operator()(const Recur& recur) const {
    const int64_t steps = fixed(node_.shape[1]);
    const int64_t units = fixed(shape(2)[2]);
    const auto number = [&](size_t operand, const Point& at) {
      return as_double(value(operand)[position_in(shape(operand), at)]);
    };
    Elements result(size());
    for_each_point({steps, shape(2)[0], shape(2)[1], units}, [&](const Point& point) {
      const int64_t direction = point[1];
      const int64_t row = point[2];
      const auto place = [&](int64_t state, int64_t step, int64_t unit) {
        return position_in(node_.shape,
                           {state, direction == 0 ? step : steps - 1 - step, row, direction * units + unit});
      };
      const auto before = [&](int64_t state, int64_t unit) {
        return point[0] == 0 ? number(2 + state, {direction, row, unit})
                             : as_double(result[place(state, point[0] - 1, unit)]);
      };
      const auto gate = [&](int which) {
        const int64_t column = (direction * recur.gates() + which) * units + point[3];
        double product = recur.cell == Cell::Gru ? number(3, {column}) : 0;
        for (int64_t k = 0; k < units; ++k) product += number(1, {column, k}) * before(0, k);
        return std::pair{number(0, {direction == 0 ? point[0] : steps - 1 - point[0], row, column}), product};
      };
      const auto next = advance(recur.cell, gate, before(0, point[3]), before(recur.states() - 1, point[3]));
      for (int64_t state = 0; state < recur.states(); ++state)
        result[place(state, point[0], point[3])] = next.at(state);
    });
    return result;
  }

  Elements operator()(const Sort& /*sort*/) const {
    Elements keys = value(0);
    Elements result;
    const int64_t length = fixed(shape(0).back());
    for (auto row = keys.begin(); row != keys.end(); row += length) {
      std::sort(row, row + length, std::greater<>());
      result.insert(result.end(), row, row + fixed(node_.shape.back()));
    }
    return result;
  }

  /// Its tensors, end to end.
  Elements operator()(const Iterate& loop) const {
    std::vector<Elements> given;
    for (size_t i = 0; i < node_.operands.size(); ++i) given.push_back(value(i));
    std::vector<Elements> results(loop.body->outputs.size());
    for (int64_t step = 0; step < loop.steps; ++step) {
      for (int i = loop.states; i < loop.states + loop.sequences; ++i) {
        const int64_t count = std::ssize(value(i)) / loop.steps;
        given[i].assign(value(i).begin() + step * count, value(i).begin() + (step + 1) * count);
      }
      const std::vector<Elements> found = evaluate(*loop.body, given);
      for (int i = 0; i < loop.states; ++i) results[i] = given[i] = found[i];
      for (size_t i = loop.states; i < found.size(); ++i)
        results[i].insert(results[i].end(), found[i].begin(), found[i].end());
    }
    Elements all;
    for (const Elements& result : results) all.insert(all.end(), result.begin(), result.end());
    return all;
  }

  Elements attend(const Contract& contract) const {
    return tabulate([&](Point point) {
      const auto at = [&](size_t operand, int64_t key) {
        point.resize(node_.shape.size());
        point.push_back(key);
        return as_double(read(operand, operand == 0 ? contract.lhs : contract.rhs, point, 0.0));
      };
      double peak = std::numeric_limits<double>::lowest();
      for (int64_t key = 0; key < fixed(contract.summed[0]); ++key) peak = std::max(peak, at(0, key));
      double weights = 0;
      double total = 0;
      for (int64_t key = 0; key < fixed(contract.summed[0]); ++key) {
        weights += std::exp(at(0, key) - peak);
        total += std::exp(at(0, key) - peak) * at(1, key);
      }
      return Scalar(weights == 0 && contract.zeroes_masked_rows ? 0 : total / weights);
    });
  }

  Elements operator()(const Contract& contract) const {
    if (contract.anchor == Anchor::Attention) return attend(contract);
    return tabulate([&](Point point) {
      double total = 0;
      for_each_point(contract.summed, [&](const Point& inner) {
        point.resize(node_.shape.size());
        point.insert(point.end(), inner.begin(), inner.end());
        const auto product = [&](size_t left, size_t right) {
          return as_double(read(left, contract.lhs, point, 0.0)) * as_double(read(right, contract.rhs, point, 0.0));
        };
        total += product(0, 1);
        if (node_.operands.size() == 3) total += product(0, 2);
        if (node_.operands.size() == 4) total += product(0, 3) + product(2, 1);
      });
      return Scalar(total);
    });
  }

  Elements operator()(const Guarded& /*guarded*/) const {
    const auto misfits = [&](size_t operand) {
      return std::any_of(value(operand).begin(), value(operand).end(),
                         [](const Scalar& x) { return as_double(x) > 0; });
    };
    return value(misfits(2) || misfits(node_.operands.size() - 1) ? 1 : 0);
  }

  Elements operator()(const Gather& gather) const {
    return tabulate([&](Point point) {
      point[gather.axis] = std::get<int64_t>(value(1)[position_in(node_.shape, point)]);
      return value(0)[position_in(shape(0), point)];
    });
  }

  Elements operator()(const Join& joined) const {
    return tabulate([&](Point point) {
      size_t piece = 0;
      while (point[joined.axis] >= fixed(shape(piece)[joined.axis]))
        point[joined.axis] -= fixed(shape(piece++)[joined.axis]);
      return value(piece)[position_in(shape(piece), point)];
    });
  }

  Elements operator()(const Blank& /*blank*/) const { return Elements(size(), int64_t{0}); }
  Elements operator()(const Copy& /*copy*/) const { return value(0); }
  Elements operator()(const Slot& /*slot*/) const { return value(0); }

  /// The operands of `write` go into `result`, in which its destination starts at `first`. The last of several wins.
  void store(const Node& write, const Region& region, int64_t first, Elements& result) const {
    const Index offset = flatten(region.at, graph_[write.operands[1]].shape);
    size_t next = 0;
    for_each_point(graph_[write.operands[0]].shape, [&](Point point) {
      const size_t i = next++;
      for (size_t k = 0; k < region.extents.size(); ++k) {
        point.push_back(std::get<int64_t>(values_[write.operands[2 + k]][i]));
        if (point.back() < 0 || point.back() >= fixed(region.extents[k])) return;
      }
      Scalar& element = result.at(first + offset.evaluate(point));
      const Scalar& given = values_[write.operands[0]][i];
      element = region.reducer ? combine(*region.reducer, element, given, write.dtype) : given;
    });
  }

  Elements operator()(const Update& update) const {
    Elements result = value(1);
    store(node_, update.region, 0, result);
    return result;
  }

  Elements operator()(const Filled& /*filled*/) const {
    Elements result = value(0);
    for (size_t i = 1; i < node_.operands.size(); ++i) {
      const Node& slot = graph_[node_.operands[i]];
      const View* run = graph_[slot.operands[1]].as<View>();
      const int64_t first = run != nullptr ? flatten(run->access.coordinates, node_.shape).evaluate(Point{0}) : 0;
      store(slot, slot.as<Slot>()->region, first, result);
    }
    return result;
  }

  Elements operator()(const Library& library) const { broken("the evaluator cannot call " + library.name); }

  Elements operator()(const Part& part) const {
    auto first = value(0).begin();
    const Iterate* loop = graph_[node_.operands[0]].as<Iterate>();
    for (int i = 0; i < part.position; ++i) {
      const Shape& earlier = loop != nullptr ? (*loop->body)[loop->body->outputs[i]].shape : node_.shape;
      first += fixed(element_count(earlier)) * (loop != nullptr && i >= loop->states ? loop->steps : 1);
    }
    return {first, first + fixed(element_count(node_.shape))};
  }

 private:
  size_t size() const { return fixed(element_count(node_.shape)); }
  const Elements& value(size_t operand) const { return values_[node_.operands[operand]]; }
  const Shape& shape(size_t operand) const { return graph_[node_.operands[operand]].shape; }

  template <class Element>
  Elements tabulate(const Element& element) const {
    Elements result;
    for_each_point(node_.shape, [&](const Point& point) { result.push_back(element(point)); });
    return result;
  }

  Scalar read(size_t operand, const Access& access, const Point& point, const Scalar& fill) const {
    for (const Bound& bound : access.bounds) {
      const int64_t at = bound.value.evaluate(point);
      if (at < 0 || at >= fixed(bound.limit)) return fill;
    }
    Point at(access.coordinates.size());
    for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = access.coordinates[axis].evaluate(point);
    return value(operand)[position_in(shape(operand), at)];
  }

  const Graph& graph_;
  const Node& node_;
  const std::vector<Elements>& values_;
  std::span<const Elements> inputs_;
};

}  // namespace

std::vector<Elements> evaluate(const Graph& graph, std::span<const Elements> inputs) {
  std::vector<Elements> values;
  for (const Node& node : graph.nodes) {
    Elements elements = std::visit(Step(graph, node, values, inputs), node.operation);
    // The halves of a pair may differ in dtype, so their Part nodes round them.
    if (!gives_tuple(node)) {
      for (Scalar& element : elements) element = convert(element, node.dtype);
    }
    values.push_back(std::move(elements));
  }
  std::vector<Elements> outputs;
  for (const NodeId output : graph.outputs) outputs.push_back(values[output]);
  return outputs;
}

}  // namespace kw
