#include "compiler/anchors/attention/attention.h"

#include <algorithm>
#include <utility>

#include "compiler/anchors/attention/masks.h"
#include "compiler/ir/builder.h"

namespace kw {

namespace {

constexpr int64_t kLargestHead = 256;
constexpr int64_t kFewestKeysOfOneQuery = 128;

bool is_map(const Node& node, Op op) { return node.is<Map>() && node.as<Map>()->op == op; }

bool is_anchor(const Node& node, Anchor anchor) { return node.is<Contract>() && node.as<Contract>()->anchor == anchor; }

/// The maps and views between `top` and the contractions under it that pass `test`, with both ends.
std::set<NodeId> path_to(const Graph& graph, NodeId top, const std::function<bool(const Node&)>& test) {
  std::set<NodeId> under;
  for (std::set<NodeId> waiting{top}; !waiting.empty();) {
    const NodeId id = waiting.extract(*waiting.rbegin()).value();
    under.insert(id);
    if (graph[id].is<Map>() || graph[id].is<View>())
      waiting.insert(graph[id].operands.begin(), graph[id].operands.end());
  }
  std::set<NodeId> path;
  for (const NodeId id : under) {
    const Node& node = graph[id];
    const auto is_on_path = [&](NodeId operand) { return path.contains(operand); };
    if (node.is<Contract>() ? test(node) : std::any_of(node.operands.begin(), node.operands.end(), is_on_path))
      path.insert(id);
  }
  return path;
}

struct Match {
  NodeId scores = -1;
  NodeId logits = -1;  ///< what the softmax reads
  Contract how;
};

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), users_(users_of(graph)) {}

  std::optional<Match> match(NodeId id) const {
    Match found{.how = *graph_[id].as<Contract>()};
    Access& access = found.how.lhs;
    NodeId weights = graph_[id].operands[0];
    for (; users_[weights].size() == 1; weights = graph_[weights].operands[0]) {
      const Node& node = graph_[weights];
      if (!access.bounds.empty()) return std::nullopt;
      if (const View* view = node.as<View>()) {
        access = view->access.at(access.coordinates);
      } else if (!is_map(node, Op::Cast) || !is_float(node.dtype) || byte_size(node.dtype) < 2) {
        break;
      }
    }
    if (users_[weights].size() != 1 || !is_map(graph_[weights], Op::Mul)) return std::nullopt;
    const Node& exponential = graph_[graph_[weights].operands[0]];
    if (!is_map(exponential, Op::Exp) || !is_map(graph_[exponential.operands[0]], Op::Sub)) return std::nullopt;
    const NodeId shifted = exponential.operands[0];
    found.logits = graph_[shifted].operands[0];
    const Node& peak = graph_[unbroadcast(graph_[shifted].operands[1])];
    if (!peak.is<Part>() || peak.as<Part>()->position != 0) return std::nullopt;
    const NodeId pair = peak.operands[0];
    const Reduce* softmax = graph_[pair].as<Reduce>();
    if (softmax == nullptr || softmax->reducer != Reducer::Softmax || graph_[pair].operands[0] != found.logits ||
        softmax->axes.size() != 1 || graph_[pair].dtype != DType::Float32 || !sums_rows(id, found, softmax->axes[0])) {
      return std::nullopt;
    }
    NodeId inverse = unbroadcast(graph_[weights].operands[1]);
    if (const Node& guard = graph_[inverse]; is_map(guard, Op::Where)) {
      const Node& test = graph_[guard.operands[0]];
      if (!is_map(test, Op::Eq) || !is_sum(test.operands[0], pair) || !is_number(test.operands[1], 0) ||
          !is_number(guard.operands[1], 0)) {
        return std::nullopt;
      }
      found.how.zeroes_masked_rows = true;
      inverse = guard.operands[2];
    }
    const Node& quotient = graph_[inverse];
    if (!is_map(quotient, Op::Div) || !is_number(quotient.operands[0], 1) || !is_sum(quotient.operands[1], pair))
      return std::nullopt;

    const Extent count = element_count(graph_[found.logits].shape);
    const std::set<NodeId> path =
        path_to(graph_, found.logits, [&](const Node& node) { return element_count(node.shape) == count; });
    for (const NodeId between : path) {
      const auto is_outside = [&](NodeId user) { return !path.contains(user) && user != pair && user != shifted; };
      if (std::any_of(users_[between].begin(), users_[between].end(), is_outside)) return std::nullopt;
      if (graph_[between].is<Contract>() && std::exchange(found.scores, between) >= 0) return std::nullopt;
    }
    found.how.anchor = Anchor::Attention;
    return found.scores >= 0 ? std::optional(found) : std::nullopt;
  }

 private:
  bool is_number(NodeId id, double number) const {
    return graph_[id].is<Fill>() && as_double(graph_[id].as<Fill>()->value) == number;
  }

  NodeId unbroadcast(NodeId id) const {
    const View* view = graph_[id].as<View>();
    if (view == nullptr) return id;
    const NodeId source = graph_[id].operands[0];
    return view->access == Access{axes_of(graph_[source].shape)} ? source : id;
  }

