#include "compiler/ir/source_graph.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace kw {

namespace {

using Json = nlohmann::json;

void collect_tensors(const SourceValue& value, std::vector<TensorId>& found) {
  if (const auto* id = value.as<TensorId>()) found.push_back(*id);
  if (const auto* items = value.as<std::vector<SourceValue>>()) {
    for (const SourceValue& item : *items) collect_tensors(item, found);
  }
}

Precision parse_precision(const std::string& name) {
  for (const Precision precision : {Precision::Float32, Precision::Tf32, Precision::Float16, Precision::BFloat16}) {
    if (name_of(precision) == name) return precision;
  }
  throw UserError("the captured graph names the unknown precision " + name);
}

class Parser {
 public:
  SourceGraph parse(std::string_view json) && {
    const Json root = Json::parse(json);
    SourceGraph graph{root.at("preamble"), root.at("base_class"), root.at("parameters")};
    for (const Json& size : root.value("sizes", Json::array())) {
      graph.sizes.push_back({size.at("name"), size.at("expression")});
      sizes_.emplace(size.at("name"), parse_size(size));
    }
    const Json origins = root.value("size_origins", Json::object());
    for (const Json& condition : root.value("size_conditions", Json::array()))
      graph.size_conditions.push_back({condition, origins.value(condition.get<std::string>(), "")});
    for (const Json& guard : root.at("guards")) graph.guards.push_back({guard.at("expression"), guard.at("literal")});
    for (const Json& part : root.value("built_for", Json::array()))
      graph.built_for.push_back({part.at("path"), part.at("settings")});
    graph.checks = root.value("checks", std::vector<std::string>{});
    graph.names = root.value("names", std::vector<std::string>{});
    for (const Json& assignment : root.value("assignments", Json::array()))
      graph.assignments.push_back({assignment.at("target"), assignment.at("value")});
    for (const Json& input : root.at("inputs")) graph.inputs.push_back(parse_input(input));
    for (const Json& op : root.at("operators")) graph.operators.push_back(parse_operator(op));
    for (const Json& output : root.at("outputs")) graph.outputs.push_back({output.get<int>()});
    graph.result = root.at("result");
    graph.updates = root.at("updates").get<std::vector<int>>();
    if (const auto jax = root.find("jax"); jax != root.end()) {
      graph.jax = {jax->at("is_class"), jax->at("has_64_bits"), jax->at("reference"), jax->at("unspelled")};
    }
    graph.is_lean = root.value("lean", false);
    graph.is_frozen = root.value("frozen", false);
    graph.arguments_move = root.value("arguments_move", false);
    graph.is_deterministic = root.value("deterministic", false);
    return graph;
  }

 private:
  Extent parse_size(const Json& json) {
    // At one, an axis would vanish from the cost models.
    return Extent(Size{json.at("name"), std::max<int64_t>(json.at("example").get<int64_t>(), 2),
                       json.value("least", int64_t{1}), json.value("most", kNoLimit),
                       parse_shape(json.value("terms", Json::array()))});
  }

  /// A number, or a number of "times" a product of "sizes".
  Extent parse_extent(const Json& json) {
    if (!json.is_object()) return json.get<int64_t>();
    Extent extent = json.at("times").get<int64_t>();
    for (const Json& size : json.at("sizes")) extent *= sizes_.at(size);
    return extent;
  }

  Shape parse_shape(const Json& json) {
    Shape shape;
    for (const Json& extent : json) shape.push_back(parse_extent(extent));
    return shape;
  }

  SourceResult parse_result(const Json& json) {
    const std::string name = json.is_null() ? "" : json.at("dtype").get<std::string>();
    if (const auto dtype = dtype_named(name)) return {parse_shape(json.at("shape")), *dtype};
    if (name != "complex64" && name != "complex128") return {.is_opaque = true};
    const DType part = name == "complex64" ? DType::Float32 : DType::Float64;
    return {.is_opaque = true, .complex = ComplexType{parse_shape(json.at("shape")), part}};
  }

