#include "compiler/targets/pallas/tpu_blocks.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

/// A streaming kernel gains nothing from larger blocks, and Mosaic writes out the code for each register of one.
constexpr int64_t kStreamingBytes = int64_t{12} << 20;
constexpr int64_t kMultiplyingBytes = int64_t{40} << 20;
constexpr int64_t kLongestDotSide = 1024;
constexpr int64_t kTilesInFlight = 3;
/// Half of scalar memory.
constexpr int64_t kMostPrefetched = int64_t{1} << 17;

struct Unfit {
  std::string reason;
};

bool has(const std::vector<int>& axes, int axis) { return std::count(axes.begin(), axes.end(), axis) > 0; }

class Blocker {
 public:
  Blocker(const Graph& graph, const Kernel& kernel, const TpuLimits& limits)
      : graph_(graph), kernel_(kernel), space_(kernel.space), limits_(limits), rules_(space_.axes.size()) {}

  TpuBlocks plan() && {
    if (!space_.guards.empty()) throw Unfit{"an axis is split unevenly"};
    find_arrays();
    place_contraction();
    order_axes();
    for (TpuArray& array : plan_.arrays) shape_array(array);
    keep_reductions_whole();
    choose_blocks();
    for (int axis = 0; axis < std::ssize(rules_); ++axis) {
      if (rules_[axis].is_single) order_.insert(order_.begin(), axis);
    }
    for (const int axis : order_) {
      const Axis& it = space_.axes[axis];
      if (plan_.block[axis] == it.extent || it.chosen_by >= 0) continue;
      (it.summed || !it.reducers.empty() ? plan_.accumulated : plan_.grid).push_back(axis);
    }
    plan_.grid.insert(plan_.grid.end(), plan_.accumulated.begin(), plan_.accumulated.end());
    return std::move(plan_);
  }

 private:
  struct Rule {
    bool is_single = false;  ///< one position at a time
    bool is_whole = false;
    bool must_divide = false;
    int64_t unit = 1;  ///< a block is a multiple of this, or whole
  };

  int64_t extent(int axis) const { return fixed(space_.axes[axis].extent); }

  void add_array(NodeId tensor, int instance, const Coordinates& at, bool is_result) {
    const std::optional<Strided> access = as_strided(at, fixed(graph_[tensor].shape));
    if (!access || (is_result && !access->cuts.empty())) throw Unfit{"it is not read or written in blocks"};
    plan_.arrays.push_back({tensor, instance, is_result, *access, access->variables});
  }

  /// Everything behind a gather's positions is computed in an index map, one position at a time.
  void place_gather(const Instance& gather) {
    for (const int id : closure(space_, gather.operands[1])) {
      const Instance& instance = space_[id];
      if (!instance.own_axes.empty() || graph_[instance.node].dtype >= DType::Float16 ||
          (instance.is_computed() && graph_[instance.node].is<Gather>())) {
        throw Unfit{"a gather's positions take more than integer arithmetic"};
      }
      for (const int axis : instance.uses) rules_[axis].is_single = true;
      if (!instance.is_load || has(plan_.prefetched, id)) continue;
      if (fixed(element_count(graph_[instance.node].shape)) > kMostPrefetched)
        throw Unfit{"a gather has too many positions"};
      plan_.prefetched.push_back(id);
    }
    const auto is_free = [&](int axis) { return !rules_[axis].is_single && space_.axes[axis].chosen_by < 0; };
    if (std::none_of(gather.uses.begin(), gather.uses.end(), is_free)) throw Unfit{"a gather takes single elements"};
  }

  void find_arrays() {
    std::vector<bool> is_needed(space_.instances.size());
    is_needed[space_.root] = true;
    for (const NodeId node : kernel_.side_outputs) is_needed[space_.instances_of(node).at(0)] = true;
    for (int id = static_cast<int>(is_needed.size()); id-- > 0;) {
      const Instance& instance = space_[id];
      const Node& node = graph_[instance.node];
      if (!is_needed[id]) continue;
      if (!instance.bounds.empty()) throw Unfit{"it is padded"};
      const bool gathers = instance.is_computed() && node.is<Gather>();
      if (gathers) place_gather(instance);
      for (size_t i = 0; i < (gathers ? 1 : instance.operands.size()); ++i) is_needed[instance.operands[i]] = true;
    }
    for (int id = 0; id < std::ssize(is_needed); ++id) {
      if (is_needed[id] && space_[id].is_load) add_array(space_[id].node, id, space_[id].at, false);
    }
    for (const NodeId tensor : tensors_written(graph_, kernel_)) {
      const NodeId owner = owner_of(graph_, tensor);
      const int id = owner == kernel_.root ? space_.root : space_.instances_of(owner).at(0);
      add_array(tensor, id, owner == kernel_.root ? space_.root_at : space_[id].at, true);
    }
    for (size_t axis = 0; axis < rules_.size(); ++axis) rules_[axis].is_single |= space_.axes[axis].chosen_by >= 0;
  }

