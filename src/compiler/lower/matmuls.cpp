#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/lower/families.h"
#include "compiler/lower/iterations.h"

namespace kw {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A tensor with a label on each axis, as in einsum. Letters are their codes; axes that broadcast count back from -1.
struct Labelled {
  Value value;
  std::vector<int> labels;
};

bool contains(const std::vector<int>& labels, int label) {
  return std::find(labels.begin(), labels.end(), label) != labels.end();
}

/// `letters`, where "..." stands for as many broadcast axes as make up `rank`.
std::vector<int> labels_of(std::string_view letters, int rank) {
  const size_t dots = letters.find("...");
  if (dots == std::string_view::npos) return {letters.begin(), letters.end()};
  std::vector<int> labels(letters.begin(), letters.begin() + dots);
  for (int axis = static_cast<int>(letters.size()) - 3 - rank; axis < 0; ++axis) labels.push_back(axis);
  labels.insert(labels.end(), letters.begin() + dots + 3, letters.end());
  return labels;
}

Labelled labelled(Value value, std::string_view letters) { return {value, labels_of(letters, value.rank())}; }

/// The product of one or two factors, summed over the labels that are not `kept`.
Value sum_of_products(const std::vector<Labelled>& factors, const std::vector<int>& kept, Precision precision) {
  std::vector<int> labels = kept;
  Shape space(kept.size(), 1);
  const auto position = [&](int label) {
    return static_cast<int>(std::find(labels.begin(), labels.end(), label) - labels.begin());
  };
  std::vector<Access> accesses;
  for (const Labelled& factor : factors) {
    accesses.emplace_back();
    for (int axis = 0; axis < factor.value.rank(); ++axis) {
      const int at = position(factor.labels[axis]);
      if (static_cast<size_t>(at) == labels.size()) {
        labels.push_back(factor.labels[axis]);
        space.push_back(1);
      }
      // Two run-time sizes may be equal only by a condition of the file, so the first stands for both.
      if (space[at] == 1) space[at] = factor.value.extent(axis);
      accesses.back().coordinates.push_back(factor.value.extent(axis) == 1 ? Index() : Index::variable(at, space[at]));
    }
  }
  const auto rank = static_cast<int>(kept.size());
  const Shape shape(space.begin(), space.begin() + rank);
  const Value first = factors[0].value;
  if (factors.size() == 1) {
    const Value terms = first.widened().viewed(space, accesses[0]);
    return space == shape ? terms : terms.sum(axis_range(rank, terms.rank())).reshaped(shape);
  }
  const Contract how{{space.begin() + rank, space.end()}, accesses[0], accesses[1], precision};
  return first.sibling(first.builder().contract(first.id(), factors[1].value.id(), shape, how));
}

Value matmul(Value a, Value b, Precision precision, bool b_is_transposed = false) {
  const Labelled left = labelled(a, a.rank() == 1 ? "k" : "...mk");
  const Labelled right = labelled(b, b.rank() == 1 ? "k" : (b_is_transposed ? "...nk" : "...kn"));
  std::vector<int> kept = axis_range(2 - std::max({a.rank(), b.rank(), 2}), 0);
  if (a.rank() > 1) kept.push_back('m');
  if (b.rank() > 1) kept.push_back('n');
  return sum_of_products({left, right}, kept, precision);
}

/// beta * self + alpha * product. A beta of zero ignores even NaN.
Value add_product(const Call& call, Value product) {
  if (call.real("alpha") != 1) product = product * call.real("alpha");
  const double beta = call.real("beta");
  return beta == 0 ? product : product + (beta == 1 ? call.operand() : call.operand() * beta);
}

/// Multiplies from left to right, and sums each label once no later factor has it.
Value contract_all(const Call& call, std::vector<Labelled> factors, const std::vector<int>& output) {
  while (factors.size() > 2) {
    std::vector<int> kept;
    for (int i = 0; i < 2; ++i) {
      for (const int label : factors[i].labels) {
        const auto has = [&](const Labelled& later) { return contains(later.labels, label); };
        const bool is_needed = contains(output, label) || std::any_of(factors.begin() + 2, factors.end(), has);
        if (is_needed && !contains(kept, label)) kept.push_back(label);
      }
    }
    factors[1] = {sum_of_products({factors[0], factors[1]}, kept, call.op().precision).to(call.dtype()), kept};
    factors.erase(factors.begin());
  }
  return sum_of_products(factors, output, call.op().precision);
}

/// Without an arrow: the broadcast axes, then the letters that occur once, in order.
std::string implicit_output(const std::string& inputs) {
  std::string output = "...";
  for (char letter = 'A'; letter <= 'z'; ++letter) {
    if (std::count(inputs.begin(), inputs.end(), letter) == 1) output += letter;
  }
  return output;
}

Value lower_einsum(const Call& call) {
  std::string equation = call.text("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow) + ",";
  const std::string output = arrow == std::string::npos ? implicit_output(inputs) : equation.substr(arrow + 2);
  std::vector<Labelled> factors;
  size_t start = 0;
  for (const SourceValue& item : call.list("tensors")) {
    const size_t comma = inputs.find(',', start);
    factors.push_back(labelled(call.tensor(item).to(call.dtype()), inputs.substr(start, comma - start)));
    start = comma + 1;
  }
  return contract_all(call, factors, labels_of(output, static_cast<int>(call.shape().size())));
}

Value lower_bilinear(const Call& call) {
  const Value product = contract_all(call,
                                     {labelled(call.tensor("input1"), "...i"), labelled(call.tensor("weight"), "oij"),
                                      labelled(call.tensor("input2"), "...j")},
                                     labels_of("...o", static_cast<int>(call.shape().size())));
  return call.has("bias") ? product + call.operand("bias") : product;
}

/// With a scale for each tensor, or for each row and column. Others, and a scaled result, are left to the library.
Results lower_scaled_matmul(const Call& call) {
  const Value rows = call.tensor("scale_a");
  const Value columns = call.tensor("scale_b");
  const auto fits = [](Value scale, const Shape& full) {
    return scale.dtype() == DType::Float32 && (element_count(scale.shape()) == 1 || scale.shape() == full);
  };
  if (call.has("scale_result") || call.dtype() == DType::Float8 || !fits(rows, {call.shape()[0], 1}) ||
      !fits(columns, {1, call.shape()[1]}))
    return {};
  const Value result = matmul(call.tensor("self"), call.tensor("mat2"), Precision::Float32) * rows * columns;
  return {call.has("bias") ? result + call.tensor("bias").to(DType::Float32) : result};
}

/// Each head of the keys or values, once for each query head that shares it.
Value shared_heads(Value x, Extent heads) {
  Shape shape = x.shape();
  const int axis = x.rank() - 3;
  shape[axis] = heads;
  Coordinates at = axes_of(shape);
  at[axis] = at[axis] / (heads / x.extent(axis));
  return x.viewed(shape, {at});
}

/// With one position along each axis that it is only broadcast along.
Value unrepeated(Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (const View* view = x.node().as<View>(); view != nullptr && !view->access.uses(axis)) x = x.sliced(axis, 0, 1);
  }
  return x;
}

Results lower_attention(const Call& call) {
  if (call.real("dropout_p") != 0) return {};
  const Value query = call.tensor("query");
  const auto heads_of = [&](std::string_view name) {
    return call.flag("enable_gqa") ? shared_heads(call.tensor(name), query.extent(-3)) : call.tensor(name);
  };
  const Precision precision = call.op().precision;
  Value scores = matmul(query, heads_of("key"), precision, true) *
                 call.real("scale", 1 / std::sqrt(static_cast<double>(fixed(query.extent(-1)))));
  const int last = scores.rank() - 1;
  if (call.flag("is_causal")) {
    const Value row = positions_along(call.builder(), scores.shape(), last - 1);
    scores = where(at_most(positions_along(call.builder(), scores.shape(), last), row), scores, -kInfinity);
  }
  if (call.has("attn_mask")) {
    const Value mask = call.tensor("attn_mask");
    // PyTorch makes a bias of truth values, so a score that is NaN stays so.
    scores =
        mask.dtype() == DType::Bool ? where(mask, scores, scores + -kInfinity) : scores + call.operand("attn_mask");
  }
  Value values = heads_of("value");
  // Capture pads keys whose number depends on data. Nothing that the padding holds may reach the result.
  if (call.has("is_real")) {
    const Value is_real = call.tensor("is_real");
    scores = where(call.has("is_seen") ? is_real & call.tensor("is_seen") : is_real, scores, -kInfinity);
    const Value kept = where(unrepeated(is_real.permuted({0, 1, 3, 2})), unrepeated(narrowest(values)), 0);
    values = kept.to(values.dtype()).broadcast(values.shape());
  }
  // A row that is masked altogether attends to nothing.
  const Value pair = scores.reduced(Reducer::Softmax, {last});
  const Value weights = map(Op::Exp, scores - pair.part(0)) * where(equal(pair.part(1), 0), 0, 1 / pair.part(1));
  return {matmul(weights.to(query.dtype()), values, precision)};
}

}  // namespace