  SourceValue parse_value(const Json& json) {
    if (json.is_null()) return {};
    if (json.is_boolean()) return {json.get<bool>()};
    if (json.is_number_integer()) return {json.get<int64_t>()};
    if (json.contains("sizes")) return {parse_extent(json)};
    if (json.is_number_float()) return {json.get<double>()};
    if (json.is_string()) return {json.get<std::string>()};
    if (json.is_array()) {
      std::vector<SourceValue> items;
      for (const Json& item : json) items.push_back(parse_value(item));
      return {std::move(items)};
    }
    if (json.contains("tensor")) return {TensorId{json.at("tensor").get<int>()}};
    if (json.contains("float")) return {std::stod(json.at("float").get<std::string>())};
    if (json.contains("device")) return {Device{}};
    const auto code = json.at("python").get<std::string>();
    if (const auto dtype = dtype_named(code.substr(code.find('.') + 1))) return {*dtype};
    if (json.contains("real"))
      return {Verbatim{code, false, std::complex<double>(json.at("real"), json.at("imaginary"))}};
    return {Verbatim{code, json.value("reads_sizes", false)}};
  }

  SourceOperator parse_operator(const Json& json) {
    SourceOperator op{json.at("target"), json.at("name"), parse_precision(json.value("precision", "float32"))};
    for (const Json& argument : json.at("arguments")) {
      op.arguments.push_back({argument.at("name"), parse_value(argument.at("value")), argument.value("keyword", false),
                              argument.value("default", false)});
    }
    for (const Json& result : json.at("results")) op.results.push_back(parse_result(result));
    op.returns_tuple = json.at("tuple");
    op.is_random = json.at("random");
    op.is_view = json.value("view", false);
    op.origin = json.value("origin", "");
    op.short_name = json.value("short_name", "");
    return op;
  }

  SourceInput parse_input(const Json& json) {
    const SourceResult type = parse_result(json);
    const std::string role = json.value("role", "argument");
    std::vector<PathStep> path;
    for (const Json& step : json.value("path", Json::array()))
      path.push_back(step.is_string() ? PathStep{"." + step.get<std::string>()} : PathStep{"", step.at(0), step.at(1)});
    SourceInput input{
        {json.at("name"), parse_shape(json.at("shape")), type.dtype},
        json.at("expression"),
        type.is_opaque ? json.at("dtype") : "",
        role == "argument" ? InputRole::Argument : (role == "weight" ? InputRole::Weight : InputRole::Other),
        json.value("short_name", json.at("name").get<std::string>()),
        std::move(path)};
    input.complex = type.complex;
    input.order = json.value("order", std::vector<int>{});
    const Shape seen = input.tensor.shape;
    for (size_t axis = 0; axis < input.order.size(); ++axis) input.tensor.shape.at(axis) = seen.at(input.order[axis]);
    if (!input.order.empty()) input.expression += ".permute(" + join_numbers(input.order) + ")";
    return input;
  }

  std::map<std::string, Extent> sizes_;
};

}  // namespace

Shape SourceInput::seen_shape() const {
  Shape shape = tensor.shape;
  for (size_t axis = 0; axis < order.size(); ++axis) shape[order[axis]] = tensor.shape[axis];
  return shape;
}

bool SourceGraph::is_frozen_input(int position) const {
  return is_frozen && position < std::ssize(inputs) && inputs[position].role != InputRole::Argument &&
         std::count(updates.begin(), updates.end(), position) == 0;
}

std::vector<TensorId> tensors_read_by(const SourceOperator& op) {
  std::vector<TensorId> found;
  for (const SourceArgument& argument : op.arguments) collect_tensors(argument.value, found);
  return found;
}

void renumber(SourceValue& value, const std::vector<TensorId>& moved) {
  if (auto* id = std::get_if<TensorId>(&value.value)) *id = moved[id->number];
  if (auto* items = std::get_if<std::vector<SourceValue>>(&value.value)) {
    for (SourceValue& item : *items) renumber(item, moved);
  }
}

SourceGraph parse_source_graph(std::string_view json) {
  try {
    return Parser().parse(json);
  } catch (const Json::exception& error) {
    throw UserError(std::string("the captured graph is malformed: ") + error.what());
  }
}

}  // namespace kw
