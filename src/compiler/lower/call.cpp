#include "compiler/lower/call.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kw {

namespace {

Scalar number_in(const SourceValue& value) {
  if (const auto* real = value.as<double>()) return *real;
  if (const auto* flag = value.as<bool>()) return int64_t{*flag};
  if (value.as<Extent>() != nullptr || value.as<Verbatim>() != nullptr)
    throw NeedsFixedSize("an operator's argument is known only at run time");
  ensure(value.as<int64_t>() != nullptr, "an operator's argument is not a number");
  return *value.as<int64_t>();
}

Extent extent_in(const SourceValue& value) {
  return value.as<Extent>() != nullptr ? *value.as<Extent>() : std::get<int64_t>(number_in(value));
}

int kind_of(DType dtype) { return is_float(dtype) ? 2 : (dtype == DType::Bool ? 0 : 1); }

}  // namespace

const SourceValue& Call::argument(std::string_view name) const {
  static const SourceValue none;
  for (const SourceArgument& candidate : op_.arguments) {
    if (candidate.name == name) return candidate.value;
  }
  return none;
}

Value Call::tensor(const SourceValue& value) const {
  ensure(value.as<TensorId>() != nullptr, "an argument of " + op_.target + " is not a tensor");
  return {builder_, lowered(*value.as<TensorId>()).node};
}

const std::vector<SourceValue>& Call::list(std::string_view name) const {
  return std::get<std::vector<SourceValue>>(argument(name).value);
}

Value Call::operand(std::string_view name, DType dtype) const {
  if (const auto* size = argument(name).as<Extent>())
    return Value(builder_, builder_.fill(int64_t{0}, {}, dtype)).number(*size);
  return is_tensor(name) ? tensor(name).to(dtype) : Value(builder_, builder_.fill(scalar(name), {}, dtype));
}

DType Call::promoted(std::string_view a, std::string_view b) const {
  // Tensors with axes outrank those without, which outrank numbers. The lower counts only if it is of a higher kind.
  const auto ranked = [&](std::string_view name) -> std::pair<int, DType> {
    if (is_tensor(name)) return {tensor(name).rank() > 0 ? 2 : 1, tensor(name).dtype()};
    if (argument(name).as<bool>() != nullptr) return {0, DType::Bool};
    return {0, argument(name).as<double>() != nullptr ? DType::Float32 : DType::Int64};
  };
  const auto [low, high] = std::minmax({ranked(a), ranked(b)});
  if (low.first == high.first) return promote(low.second, high.second);
  return kind_of(low.second) > kind_of(high.second) ? low.second : high.second;
}

Scalar Call::scalar(std::string_view name) const { return number_in(argument(name)); }

double Call::real(std::string_view name, double otherwise) const {
  return has(name) ? as_double(scalar(name)) : otherwise;
}

int64_t Call::integer(std::string_view name, int64_t otherwise) const {
  return has(name) ? std::get<int64_t>(scalar(name)) : otherwise;
}

std::string Call::text(std::string_view name) const {
  const auto* value = argument(name).as<std::string>();
  return value != nullptr ? *value : "";
}

FixedShape Call::integers(std::string_view name, size_t count) const { return fixed(extents(name, count)); }

Extent Call::extent(std::string_view name, int64_t otherwise) const {
  return has(name) ? extent_in(argument(name)) : otherwise;
}

Shape Call::extents(std::string_view name, size_t count) const {
  Shape numbers;
  if (const auto* items = argument(name).as<std::vector<SourceValue>>()) {
    for (const SourceValue& item : *items) numbers.push_back(extent_in(item));
  } else if (has(name)) {
    numbers.push_back(extent(name));
  }
  return numbers.size() == 1 ? Shape(count, numbers[0]) : numbers;
}

int Call::axis(std::string_view name, int rank) const {
  const auto axis = static_cast<int>(integer(name));
  return axis < 0 ? axis + std::max(rank, 1) : axis;
}

std::vector<int> Call::reduced_axes(int rank) const {
  const FixedShape named = integers("dim");
  if (named.empty() || rank == 0) return axis_range(0, rank);
  std::vector<int> axes;
  for (const int64_t axis : named) axes.push_back(static_cast<int>(axis < 0 ? axis + rank : axis));
  std::sort(axes.begin(), axes.end());
  return axes;
}

void Lowerings::add(std::string_view names, const Lowering& lowering) {
  while (!names.empty()) {
    const std::string name(names.substr(0, names.find(' ')));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    const std::string target = "aten." + name + (name.find('.') == std::string::npos ? ".default" : "");
    ensure(table_.emplace(target, lowering).second, target + " has two lowerings");
  }
}

}  // namespace kw
