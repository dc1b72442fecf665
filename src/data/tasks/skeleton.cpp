#include "data/tasks/skeleton.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/digest.h"
#include "base/text.h"
#include "data/tasks/difficulty.h"

namespace kw {

namespace {

/// In a larger graph one operator more is not looked for: each takes a pass over all.
constexpr size_t kMostShortened = 200;
constexpr size_t kNone = SIZE_MAX;

std::string family_of(const Trace& nodes, const TracedNode& node) {
  static const std::map<std::string, std::string> kFamilies{
      {"addmm", "mm"},       {"bmm", "mm"},   {"baddbmm", "mm"},      {"mv", "mm"},
      {"addmv", "mm"},       {"dot", "mm"},   {"dot_general", "mm"},  {"sub", "add"},
      {"rsub", "add"},       {"mean", "sum"}, {"clamp_min", "clamp"}, {"clamp_max", "clamp"},
      {"hardtanh", "clamp"}, {"amax", "max"}, {"amin", "min"},        {"_safe_softmax", "_softmax"}};
  const std::string op = node.op.substr(node.op.rfind('.') + 1);
  if (op == "convolution" && node.reads.size() > 1) {
    return fmt::format("conv{}{}", nodes[node.reads[1]].shape.size(), node.settings.find("True") != std::string::npos);
  }
  if (op.find("batch_norm") != std::string::npos) return "batch_norm";
  const auto found = kFamilies.find(op);
  return found == kFamilies.end() ? op : found->second;
}

std::string call(const std::string& op, std::vector<std::string> operands) {
  std::sort(operands.begin(), operands.end());
  return digest(fmt::format("{}({})", op, join(operands, ",")));
}

struct Walk {
  std::string digest;
  size_t operators = 0;
  std::vector<size_t> elementwise;
};

Walk walk(const Trace& nodes, const std::vector<size_t>& live, const std::vector<size_t>& outputs, size_t left_out) {
  Walk found;
  std::vector<std::string> names(nodes.size());  // empty for what does not depend on an input
  for (const size_t id : live) {
    const TracedNode& node = nodes[id];
    std::vector<std::string> operands;
    for (const size_t read : node.reads) {
      if (!names[read].empty()) operands.push_back(names[read]);
    }
    if (node.op == "input") names[id] = "input";
    if (operands.empty()) continue;
    const std::string op = family_of(nodes, node);
    const bool is_affine = operands.size() == 1 && (op == "add" || op == "mul" || op == "div" || op == "neg");
    if (is_affine || id == left_out || node.is_view || node.is_copy() || node.is_reshape() || op == "_to_copy") {
      names[id] = operands.back();
      continue;
    }
    const std::string& x = operands[0];
    names[id] = op == "silu"   ? call("mul", {x, call("sigmoid", {x})})
                : op == "mish" ? call("mul", {x, call("tanh", {call("softplus", {x})})})
                : op == "pow" && node.settings.find(", 2)") != std::string::npos ? call("mul", {x, x})
                                                                                 : call(op, operands);
    ++found.operators;
    if (operands.size() == 1 && weight_of(op) == OperatorWeight::light && !op.starts_with("conv") &&
        nodes[node.reads[0]].shape == node.shape) {
      found.elementwise.push_back(id);
    }
  }
  if (found.operators > 0) found.digest = digest(join(outputs, ",", [&](size_t id) { return names[id]; }));
  return found;
}

}  // namespace

Skeleton skeleton_of(const Trace& nodes, const std::vector<size_t>& live, const std::vector<size_t>& outputs) {
  const Walk whole = walk(nodes, live, outputs, kNone);
  Skeleton skeleton{whole.digest};
  if (whole.operators < 3 || whole.operators > kMostShortened) return skeleton;
  for (const size_t id : whole.elementwise) skeleton.shorter.push_back(walk(nodes, live, outputs, id).digest);
  return skeleton;
}

void Skeletons::add(const Skeleton& skeleton) {
  digests_.insert(skeleton.digest);
  shorter_.insert(skeleton.shorter.begin(), skeleton.shorter.end());
}

bool Skeletons::has_one_like(const Skeleton& skeleton) const {
  const auto is_known = [&](const std::string& digest) { return digests_.contains(digest); };
  return !skeleton.digest.empty() && (is_known(skeleton.digest) || shorter_.contains(skeleton.digest) ||
                                      std::any_of(skeleton.shorter.begin(), skeleton.shorter.end(), is_known));
}

}  // namespace kw
