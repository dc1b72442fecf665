#include <fmt/core.h>

#include <algorithm>

#include "compiler/targets/cuda/device_function.h"
#include "compiler/targets/cuda/sm90/line_layout.h"
#include "compiler/targets/cuda/templates.h"

namespace kw::sm90 {

namespace {

constexpr size_t kMostSchedules = 16;
constexpr int64_t kWarp = 32;
/// The template reads up to this far past the line's last tap.
constexpr int64_t kOverhang = 192;

std::vector<int> without_last(const std::vector<int>& axes, const std::vector<int>& last) {
  return {axes.begin(), axes.end() - std::ssize(last)};
}

/// Writes the Problem of convolution.cuh for one cut, and its call.
class LineWriter {
 public:
  LineWriter(const CudaJob& job, const LineLayout& layout, const LineCut& cut)
      : job_(job),
        space_(job.kernel.space),
        layout_(layout),
        cut_(cut),
        node_(job.graph[space_[layout.contraction].node]),
        columns_(fixed(space_.points(layout.column_axes))),
        position_end_(plus(cut.positions, cut.shape.reaches.back() + kOverhang)),
        channel_end_(ceil_div(cut.shape.channels, 32) * 32 + 32) {}

  CudaCall call(const std::string& name) && {
    const FixedShape summed = fixed(node_.as<Contract>()->summed);
    problem_.declare(
        form_number("kFewestWeights", (has_absent_taps(node_) ? summed.back() : element_count(summed)) / 8));
    define_input();
    define_weight();
    define_has_work();
    define_finish();
    const int64_t blocks = cut_.form.runs * cut_.shape.variants;
    CudaCall call = problem_.call(name, cut_.form.instantiation, blocks, "convolution<Form>",
                                  {problem_.number(counted(cut_.positions)), std::to_string(cut_.form.runs),
                                   problem_.misfits(cut_.shape.element == "float" ? blocks : 0)});
    call.partials = std::move(partials_);
    return call;
  }

 private:
  struct Variant {
    Index group;
    Index strip;
    Index first_column;
  };

  struct Place {
    Index image;     ///< along the outer axes that are not reduced
    Index in_image;  ///< the position
    Index reduced_outer;
    Index down;
    Index across;
    Index in_strip;
  };

  Variant variant_at(const Index& variant) const {
    const int64_t groups = fixed(space_.points(layout_.group_axes));
    const Coordinates parts =
        unflatten(variant, Shape{groups, cut_.strip_variants, cut_.shape.variants / groups / cut_.strip_variants});
    return {parts[0], parts[1], parts[2] * cut_.shape.columns};
  }

  Place place_at(const Variant& variant, const Index& position) const {
    const Index in_image = position % cut_.image_positions;
    const Coordinates at = unflatten(
        in_image, Shape{space_.points(layout_.reduced_outer_axes), cut_.strips_in_line, cut_.height, cut_.pitch});
    return {
        position / cut_.image_positions, in_image, at[0], at[2], (variant.strip + at[1]) * cut_.strip + at[3], at[3]};
  }

  std::vector<int> image_axes() const { return without_last(layout_.outer_axes, layout_.reduced_outer_axes); }

  std::vector<Bound> is_in_an_image(const Place& place) const {
    return {{place.image, space_.points(image_axes())},
            {place.reduced_outer, space_.points(layout_.reduced_outer_axes)}};
  }

  std::vector<Bound> has_result(const Place& place) const {
    std::vector<Bound> bounds = is_in_an_image(place);
    bounds.insert(
        bounds.end(),
        {{place.in_strip, cut_.strip}, {place.across, layout_.across.extent}, {place.down, layout_.down.extent}});
    return bounds;
  }

  void spread(const std::vector<int>& axes, const Index& position, Coordinates& point) const {
    Shape extents;
    for (const int axis : axes) extents.push_back(space_.axes[axis].extent);
    const Coordinates each = unflatten(position, extents);
    for (size_t i = 0; i < axes.size(); ++i) point[axes[i]] = each[i];
  }

