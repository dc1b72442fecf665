#include "search/tuning/precision.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "compiler/lower/lower.h"
#include "search/tuning/device_session.h"
#include "search/tuning/protocol.h"

namespace kw {

namespace {

using Json = nlohmann::json;

/// The probe grows both operands by this share, which TF32 rounds away. In float32 the result grows by twice as much.
constexpr double kNudge = 0x1p-13;

/// Operators that are one contraction of float32 operands, and so are linear in each.
std::vector<size_t> float32_contractions(const SourceGraph& source) {
  const Graph graph = lower(source);
  std::map<int, int> counts;
  for (const Node& node : graph.nodes) {
    if (node.is<Contract>() && graph[node.operands.front()].dtype == DType::Float32) ++counts[node.source];
  }
  for (const Node& node : graph.nodes) {
    if (node.is<Recur>()) counts.erase(node.source);
  }
  std::vector<size_t> positions;
  for (const auto& [position, count] : counts) {
    if (count == 1) positions.push_back(position);
  }
  return positions;
}

std::vector<Json> tensor_types(const SourceGraph& graph) {
  std::vector<Json> types;
  const auto add = [&](const auto& tensor) {
    types.push_back({{"shape", typical(tensor.shape)}, {"dtype", name_of(tensor.dtype)}});
  };
  for (const SourceInput& input : graph.inputs) add(input.tensor);
  for (const SourceOperator& op : graph.operators) {
    for (const SourceResult& result : op.results) add(result);
  }
  return types;
}

Json describe(const SourceValue& value, const std::vector<Json>& types) {
  if (const auto* tensor = value.as<TensorId>()) return types.at(tensor->number);
  if (const auto* flag = value.as<bool>()) return *flag;
  if (const auto* integer = value.as<int64_t>()) return *integer;
  if (const auto* size = value.as<Extent>()) return typical(*size);
  if (const auto* real = value.as<double>()) return *real;
  if (const auto* text = value.as<std::string>()) return *text;
  const auto* items = value.as<std::vector<SourceValue>>();
  if (items == nullptr) return nullptr;
  Json list = Json::array();
  for (const SourceValue& item : *items) list.push_back(describe(item, types));
  return list;
}

tuning::ProbePrecision probe_of(const SourceOperator& op, const std::vector<Json>& types) {
  Json arguments = Json::object();
  for (const SourceArgument& argument : op.arguments) {
    if (!argument.is_default) arguments[argument.name] = describe(argument.value, types);
  }
  return {op.target, arguments, kNudge};
}

}  // namespace

void observe_precision(SourceGraph& graph, Tf32Permission permission, const Task& task, Workshop& workshop,
                       TuningCache& cache, const std::string& device) {
  if (graph.jax) return;  // a jaxpr states its precisions
  const std::vector<Json> types = tensor_types(graph);
  std::optional<DeviceSession> session;
  for (const size_t position : float32_contractions(graph)) {
    SourceOperator& op = graph.operators[position];
    if (!(op.target.find("conv") != std::string::npos ? permission.convolution : permission.matmul)) continue;
    const tuning::ProbePrecision probe = probe_of(op, types);
    TuningRecord record{.key = {device, "precision", first_digest(arguments_of(probe).dump()), ""},
                        .task = task.source.name,
                        .label = op.name};
    if (const auto known = cache.find(record.key); known && !known->precision.empty()) {
      record = *known;
    } else {
      if (!session) session.emplace(workshop.timers, workshop.server.gpu(), task, working_bytes(graph));
      try {
        const std::optional<double> growth = ask(*session, probe, GpuUse::shared);
        const bool ignored = growth && std::abs(*growth) < kNudge;
        record.precision = name_of(ignored ? Precision::Tf32 : Precision::Float32);
      } catch (const WorkerFailure& failure) {
        record.reading.error = failure.what();
      }
      cache.add(record);
    }
    if (record.precision == name_of(Precision::Tf32)) op.precision = Precision::Tf32;
  }
}

void assume_tf32(SourceGraph& graph) {
  if (graph.jax) return;
  for (const size_t position : float32_contractions(graph)) graph.operators[position].precision = Precision::Tf32;
}

}  // namespace kw
