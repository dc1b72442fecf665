#include "compiler/anchors/attention/masks.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/ir/arithmetic.h"

namespace kw {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// A score this low has no weight beside one of half its size.
constexpr double kMaskedScore = -1e4;
/// This one stays as low whatever score is added to it.
constexpr double kAbsorbingScore = -1e38;
constexpr double kLowestBFloat16 = -0x1.fep127;

/// What is known of a value between the contractions.
struct Known {
  std::optional<Scalar> constant;
  std::optional<double> scale;  ///< it is this multiple of the first contraction's result
  double ceiling = kInfinity;
  bool is_smooth = false;  ///< it follows from that result and ordinary constants, with no choice on the way
  bool reads_scores = false;

  static Known of(const Scalar& value) { return {value, {}, as_double(value), as_double(value) > kAbsorbingScore}; }
  bool is(bool truth) const { return constant && (as_double(*constant) != 0) == truth; }
  bool absorbs() const { return ceiling <= kAbsorbingScore; }
};

class Scores {
 public:
  Scores(const Graph& graph, const Space& space, const AttentionParts& parts)
      : graph_(graph),
        space_(space),
        parts_(parts),
        top_(space[parts.result].operands[0]),
        behind_(variable(parts.query_axis) - variable(parts.key_axis)),
        path_(closure(space, top_)) {}

  const std::set<int>& path() const { return path_; }
  DType dtype_of(int id) const { return graph_[space_[id].node].dtype; }

  /// Of what the softmax reads, if some instances have these values.
  Known assuming(const std::map<int, Scalar>& assumed) const {
    std::map<int, Known> values;
    for (const int id : path_) {
      const auto given = assumed.find(id);
      Known& known = values[id] = given != assumed.end() ? Known::of(given->second) : derived(id, values);
      const std::vector<int>& operands = space_[id].operands;
      if (given != assumed.end() || (is_op(id, Op::Where) && values[operands[0]].constant)) continue;
      known.reads_scores =
          id == parts_.scores || std::ranges::any_of(operands, [&](int it) { return values[it].reads_scores; });
    }
    return values[top_];
  }

  /// How far a key may be after its query, or with `is_behind` before it, for a comparison to have this truth.
  std::optional<int64_t> reach(int id, bool truth, bool is_behind) const {
    for (const Index& room : rooms(id, truth)) {
      const Index distance = is_behind ? room + behind_ : room - behind_;
      if (distance.is_constant() && distance.constant() >= 0) return distance.constant();
    }
    return std::nullopt;
  }

  /// Indices none of which is negative, just where a comparison has this truth. There are none for any other instance.
  Coordinates rooms(int id, bool truth) const {
    if (!is_op(id, Op::Le) && !is_op(id, Op::Lt)) return {};
    const int lesser = space_[id].operands[truth ? 0 : 1];
    const bool is_size = is_op(lesser, Op::Abs);
    const std::optional<Index> low = index_of(is_size ? space_[lesser].operands[0] : lesser);
    const std::optional<Index> high = index_of(space_[id].operands[truth ? 1 : 0]);
    if (!low || !high) return {};
    const Index most = *high - (is_op(id, Op::Lt) == truth ? 1 : 0);
    return is_size ? Coordinates{most - *low, most + *low} : Coordinates{most - *low};
  }

  /// If a comparison has this truth just where the query's label is the key's.
  std::optional<Labels> labels(int id, bool truth) const {
    if (!is_op(id, truth ? Op::Eq : Op::Ne) || is_float(dtype_of(space_[id].operands[0]))) return std::nullopt;
    Labels found{space_[id].operands[0], space_[id].operands[1]};
    if (space_[found.of_query].depends_on(parts_.key_axis)) std::swap(found.of_query, found.of_key);
    const Instance& query = space_[found.of_query];
    const Instance& key = space_[found.of_key];
    if (query.depends_on(parts_.key_axis) || key.depends_on(parts_.query_axis)) return std::nullopt;
    const auto at_query = [&](const Index& index) {
      return index.substitute(
          [&](int axis, Extent) { return variable(axis == parts_.key_axis ? parts_.query_axis : axis); });
    };
    found.are_alike = query.node == key.node && query.bounds.empty() && key.bounds.empty() &&
                      std::ranges::equal(query.at, key.at, {}, {}, at_query);
    return found;
  }