  /// Puts `channel`, at these shifts down and across, on the summed axes. Gives where those are real.
  std::vector<Bound> sum_at(const Index& channel, const Index& down, const Index& across, Coordinates& point) const {
    const Coordinates each = unflatten(channel, layout_.channel_extents);
    for (size_t i = 0; i < each.size(); ++i) point[layout_.channel_axes[i]] = each[i];
    std::vector<Bound> bounds{{channel, cut_.shape.channels}};
    for (const auto& [line, shift] : {std::pair{layout_.down, down}, std::pair{layout_.across, across}}) {
      if (line.tap < 0) continue;
      Index& tap = point[line.tap];
      tap = line.is_reversed ? Index(line.shifts - 1) - shift : shift * line.stride + tap;
      bounds.push_back({tap, space_.axes[line.tap].extent});
    }
    return bounds;
  }

  /// A function of these parameters, which are the access's variables. It gives zero outside the operand.
  void define_operand(const std::string& name, const std::vector<std::string>& parameters, const Shape& extents,
                      NodeId operand, Access access, const std::vector<Bound>& bounds) {
    access.bounds.insert(access.bounds.end(), bounds.begin(), bounds.end());
    for (size_t axis = 0; axis < access.coordinates.size(); ++axis)
      access.bounds.push_back({access.coordinates[axis], job_.graph[operand].shape[axis]});
    const auto is_loaded = [&](NodeId node) {
      return std::ranges::any_of(space_.instances, [&](const Instance& it) { return it.is_load && it.node == node; });
    };
    const Space space = space_through(job_.graph, operand, access, extents, is_loaded);
    DeviceFunction function(job_, space);
    std::string signature;
    for (size_t i = 0; i < parameters.size(); ++i) {
      function.frame.bind({static_cast<int>(i)}, function.parameter(parameters[i], extents[i]));
      signature += (i == 0 ? "int " : ", int ") + parameters[i];
    }
    problem_.define(fmt::format("float {}({})", name, signature),
                    function.returning(problem_, function.value(space.root)));
  }

  void define_input() {
    const Shape extents{cut_.shape.variants, position_end_, channel_end_};
    const Coordinates given = axes_of(extents);
    const Variant variant = variant_at(given[0]);
    const Place place = place_at(variant, given[1]);
    Coordinates point(space_.axes.size());
    spread(layout_.group_axes, variant.group, point);
    spread(image_axes(), place.image, point);
    spread(layout_.reduced_outer_axes, place.reduced_outer, point);
    point[layout_.across.axis] = place.across;
    if (layout_.down.axis >= 0) point[layout_.down.axis] = place.down;
    std::vector<Bound> bounds = is_in_an_image(place);
    bounds.push_back(sum_at(given[2], 0, 0, point)[0]);
    define_operand("input", {"variant", "position", "channel"}, extents, node_.operands[0], layout_.input.at(point),
                   bounds);
  }

  void define_weight() {
    const int64_t shifts = layout_.across.shifts;
    const Shape extents{cut_.shape.variants, cut_.shape.columns, layout_.down.shifts * shifts, channel_end_};
    const Coordinates given = axes_of(extents);
    const Variant variant = variant_at(given[0]);
    const Index column = variant.first_column + given[1];
    Coordinates point(space_.axes.size());
    spread(layout_.group_axes, variant.group, point);
    spread(layout_.column_axes, column, point);
    std::vector<Bound> bounds = sum_at(given[3], given[2] / shifts, given[2] % shifts, point);
    bounds.push_back({column, columns_});
    define_operand("weight", {"variant", "column", "tap", "channel"}, extents, node_.operands[1],
                   layout_.weight.at(point), bounds);
  }

  /// A warp that reduces along an image needs all its lanes.
  void define_has_work() {
    DeviceFunction function(job_, space_);
    const Place place = place_at(variant_at(function.parameter("variant", cut_.shape.variants)),
                                 function.parameter("position", position_end_));
    const tile::Value holds =
        function.holds(layout_.reduces_images ? std::vector{is_in_an_image(place)[0]} : has_result(place));
    problem_.define("bool has_work(int variant, int position)", function.returning(problem_, holds));
  }

