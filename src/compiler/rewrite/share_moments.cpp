#include <algorithm>

#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/tiling.h"

namespace kw {

namespace {

/// The moments of smaller tiles take about as much memory as the tensor itself.
constexpr int64_t kSmallestTile = 8;

struct Sharing {
  NodeId sum = -1;
  NodeId moments = -1;
};

/// Whether the node is only ever subtracted from, as a hoisted sum is. An infinite element makes a mean NaN where it
/// would leave a sum infinite, but ahead of a norm it makes the result NaN either way.
bool is_minuend(const Reductions& graph, NodeId id) {
  return std::all_of(graph.users(id).begin(), graph.users(id).end(), [&](NodeId user) {
    if (user < 0) return false;
    const Node& node = graph[user];
    if (node.is<View>()) return is_minuend(graph, user);
    return node.is<Map>() && node.as<Map>()->op == Op::Sub && node.operands[0] == id;
  });
}

bool subdivides(const ReducedTiles& fine, const ReducedTiles& coarse) {
  for (size_t axis = 0; axis < fine.counts.size(); ++axis) {
    const bool covers = fine.counts[axis] * fine.lengths[axis] == coarse.counts[axis] * coarse.lengths[axis];
    if (!covers || !is_multiple(coarse.lengths[axis], fine.lengths[axis])) return false;
  }
  return typical(element_count(fine.lengths)) >= kSmallestTile;
}

/// The first sum and moments of this tensor that one pass can give.
std::optional<Sharing> sharing_of(const Reductions& graph, NodeId source) {
  std::vector<NodeId> readers = graph.users(source);
  for (const NodeId user : graph.users(source)) {
    if (user >= 0 && graph[user].is<View>())
      readers.insert(readers.end(), graph.users(user).begin(), graph.users(user).end());
  }
  std::erase_if(readers,
                [&](NodeId id) { return id < 0 || !graph.reducer_of(id) || graph.tiling_of(id).source != source; });
  for (const NodeId sum : readers) {
    if (graph.reducer_of(sum) != Reducer::Sum || !is_minuend(graph, sum)) continue;
    for (const NodeId moments : readers) {
      if (graph.reducer_of(moments) == Reducer::Moments && subdivides(graph.tiling_of(sum), graph.tiling_of(moments))) {
        return Sharing{sum, moments};
      }
    }
  }
  return std::nullopt;
}

std::optional<Value> share(const Reductions& graph, NodeId id) {
  const auto* part = graph[id].as<Part>();
  const NodeId reduction = part != nullptr ? graph[id].operands[0] : id;
  if (graph.reducer_of(reduction) != (part != nullptr ? Reducer::Moments : Reducer::Sum)) return std::nullopt;
  ReducedTiles coarse = graph.tiling_of(reduction);
  const auto sharing = sharing_of(graph, coarse.source);
  if (!sharing || (sharing->sum != reduction && sharing->moments != reduction)) return std::nullopt;

  const ReducedTiles fine = graph.tiling_of(sharing->sum);
  const Extent count = element_count(fine.lengths);
  const Value pair = reduce_tiles(Reducer::Moments, graph.now(fine.source), fine);
  const Value means = pair.part(0).reshaped(fine.counts);
  if (part == nullptr) return means * count;
  for (size_t axis = 0; axis < fine.lengths.size(); ++axis) coarse.lengths[axis] /= fine.lengths[axis];
  const Value of_means = reduce_tiles(Reducer::Moments, means, coarse);
  if (part->position == 0) return of_means.part(0);
  const Value within = reduce_tiles(Reducer::Sum, pair.part(1).reshaped(fine.counts), coarse);
  return within + of_means.part(1).reshaped(coarse.counts) * count;
}

}  // namespace

Graph share_moments(const Graph& graph) { return Reductions::rewrite(graph, share); }

}  // namespace kw