 private:
  Index variable(int axis) const { return axis < 0 ? Index() : Index::variable(axis, space_.axes[axis].extent); }

  bool is_op(int id, Op op) const {
    const Map* map = graph_[space_[id].node].as<Map>();
    return space_[id].is_computed() && map != nullptr && map->op == op;
  }

  std::optional<Index> index_of(int id) const {
    const Node& node = graph_[space_[id].node];
    if (!space_[id].is_computed() || node.dtype != DType::Int64) return std::nullopt;
    if (node.is<Iota>()) return space_[id].position;
    if (const Fill* fill = node.as<Fill>()) return Index(std::get<int64_t>(fill->value));
    if (!is_op(id, Op::Add) && !is_op(id, Op::Sub)) return std::nullopt;
    const std::optional<Index> a = index_of(space_[id].operands[0]);
    const std::optional<Index> b = index_of(space_[id].operands[1]);
    if (!a || !b) return std::nullopt;
    return is_op(id, Op::Add) ? *a + *b : *a - *b;
  }

  Known derived(int id, std::map<int, Known>& values) const {
    const Node& node = graph_[space_[id].node];
    if (id == parts_.scores) return {.scale = 1, .is_smooth = true};
    if (!space_[id].is_computed()) return {};
    if (const Fill* fill = node.as<Fill>()) return Known::of(fill->value);
    if (!node.is<Map>()) return {};
    const Op op = node.as<Map>()->op;
    std::vector<Known> operands;
    std::vector<Scalar> constants;
    for (const int operand : space_[id].operands) {
      if (const std::optional<Scalar>& constant = operands.emplace_back(values[operand]).constant)
        constants.push_back(*constant);
    }
    if (op == Op::Where) {
      if (operands[0].constant) return operands[operands[0].is(true) ? 1 : 2];
      return {.ceiling = std::max(operands[1].ceiling, operands[2].ceiling)};
    }
    if (constants.size() == operands.size())
      return Known::of(apply(op, constants, graph_[node.operands.back()].dtype, node.dtype));
    if (node.dtype == DType::Bool) return truth_of(id, op, operands);
    return arithmetic(op, node.dtype, operands[0], operands.back(), constants);
  }

  Known truth_of(int id, Op op, const std::vector<Known>& operands) const {
    const bool decisive = op == Op::Or;
    if ((op == Op::And || op == Op::Or) && (operands[0].is(decisive) || operands[1].is(decisive)))
      return Known::of(int64_t{decisive});
    for (const bool truth : {true, false}) {
      const Coordinates all = rooms(id, truth);
      if (!all.empty() && std::ranges::all_of(all, [](const Index& room) { return room.range().low >= 0; }))
        return Known::of(int64_t{truth});
    }
    return {};
  }

  static Known arithmetic(Op op, DType dtype, const Known& first, const Known& last,
                          const std::vector<Scalar>& constants) {
    if (op == Op::Cast && is_float(dtype) && byte_size(dtype) > 1) return first;
    if (op == Op::Add && (first.absorbs() || last.absorbs())) return first.ceiling < last.ceiling ? first : last;
    Known result{.is_smooth = first.is_smooth && last.is_smooth};
    const std::optional<double> scale = first.scale ? first.scale : last.scale;
    if (!scale || constants.size() != 1) return result;
    const double number = as_double(constants[0]);
    if (op == Op::Mul) result.scale = *scale * number;
    if (op == Op::Div && first.scale) result.scale = *scale / number;
    if (op == Op::Add && number == 0) result.scale = scale;
    return result;
  }

