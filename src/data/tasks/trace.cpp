#include "data/tasks/trace.h"

#include <map>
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
  if (node.op == "addbmm") return 2 * node.elements() * operand(1).extent(0) * operand(1).extent(2);
  const std::set<std::string_view> distances{"_cdist_forward", "_pdist_forward", "_euclidean_dist"};
  if (distances.contains(node.op)) return 2 * node.elements() * operand(0).extent(0);
  if ((node.op == "convolution" || node.op == "_trilinear") && !operand(1).shape.empty()) {
    const bool is_transposed = node.settings.find("True") != std::string::npos;
    return 2 * (is_transposed ? operand(0) : node).elements() * operand(1).elements() / operand(1).shape[0];
  }
  // Whole layers, by the positions of the weights that each row of the result is multiplied by.
  const std::map<std::string_view, std::vector<size_t>> layers{{"mkldnn_rnn_layer", {1, 2}},
                                                               {"_native_multi_head_attention", {3, 5}},
                                                               {"_transformer_encoder_layer_fwd", {1, 3, 9, 11}}};
  if (const auto layer = layers.find(node.op); layer != layers.end()) {
    double weights = 0;
    for (const size_t position : layer->second) weights += operand(position).elements();
    const double attending = node.op == "mkldnn_rnn_layer" ? 0 : 4 * node.elements() * node.extent(1);
    return 2 * node.elements() / std::max(node.extent(0), 1.0) * weights + attending;
  }
  if (node.op.find("attention") != std::string::npos) return 4 * node.elements() * operand(1).extent(1);
  return std::max(node.elements(), operand(0).elements());
}

}  // namespace kw
