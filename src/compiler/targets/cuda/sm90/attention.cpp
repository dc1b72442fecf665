#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "compiler/anchors/attention/hidden_values.h"
#include "compiler/anchors/attention/masks.h"
#include "compiler/targets/cuda/cuda_ops.h"
#include "compiler/targets/cuda/device_function.h"
#include "compiler/targets/cuda/sm90/axes.h"
#include "compiler/targets/cuda/templates.h"
#include "kernels/sm90/attention_form.h"

namespace kw::sm90 {

namespace {

constexpr int64_t kAligned = 8;
constexpr double kMatrixShare = 0.6;
/// With no more queries or depth than this, half of the template's tile would be empty.
constexpr int64_t kFewQueries = 64;
constexpr int64_t kNarrowHead = 32;

/// A space as attention over a batch of heads. An axis that it lacks is -1.
struct HeadLayout {
  AttentionParts parts;
  int batch = -1;
  int key_head = -1;
  int sharing = -1;              ///< the query heads that share one of the keys'
  std::array<Index, 4> offsets;  ///< of q, k, v and the result
};

bool is_aligned_but_for(const Index& offset, int contiguous) {
  const std::optional<Extent> start = start_of(offset).as_extent();
  return start && start->factor() % kAligned == 0 && is_affine(offset) && offset.factor_of(contiguous) == 1 &&
         std::ranges::all_of(offset.variables(), [&](int axis) {
           const Extent stride = offset.factor_of(axis);
           return axis == contiguous || (is_bounded(stride) && stride.factor() > 0 && is_multiple(stride, kAligned));
         });
}

Extent extent_of(const Space& space, int axis) { return axis < 0 ? 1 : space.axes[axis].extent; }

/// Besides the queries there may be a batch, the keys' heads, and the query heads that share one of those.
bool find_heads(const Space& space, HeadLayout& layout) {
  const std::array<Index, 4>& offsets = layout.offsets;
  std::vector<int> shared;
  for (const int axis : space.tiled_axes()) {
    if (axis == layout.parts.query_axis || axis == layout.parts.column_axis) continue;
    if (!offsets[0].uses(axis) || offsets[1].uses(axis) != offsets[2].uses(axis)) return false;
    if (offsets[1].uses(axis)) {
      shared.push_back(axis);
    } else if (std::exchange(layout.sharing, axis) >= 0) {
      return false;
    }
  }
  if (shared.size() > 2) return false;
  shared.resize(2, -1);
  const auto joins = [&](int axis) {
    return layout.sharing < 0 || axis < 0 ||
           (stride_along(space, offsets[0], {axis, layout.sharing}, 0) != 0 &&
            stride_along(space, offsets[3], {axis, layout.sharing}, 0) != 0);
  };
  if (!joins(shared[1])) std::swap(shared[0], shared[1]);
  layout.batch = shared[0];
  layout.key_head = shared[1];
  return joins(layout.key_head);
}

std::optional<HeadLayout> head_layout(const CudaJob& job) {
  const Space& space = job.kernel.space;
  const std::optional<AttentionParts> parts = find_attention(job.graph, space);
  if (!parts || parts->query_axis < 0 || !job.kernel.side_outputs.empty() || space.root != parts->result)
    return std::nullopt;
  const Node& root = job.graph[job.kernel.root];
  if (byte_size(root.dtype) != 2 || !is_multiple(extent_of(space, parts->depth_axis), kAligned) ||
      !is_multiple(extent_of(space, parts->column_axis), kAligned)) {
    return std::nullopt;
  }
  HeadLayout layout{*parts};
  const std::array operands{parts->query, parts->key, parts->value};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Instance& load = space[operands.at(i)];
    if (!load.is_load || !load.bounds.empty() || (i > 0 && !load.depends_on(parts->key_axis))) return std::nullopt;
    layout.offsets.at(i) = offset_of(job.graph, load);
  }
  layout.offsets[3] = flatten(space.root_at, root.shape);
  for (size_t i = 0; i < layout.offsets.size(); ++i) {
    if (!is_aligned_but_for(layout.offsets.at(i), i < 2 ? parts->depth_axis : parts->column_axis)) return std::nullopt;
  }
  return find_heads(space, layout) ? std::optional(layout) : std::nullopt;
}

/// Writes the Problem of attention.cuh, and its call.
class AttentionWriter {
 public:
  AttentionWriter(const CudaJob& job, const HeadLayout& layout, const Masks& masks)
      : job_(job),
        space_(job.kernel.space),
        layout_(layout),
        parts_(layout.parts),
        masks_(masks),
        heads_(extent(layout.key_head) * extent(layout.sharing)) {}

