#include "compiler/space/space.h"

#include <algorithm>
#include <map>
#include <optional>

#include "base/error.h"

namespace kw {

namespace {

/// Names an axis across rebuilds: the node that needed it, that node's axis, then 0 or 1 for each split.
using AxisPath = std::vector<int>;
/// The extent of the inner half, or kReversed.
using Splits = std::map<AxisPath, Extent>;
constexpr int64_t kReversed = -1;
constexpr size_t kMostSplits = 32;

/// A run of positions that a reduction can take over: one axis, or the halves of a guarded split.
struct Unit {
  Index value;
  Extent extent = 1;
};

/// One attempt at a space. When it sees that an axis should be split, it notes that and the caller starts again.
class SpaceFinder {
 public:
  SpaceFinder(const Graph& graph, NodeId root, const std::function<bool(NodeId)>& is_loaded, Branch branch,
              const Splits& splits)
      : graph_(graph), root_(root), is_loaded_(is_loaded), branch_(branch), splits_(splits) {}

  Space find() {
    for (size_t axis = 0; axis < graph_[root_].shape.size(); ++axis) {
      space_.root_at.push_back(new_axis({-1, static_cast<int>(axis)}, graph_[root_].shape[axis], scope_));
    }
    for (Axis& axis : space_.axes) axis.in_output = true;
    // A scan runs along one axis. One that is not the root can be refused instead.
    if (const Scan* scan = graph_[root_].as<Scan>()) {
      for (const int axis : space_.root_at[scan->axis].variables()) paths_[axis].clear();
    }
    units_ = scope_;
    space_.root = visit(root_, space_.root_at);
    return std::move(space_);
  }

  Space find_through(NodeId node, const Access& access, const Shape& extents) {
    for (const Extent extent : extents) space_.axes.push_back({extent});
    paths_.resize(extents.size());
    space_.root = read(node, node, access.at(axes_of(extents)), 0.0);
    return std::move(space_);
  }

  const std::optional<Splits::value_type>& wanted() const { return wanted_; }

 private:
  Index plain_axis(Axis axis, AxisPath path = {}) {
    if (axis.extent == 1) return {};
    Index value = Index::variable(static_cast<int>(space_.axes.size()), axis.extent);
    space_.axes.push_back(std::move(axis));
    paths_.push_back(std::move(path));
    return value;
  }

  Index new_axis(const AxisPath& path, Extent extent, std::vector<Unit>& units) {
    const auto split = splits_.find(path);
    if (split == splits_.end()) {
      Index value = plain_axis({extent}, path);
      if (extent != 1) units.push_back({value, extent});
      return value;
    }
    const auto half = [&](int which, Extent size, std::vector<Unit>& into) {
      AxisPath longer = path;
      longer.push_back(which);
      return new_axis(longer, size, into);
    };
    const Extent factor = split->second;
    if (factor == kReversed) return Index(extent) - 1 - half(0, extent, units);
    const bool exact = is_multiple(extent, factor);
    std::vector<Unit> hidden;
    const Index outer = half(0, tiles_in(extent, factor), exact ? units : hidden);
    Index value = outer * factor + half(1, factor, exact ? units : hidden);
    if (!exact) {
      space_.guards.push_back({value, extent});
      units.push_back({value, extent});
    }
    return value;
  }

  void want(int axis, Extent factor) {
    if (wanted_ || paths_[axis].empty() || splits_.size() >= kMostSplits) return;
    if (factor == kReversed && splits_.contains({paths_[axis].begin(), paths_[axis].end() - 1})) return;
    wanted_.emplace(paths_[axis], factor);
  }

  /// Asks for a split that would remove a quotient or remainder from `index`.
  void refine(const Index& index, bool may_guard) {
    for (const Index::Term& atom : index.terms()) {
      if (!atom.dividend) continue;
      refine(*atom.dividend, may_guard);
      for (const Index::Term& term : atom.dividend->terms()) {
        if (term.kind != Index::Kind::Variable || term.factor.factor() <= 0 || !is_multiple(atom.size, term.factor))
          continue;
        const Extent factor = atom.size / term.factor;
        const bool leads = Bound{*atom.dividend - Index::of(term), term.factor}.always_holds();
        const bool may_overhang = may_guard && leads && !is_run_time(factor);
        const bool is_shorter = factor != term.size && !is_at_most(term.size, factor.factor());
        if (is_shorter && (is_multiple(term.size, factor) || may_overhang)) want(term.variable, factor);
      }
    }
  }

  /// The axes that `at` depends on, those behind gathered positions included.
  std::vector<int> axes_behind(const Coordinates& at) const {
    std::vector<int> found = variables_of(at);
    for (const int axis : variables_of(at)) {
      const int chooser = space_.axes[axis].chosen_by;
      if (chooser >= 0) found.insert(found.end(), space_[chooser].uses.begin(), space_[chooser].uses.end());
    }
    return found;
  }