  const Graph& graph_;
  const Space& space_;
  const AttentionParts& parts_;
  int top_;
  Index behind_;  ///< how far the key is before the query
  std::set<int> path_;
};

/// Takes an instance as a mask that shows keys where it is `shown`, if the template's loop can follow it.
bool add_mask(const Scores& scores, const Instance& instance, int id, const AttentionParts& parts, const Scalar& shown,
              Masks& masks) {
  if (instance.depends_on(parts.key_axis) && !instance.depends_on(parts.query_axis)) {
    masks.of_keys.push_back(id);
    return true;
  }
  const bool truth = as_double(shown) != 0;
  if (const std::optional<Labels> labels = scores.labels(id, truth); labels && !masks.labels) {
    masks.labels = labels;
    return true;
  }
  const std::optional<int64_t> ahead = scores.reach(id, truth, false);
  const std::optional<int64_t> behind = scores.reach(id, truth, true);
  const size_t limits = (ahead ? 1 : 0) + (behind ? 1 : 0);
  if (limits == 0 || limits != scores.rooms(id, truth).size()) return false;
  constexpr int64_t kFurthest = int64_t{1} << 29;
  if (std::max(ahead.value_or(0), behind.value_or(0)) > kFurthest) return false;
  if (ahead) masks.diagonal = std::min(*ahead, masks.diagonal.value_or(*ahead));
  if (behind) masks.window = std::min(*behind, masks.window.value_or(*behind));
  return true;
}

/// Those that bring a score down to `ceiling`. Outer instances come first, and settle the ones that they are made of.
Masks masks_below(const Scores& scores, const Space& space, const AttentionParts& parts, double ceiling) {
  Masks masks;
  for (auto it = scores.path().rbegin(); it != scores.path().rend(); ++it) {
    const int id = *it;
    const DType dtype = scores.dtype_of(id);
    if (dtype != DType::Bool && (!is_float(dtype) || space[id].depends_on(parts.query_axis))) continue;
    using Values = std::vector<std::pair<Scalar, Scalar>>;  // that show, and that hide
    for (const auto& [shown, hidden] : dtype == DType::Bool ? Values{{int64_t{1}, int64_t{0}}, {int64_t{0}, int64_t{1}}}
                                                            : Values{{0.0, kLowestBFloat16}}) {
      std::map<int, Scalar> others = masks.when_seen;
      others[id] = hidden;
      const Known score = scores.assuming({{id, hidden}});
      if (score.ceiling > ceiling || scores.assuming(others).ceiling > ceiling ||
          !add_mask(scores, space[id], id, parts, shown, masks)) {
        continue;
      }
      masks.when_seen[id] = shown;
      masks.weighs_hidden |= score.ceiling > -kInfinity;
      masks.adds |= score.reads_scores;
      break;
    }
  }
  masks.scale = scores.assuming(masks.when_seen).scale;
  return masks;
}

}  // namespace

std::optional<Causality> find_causality(const Graph& graph, const Space& space, const AttentionParts& parts) {
  const Scores scores(graph, space, parts);
  for (const int id : scores.path()) {
    for (const bool holds : {true, false}) {
      const std::optional<int64_t> diagonal = scores.reach(id, holds, false);
      if (!diagonal || scores.rooms(id, holds).size() > 1) continue;
      if (const Known hidden = scores.assuming({{id, int64_t{!holds}}}); hidden.ceiling <= kMaskedScore)
        return Causality{id, holds, *diagonal, hidden.ceiling, hidden.reads_scores};
    }
  }
  return std::nullopt;
}

std::optional<KeyMask> find_key_mask(const Graph& graph, const Space& space, const AttentionParts& parts) {
  const Scores scores(graph, space, parts);
  for (auto id = scores.path().rbegin(); id != scores.path().rend(); ++id) {
    const bool is_test = scores.dtype_of(*id) == DType::Bool && space[*id].depends_on(parts.key_axis);
    if (!is_test || closure(space, *id).contains(parts.scores)) continue;
    for (const bool holds : {true, false}) {
      if (const Known hidden = scores.assuming({{*id, int64_t{!holds}}}); hidden.ceiling == -kInfinity)
        return KeyMask{*id, holds, hidden.reads_scores};
    }
  }
  return std::nullopt;
}

Masks find_masks(const Graph& graph, const Space& space, const AttentionParts& parts) {
  const Scores scores(graph, space, parts);
  const Masks all = masks_below(scores, space, parts, kLowestScore);
  // Whatever else may bring a row's scores as low would give the hidden keys weight.
  return !all.weighs_hidden || scores.assuming(all.when_seen).is_smooth ? all
                                                                        : masks_below(scores, space, parts, -kInfinity);
}

}  // namespace kw
