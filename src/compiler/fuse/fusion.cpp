#include "compiler/fuse/fusion.h"

#include <algorithm>
#include <map>

#include "compiler/anchors/attention/attention.h"
#include "compiler/anchors/contraction/quantised.h"
#include "compiler/fuse/refusal.h"
#include "compiler/ir/free_nodes.h"
#include "compiler/ir/operations.h"
#include "compiler/space/gathered.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

/// Elementwise work with several users is worth a tensor once it takes more instructions or reads than this.
constexpr int kMostRepeatedInstructions = 64;
constexpr int kMostRepeatedReads = 2;
/// The same, for work that a broadcast or a window repeats.
constexpr int kMostExpandedInstructions = 3;
constexpr int kMostExpandedWithoutReads = 19;
constexpr int kGatherInstructions = 4;
/// A longer kernel gains nothing, and the time to plan and to compile one grows faster than its length.
constexpr size_t kMostInstances = 600;
constexpr int64_t kLargestThinInput = int64_t{1} << 19;
constexpr int64_t kFewestNarrowedSums = int64_t{1} << 18;
constexpr double kContractionShare = 0.4;

double size_of(const Node& node) { return generous(element_count(node.shape)); }

/// The Contract nodes that make up Guarded ones.
std::set<NodeId> guarded_contractions(const Graph& graph) {
  std::set<NodeId> found;
  for (const Node& node : graph.nodes) {
    if (!node.is<Guarded>()) continue;
    NodeId fast = node.operands[0];
    while (!graph[fast].is<Contract>()) fast = graph[fast].operands[0];
    found.insert({fast, node.operands[1]});
  }
  return found;
}

bool is_strided(const Index& offset) {
  return std::all_of(offset.terms().begin(), offset.terms().end(), [](const Index::Term& term) {
    return term.kind == Index::Kind::Variable && term.factor.factor() > 0;
  });
}

/// The last of the narrowest nodes that all of `start` passes through, by elementwise work and reshapes.
NodeId end_of_epilogue(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId start) {
  NodeId last = start;
  for (std::set<NodeId> live{start}; !live.empty();) {
    const NodeId id = live.extract(live.begin()).value();
    if (id < 0 || element_count(graph[id].shape) != element_count(graph[start].shape)) break;
    if (id != start && !graph[id].is<Map>() && !graph[id].is<View>()) break;
    if (live.empty() && graph[id].is<Map>() && byte_size(graph[id].dtype) <= byte_size(graph[last].dtype)) last = id;
    live.insert(users[id].begin(), users[id].end());
  }
  return last;
}

/// Whether it is a large contraction of half-precision operands by the strategy "fma", as a depthwise convolution is.
bool sums_many_half_products(const Graph& graph, const Node& node) {
  const Reduce* sum = node.as<Reduce>();
  if (sum == nullptr || sum->reducer != Reducer::Sum || sum->thin != ThinPart::None) return false;
  const Node& products = graph[node.operands[0]];
  return size_of(node) >= kFewestNarrowedSums && products.is<Map>() && products.as<Map>()->op == Op::Mul &&
         products.operands[0] != products.operands[1] &&
         std::ranges::all_of(products.operands, [&](NodeId id) { return is_widening(graph, graph[id]); });
}

class Fuser {
 public:
  Fuser(const Graph& graph, const TargetMachine& target, std::vector<bool> frozen)
      : graph_(graph),
        target_(target),
        scores_(score_nodes(graph)),
        expansions_(target.traits.packs_operands ? expansions_in(graph) : std::set<NodeId>()),
        frozen_(std::move(frozen)),
        in_memory_(graph.size()) {
    frozen_.resize(graph.size());
  }