  CudaCall call(const std::string& name) && {
    const double scale = masks_.scale.value_or(0);
    const bool all_see_themselves = masks_.of_keys.empty() && (!masks_.labels || masks_.labels->are_alike) &&
                                    extent(parts_.query_axis) == extent(parts_.key_axis);
    const Watch watch = masks_.when_seen.empty() ? Watch::Nothing : watch_for(job_.graph, space_, parts_, masks_.adds);
    const AttentionShape shape{
        .element = cuda_type(job_.graph[job_.kernel.root].dtype),
        .depth = static_cast<int>(fixed(extent(parts_.depth_axis))),
        .columns = static_cast<int>(fixed(extent(parts_.column_axis))),
        .is_causal = masks_.diagonal.has_value(),
        .is_windowed = masks_.window.has_value(),
        .hides_keys = !masks_.of_keys.empty(),
        .weighs_hidden = masks_.weighs_hidden && !all_see_themselves,
        .zeroes_empty_rows = job_.graph[space_[parts_.result].node].as<Contract>()->zeroes_masked_rows,
        .changes_scores = !(scale > 0) || !std::isfinite(scale),
        .is_labelled = masks_.labels.has_value(),
        .watches_keys = watch == Watch::KeysAndValues,
        .watches_values = watch != Watch::Nothing};
    const AttentionForm form = attention_form(shape);
    if (shape.hides_keys) {
      define_key_test("hides", false);
      define_key_test("shows", true);
    }
    if (masks_.labels) {
      define_label("query", parts_.query_axis, masks_.labels->of_query);
      define_label("key", parts_.key_axis, masks_.labels->of_key);
    }
    if (shape.changes_scores) define_score("score", masks_.when_seen, form.keys);
    if (shape.may_be_irregular()) define_score("masked_score", {}, form.keys);

    const int query_head = layout_.sharing >= 0 ? layout_.sharing : layout_.key_head;
    const Extent queries = extent(parts_.query_axis);
    const Extent batches = extent(layout_.batch);
    const Shape key_sizes{shape.depth, extent(parts_.key_axis), extent(layout_.key_head), batches};
    const Shape key_strides = strides(1, parts_.key_axis, layout_.key_head);
    const Shape stored = strides(3, parts_.query_axis, query_head);
    const auto tiles = [&](const char* role, size_t tensor, int load, int lines, const Shape& sizes,
                           const Shape& steps) {
      return problem_.tiles(role, {job_.names.tensors[space_[load].node], lines, sizes, steps,
                                   start_of(layout_.offsets.at(tensor)).as_extent().value_or(0)});
    };
    const auto number = [&](Extent it) { return problem_.number(it); };
    const std::vector<std::string> sizes{number(batches),
                                         number(heads_),
                                         number(queries),
                                         number(key_sizes[1]),
                                         number(extent(layout_.sharing)),
                                         number(masks_.diagonal.value_or(0)),
                                         number(masks_.window.value_or(0)),
                                         cuda_literal(shape.changes_scores ? 1 : scale, DType::Float32),
                                         number(stored[2]),
                                         number(stored[1]),
                                         number(stored[0])};
    return problem_.call(name, form.instantiation,
                         at_most(batches * heads_ * tiles_in(queries, kAttentionQueries), job_.chip.cores),
                         "attention<Form>",
                         {tiles("q", 0, parts_.query, kAttentionQueries, {shape.depth, queries, heads_, batches},
                                strides(0, parts_.query_axis, query_head)),
                          tiles("k", 1, parts_.key, form.keys, key_sizes, key_strides),
                          tiles("v", 2, parts_.value, form.keys, {shape.columns, key_sizes[1], key_sizes[2], batches},
                                strides(2, parts_.key_axis, layout_.key_head)),
                          problem_.pointer(job_.buffer(job_.kernel.root), true), "nullptr",
                          "{" + join(sizes, ", ") + "}", shape.watches_values ? watched() : "{}"});
  }

 private:
  Extent extent(int axis) const { return extent_of(space_, axis); }

  Shape strides(size_t tensor, int along, int head_axis) const {
    Shape found;
    for (const int axis : {along, head_axis, layout_.batch})
      found.push_back(axis < 0 ? kAligned : layout_.offsets.at(tensor).factor_of(axis));
    return found;
  }

  /// The Watched of attention.cuh.
  std::string watched() {
    const auto rows = [&](size_t tensor, int load) {
      const Shape steps = strides(tensor, parts_.key_axis, layout_.key_head);
      const Extent start = start_of(layout_.offsets.at(tensor)).as_extent().value_or(0);
      return fmt::format("{{{} + {}, {{{}, {}, {}}}}}", problem_.pointer(job_.buffer(space_[load].node), false),
                         problem_.number(start), problem_.number(steps[2]), problem_.number(steps[1]),
                         problem_.number(steps[0]));
    };
    const int64_t warps = int64_t{2} * job_.chip.cores;
    const std::string keys = rows(1, parts_.key);
    return fmt::format("{{{}, {}, {}, {}}}", keys, rows(2, parts_.value), problem_.misfits(warps), warps);
  }

