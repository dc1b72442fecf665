#include "compiler/ir/source_graph.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kw {

namespace {

using Json = nlohmann::json;

SourceResult parse_result(const Json& json) {
  const auto dtype = json.is_null() ? std::nullopt : dtype_named(json.at("dtype").get<std::string>());
  if (!dtype) return {.is_opaque = true};
  return {json.at("shape").get<Shape>(), *dtype};
}

SourceValue parse_value(const Json& json) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return {json.get<bool>()};
  if (json.is_number_integer()) return {json.get<int64_t>()};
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
  return {Verbatim{code}};
}

Precision parse_precision(const std::string& name) {
  for (const Precision precision : {Precision::Float32, Precision::Tf32, Precision::Float16, Precision::BFloat16}) {
    if (name_of(precision) == name) return precision;
  }
  throw UserError("the captured graph names the unknown precision " + name);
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
  return op;
}

SourceInput parse_input(const Json& json) {
  const SourceResult type = parse_result(json);
  return {{json.at("name"), json.at("shape").get<Shape>(), type.dtype},
          json.at("expression"),
          type.is_opaque ? json.at("dtype") : ""};
}

}  // namespace

SourceGraph parse_source_graph(std::string_view json) {
  try {
    const Json root = Json::parse(json);
    SourceGraph graph{root.at("preamble"), root.at("base_class"), root.at("parameters")};
    for (const Json& guard : root.at("guards")) graph.guards.push_back({guard.at("expression"), guard.at("literal")});
    for (const Json& input : root.at("inputs")) graph.inputs.push_back(parse_input(input));
    for (const Json& op : root.at("operators")) graph.operators.push_back(parse_operator(op));
    for (const Json& output : root.at("outputs")) graph.outputs.push_back({output.get<int>()});
    graph.result = root.at("result");
    graph.updates = root.at("updates").get<std::vector<int>>();
    if (const auto jax = root.find("jax"); jax != root.end()) {
      graph.jax = {jax->at("is_class"), jax->at("has_64_bits"), jax->at("reference"), jax->at("unspelled")};
    }
    return graph;
  } catch (const Json::exception& error) {
    throw UserError(std::string("the captured graph is malformed: ") + error.what());
  }
}

}  // namespace kw