  int add(Instance instance) {
    Coordinates mentioned{instance.position};
    if (instance.is_load) mentioned = instance.at;
    for (const Bound& bound : instance.bounds) mentioned.push_back(bound.value);
    const std::vector<int> direct = axes_behind(mentioned);
    std::set<int> uses(direct.begin(), direct.end());
    for (const int operand : instance.operands) uses.insert(space_[operand].uses.begin(), space_[operand].uses.end());
    const int id = static_cast<int>(space_.instances.size());
    for (const int axis : instance.own_axes) {
      if (!graph_[instance.node].is<Scan>()) uses.erase(axis);
      if (!space_.axes[axis].summed) space_.axes[axis].reducers.push_back(id);
    }
    instance.uses.assign(uses.begin(), uses.end());
    space_.instances.push_back(std::move(instance));
    return id;
  }

  bool loads(NodeId id) const { return id != root_ && is_loaded_(id); }

  int visit(NodeId id, const Coordinates& at) {
    const auto key = std::make_pair(id, at);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    return known_[key] = loads(id) ? load(id, {at, {}}, int64_t{0}) : compute(id, at);
  }

  int load(NodeId id, const Access& access, Scalar fill) {
    for (const Index& coordinate : access.coordinates) refine(coordinate, false);
    return add({id, access.coordinates, true, {}, access.bounds, fill});
  }

  /// `operand` through `access`. Bounds go into the load where there is one.
  int read(NodeId reader, NodeId operand, const Access& access, Scalar fill) {
    if (access.bounds.empty()) return visit(operand, access.coordinates);
    if (loads(operand)) return load(operand, access, fill);
    if (const View* inner = graph_[operand].as<View>();
        inner != nullptr && (inner->access.bounds.empty() || as_double(inner->fill) == as_double(fill))) {
      Access both = inner->access.at(access.coordinates);
      both.bounds.insert(both.bounds.end(), access.bounds.begin(), access.bounds.end());
      return read(reader, graph_[operand].operands[0], both, fill);
    }
    return add({reader, {}, false, {visit(operand, access.coordinates)}, access.bounds, fill});
  }

  int compute(NodeId id, const Coordinates& at) {
    const Node& node = graph_[id];
    if (const View* view = node.as<View>()) return read(id, node.operands[0], view->access.at(at), view->fill);
    if (node.is<Guarded>()) return add({id, at, false, {visit(node.operands[branch_ == Branch::Fast ? 0 : 1], at)}});
    if (node.is<Slot>()) {
      Instance slot{id, at, false, {visit(node.operands[0], at)}};
      for (size_t i = 2; i < node.operands.size(); ++i) slot.operands.push_back(visit(node.operands[i], at));
      return add(std::move(slot));
    }
    if (const Reduce* reduce = node.as<Reduce>()) return visit_reduce(id, *reduce, at);
    if (const Contract* contract = node.as<Contract>()) return visit_contract(id, *contract, at);
    if (const Gather* gather = node.as<Gather>()) return visit_gather(id, *gather, at);
    Instance instance{id, at};
    if (runs_alone(node)) {
      // It walks its operands by itself, so the space only records that they are read.
      for (const NodeId operand : node.operands)
        instance.operands.push_back(load(operand, {Coordinates(graph_[operand].shape.size())}, 0.0));
      return add(std::move(instance));
    }
    if (node.is<Sort>()) {
      Coordinates key = at;
      key.back() = plain_axis({graph_[node.operands[0]].shape.back(), false, true});
      instance.own_axes = key.back().variables();
      instance.operands.push_back(visit(node.operands[0], key));
      return add(std::move(instance));
    }
    if (const Iota* iota = node.as<Iota>()) instance.position = iota->value.substitute(at);
    if (const Scan* scan = node.as<Scan>()) {
      instance.position = at[scan->axis];
      instance.own_axes = instance.position.variables();
      if (instance.own_axes.size() == 1 && instance.position.factor_of(instance.own_axes[0]) == -1) {
        want(instance.own_axes[0], kReversed);
      }
    }
    for (const NodeId operand : node.operands) instance.operands.push_back(visit(operand, at));
    return add(std::move(instance));
  }

  /// A run of existing units with `count` positions in all, none of which `at` depends on.
  std::vector<Unit> free_units(const Coordinates& at, Extent count) const {
    const std::vector<int> taken = axes_behind(at);
    for (std::vector<Unit> units : {scope_, units_}) {
      std::erase_if(units, [&](const Unit& unit) {
        return std::any_of(taken.begin(), taken.end(), [&](int axis) { return unit.value.uses(axis); });
      });
      for (auto first = units.begin(); first != units.end(); ++first) {
        Extent product = 1;
        auto last = first;
        while (last != units.end() && product != count && is_multiple(count, product)) product *= (last++)->extent;
        if (product == count) return {first, last};
      }
    }
    return {};
  }