  void define_label(const std::string& name, int axis, int instance) {
    DeviceFunction label(job_, space_);
    bind_head(label);
    label.frame.bind({axis}, label.parameter(name, extent(axis)));
    problem_.define(fmt::format("i64 {0}_label(int batch, int head, int {0})", name),
                    label.returning(problem_, label.value(instance)));
  }

  void bind_head(DeviceFunction& function) const {
    const auto bind = [&](std::vector<int> axes, const char* parameter) {
      std::erase(axes, -1);
      function.frame.bind(axes, function.parameter(parameter, space_.points(axes)));
    };
    bind({layout_.batch}, "batch");
    bind({layout_.key_head, layout_.sharing}, "head");
  }

  /// Whether all masks show a key, or whether any hides it. A bias may do neither.
  void define_key_test(const std::string& name, bool shows) {
    DeviceFunction test(job_, space_);
    tile::Builder& builder = test.builder;
    bind_head(test);
    test.frame.bind({parts_.key_axis}, test.parameter("key", extent(parts_.key_axis)));
    std::optional<tile::Value> all;
    for (const int mask : masks_.of_keys) {
      const tile::Value value = test.value(mask);
      const bool is_bias = builder[value].dtype != DType::Bool;
      const tile::Value bar =
          builder.constant_like(value, is_bias && !shows ? kLowestScore : masks_.when_seen.at(mask));
      const tile::Value holds = builder.apply(shows ? Op::Eq : (is_bias ? Op::Le : Op::Ne), {value, bar});
      all = all ? builder.apply(shows ? Op::And : Op::Or, {*all, holds}) : holds;
    }
    problem_.define(fmt::format("bool {}(int batch, int head, int key)", name),
                    test.returning(problem_, all.value_or(-1)));
  }

  /// The last block's keys go on past the end.
  void define_score(const std::string& name, const std::map<int, Scalar>& settled, int64_t block) {
    DeviceFunction score(job_, space_, {2});
    bind_head(score);
    score.frame.bind({parts_.query_axis}, score.parameter("query", extent(parts_.query_axis)));
    const Extent keys = extent(parts_.key_axis);
    const bool is_whole = is_multiple(keys, block) && !masks_.window && masks_.of_keys.empty() && !masks_.labels;
    const Extent pairs = is_whole ? keys / 2 : plus(tiles_in(keys, 2), block / 2);
    score.frame.bind({parts_.key_axis}, score.parameter("key", pairs, 2) * 2 + score.lanes());
    score.give(parts_.scores, "products");
    for (const auto& [instance, value] : settled) {
      const DType dtype = compute_type(job_.graph[space_[instance].node].dtype);
      score.frame.values[instance] = {score.builder.constant(value, dtype)};
    }
    problem_.define(
        fmt::format("Pack<float, 2> {}(int batch, int head, int query, int key, Pack<float, 2> products)", name),
        score.returning_lanes(problem_, score.unrounded_value(space_[parts_.result].operands[0], parts_.scores)));
  }

  const CudaJob& job_;
  const Space& space_;
  const HeadLayout& layout_;
  const AttentionParts& parts_;
  const Masks& masks_;
  Extent heads_;
  CudaProblem problem_;
};

/// Triton loads a bias or a mask for each score ahead of its use, and ends its loop at a weak causal mask too.
bool is_favourite(const Space& space, const AttentionParts& parts, const Masks& masks) {
  const auto is_for_each_score = [&](int id) {
    return space[id].is_load && space[id].depends_on(parts.query_axis) && space[id].depends_on(parts.key_axis);
  };
  return std::ranges::none_of(closure(space, space[parts.result].operands[0]), is_for_each_score) &&
         (!parts.causality || masks.diagonal) && typical(extent_of(space, parts.query_axis)) > kFewQueries &&
         typical(extent_of(space, parts.depth_axis)) > kNarrowHead;
}

}  // namespace

std::vector<CudaSchedule> attention_schedules(const CudaJob& job) {
  const std::optional<HeadLayout> found = head_layout(job);
  if (!found) return {};
  const HeadLayout& layout = *found;
  const Space& space = job.kernel.space;
  const Masks masks = find_masks(job.graph, space, layout.parts);
  const Extent products = space.points(space[layout.parts.scores].uses) * extent_of(space, layout.parts.depth_axis);
  const double flops = static_cast<double>(typical(products)) * (masks.diagonal ? 2 : 4);
  return {{"cuda attention", flops / job.chip.half_flops / kMatrixShare,
           [=](const std::string& name) { return AttentionWriter(job, layout, masks).call(name); },
           is_favourite(space, layout.parts, masks)}};
}

}  // namespace kw::sm90