  /// The dot takes the longest axis of each side and of the sum. The others go one position at a time.
  void place_contraction() {
    const std::optional<Sides> sides = find_sides(graph_, space_);
    if (!sides) return;
    plan_.contraction = sides->instance;
    for (const int operand : space_[sides->instance].operands) {
      if (!space_[operand].is_load) throw Unfit{"a contraction's operand is not in memory"};
    }
    const auto longest = [&](const auto& belongs) {
      int best = -1;
      for (int axis = 0; axis < std::ssize(rules_); ++axis) {
        if (belongs(axis) && !rules_[axis].is_single && (best < 0 || extent(axis) >= extent(best))) best = axis;
      }
      if (best < 0) throw Unfit{"a contraction is no product of matrices"};
      return best;
    };
    const std::vector<int>& operands = space_[sides->instance].operands;
    plan_.depth = longest([&](int axis) {
      return space_.axes[axis].summed && space_[operands[0]].depends_on(axis) && space_[operands[1]].depends_on(axis);
    });
    const std::vector<int> kept{longest([&](int axis) { return sides->of_axis[axis] == Side::Lhs; }),
                                longest([&](int axis) { return sides->of_axis[axis] == Side::Rhs; }), plan_.depth};
    for (int axis = 0; axis < std::ssize(rules_); ++axis) rules_[axis].is_single |= !has(kept, axis);
  }

