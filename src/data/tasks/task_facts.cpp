#include "data/tasks/task_facts.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/tasks/task_text.h"
#include "search/capture.h"
#include "syntax/python_tree.h"

namespace kw {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Skeleton, digest, shorter)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TaskFacts, graph, outline, skeleton, flops, bytes, input_shapes, input_dtypes)

namespace {

using nlohmann::json;

constexpr int64_t kObserverBytes = int64_t{6} << 30;
constexpr size_t kReportEvery = 100;

/// The nodes that lead to `outputs`, operands first, in an order that does not depend on that of the statements.
std::vector<size_t> live_nodes(const Trace& nodes, const std::vector<size_t>& outputs) {
  std::vector<size_t> order;
  std::vector<bool> seen(nodes.size());
  std::vector<std::pair<size_t, bool>> stack;
  for (auto output = outputs.rbegin(); output != outputs.rend(); ++output) stack.emplace_back(*output, false);
  while (!stack.empty()) {
    const auto [id, is_done] = stack.back();
    stack.pop_back();
    if (is_done) order.push_back(id);
    if (seen.at(id)) continue;
    seen[id] = true;
    stack.emplace_back(id, true);
    for (auto read = nodes[id].reads.rbegin(); read != nodes[id].reads.rend(); ++read) stack.emplace_back(*read, false);
  }
  return order;
}

std::string digest_of(const Trace& nodes, const std::vector<size_t>& outputs, bool with_sizes) {
  std::vector<size_t> numbers(nodes.size());
  const auto number = [&](size_t id) { return std::to_string(numbers[id]); };
  std::string text;
  size_t count = 0;
  for (const size_t id : live_nodes(nodes, outputs)) {
    const TracedNode& node = nodes[id];
    if (!node.reads.empty() && (node.is_copy() || (!with_sizes && (node.is_reshape() || node.op == "_to_copy")))) {
      numbers[id] = numbers[node.reads.back()];
      continue;
    }
    numbers[id] = count++;
    // A matmul changes its name with the rank of its operands.
    text += fmt::format("{}.{}({})", node.op == "bmm" ? "mm" : node.op, node.part, join(node.reads, ",", number));
    if (with_sizes) text += fmt::format("{}{}[{}]", node.settings, node.dtype, join_numbers(node.shape));
  }
  return first_digest(text + join(outputs, ",", number));
}

/// Takes the tensors out of a captured operator's arguments, leaving its settings.
void take_tensors(json& value, json& reads) {
  if (value.contains("tensor")) {
    reads.push_back(value["tensor"]);
    value = nullptr;
  }
  if (!value.is_structured()) return;
  for (json& part : value) take_tensors(part, reads);
}

/// A captured graph as the observer would have traced it. JAX has no dispatch to observe.
json trace_of(json graph) {
  json nodes = json::array();
  const auto add = [&](json node, const json& tensor) {
    const std::string dtype = tensor.is_null() ? "" : tensor.value("dtype", "");
    const size_t bits = dtype.find_first_of("123456789");
    node.update({{"shape", tensor.is_null() ? json::array() : tensor.at("shape")},
                 {"dtype", dtype},
                 {"width", bits == std::string::npos ? 1 : std::stoi(dtype.substr(bits)) / 8}});
    nodes.push_back(std::move(node));
  };
  for (const json& input : graph.at("inputs")) add({{"op", "input"}, {"reads", json::array()}}, input);
  for (json& op : graph.at("operators")) {
    json reads = json::array();
    take_tensors(op.at("arguments"), reads);
    int part = 0;
    for (const json& result : op.at("results")) {
      add({{"op", op.at("target")}, {"reads", reads}, {"settings", op["arguments"].dump()}, {"part", part++}}, result);
    }
  }
  return {{"nodes", nodes}, {"outputs", graph.at("outputs")}};
}

TaskFacts untraced(const Task& task, const std::string& failure) {
  const PythonTree tree(settled_text(task));
  const std::string words = join(tree.root().tokens(), " ", [](PythonNode token) { return token.text(); });
  return {.graph = digest(words), .outline = first_digest(words), .failure = failure};
}

}  // namespace

bool TaskFacts::has_half_inputs() const {
  return std::any_of(input_dtypes.begin(), input_dtypes.end(), [](auto& dtype) { return dtype.ends_with("float16"); });
}