  /// The pair's sum, or that plus zero times itself, which makes an infinite one NaN.
  bool is_sum(NodeId id, NodeId pair) const {
    const Node& node = graph_[id];
    if (node.is<Part>()) return node.operands[0] == pair && node.as<Part>()->position == 1;
    if (!is_map(node, Op::Add) || !is_sum(node.operands[1], pair)) return false;
    const Node& nothing = graph_[node.operands[0]];
    return is_map(nothing, Op::Mul) && is_sum(nothing.operands[0], pair) && is_number(nothing.operands[1], 0);
  }

  /// Whether the contraction sums over the softmax's whole axis, and over nothing else.
  bool sums_rows(NodeId id, const Match& found, int axis) const {
    const Extent length = graph_[found.logits].shape[axis];
    const auto summed = static_cast<int>(graph_[id].shape.size());
    const Coordinates& at = found.how.lhs.coordinates;
    return found.how.summed == Shape{length} && at[axis].as_variable() == summed &&
           std::count_if(at.begin(), at.end(), [&](const Index& it) { return it.uses(summed); }) == 1;
  }

  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
};

Graph rewritten(const Graph& graph, const std::map<NodeId, Match>& matches) {
  std::set<NodeId> scores;
  for (const auto& [id, match] : matches) scores.insert(match.scores);
  std::vector<NodeId> moved;
  return rebuild(graph, [&](Builder& builder, Node node, NodeId old) {
    const DType dtype = node.dtype;
    if (scores.contains(old)) std::get<Contract>(node.operation).anchor = Anchor::Scores;
    if (const auto match = matches.find(old); match != matches.end()) {
      node.operation = match->second.how;
      node.operands[0] = moved[match->second.logits];
      node.dtype = builder[node.operands[1]].dtype;
      return moved.emplace_back(builder.cast(builder.add(node), dtype));
    }
    return moved.emplace_back(builder.add(node));
  });
}

}  // namespace

Graph with_attention(const Graph& graph, const std::function<bool(const Node&)>& fuses) {
  const Matcher matcher(graph);
  std::map<NodeId, Match> matches;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!graph[id].is<Contract>()) continue;
    if (std::optional<Match> match = matcher.match(id)) matches[id] = std::move(*match);
  }
  if (matches.empty()) return graph;
  const Graph trial = rewritten(graph, matches);
  const std::set<NodeId> inside = score_nodes(trial);
  std::set<int> unfit;
  for (NodeId id = 0; id < trial.size(); ++id) {
    if (!is_anchor(trial[id], Anchor::Attention)) continue;
    const auto is_loaded = [&](NodeId node) { return !inside.contains(node) && !trial[node].is<View>(); };
    if (!find_attention(trial, find_space(trial, id, is_loaded))) unfit.insert(trial[id].source);
  }
  std::erase_if(matches,
                [&](const auto& it) { return unfit.contains(graph[it.first].source) || !fuses(graph[it.first]); });
  return rewritten(graph, matches);
}

std::set<NodeId> score_nodes(const Graph& graph) {
  std::set<NodeId> found;
  for (const Node& node : graph.nodes) {
    if (!is_anchor(node, Anchor::Attention)) continue;
    found.merge(path_to(graph, node.operands[0], [](const Node& it) { return is_anchor(it, Anchor::Scores); }));
  }
  return found;
}

std::optional<AttentionParts> find_attention(const Graph& graph, const Space& space) {
  const std::vector<int> contractions = computed<Contract>(graph, space);
  if (contractions.size() != 2 || !is_anchor(graph[space[contractions[0]].node], Anchor::Scores) ||
      !is_anchor(graph[space[contractions[1]].node], Anchor::Attention) || !space.guards.empty()) {
    return std::nullopt;
  }
  const Instance& scores = space[contractions[0]];
  const Instance& result = space[contractions[1]];
  if (scores.own_axes.size() != 1 || result.own_axes.size() != 1) return std::nullopt;
  AttentionParts parts{contractions[1], contractions[0], scores.operands[0], scores.operands[1], result.operands[1]};
  parts.key_axis = result.own_axes[0];
  parts.depth_axis = scores.own_axes[0];
  if (space[parts.query].depends_on(parts.key_axis)) std::swap(parts.query, parts.key);
  for (const int axis : space.tiled_axes()) {
    const bool is_row = space[parts.query].depends_on(axis) && !space[parts.key].depends_on(axis);
    if (is_row && !space[parts.value].depends_on(axis) &&
        (parts.query_axis < 0 || typical(space.axes[axis].extent) >= typical(space.axes[parts.query_axis].extent))) {
      parts.query_axis = axis;
    }
    if (!space[result.operands[0]].depends_on(axis) && std::exchange(parts.column_axis, axis) >= 0) return std::nullopt;
  }
  const DType dtype = graph[graph[scores.node].operands[0]].dtype;
  const auto fits_tile = [&](int axis) {
    return !is_run_time(space.axes[axis].extent) && fixed(space.axes[axis].extent) <= kLargestHead;
  };
  const bool has_work = parts.query_axis >= 0 || typical(space.axes[parts.key_axis].extent) >= kFewestKeysOfOneQuery;
  if (!has_work || parts.column_axis < 0 || space[parts.query].depends_on(parts.key_axis) ||
      !fits_tile(parts.depth_axis) || !fits_tile(parts.column_axis) || dtype != graph[result.node].dtype ||
      byte_size(dtype) < 2) {
    return std::nullopt;
  }
  if (parts.query_axis >= 0) parts.causality = find_causality(graph, space, parts);
  return parts;
}

}  // namespace kw