  Plan run(const std::function<bool(const Recomputable&)>& recomputes) {
    mark_required();
    mark_frozen();
    mark_narrowings();
    mark_thin_epilogues();
    mark_costly();
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      if (!in_memory_[id] && library_views_.contains(id)) plan_.aliases.insert(id);
      if (!in_memory_[id] || node.is<Input>() || node.is<Library>()) continue;
      if (readers_[id].empty() && !first_host_use_.contains(id)) continue;
      if (element_count(node.shape) == 0 || node.is<Blank>() || node.is<Filled>()) {
        plan_.aliases.insert(id);
      } else if (is_alias(id)) {
        plan_.aliases.insert(id);
        const auto host = first_host_use_.find(id);
        if (readers_[id].empty() && host->second == graph_.size() && !frozen_[id]) plan_.returned_views.insert(id);
        use_on_host(node.operands[0], plan_.returned_views.contains(id) ? graph_.size() : id);
      } else if (node.is<Sort>()) {
        adopt(grown({}, id));
      } else if (runs_alone(node)) {
        groups_[id] = grown({}, id);  // as with a library call, nothing fuses into it or out of it
      } else if (!recompute(id, recomputes) && !move_into_first_reader(id)) {
        adopt(grown({}, id));
      }
    }
    for (auto& [root, group] : groups_) plan_.kernels.push_back(std::move(group.kernel));
    std::reverse(plan_.refused.begin(), plan_.refused.end());
    plan_.frozen = std::move(frozen_);
    return std::move(plan_);
  }

 private:
  struct Group {
    Kernel kernel;
    std::set<NodeId> fused;
  };

  void use_on_host(NodeId tensor, NodeId position) {
    const NodeId id = owner_of(graph_, tensor);
    in_memory_[id] = true;
    NodeId& first = first_host_use_.try_emplace(id, position).first->second;
    first = std::min(first, position);
  }

  /// How many tensors of about its own size a node is computed from.
  int large_reads(NodeId id) const {
    int count = 0;
    for (std::set<NodeId> waiting{id}; !waiting.empty();) {
      const NodeId next = waiting.extract(*waiting.rbegin()).value();
      if (!in_memory_[owner_of(graph_, next)]) {
        waiting.insert(graph_[next].operands.begin(), graph_[next].operands.end());
      } else if (2 * size_of(graph_[next]) > size_of(graph_[id])) {
        ++count;
      }
    }
    return count;
  }

  /// Whether an operand of a float32 matmul is a half-precision tensor, which its dots can take as it is.
  bool is_widened(const Node& contraction, NodeId id) const {
    const Contract& how = *contraction.as<Contract>();
    const bool has_dots =
        how.anchor == Anchor::Tiles || how.anchor == Anchor::Scores || how.anchor == Anchor::Attention;
    return target_.traits.packs_operands && has_dots && !how.is_packed && how.summed.size() == 1 &&
           is_full_float32(graph_, contraction) && graph_[id].is<Map>() && is_read_through(graph_, id) &&
           is_float(graph_[graph_[id].operands[0]].dtype) && byte_size(graph_[graph_[id].operands[0]].dtype) == 2;
  }

  /// An operand is read through its gathers and widening casts, at positions that are in memory.
  void mark_gathered(NodeId id) {
    for (; is_read_through(graph_, id) || masks_rows(graph_, id);
         id = graph_[id].operands[masks_rows(graph_, id) ? 1 : 0]) {
      gathered_.insert(id);
      if (!graph_[id].is<Gather>()) continue;
      NodeId positions = graph_[id].operands[1];
      while (is_read_through(graph_, positions) && !graph_[positions].is<Gather>())
        positions = graph_[positions].operands[0];
      if (graph_[positions].is<Map>() || graph_[positions].is<Gather>()) in_memory_[positions] = true;
    }
    if (graph_[id].is<Map>()) in_memory_[id] = true;
  }

  void mark_required() {
    const std::set<NodeId> guarded = guarded_contractions(graph_);
    std::set<NodeId> only_fallbacks;
    for (const Node& node : graph_.nodes) {
      if (node.is<Guarded>() && node.operands[0] != node.operands[1]) only_fallbacks.insert(node.operands[1]);
    }
    for (const NodeId output : graph_.outputs) use_on_host(output, graph_.size());
    // An assertion is a call, and the matrix unit of a kernel that has one waits after each product.
    const bool has_products = std::any_of(graph_.nodes.begin(), graph_.nodes.end(), is_contraction);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      const bool is_anchor =
          node.is<Reduce>() || node.is<Scan>() || node.is<Sort>() || (is_contraction(node) && !guarded.contains(id));
      const bool is_closed = node.is<Library>() || runs_alone(node) || node.is<Filled>();
      if (node.is<Copy>() || (has_products && checks_index(node))) use_on_host(id, id);
      if (node.is<Slot>()) use_on_host(node.operands[1], id - 1);
      if ((is_anchor && !scores_.contains(id)) || node.is<Input>() || is_closed) in_memory_[id] = true;
      const Contract* contract = node.as<Contract>();
      for (const NodeId operand : node.operands) {
        if (node.is<Library>() && is_strided_input(operand)) {
          NodeId& first = first_host_use_.try_emplace(operand, id).first->second;
          first = std::min(first, id);
          library_views_.insert(operand);
        } else if (is_closed) {
          use_on_host(operand, id);
        }
        if (contract != nullptr && contract->is_packed) in_memory_[owner_of(graph_, operand)] = true;
        const NodeId source = behind_views(graph_, operand);
        // As a literal it would follow no axis, and leave the product without rows or columns.
        if (contract != nullptr && graph_[source].is<Fill>()) in_memory_[source] = true;
        if (contract == nullptr || scores_.contains(source)) continue;
        if (only_fallbacks.contains(id) || (guarded.contains(id) && contract->is_packed)) continue;
        const bool is_masked = !contract->is_packed && contract->summed.size() == 1 && has_masked_rows(graph_, source);
        const bool loads_anywhere = target_.traits.has_threads && contract->anchor != Anchor::MatmulTemplate;
        if (loads_anywhere && (is_masked || chooses_matrices(graph_, node))) {
          mark_gathered(source);
          continue;
        }
        if (takes_expansions(node) && expansions_.contains(operand)) continue;
        if (is_widened(node, source)) {
          gathered_.insert(source);
          const NodeId narrow = behind_views(graph_, graph_[source].operands[0]);
          if (graph_[narrow].is<Map>() || graph_[narrow].is<Gather>()) in_memory_[narrow] = true;
          continue;
        }
        const bool is_prologue = contract->anchor == Anchor::ConvolutionTemplate && large_reads(source) <= 1;
        if (!is_prologue && (graph_[source].is<Map>() || graph_[source].is<Gather>())) in_memory_[source] = true;
      }
    }
  }

  /// Marks the last frozen node on each way into a node that is not.
  void mark_frozen() {
    const auto is_free = [&](const Node& node) { return node.is<View>() || is_widening(graph_, node); };
    for (NodeId id = 0; id < graph_.size(); ++id) {
      for (NodeId operand : graph_[id].operands) {
        if (frozen_[id] || !frozen_[operand] || scores_.contains(operand)) continue;
        while (is_free(graph_[operand])) operand = graph_[operand].operands[0];
        in_memory_[owner_of(graph_, operand)] = true;
      }
    }
  }

  /// A contraction of half-precision operands that is stored must not be stored wide, and rounded only by its readers.
  void mark_narrowings() {
    const std::vector<std::vector<NodeId>> users = users_of(graph_);
    for (NodeId id = 0; id < graph_.size() && target_.traits.has_threads; ++id) {
      const Node& node = graph_[id];
      const Node& product = node.is<Guarded>() ? graph_[node.operands[1]] : node;
      const bool is_of_halves = product.is<Contract>() ? byte_size(graph_[product.operands[0]].dtype) <= 2
                                                       : sums_many_half_products(graph_, node);
      if (!is_of_halves || !in_memory_[id]) continue;
      const auto follows = [&](const Node& user) {
        return user.is<Map>() || (node.is<Reduce>() && is_reshape(graph_, user));
      };
      NodeId last = id;
      while (users[last].size() == 1 && users[last][0] >= 0 && graph_[last].dtype == node.dtype &&
             follows(graph_[users[last][0]]) && (last == id || !in_memory_[last])) {
        last = users[last][0];
      }
      if (!is_float(graph_[last].dtype) || byte_size(graph_[last].dtype) >= byte_size(node.dtype) ||
          scores_.contains(last)) {
        continue;
      }
      in_memory_[last] = true;
      narrowed_[last] = id;
    }
  }

  /// A matmul of few rows stores the end of its elementwise work, such as a gate or a residual sum, so that the next
  /// one's many programs each read one short vector. So does a look-up of a few rows, such as a token's embedding.
  void mark_thin_epilogues() {
    const auto is_thin = [](const Node& node) {
      return node.is<Reduce>() && node.as<Reduce>()->thin != ThinPart::None;
    };
    if (std::ranges::none_of(graph_.nodes, is_thin)) return;
    const std::vector<std::vector<NodeId>> users = users_of(graph_);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is<Gather>() && !gathered_.contains(id) &&
          typical(element_count(graph_[id].shape)) <= kLargestThinInput)
        use_on_host(id, id);
      if (!is_thin(graph_[id])) continue;
      const NodeId last = end_of_epilogue(graph_, users, id);
      in_memory_[last] = true;
      if (graph_[id].as<Reduce>()->thin == ThinPart::Products) use_on_host(last, last);
    }
  }

  /// Marks the elementwise nodes that are too costly to compute again for every reader.
  void mark_costly() {
    const std::vector<std::vector<NodeId>> users = users_of(graph_);
    std::vector<std::set<NodeId>> behind(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      behind[id] = {id};
      if (in_memory_[owner_of(graph_, id)] || node.is<Contract>() || scores_.contains(id)) continue;
      for (const NodeId operand : node.operands) behind[id].insert(behind[operand].begin(), behind[operand].end());
      if ((!node.is<Map>() && !node.is<Gather>()) || gathered_.contains(id) || expansions_.contains(id)) continue;
      int instructions = 0;
      int reads = 0;
      int masked = 0;
      for (const NodeId earlier : behind[id]) {
        if (in_memory_[owner_of(graph_, earlier)]) {
          reads += 2 * size_of(graph_[earlier]) > size_of(node) ? 1 : 0;
        } else if (const Map* map = graph_[earlier].as<Map>()) {
          instructions += info_of(map->op).instructions;
        } else if (graph_[earlier].is<Gather>()) {
          instructions += kGatherInstructions;
        } else if (const View* view = graph_[earlier].as<View>(); view != nullptr && !view->access.bounds.empty()) {
          ++masked;
        }
      }
      const bool is_expanded = std::any_of(users[id].begin(), users[id].end(), [&](NodeId user) {
        return user >= 0 && graph_[user].is<View>() && size_of(graph_[user]) > 2 * size_of(node);
      });
      const bool is_costly =
          instructions + masked * kGatherInstructions > kMostRepeatedInstructions || reads > kMostRepeatedReads;
      if ((users[id].size() > 1 && is_costly) || behind[id].size() > kMostInstances ||
          (is_expanded && instructions > (reads > 0 ? kMostExpandedInstructions : kMostExpandedWithoutReads))) {
        const NodeId stored = narrowest_form(id);
        in_memory_[stored] = true;
        behind[stored] = {stored};
        behind[id] = {id, stored};
      }
    }
  }

  /// What is only widened takes less room before that.
  NodeId narrowest_form(NodeId id) const {
    if (!is_widening(graph_, graph_[id])) return id;
    NodeId narrow = graph_[id].operands[0];
    if (is_reshape(graph_, graph_[narrow])) narrow = graph_[narrow].operands[0];
    const bool is_placed = scores_.contains(narrow) || gathered_.contains(narrow) || expansions_.contains(narrow);
    return graph_[narrow].is<Map>() && !is_placed ? narrow : id;
  }

  /// Whether the host can make this view of a tensor in memory, which saves a copy.
  bool is_alias(NodeId id) {
    const Node& node = graph_[id];
    const View* view = node.as<View>();
    if (view == nullptr || !view->access.bounds.empty()) return false;
    const Node& operand = graph_[node.operands[0]];
    if (!in_memory_[owner_of(graph_, node.operands[0])]) return false;
    const Index offset = flatten(view->access.coordinates, operand.shape);
    if (offset == flatten(axes_of(node.shape), node.shape)) return true;
    if (operand.is<Blank>()) return true;
    return is_strided(offset) && readers_[id].empty() &&
           std::count(graph_.outputs.begin(), graph_.outputs.end(), id) == 0;
  }

  /// The library can take such a view as it lies, while kernels read through it.
  bool is_strided_input(NodeId id) const {
    const View* view = graph_[id].as<View>();
    if (view == nullptr || !view->access.bounds.empty() || !graph_[graph_[id].operands[0]].is<Input>()) return false;
    const Index offset = flatten(view->access.coordinates, graph_[graph_[id].operands[0]].shape);
    return is_strided(offset) && offset != flatten(axes_of(graph_[id].shape), graph_[id].shape);
  }

  /// `group` with `node` computed in it: as its root if it has none.
  Group grown(Group group, NodeId node) const {
    Kernel& kernel = group.kernel;
    if (kernel.root < 0) kernel.root = node;
    group.fused.insert(node);
    const auto is_loaded = [&](NodeId id) {
      return in_memory_[owner_of(graph_, id)] && !group.fused.contains(owner_of(graph_, id));
    };
    kernel.space = find_space(graph_, kernel.root, is_loaded);
    if (!computed<Guarded>(graph_, kernel.space).empty()) {
      kernel.exact_space = find_space(graph_, kernel.root, is_loaded, Branch::Exact);
    }
    return group;
  }

  void adopt(Group group) {
    const NodeId root = group.kernel.root;
    for (const NodeId tensor : tensors_read(graph_, group.kernel)) readers_[owner_of(graph_, tensor)].insert(root);
    groups_[root] = std::move(group);
  }

  std::optional<std::string> objection(const Group& group, NodeId node) const {
    if (frozen_[node] && !frozen_[group.kernel.root]) return "it is computed once, from frozen weights";
    if (auto reason = refusal(graph_, group.kernel, node, target_)) return reason;
    const Kernel& kernel = group.kernel;
    const bool stores_all = std::all_of(kernel.side_outputs.begin(), kernel.side_outputs.end(), [&](NodeId stored) {
      return covers_once(graph_, kernel.space, stored) &&
             (!kernel.exact_space || covers_once(graph_, *kernel.exact_space, stored));
    });
    if (!stores_all) return "others need all of it, and this kernel does not compute each element once";
    return std::nullopt;
  }

  bool move_into_first_reader(NodeId id) {
    const std::set<NodeId>& readers = readers_[id];
    const auto host = first_host_use_.find(id);
    if (readers.empty() || (host != first_host_use_.end() && host->second < *readers.begin())) return false;
    if (const Kernel& reader = groups_[*readers.begin()].kernel; reader.space.instances.size() > kMostInstances) {
      plan_.refused.push_back({id, reader.root, "the kernel is long enough"});
      return false;
    }
    Group group = grown(groups_[*readers.begin()], id);
    if (readers.size() > 1 || host != first_host_use_.end()) group.kernel.side_outputs.push_back(id);
    std::optional<std::string> reason = objection(group, id);
    if (const auto wide = narrowed_.find(id); !reason && wide != narrowed_.end())
      reason = objection(grown(group, wide->second), wide->second);
    if (reason) {
      plan_.refused.push_back({id, group.kernel.root, *reason});
      return false;
    }
    adopt(std::move(group));
    return true;
  }

  bool recompute(NodeId id, const std::function<bool(const Recomputable&)>& recomputes) {
    const NodeId product = narrowed_.contains(id) ? narrowed_.at(id) : id;
    const Node& node = graph_[product];
    if (!is_contraction(node) || readers_[id].size() != 2 || first_host_use_.contains(id)) return false;
    std::vector<Group> groups;
    for (const NodeId reader : readers_[id]) {
      groups.push_back(grown(groups_[reader], id));
      if (objection(groups.back(), id)) return false;
      if (product == id) continue;
      groups.back() = grown(std::move(groups.back()), product);
      if (objection(groups.back(), product)) return false;
    }
    const Contract& how = *graph_[node.is<Guarded>() ? node.operands[1] : product].as<Contract>();
    if (how.anchor != Anchor::Tiles) return false;
    const double flops =
        2 * sides_alone(graph_, product).products() * (how.precision == Precision::Float32 && product == id ? 3 : 1);
    const double computing = flops / (target_.chip.half_flops * kContractionShare);
    const int64_t bytes = typical(element_count(node.shape)) * byte_size(graph_[id].dtype);
    const double storing = 2.0 * static_cast<double>(bytes) / target_.chip.memory_bytes_per_s;
    if (computing > 2 * storing) return false;
    // Half as many bytes are saved by the same work in the epilogues, so that is for a tuner to find.
    Recomputable choice{id, product == id && computing < storing / 2 && 2 * bytes > target_.chip.l2_bytes};
    choice.is_recomputed = recomputes(choice);
    plan_.recomputable.push_back(choice);
    if (!choice.is_recomputed) return false;
    for (Group& group : groups) adopt(std::move(group));
    return true;
  }

  const Graph& graph_;
  const TargetMachine& target_;
  std::set<NodeId> scores_;
  std::set<NodeId> expansions_;
  std::vector<bool> frozen_;
  std::vector<bool> in_memory_;        ///< unless a kernel takes the node in
  std::map<NodeId, NodeId> narrowed_;  ///< the contraction that a cast rounds: neither moves without the other
  std::map<NodeId, NodeId> first_host_use_;
  std::set<NodeId> gathered_;  ///< gathers and casts that a contraction reads through
  std::set<NodeId> library_views_;
  std::map<NodeId, std::set<NodeId>> readers_;  ///< the roots of the kernels that load a node
  std::map<NodeId, Group> groups_;
  Plan plan_;
};