TaskFacts facts_of_trace(const json& trace) {
  const Trace nodes = nodes_in(trace.at("nodes"));
  const std::vector<size_t> outputs = trace.at("outputs");
  TaskFacts facts{digest_of(nodes, outputs, true), digest_of(nodes, outputs, false)};
  const std::vector<size_t> live = live_nodes(nodes, outputs);
  facts.skeleton = skeleton_of(nodes, live, outputs);
  for (const size_t id : live) {
    const TracedNode& node = nodes[id];
    facts.flops += flops_of(nodes, node);
    if (node.op == "input" || node.op == "state") facts.bytes += node.bytes();
  }
  for (const size_t id : outputs) facts.bytes += nodes[id].bytes();
  for (const TracedNode& node : nodes) {
    if (node.op != "input") continue;
    facts.input_shapes.push_back(node.shape);
    facts.input_dtypes.push_back(node.dtype);
  }
  return facts;
}

Worker start_observer(ForkServer& server) {
  return server.spawn({.module = "kernelwright.dataset.observer", .memory_bytes = kObserverBytes, .uses_gpu = false});
}

TaskFacts trace_task(Worker& observer, const Task& task, double timeout_s) {
  try {
    return facts_of_trace(observer.call("trace", {{"task", task}}, timeout_s));
  } catch (const std::exception& failure) {  // the task's code may also have spoilt the reply
    return untraced(task, failure.what());
  }
}

static TaskFacts facts_of(ForkServer& server, Task task, double timeout_s) {
  if (!is_jax(task)) {
    task.source.text = in_ascend_dialect(task.source.text, false);  // both editions have one graph
    Worker observer = start_observer(server);
    return trace_task(observer, task, timeout_s);
  }
  try {
    return facts_of_trace(trace_of(json::parse(capture(server, task, timeout_s).json)));
  } catch (const std::exception& failure) {
    return untraced(task, failure.what());
  }
}

std::string identity_of(const Task& task) { return entry_point_in(task) + "\n" + settled_text(task); }

std::string FactBook::key_of(const Task& task) { return digest(identity_of(task)); }

void FactBook::add(const Task& task, const TaskFacts& facts) {
  context_.archive.set_facts(key_of(task), json(facts_[key_of(task)] = facts).dump());
}

void FactBook::learn(const std::vector<Task>& tasks) {
  std::vector<std::pair<const Task*, std::string>> unknown;
  for (const Task& task : tasks) {
    const auto [entry, is_new] = facts_.try_emplace(key_of(task));
    if (!is_new) continue;
    if (const std::optional<std::string> kept = context_.archive.facts(entry->first)) {
      json::parse(*kept).get_to(entry->second);
    } else {
      unknown.emplace_back(&task, entry->first);
    }
  }
  if (unknown.empty()) return;
  context_.progress("tracing " + counted(unknown.size(), "task"));
  ForkServer& server = context_.server();
  std::atomic<size_t> done = 0;
  parallel_for(unknown.size(), context_.jobs, [&](size_t i) {
    const auto& [task, key] = unknown[i];
    const TaskFacts& facts = facts_.at(key) = facts_of(server, *task, context_.timeout_s);
    if (facts.failure.empty()) {
      context_.archive.set_facts(key, json(facts).dump());
    } else {
      context_.progress("warning: known by its text, not by its graph: " + facts.failure);
    }
    if (const size_t count = ++done; count % kReportEvery == 0) context_.progress(fmt::format("{} traced", count));
  });
}

TaskRun screen_task(Worker& observer, const Task& task, std::optional<double> most_noise, double timeout_s) {
  try {
    const json found = observer.call("run", {{"task", task}, {"with_float64", most_noise.has_value()}}, timeout_s);
    TaskRun run{found.at("shapes").at(0), found.at("least"), found.at("most"), found.at("change")};
    if (found.at("is_finite") != true) {
      run.fault = "its output is not finite";
    } else if (run.change < (most_noise ? 1e-2 : 1e-5)) {
      run.fault = "its output hardly depends on its inputs";
    } else if (most_noise && found.at("noise") > *most_noise) {
      run.fault = "rounding decides too much of its output";
    }
    return run;
  } catch (const std::exception& failure) {
    return {.fault = failure.what()};
  }
}

}  // namespace kw