Value linear(Value x, Value weight, Precision precision) { return matmul(x, weight, precision, true); }

void add_matmuls(Lowerings& table) {
  const auto add = [&](std::string_view names, const std::function<Value(const Call&)>& lowering) {
    table.add(names, [=](const Call& call) { return is_float(call.dtype()) ? Results{lowering(call)} : Results{}; });
  };
  const auto product = [](std::string_view a, std::string_view b) {
    return [=](const Call& call) {
      const Value result =
          matmul(call.tensor(a).to(call.dtype()), call.tensor(b).to(call.dtype()), call.op().precision);
      return call.has("beta") ? add_product(call, result) : result;
    };
  };
  add("matmul", product("self", "other"));
  add("mm bmm", product("self", "mat2"));
  add("mv", product("self", "vec"));
  add("dot", product("self", "tensor"));
  add("addmm", product("mat1", "mat2"));
  add("addmv", product("mat", "vec"));
  add("baddbmm", product("batch1", "batch2"));
  add("addbmm", [](const Call& call) {
    const std::vector factors{labelled(call.tensor("batch1"), "bmk"), labelled(call.tensor("batch2"), "bkn")};
    return add_product(call, contract_all(call, factors, {'m', 'n'}));
  });
  add("linear", [](const Call& call) {
    const Value result =
        linear(call.tensor("input").to(call.dtype()), call.tensor("weight").to(call.dtype()), call.op().precision);
    return call.has("bias") ? result + call.operand("bias") : result;
  });
  table.add("_scaled_mm", lower_scaled_matmul);
  add("bilinear", lower_bilinear);
  add("einsum", lower_einsum);
  table.add("scaled_dot_product_attention", lower_attention);
}

}  // namespace kw