/// What follows from no input at all is computed in each call, unless frozen work reads or writes it in memory. Adds
/// such tensors to the frozen nodes, and says whether there were any.
bool freeze_constants(const Graph& graph, Plan& plan) {
  bool has_added = false;
  const auto freeze = [&](const std::vector<NodeId>& tensors) {
    for (const NodeId tensor : tensors) {
      const NodeId owner = owner_of(graph, tensor);
      if (plan.frozen[owner]) continue;
      has_added = plan.frozen[owner] = true;
      for (const NodeId part : tensors_of(graph, owner)) plan.frozen[part] = true;
    }
  };
  auto kernel = plan.kernels.rbegin();
  for (NodeId id = graph.size(); id-- > 0;) {
    const Kernel* rooted = kernel != plan.kernels.rend() && kernel->root == id ? &*kernel++ : nullptr;
    if (!plan.frozen[id]) continue;
    if (rooted != nullptr) {
      freeze(tensors_read(graph, *rooted));
      freeze(tensors_written(graph, *rooted));
    } else if (graph[id].is<Library>() || (plan.aliases.contains(id) && element_count(graph[id].shape) != 0)) {
      freeze(graph[id].operands);
    }
  }
  return has_added;
}

}  // namespace

Plan fuse(const Graph& graph, const TargetMachine& target, const std::function<bool(const Recomputable&)>& recomputes,
          std::vector<bool> frozen) {
  Plan plan = Fuser(graph, target, std::move(frozen)).run(recomputes);
  while (freeze_constants(graph, plan)) plan = Fuser(graph, target, plan.frozen).run(recomputes);
  return plan;
}

}  // namespace kw