  /// As the arrays have them in memory, the one with the most axes and then the largest first.
  void order_axes() {
    std::vector<const TpuArray*> arrays;
    for (const TpuArray& array : plan_.arrays) arrays.push_back(&array);
    const auto weight = [&](const TpuArray* it) {
      return std::tuple(!has(it->order, plan_.depth), it->order.size(), element_count(it->access.extents));
    };
    std::stable_sort(arrays.begin(), arrays.end(), [&](auto* a, auto* b) { return weight(a) > weight(b); });
    const auto add = [&](const std::vector<int>& axes) {
      auto place = order_.end();
      for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
        if (rules_[*axis].is_single || *axis == plan_.depth) continue;
        const auto known = std::find(order_.begin(), order_.end(), *axis);
        place = known != order_.end() ? known : order_.insert(place, *axis);
      }
    };
    for (const TpuArray* array : arrays) add(array->order);
    add(space_.tiled_axes());
    if (plan_.depth >= 0) order_.push_back(plan_.depth);
  }

  /// Gives the array at least two axes, with none that goes one position at a time among the last two.
  void shape_array(TpuArray& array) {
    std::vector<int> singles;
    std::vector<int> spread;
    for (const int axis : array.order) (rules_[axis].is_single ? singles : spread).push_back(axis);
    const auto place = [&](int axis) { return std::find(order_.begin(), order_.end(), axis); };
    const auto precedes = [&](int a, int b) { return place(a) < place(b); };
    const bool is_shuffled = spread.size() > 2 && !std::is_sorted(spread.begin(), spread.end(), precedes);
    const size_t trailing = std::min<size_t>(spread.size(), 2);
    const bool ends_spread =
        std::equal(spread.rbegin(), spread.rbegin() + static_cast<int>(trailing), array.order.rbegin());
    const bool joins = !ends_spread && !is_shuffled && trailing == 2 && array.order.back() == spread.back() &&
                       extent(spread.back()) % limits_.lanes == 0;
    if (is_shuffled || (!ends_spread && !joins)) {
      if (is_shuffled) std::sort(spread.begin(), spread.end(), precedes);
      array.order = singles;
      array.order.insert(array.order.end(), spread.begin(), spread.end());
    }
    bool is_joining = false;
    for (const int axis : array.order) {
      if (!is_joining || array.axes.back() == std::vector{spread[spread.size() - 2]}) array.axes.emplace_back();
      array.axes.back().push_back(axis);
      is_joining = is_joining || (joins && axis == spread[spread.size() - 2]);
    }
    if (joins) rules_[spread.back()].must_divide = true;
    const bool is_column = trailing == 1 && spread[0] != order_[order_.size() - (plan_.depth >= 0 ? 2 : 1)];
    array.axes.insert(array.axes.end() - (trailing == 1 && !is_column ? 1 : 0), 2 - trailing, {});

    const int64_t packed = std::max(1, 4 / byte_size(graph_[array.tensor].dtype));
    for (const auto& [from_last, unit] : {std::pair{1, limits_.lanes}, {2, limits_.sublanes * packed}}) {
      const std::vector<int>& axes = array.axes[array.axes.size() - from_last];
      if (!axes.empty()) rules_[axes.back()].unit = std::max(rules_[axes.back()].unit, unit);
    }
  }

  /// A reduced axis may run over the grid only if nothing along it waits for a reduction's result.
  void keep_reductions_whole() {
    std::vector<int> shared;
    for (int axis = 0; axis < std::ssize(rules_); ++axis) {
      const std::vector<int>& reducers = space_.axes[axis].reducers;
      if (reducers.empty()) continue;
      bool may_accumulate =
          plan_.contraction < 0 && !space_.axes[axis].in_output && (shared.empty() || shared == reducers);
      for (const int id : reducers) {
        const Reduce* reduce = graph_[space_[id].node].as<Reduce>();
        if (reduce == nullptr || reduce->reducer == Reducer::Product || reduce->reducer >= Reducer::Moments) {
          throw Unfit{"it has a scan or a reduction that is not written for a TPU"};
        }
        may_accumulate = may_accumulate && !gives_pair(reduce->reducer);
        for (const int behind : closure(space_, space_[id].operands[0])) may_accumulate &= !has(reducers, behind);
      }
      if (may_accumulate) shared = reducers;
      rules_[axis].is_whole = !may_accumulate;
      if (!may_accumulate && rules_[axis].is_single) throw Unfit{"a reduction runs across blocks of one position"};
    }
  }

  int64_t padded_bytes(const FixedShape& shape, int element_bytes) const {
    const int64_t sublanes = limits_.sublanes * std::max(1, 4 / element_bytes);
    const size_t rank = shape.size();
    return element_count(std::span(shape).first(rank - 2)) * ceil_div(shape[rank - 2], sublanes) * sublanes *
           ceil_div(shape[rank - 1], limits_.lanes) * limits_.lanes * element_bytes;
  }

  /// Sets the tile for the present blocks, and returns what they take.
  int64_t measure() {
    plan_.tile.clear();
    for (const int axis : order_) {
      if (plan_.block[axis] > 1 && axis != plan_.depth) plan_.tile.push_back(axis);
    }
    while (plan_.tile.size() < 2) plan_.tile.insert(plan_.tile.begin(), -1);
    FixedShape shape;
    for (const int axis : plan_.tile) shape.push_back(axis < 0 ? 1 : plan_.block[axis]);
    int64_t bytes = (kTilesInFlight + (plan_.contraction >= 0 ? 1 : 0)) * padded_bytes(shape, 4);
    for (const TpuArray& array : plan_.arrays) {
      shape.clear();
      for (const std::vector<int>& axes : array.axes) shape.push_back(axes.empty() ? 1 : plan_.block[axes.back()]);
      const DType dtype = graph_[array.tensor].dtype;
      // Booleans are stored in 32 bits. A dot takes its operands apart into bfloat16 pieces.
      bytes += (has(array.order, plan_.depth) ? 4 : 2) *
               padded_bytes(shape, dtype == DType::Bool ? 4 : std::min(4, byte_size(dtype)));
    }
    return plan_.vmem_bytes = bytes;
  }

  /// Takes the axis's next larger block, if that fits.
  bool grow(int axis, int64_t longest, int64_t room) {
    const int64_t before = plan_.block[axis];
    int64_t next = 2 * before;
    if (next > extent(axis) || (rules_[axis].must_divide && extent(axis) % next != 0)) next = extent(axis);
    if (next == before || next > longest) return false;
    plan_.block[axis] = next;
    if (measure() <= room) return true;
    plan_.block[axis] = before;
    return false;
  }

  void choose_blocks() {
    for (int axis = 0; axis < std::ssize(rules_); ++axis) {
      const Rule& rule = rules_[axis];
      const bool is_in_dot = plan_.contraction >= 0 && !rule.is_single;
      const int64_t least = is_in_dot ? std::max(rule.unit, limits_.sublanes) : rule.unit;
      plan_.block.push_back(rule.is_whole ? extent(axis) : std::min(least, extent(axis)));
    }
    const int64_t usable = limits_.vmem_bytes / 8 * 7;
    if (measure() > usable) throw Unfit{"its smallest blocks do not fit in VMEM"};
    const int64_t room = std::min(usable, plan_.contraction >= 0 ? kMultiplyingBytes : kStreamingBytes);
    // A dot's sides grow in turn. Otherwise the innermost axis comes first, for long runs of memory.
    for (bool grew = true; std::exchange(grew, false);) {
      for (auto axis = order_.rbegin(); axis != order_.rend() && !(grew && plan_.contraction < 0); ++axis) {
        grew = grow(*axis, plan_.contraction >= 0 ? kLongestDotSide : extent(*axis), room) || grew;
      }
    }
    measure();
  }

  const Graph& graph_;
  const Kernel& kernel_;
  const Space& space_;
  const TpuLimits& limits_;
  std::vector<Rule> rules_;  ///< by axis
  std::vector<int> order_;   ///< the axes that blocks may span, outermost first and the dot's depth last
  TpuBlocks plan_;
};

}  // namespace

std::variant<TpuBlocks, std::string> tpu_blocks(const Graph& graph, const Kernel& kernel, const TpuLimits& limits) {
  try {
    return Blocker(graph, kernel, limits).plan();
  } catch (const Unfit& unfit) {
    return unfit.reason;
  }
}

std::string to_string(const TpuBlocks& blocks) { return "block=" + join_numbers(blocks.block, "x"); }

}  // namespace kw