  int visit_reduce(NodeId id, const Reduce& reduce, const Coordinates& at) {
    for (const Index& coordinate : at) refine(coordinate, false);
    const Node& node = graph_[id];
    Shape extents;
    for (const int axis : reduce.axes) extents.push_back(graph_[node.operands[0]].shape[axis]);
    const std::vector<Unit> outer_scope = scope_;
    std::vector<Unit> units = free_units(at, element_count(extents));
    Coordinates reduced;
    if (units.empty()) {
      for (size_t i = 0; i < extents.size(); ++i) reduced.push_back(new_axis({id, reduce.axes[i]}, extents[i], units));
      units_.insert(units_.end(), units.begin(), units.end());
    } else {
      Index position;
      for (const Unit& unit : units) position = position * unit.extent + unit.value;
      reduced = unflatten(position, extents);
    }
    for (const Unit& unit : units) {
      const auto same = [&](const Unit& other) { return other.value == unit.value; };
      if (std::none_of(scope_.begin(), scope_.end(), same)) scope_.push_back(unit);
    }
    if (reduce.thin == ThinPart::Products) scope_ = units;  // a norm of its input runs along its sum
    Instance instance{id, at};
    Coordinates inside = at;
    for (size_t i = 0; i < reduced.size(); ++i) inside[reduce.axes[i]] = reduced[i];
    for (const NodeId operand : node.operands) instance.operands.push_back(visit(operand, inside));
    scope_ = outer_scope;
    instance.own_axes = variables_of(reduced);
    instance.position = flatten(reduced, extents);
    return add(std::move(instance));
  }

  int visit_contract(NodeId id, const Contract& contract, const Coordinates& at) {
    Coordinates summed;
    for (const Extent extent : contract.summed) summed.push_back(plain_axis({extent, false, true}));
    Coordinates point = at;
    point.insert(point.end(), summed.begin(), summed.end());
    const std::vector<Access> accesses{contract.lhs.at(point), contract.rhs.at(point)};
    for (const bool may_guard : {false, true}) {
      for (const Access& access : accesses) {
        for (const Index& coordinate : access.coordinates) refine(coordinate, may_guard);
        for (const Bound& bound : access.bounds) refine(bound.value, may_guard);
      }
    }
    Instance instance{id, at};
    const std::vector<NodeId>& operands = graph_[id].operands;
    for (size_t i = 0; i < operands.size(); ++i)
      instance.operands.push_back(read(id, operands[i], accesses[operands.size() == 3 && i == 2 ? 1 : i % 2], 0.0));
    instance.own_axes = variables_of(summed);
    return add(std::move(instance));
  }

  int visit_gather(NodeId id, const Gather& gather, const Coordinates& at) {
    const Node& node = graph_[id];
    const int positions = visit(node.operands[1], at);
    Coordinates inside = at;
    inside[gather.axis] = plain_axis({graph_[node.operands[0]].shape[gather.axis], false, false, positions});
    const int gathered = add({id, at, false, {visit(node.operands[0], inside), positions}});
    // Its value follows the axes of its positions, and not the one that they choose along.
    std::erase(space_.instances[gathered].uses, inside[gather.axis].as_variable());
    return gathered;
  }

  const Graph& graph_;
  NodeId root_;
  const std::function<bool(NodeId)>& is_loaded_;
  Branch branch_;
  const Splits& splits_;
  Space space_;
  std::vector<AxisPath> paths_;
  std::vector<Unit> units_;
  std::vector<Unit> scope_;  ///< the root's units and those of the reductions being visited
  std::map<std::pair<NodeId, Coordinates>, int> known_;
  std::optional<Splits::value_type> wanted_;
};

}  // namespace

bool Instance::depends_on(int axis) const { return std::binary_search(uses.begin(), uses.end(), axis); }

std::vector<int> Space::instances_of(NodeId node) const {
  std::vector<int> found;
  for (size_t id = 0; id < instances.size(); ++id) {
    if (instances[id].node == node && instances[id].is_computed()) found.push_back(static_cast<int>(id));
  }
  return found;
}

Extent Space::points(const std::vector<int>& of_axes) const {
  Shape extents;
  for (const int axis : of_axes) extents.push_back(axes[axis].extent);
  return element_count(extents);
}

std::vector<int> Space::tiled_axes() const {
  std::vector<int> found;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].is_tiled()) found.push_back(static_cast<int>(axis));
  }
  return found;
}

Space find_space(const Graph& graph, NodeId root, const std::function<bool(NodeId)>& is_loaded, Branch branch) {
  Splits splits;
  while (true) {
    SpaceFinder finder(graph, root, is_loaded, branch, splits);
    Space space = finder.find();
    const auto& wanted = finder.wanted();
    if (!wanted) return space;
    ensure(splits.insert(*wanted).second, "an axis is split once");
  }
}

Space space_through(const Graph& graph, NodeId node, const Access& access, const Shape& extents,
                    const std::function<bool(NodeId)>& is_loaded) {
  const Splits none;
  return SpaceFinder(graph, -1, is_loaded, Branch::Fast, none).find_through(node, access, extents);
}

std::set<int> closure(const Space& space, int instance) {
  std::set<int> found{instance};
  for (int id = instance; id >= 0; --id) {
    if (found.contains(id)) found.insert(space[id].operands.begin(), space[id].operands.end());
  }
  return found;
}

std::vector<int> variables_of(const Coordinates& at) {
  std::set<int> found;
  for (const Index& index : at) {
    for (const int variable : index.variables()) found.insert(variable);
  }
  return {found.begin(), found.end()};
}

}  // namespace kw