  /// Binds all but the columns.
  Place bind_position(DeviceFunction& finish, const Variant& variant) const {
    finish.frame.bind(layout_.group_axes, variant.group);
    const Place place =
        place_at(variant, layout_.reduces_images
                              ? finish.parameter("position / 32", cut_.positions / kWarp) * kWarp + finish.lanes(1)
                              : finish.parameter("position", position_end_));
    const auto bind = [&](const std::vector<int>& axes, const Index& position) {
      finish.frame.bind(axes, layout_.reduces_images ? position : finish.narrowed(position, space_.points(axes), "at"));
    };
    bind(image_axes(), place.image);
    bind(layout_.reduced_outer_axes, place.reduced_outer);
    if (layout_.down.axis >= 0) bind({layout_.down.axis}, place.down);
    // Where no test has gone before, what is past its strip must be past the row too.
    const bool overlaps = layout_.reduces_images && cut_.strip_variants * cut_.strips_in_line != 1;
    bind({layout_.across.axis}, place.across + (overlaps ? place.in_strip / cut_.strip * layout_.across.extent : 0));
    return place;
  }

  void define_finish() {
    const std::vector<int>& reduced = layout_.reduced_columns;
    const int lanes =
        !reduced.empty() ? layout_.span : (stores_pairs(job_.graph, job_.kernel, layout_.column_axes) ? 2 : 1);
    const FixedShape tile{lanes, layout_.reduces_images ? kWarp : 1};
    DeviceFunction finish(job_, space_, tile, tile);
    const Variant variant = variant_at(finish.parameter("variant", cut_.shape.variants));
    const Place place = bind_position(finish, variant);
    const Index pack = variant.first_column / lanes + finish.parameter("column", cut_.shape.columns / lanes, lanes);
    const int64_t packs = ceil_div(fixed(space_.points(reduced)), lanes);  // in what is reduced together
    const Index reduced_pack = reduced == layout_.column_axes ? pack : pack % packs;
    if (reduced.empty()) {
      finish.frame.bind(layout_.column_axes, pack * lanes + finish.lanes());
    } else {
      finish.frame.bind(without_last(layout_.column_axes, reduced), pack / packs);
      finish.frame.bind(reduced, reduced_pack * lanes + finish.lanes());
    }
    finish.give(layout_.contraction, "sums");
    if (layout_.reduces_images) {
      const Shape parts{packs, cut_.strip_variants, cut_.image_positions / kWarp};
      partials_ = finish.store_root_part(
          flatten(Coordinates{reduced_pack, variant.strip, place.in_image / kWarp}, parts), element_count(parts));
    } else {
      finish.store_root();
    }
    problem_.declare(form_number("kLanes", lanes));
    problem_.define("void finish(int variant, int position, int column, Pack<float, kLanes> sums)",
                    finish.effects(problem_));
  }

  const CudaJob& job_;
  const Space& space_;
  const LineLayout& layout_;
  const LineCut& cut_;
  const Node& node_;
  int64_t columns_;
  Extent position_end_;
  int64_t channel_end_;
  CudaProblem problem_;
  std::vector<tile::Buffer> partials_;
};

}  // namespace

std::vector<CudaSchedule> convolution_schedules(const CudaJob& job) {
  // A prologue that reshapes can split the axes that the template slides along. The kernel is then Triton's.
  const std::optional<LineLayout> found = line_layout(job.graph, job.kernel.space);
  if (!found) return {};
  const LineLayout& layout = *found;
  // Each further form of one cut is moved back, since the estimate errs alike for them all.
  std::map<std::pair<int64_t, int>, int> alike;
  std::multimap<double, LineCut> ranked;
  for (LineCut& cut : line_cuts(job.graph, job.kernel.space, layout, job.chip)) {
    const double penalty = 1 + 0.02 * alike[{cut.strip, cut.shape.columns}]++;
    ranked.emplace(cut.form.seconds * penalty, std::move(cut));
  }
  std::vector<CudaSchedule> schedules;
  for (const auto& entry : ranked) {
    if (schedules.size() == kMostSchedules) break;
    const LineCut& cut = entry.second;
    schedules.push_back({fmt::format("cuda strip={} {}", cut.strip, cut.form.name), cut.form.seconds,
                         [=](const std::string& name) { return LineWriter(job, layout, cut).call(name); }});
  }
  return schedules;
}

}  // namespace kw::sm90
