#include "data/tasks/trace.h"

#include <nlohmann/json.hpp>
#include <set>

namespace kw {

using nlohmann::json;

Trace nodes_in(const json& listed) {
  Trace nodes;
  for (const json& found : listed) {
    TracedNode node{found.at("op"),
                    found.at("reads"),
                    found.at("shape"),
                    found.at("dtype"),
                    found.value("settings", ""),
                    found.at("width"),
                    found.value("part", 0),
                    found.value("is_view", false)};
    if (node.op.ends_with('_') && !node.op.ends_with("__")) node.op.pop_back();
    std::erase_if(node.reads, [&](size_t read) { return read >= nodes.size(); });
    nodes.push_back(std::move(node));
  }
  return nodes;
}

double flops_of(const Trace& nodes, const TracedNode& node) {
  if (node.reads.empty() || node.part > 0 || node.is_view || node.is_copy() || node.is_reshape()) return 0;
  const auto operand = [&](size_t position) { return nodes[node.reads[std::min(position, node.reads.size() - 1)]]; };
  const std::set<std::string_view> products{"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "jax.dot_general"};
  if (products.contains(node.op)) {
    return 2 * node.elements() * operand(node.op.find("add") == std::string::npos ? 0 : 1).extent(0);
  }
  if (node.op == "convolution" && !operand(1).shape.empty()) {
    const bool is_transposed = node.settings.find("True") != std::string::npos;
    return 2 * (is_transposed ? operand(0) : node).elements() * operand(1).elements() / operand(1).shape[0];
  }
  if (node.op.find("attention") != std::string::npos) return 4 * node.elements() * operand(1).extent(1);
  return std::max(node.elements(), operand(0).elements());
}

}  // namespace kw
