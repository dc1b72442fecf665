#include "compiler/targets/cuda/cuda_body.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

namespace {

constexpr std::string_view kIndent = "    ";

bool is_narrow(DType dtype) { return compute_type(dtype) != dtype; }

std::string held_type(DType dtype) { return cuda_type(compute_type(dtype)); }

std::string literal(const Scalar& value, DType dtype) {
  const double number = as_double(value);
  if (dtype == DType::Bool) return number != 0 ? "true" : "false";
  if (!is_float(dtype)) {
    const int64_t whole =
        std::holds_alternative<int64_t>(value) ? std::get<int64_t>(value) : static_cast<int64_t>(number);
    if (whole == std::numeric_limits<int64_t>::min()) return "i64(1ull << 63)";
    return dtype == DType::Int32 ? std::to_string(whole) : fmt::format("({})({})", cuda_type(dtype), whole);
  }
  if (!std::isfinite(number)) {
    const std::string text = std::isnan(number) ? "not_a_number()" : (number > 0 ? "infinity()" : "-infinity()");
    return dtype == DType::Float64 ? "double(" + text + ")" : text;
  }
  if (dtype == DType::Float64) return python_literal(number);
  const std::string digits = fmt::format("{}", static_cast<float>(number));
  return digits + (digits.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

/// With {0}, {1} and {2} for the operands. Any other operation is the C function of its name.
std::string pattern_of(Op op, DType dtype, bool divides_exactly) {
  static const std::map<Op, std::string_view> in_float{
      {Op::Exp, "fast_exp({0})"},         {Op::Tanh, "fast_tanh({0})"},
      {Op::Sigmoid, "fast_sigmoid({0})"}, {Op::Gelu, "fast_gelu({0})"},
      {Op::Mish, "fast_mish({0})"},       {Op::Max, "nan_max({0}, {1})"},
      {Op::Min, "nan_min({0}, {1})"},     {Op::Rsqrt, "rsqrtf({0})"},
      {Op::Sub, "__fsub_rn({0}, {1})"}};  // never fused with a product, which must round as it does elsewhere
  static const std::map<Op, std::string_view> in_any{{Op::Neg, "-({0})"},
                                                     {Op::Not, "~{0}"},
                                                     {Op::Round, "rint({0})"},
                                                     {Op::Sigmoid, "1 / (1 + exp(-({0})))"},
                                                     {Op::Gelu, "{0} * normcdf({0})"},
                                                     {Op::Mish, "{0} * tanh(log1p(exp({0})))"},
                                                     {Op::Add, "{0} + {1}"},
                                                     {Op::Sub, "{0} - {1}"},
                                                     {Op::Mul, "{0} * {1}"},
                                                     {Op::Div, "{0} / {1}"},
                                                     {Op::TruncDiv, "{0} / {1}"},
                                                     {Op::Max, "{0} > {1} || {0} != {0} ? {0} : {1}"},
                                                     {Op::Min, "{0} < {1} || {0} != {0} ? {0} : {1}"},
                                                     {Op::And, "{0} & {1}"},
                                                     {Op::Or, "{0} | {1}"},
                                                     {Op::Xor, "{0} ^ {1}"},
                                                     {Op::ShiftLeft, "{0} << {1}"},
                                                     {Op::ShiftRight, "{0} >> {1}"},
                                                     {Op::Eq, "{0} == {1}"},
                                                     {Op::Ne, "{0} != {1}"},
                                                     {Op::Lt, "{0} < {1}"},
                                                     {Op::Le, "{0} <= {1}"},
                                                     {Op::Where, "{0} ? {1} : {2}"}};
  if (dtype == DType::Bool && op == Op::Not) return "!{0}";
  if (op == Op::Abs) return is_float(dtype) ? "fabs({0})" : "{0} < 0 ? -({0}) : {0}";
  if (op == Op::Fmod && !is_float(dtype)) return "{0} % {1}";
  if (compute_type(dtype) == DType::Float32) {
    if (op == Op::Div && divides_exactly) return "__fdiv_rn({0}, {1})";
    if (const auto found = in_float.find(op); found != in_float.end()) return std::string(found->second);
  }
  if (const auto found = in_any.find(op); found != in_any.end()) return std::string(found->second);
  return std::string(name_of(op)) + (arity(op) == 1 ? "({0})" : "({0}, {1})");
}

bool is_multiple(const Index& index, int64_t of) { return index % of == 0; }

/// An offset as the start of an aligned run of `width` elements, and each lane's place in that run.
struct Run {
  Index start;
  Index place;
  int64_t width = 1;
};

std::optional<Run> run_of(const Index& offset, int64_t lanes) {
  Index place;
  for (const Index::Term& term : offset.terms()) {
    const std::vector<int> variables = Index::of(term).variables();
    if (variables == std::vector{0}) place = place + Index::of(term);
  }
  if (place.is_constant()) return std::nullopt;
  for (int64_t width = 2; width <= 2 * lanes; width *= 2) {
    const Index shifted =
        place +
        (offset.constant() + place.range().low - floor_div(offset.constant() + place.range().low, width) * width) -
        place.range().low;
    const Index start = offset - shifted;
    if (shifted.range().high < width && !start.uses(0) && is_multiple(start, width)) return Run{start, shifted, width};
  }
  return std::nullopt;
}

}  // namespace

CudaBody::CudaBody(const Graph& graph, const Kernel& kernel, const Names& names, int lanes)
    : graph_(graph), kernel_(kernel), names_(names), lanes_(lanes), variables_{{"lane", true}} {
  for (const Instance& instance : kernel.space.instances) {
    const Node& node = graph[instance.node];
    if (instance.is_load) loaded_.insert(instance.node);
    if (!instance.is_computed() || !node.is<Map>() || !is_float(graph[node.operands[0]].dtype)) continue;
    const Op op = node.as<Map>()->op;
    divides_exactly_ |= (op >= Op::Floor && op <= Op::Round) || (op == Op::Cast && !is_float(node.dtype));
  }
}

/// Every name ends in a number, so that none is a word of C++ or of the templates.
std::string CudaBody::fresh(const std::string& name) {
  const std::string first = identifiers_.fresh(name + "_0");
  identifiers_.reserve(name);
  return first == name + "_0" ? first : identifiers_.fresh(name);
}

CudaBody::Value CudaBody::define(const std::string& type, const std::string& name, const std::string& expression,
                                 bool varies) {
  Value value{fresh(name), varies};
  (varies ? in_lanes_ : before_) +=
      fmt::format("{}{}const {} {} = {};\n", kIndent, varies ? "  " : "", type, value.text, expression);
  return value;
}

Index CudaBody::add_variable(Value value, int64_t extent) {
  variables_.push_back(std::move(value));
  return Index::variable(static_cast<int>(variables_.size()) - 1, extent);
}

Index CudaBody::variable(const std::string& text, int64_t extent) { return add_variable({text}, extent); }

Index CudaBody::narrowed(const Index& index, int64_t extent, const std::string& name) {
  if (extent == 1) return {};
  if (index.range().low >= 0 && index.range().high < extent) return index;
  const Value value = text_of(index);
  return add_variable(
      define(extent > std::numeric_limits<int32_t>::max() ? "i64" : "int", name, value.text, value.varies), extent);
}

CudaBody::Value CudaBody::text_of(const Index& index) {
  Index flat = index.constant();
  for (Index::Term term : index.terms()) {
    if (!term.dividend) {
      flat = flat + Index::of(term);
      continue;
    }
    const int64_t factor = fixed(std::exchange(term.factor, 1));
    const Index atom = Index::of(term);
    if (!atoms_.contains(atom)) {
      const Value dividend = text_of(*term.dividend);
      const std::string call = fmt::format("{}({}, {})", term.kind == Index::Kind::Quotient ? "quotient" : "rest",
                                           dividend.text, fixed(term.size));
      const int64_t extent = atom.range().high + 1;
      atoms_[atom] = add_variable(
          define(extent > std::numeric_limits<int32_t>::max() ? "i64" : "int", "index", call, dividend.varies), extent);
    }
    flat = flat + atoms_[atom] * factor;
  }
  const bool is_wide = tile::needs_64_bits(flat);
  Value value;
  value.text = flat.str([&](int id) {
    value.varies |= variables_[id].varies;
    return is_wide ? "i64(" + variables_[id].text + ")" : variables_[id].text;
  });
  return value;
}

CudaBody::Value CudaBody::condition(const std::vector<Bound>& bounds) {
  std::set<std::string> tests;
  bool varies = false;
  for (Bound bound : bounds) {
    if (bound.always_holds()) continue;
    if (bound.never_holds()) return {"false"};
    // Lanes that start at a multiple of their count pass or fail together.
    if (const Index first = bound.value - lane();
        !first.uses(0) && is_multiple(first, lanes_) && fixed(bound.limit) % lanes_ == 0)
      bound.value = first;
    const Value value = text_of(bound.value);
    varies |= value.varies;
    if (bound.value.range().low < 0) tests.insert(value.text + " >= 0");
    if (bound.value.range().high >= fixed(bound.limit))
      tests.insert(fmt::format("{} < {}", value.text, fixed(bound.limit)));
  }
  return {join(tests, " && "), varies};
}

bool CudaBody::require(const std::vector<Bound>& bounds, const std::string& otherwise) {
  const Value test = condition(bounds);
  if (!test.text.empty()) before_ += fmt::format("{}if (!({})) {};\n", kIndent, test.text, otherwise);
  return !test.varies;
}

void CudaBody::give(NodeId node, int64_t start, const std::string& pack) {
  given_.push_back({node, start, {pack + (lanes_ > 1 ? "[lane]" : "[0]"), lanes_ > 1}});
}

void CudaBody::give_summary(NodeId reduce, const Index& row, const Bound& first_in_row) {
  summarized_ = reduce;
  row_ = row;
  first_in_row_ = first_in_row;
}

void CudaBody::follow(CudaBody& earlier) {
  earlier_ = &earlier;
  variables_.resize(earlier.variables_.size());  // so that no later variable is mistaken for one of its own
  for (const auto& [node, at] : earlier.deferred_) value(node, at);
}

CudaBody::Value CudaBody::hold(const Point& point) {
  const Value kept = known_.at(point);
  const std::string field = fresh("kept");
  const char* lane = lanes_ > 1 ? "lane" : "0";
  held_.push_back(fmt::format("Pack<{}, {}> {};", held_type(graph_[point.first].dtype), lanes_, field));
  (lanes_ > 1 ? in_lanes_ : before_) +=
      fmt::format("{}{}held.{}[{}] = {};\n", kIndent, lanes_ > 1 ? "  " : "", field, lane, kept.text);
  return {fmt::format("held.{}[{}]", field, lane), lanes_ > 1};
}

std::vector<Bound> CudaBody::inside(NodeId id, const Access& access) const {
  std::vector<Bound> bounds = access.bounds;
  for (size_t axis = 0; axis < access.coordinates.size(); ++axis)
    bounds.push_back({access.coordinates[axis], graph_[id].shape[axis]});
  return bounds;
}

CudaBody::Value CudaBody::load(NodeId id, const Access& access, const Scalar& fill) {
  const Node& node = graph_[id];
  const std::string from = pointer(names_, id);
  const Index offset = flatten(access.coordinates, node.shape);
  const Value test = condition(inside(id, access));
  const std::optional<Run> run = run_of(offset, lanes_);
  Value element;
  if (run && fixed(element_count(node.shape)) % run->width == 0 && !text_of(run->start).varies) {
    std::string& pack = packs_[{id, run->start * (4 * int64_t{lanes_}) + run->width}];
    if (pack.empty()) {
      const Value is_there = condition({{run->start, fixed(element_count(node.shape))}});
      const std::string call = fmt::format("load<{}>({} + ({}))", run->width, from, text_of(run->start).text);
      const std::string type = fmt::format("Pack<{}, {}>", cuda_type(node.dtype), run->width);
      pack = define(type, names_.tensors[id],
                    is_there.text.empty() ? call : fmt::format("{} ? {} : {}{{}}", is_there.text, call, type), false)
                 .text;
    }
    element = {fmt::format("{}[{}]", pack, text_of(run->place).text), true};
  } else {
    element = text_of(offset);
    element.text = fmt::format("load<1>({} + ({}))[0]", from, element.text);
  }
  if (is_narrow(node.dtype)) element.text = "widen(" + element.text + ")";
  if (!test.text.empty())
    element.text = fmt::format("{} ? {} : {}", test.text, element.text, literal(fill, compute_type(node.dtype)));
  return define(held_type(node.dtype), names_.tensors[id], element.text, element.varies || test.varies);
}

CudaBody::Value CudaBody::read(NodeId id, const Access& access, const Scalar& fill) {
  const Value test = condition(inside(id, access));
  if (test.text.empty()) return value(id, access.coordinates);
  if (loaded_.contains(id)) return load(id, access, fill);
  const DType dtype = compute_type(graph_[id].dtype);
  if (test.text == "false") return {literal(fill, dtype)};
  const Value inner = value(id, access.coordinates);
  return define(cuda_type(dtype), "padded", fmt::format("{} ? {} : {}", test.text, inner.text, literal(fill, dtype)),
                test.varies || inner.varies);
}

CudaBody::Value CudaBody::value(NodeId id, const Coordinates& at) {
  const Point point{id, at};
  if (const auto found = known_.find(point); found != known_.end()) return found->second;
  const bool is_held = earlier_ != nullptr && !graph_[id].is<Fill>() && earlier_->known_.contains(point);
  Value result =
      is_held ? earlier_->hold(point) : (loaded_.contains(id) ? load(id, {at}, int64_t{0}) : compute(id, at));
  known_[point] = result;
  const std::vector<NodeId>& stored = kernel_.side_outputs;
  if (std::count(stored.begin(), stored.end(), id) == 0) return result;
  if (defers_) {
    deferred_.push_back(point);
  } else {
    for (const NodeId tensor : tensors_of(graph_, id)) store(tensor, at, tensor == id ? result : value(tensor, at));
  }
  return result;
}

CudaBody::Value CudaBody::compute(NodeId id, const Coordinates& at) {
  const Node& node = graph_[id];
  if (id == summarized_) {
    has_strayed_ |= flatten(at, node.shape) != row_;
    return {"summary.value"};
  }
  if (node.is<Contract>()) {
    const int64_t start = flatten(at, node.shape).substitute([](int, Extent) { return Index(); }).constant();
    const auto rank = [&](const Given& it) { return std::pair{it.node != id, it.start != start}; };
    return std::min_element(given_.begin(), given_.end(),
                            [&](const Given& a, const Given& b) { return rank(a) < rank(b); })
        ->value;
  }
  if (const Fill* fill = node.as<Fill>()) return {literal(fill->value, compute_type(node.dtype))};
  if (const View* view = node.as<View>()) {
    const Access access = view->access.at(at);
    return access.bounds.empty() ? value(node.operands[0], access.coordinates)
                                 : read(node.operands[0], access, view->fill);
  }
  if (const Iota* iota = node.as<Iota>()) {
    const Value position = text_of(iota->value.substitute(at));
    return define("i64", "position", position.text, position.varies);
  }
  if (node.is<Gather>()) return gather(id, at);
  if (node.is<Map>()) return apply(id, at);
  // A Guarded node, a Slot, a Copy, or a Part of the summary.
  const Value whole = value(node.operands[0], at);
  return node.is<Part>() && node.as<Part>()->position == 1 ? Value{"summary.squares"} : whole;
}

CudaBody::Value CudaBody::apply(NodeId id, const Coordinates& at) {
  const Node& node = graph_[id];
  const Op op = node.as<Map>()->op;
  const DType from = graph_[node.operands.back()].dtype;
  std::array<std::string, 3> operands;
  bool varies = false;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Value operand = value(node.operands[i], at);
    operands.at(i) = operand.text;
    varies |= operand.varies;
  }
  std::string text = operands[0];
  if (op == Op::Within) {
    const Value counts = condition(inside(id, {at}));
    return define("i64", "position",
                  fmt::format("within({}, {}, {})", text, operands[1], counts.text.empty() ? "true" : counts.text),
                  varies || counts.varies);
  }
  if (op == Op::Bitcast) {
    if (is_narrow(from)) text = fmt::format("narrow<{}>({})", cuda_type(from), text);
    text = fmt::format("same_bits<{}>({})", cuda_type(node.dtype), text);
    if (is_narrow(node.dtype)) text = "widen(" + text + ")";
  } else if (op != Op::Cast) {
    text = fmt::format(fmt::runtime(pattern_of(op, from, divides_exactly_)), operands[0], operands[1], operands[2]);
  } else if (is_narrow(node.dtype)) {
    text = fmt::format("rounded<{}>({})", cuda_type(node.dtype), text);
  } else if (compute_type(from) == node.dtype) {
    return {text, varies};
  } else if (is_float(from) && node.dtype != DType::Bool && byte_size(node.dtype) < 4) {
    text = "int(" + text + ")";
  }
  return define(held_type(node.dtype), names_.values[id].empty() ? "value" : names_.values[id], text, varies);
}

CudaBody::Value CudaBody::gather(NodeId id, const Coordinates& at) {
  const Node& node = graph_[id];
  const int axis = node.as<Gather>()->axis;
  const int64_t extent = fixed(graph_[node.operands[0]].shape[axis]);
  const Value wanted = value(node.operands[1], at);
  const Value nearest = define(extent > std::numeric_limits<int32_t>::max() ? "i64" : "int", "position",
                               fmt::format("min(max(i64({}), 0ll), {}ll)", wanted.text, extent - 1), wanted.varies);
  Coordinates source = at;
  source[axis] = add_variable(nearest, extent);
  return value(node.operands[0], source);
}

void CudaBody::store(NodeId tensor, const Coordinates& at, const Value& value) {
  const Node& node = graph_[tensor];
  const Index offset = stored_offset(graph_, tensor, at);
  std::vector<Bound> bounds = inside(tensor, {at});
  if (summarized_ >= 0 && fixed(element_count(node.shape)) < fixed(element_count(graph_[kernel_.root].shape)) &&
      offset == row_)
    bounds.push_back(first_in_row_);
  const Value test = condition(bounds);
  const std::string guard = test.text.empty() ? "" : "if (" + test.text + ") ";
  const std::string to = pointer(names_, destination_of(graph_, tensor, at).tensor);
  const Index start = offset - lane();
  if (lanes_ > 1 && !test.varies && !start.uses(0) && is_multiple(start, lanes_) && !text_of(start).varies) {
    const std::string pack = fresh(names_.tensors[tensor]);
    const std::string where = text_of(start).text;
    before_ += fmt::format("{}Pack<{}, {}> {};\n", kIndent, held_type(node.dtype), lanes_, pack);
    in_lanes_ += fmt::format("{}  {}[lane] = {};\n", kIndent, pack, value.text);
    after_ += fmt::format("{}{}store{}({} + ({}), {});\n", kIndent, guard, is_narrow(node.dtype) ? "_rounded" : "", to,
                          where, pack);
    return;
  }
  const Value where = text_of(offset);
  const bool varies = where.varies || value.varies || test.varies;
  const std::string stored =
      is_narrow(node.dtype) ? fmt::format("narrow<{}>({})", cuda_type(node.dtype), value.text) : value.text;
  (varies ? in_lanes_ : after_) +=
      fmt::format("{}{}{}{}[{}] = {};\n", kIndent, varies ? "  " : "", guard, to, where.text, stored);
}

std::string CudaBody::collect(const Value& value, const std::string& name) {
  before_ += fmt::format("{}Pack<float, {}> {};\n", kIndent, lanes_, name);
  (lanes_ > 1 ? in_lanes_ : after_) +=
      fmt::format("{}{}{}[{}] = {};\n", kIndent, lanes_ > 1 ? "  " : "", name, lanes_ > 1 ? "lane" : "0", value.text);
  return name;
}

std::string CudaBody::text() const {
  if (in_lanes_.empty()) return before_ + after_;
  return fmt::format("{0}#pragma unroll\n{1}for (int lane = 0; lane < {2}; ++lane) {{\n{3}{1}}}\n{4}", before_, kIndent,
                     lanes_, in_lanes_, after_);
}

}  // namespace kw
