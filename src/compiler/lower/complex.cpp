#include "compiler/lower/complex.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/lower/families.h"

namespace kw {

namespace {

using Parts = ComplexLowerer::Parts;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// "aten.add.Tensor" has the name "add".
std::string_view name_of(const SourceOperator& op) {
  const std::string_view target = op.target;
  return target.starts_with("aten.") ? target.substr(5, target.rfind('.') - 5) : "";
}

/// Whether each part of its results follows in the same way from that part of its operands alone.
bool treats_parts_alike(const SourceOperator& op) {
  static const std::set<std::string_view> names{"view",
                                                "_unsafe_view",
                                                "squeeze",
                                                "unsqueeze",
                                                "expand",
                                                "alias",
                                                "detach",
                                                "clone",
                                                "_to_copy",
                                                "copy",
                                                "permute",
                                                "transpose",
                                                "t",
                                                "slice",
                                                "select",
                                                "split",
                                                "unbind",
                                                "flip",
                                                "roll",
                                                "repeat",
                                                "split_with_sizes",
                                                "unfold",
                                                "diagonal",
                                                "tril",
                                                "triu",
                                                "slice_scatter",
                                                "select_scatter",
                                                "lift_fresh_copy",
                                                "cat",
                                                "stack",
                                                "index",
                                                "gather",
                                                "index_select",
                                                "where",
                                                "neg",
                                                "sum",
                                                "mean",
                                                "zeros",
                                                "zeros_like",
                                                "new_zeros",
                                                "full",
                                                "full_like",
                                                "new_full"};
  return names.contains(name_of(op)) && op.target != "aten.view.dtype";
}

/// As against positions, conditions and settings.
bool holds_values(const SourceArgument& argument) {
  static const std::set<std::string_view> names{"self", "other", "src", "tensors", "fill_value"};
  return names.contains(argument.name);
}

Parts operator*(const Parts& a, const Parts& b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/// Smith's method, as in PyTorch, which squares nothing.
Parts operator/(const Parts& top, const Parts& bottom) {
  const auto [a, b] = top;
  const auto [c, d] = bottom;
  const Value is_flat = at_most(map(Op::Abs, d), map(Op::Abs, c));
  const Value larger = where(is_flat, c, d);
  const Value smaller = where(is_flat, d, c);
  const Value ratio = smaller / larger;
  const Value scale = 1 / (larger + smaller * ratio);
  const Value by_zero = is_flat & equal(c, 0);
  return {where(by_zero, a * kInfinity, where(is_flat, a + b * ratio, a * ratio + b) * scale),
          where(by_zero, b * kInfinity, where(is_flat, b - a * ratio, b * ratio - a) * scale)};
}

/// Large and small parts are scaled by a power of two, so that their squares stay in range.
Value magnitude(const Parts& z) {
  const int half_range = z.real.dtype() == DType::Float64 ? 500 : 60;
  const double far = std::ldexp(1, half_range);
  const double step = std::ldexp(1, half_range * 3 / 2);
  const Value a = map(Op::Abs, z.real);
  const Value b = map(Op::Abs, z.imaginary);
  const Value largest = map(Op::Max, a, b);
  const auto for_size = [&](double if_large, double if_small) {
    return where(less(far, largest), if_large, where(less(largest, 1 / far), if_small, a.constant(1.0)));
  };
  const Value x = a * for_size(1 / step, step);
  const Value y = b * for_size(1 / step, step);
  const Value length = map(Op::Sqrt, x * x + y * y) * for_size(step, 1 / step);
  return where(equal(a, kInfinity) | equal(b, kInfinity), kInfinity, length);
}

/// A part may fit where the magnitude does not, so a large one is multiplied out in two steps.
Parts exponential(const Parts& z) {
  const Value later = where(less(80, z.real), 64, z.real.constant(0.0));
  const auto grown = [&](Value unit) {
    return where(equal(z.real, -kInfinity), 0, map(Op::Exp, z.real - later) * unit * map(Op::Exp, later));
  };
  return {grown(map(Op::Cos, z.imaginary)),
          where(equal(z.imaginary, 0), z.imaginary, grown(map(Op::Sin, z.imaginary)))};
}

Parts halves_of(Value pairs) {
  const int last = pairs.rank() - 1;
  Shape shape = pairs.shape();
  shape.pop_back();
  return {pairs.sliced(last, 0, 1).reshaped(shape), pairs.sliced(last, 1, 1).reshaped(shape)};
}

Value stacked(const Parts& z) {
  const int last = z.real.rank();
  return concatenated({unsqueezed(z.real, last), unsqueezed(z.imaginary, last)}, last, 2);
}

Value seen_as_real(Value complex, const ComplexType& type) {
  Shape shape = type.shape;
  shape.emplace_back(2);
  const Library view{
      .name = "aten.view_as_real.default", .call = "torch.view_as_real({0}.resolve_conj())", .is_view = true};
  return complex.sibling(complex.builder().add({view, {complex.id()}, shape, type.part}));
}

Value seen_as_complex(const Parts& z) {
  const Library view{.name = "aten.view_as_complex.default",
                     .call = "torch.view_as_complex({0}.contiguous())",
                     .is_view = true,
                     .is_opaque = true};
  return z.real.sibling(z.real.builder().add({view, {stacked(z).id()}, {}, DType::Bool}));
}

/// The type that the operator computes in.
DType part_type(const Call& call) {
  const SourceResult& result = call.op().results[0];
  return result.complex ? result.complex->part : result.dtype;
}

/// Whether it has a complex tensor, and no tensor that is empty or that only the library can hold.
bool can_be_split(const Call& call) {
  bool has_complex = false;
  const auto is_held = [&](const std::optional<ComplexType>& complex, bool is_opaque, const Shape& shape) {
    has_complex = has_complex || complex;
    return complex ? element_count(complex->shape) != 0 : !is_opaque && element_count(shape) != 0;
  };
  const auto is_held_operand = [&](TensorId id) {
    const LoweredTensor& tensor = call.lowered(id);
    return is_held(tensor.complex, tensor.is_opaque, tensor.is_opaque ? Shape{} : call.builder()[tensor.node].shape);
  };
  const auto is_held_result = [&](const SourceResult& it) { return is_held(it.complex, it.is_opaque, it.shape); };
  return !call.op().results.empty() && std::ranges::all_of(tensors_read_by(call.op()), is_held_operand) &&
         std::ranges::all_of(call.op().results, is_held_result) && has_complex;
}

}  // namespace

/// Of a tensor or a number. A real one has zeros for its imaginary part, as eager gives it.
std::optional<Parts> ComplexLowerer::parts_of(const Call& call, const SourceValue& value) const {
  const auto number = [&](Scalar it) { return Value(call.builder(), call.builder().fill(it, {}, part_type(call))); };
  if (const auto* id = value.as<TensorId>()) {
    if (const auto known = parts_.find(id->number); known != parts_.end()) return known->second;
    const Value tensor = call.tensor(value);
    if (const std::optional<ComplexType>& type = call.lowered(*id).complex)
      return halves_of(seen_as_real(tensor, *type));
    return Parts{tensor, number(0.0).broadcast(tensor.shape())};
  }
  if (const auto* real = value.as<double>()) return Parts{number(*real), number(0.0)};
  if (const auto* whole = value.as<int64_t>()) return Parts{number(*whole), number(0.0)};
  const auto* other = value.as<Verbatim>();
  if (other == nullptr || !other->complex) return std::nullopt;
  return Parts{number(other->complex->real()), number(other->complex->imag())};
}

/// Lowers the operator once for each part, on a table of tensors of its own.
std::vector<Parts> ComplexLowerer::part_by_part(const Call& call) const {
  std::vector<Results> by_part;
  for (const auto part : {&Parts::real, &Parts::imaginary}) {
    SourceOperator op = call.op();
    std::vector<LoweredTensor> tensors;
    const std::function<bool(SourceValue&, bool)> replace = [&](SourceValue& value, bool is_split) {
      if (auto* items = std::get_if<std::vector<SourceValue>>(&value.value))
        return std::ranges::all_of(*items, [&](SourceValue& item) { return replace(item, is_split); });
      const std::optional<Parts> parts = is_split ? parts_of(call, value) : std::nullopt;
      if (is_split ? !parts : value.as<TensorId>() == nullptr) return !is_split;
      tensors.push_back({.node = is_split ? ((*parts).*part).id() : call.tensor(value).id()});
      value = {TensorId{static_cast<int>(tensors.size()) - 1}};
      return true;
    };
    for (SourceArgument& argument : op.arguments) {
      if (!replace(argument.value, holds_values(argument))) return {};
    }
    const auto first_result = static_cast<int>(tensors.size());
    for (SourceResult& result : op.results) {
      const ComplexType type = result.complex.value();
      result = {type.shape, type.part};
      tensors.push_back({.readers = 1});
    }
    by_part.push_back(real_({call.builder(), op, tensors, first_result}));
  }
  std::vector<Parts> results;
  for (size_t i = 0; i < std::min(by_part[0].size(), by_part[1].size()); ++i)
    results.push_back({by_part[0][i], by_part[1][i]});
  return results;
}

std::vector<Parts> ComplexLowerer::by_formula(const Call& call) const {
  const std::string_view name = name_of(call.op());
  const auto operand = [&](std::string_view argument) -> std::optional<Parts> {
    const std::optional<Parts> z = parts_of(call, call.argument(argument));
    if (!z) return std::nullopt;
    return Parts{z->real.to(part_type(call)), z->imaginary.to(part_type(call))};
  };
  if (name == "view_as_complex") return {halves_of(call.tensor())};
  if (name == "complex") return {{call.tensor("real"), call.tensor("imag")}};
  if (name == "polar") {
    const Value angle = call.tensor("angle");
    return {{call.tensor("abs") * map(Op::Cos, angle), call.tensor("abs") * map(Op::Sin, angle)}};
  }
  const bool is_sum = name == "add" || name == "sub";
  const bool conjugates = name == "_conj" || name == "conj_physical" || name == "_conj_physical";
  if (!is_sum && !conjugates && name != "exp" && name != "mul" && name != "div") return {};
  const std::optional<Parts> z = operand("self");
  if (!z) return {};
  if (conjugates) return {{z->real, -z->imaginary}};
  if (name == "exp") return {exponential(*z)};
  const std::optional<Parts> other = operand("other");
  if (!other) return {};
  if (!is_sum) return {name == "mul" ? *z * *other : *z / *other};
  const std::optional<Parts> alpha = operand("alpha");
  if (!alpha) return {};
  const Parts term = *alpha * *other;
  const Op op = name == "add" ? Op::Add : Op::Sub;
  return {{map(op, z->real, term.real), map(op, z->imaginary, term.imaginary)}};
}

Results ComplexLowerer::to_real(const Call& call) const {
  const std::string_view name = name_of(call.op());
  if (name == "view_as_real") {
    const auto known = parts_.find(tensors_read_by(call.op())[0].number);
    return known == parts_.end() ? Results{} : Results{stacked(known->second)};
  }
  if (name != "abs" && name != "angle") return {};
  const Parts z = parts_of(call, call.argument("self")).value();
  return {name == "abs" ? magnitude(z) : map(Op::Atan2, z.imaginary, z.real)};
}

Results ComplexLowerer::lower(const Call& call, int first_result) {
  const SourceOperator& op = call.op();
  if (!can_be_split(call)) return {};
  if (!op.results[0].complex) return to_real(call);
  const std::vector<Parts> found = treats_parts_alike(op) ? part_by_part(call) : by_formula(call);
  const bool is_computed = !op.is_view || computed_.contains(tensors_read_by(op)[0].number);
  Results results;
  for (int i = 0; i < std::ssize(found); ++i) {
    const Shape& shape = op.results[i].complex.value().shape;
    const Parts z{found[i].real.broadcast(shape), found[i].imaginary.broadcast(shape)};
    parts_.emplace(first_result + i, z);
    if (is_computed || name_of(op) == "view_as_complex") computed_.insert(first_result + i);
    // The library takes a view of what exists for nothing.
    if (is_computed) results.push_back(seen_as_complex(z));
  }
  return results;
}

void ComplexLowerer::share(int copy, TensorId original) {
  if (const auto known = parts_.find(original.number); known != parts_.end()) parts_.emplace(copy, known->second);
  if (computed_.contains(original.number)) computed_.insert(copy);
}

}  // namespace kw
