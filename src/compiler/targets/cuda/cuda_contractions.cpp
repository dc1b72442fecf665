#include <fmt/core.h>

#include <algorithm>

#include "compiler/targets/cuda/cuda_body.h"
#include "compiler/targets/cuda/cuda_problem.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

namespace {

constexpr size_t kMostSchedules = 8;

int64_t start_of(const Graph& graph, const Instance& instance) {
  return flatten(instance.at, graph[instance.node].shape).substitute([](int, Extent) { return Index(); }).constant();
}

/// Whether the last of these axes is contiguous in the result, in even runs.
bool stores_pairs(const CudaJob& job, const std::vector<int>& axes) {
  const Space& space = job.kernel.space;
  return !axes.empty() && fixed(space.axes[axes.back()].extent) % 2 == 0 &&
         flatten(space.root_at, job.graph[job.kernel.root].shape).factor_of(axes.back()) == 1;
}

Index column_of(CudaBody& body, int64_t columns, int lanes) {
  return body.variable(lanes == 1 ? "column" : "(column >> 1)", ceil_div(columns, lanes)) * lanes + body.lane();
}

std::string matmul_members(const CudaJob& job, const MatmulLayout& layout) {
  const Space& space = job.kernel.space;
  const Node& root = job.graph[job.kernel.root];
  const int lanes = stores_pairs(job, layout.column_axes) ? 2 : 1;
  CudaBody body(job.graph, job.kernel, job.names, lanes);
  CudaBody rows = body;
  Coordinates point(space.axes.size());
  for (CudaBody* each : {&rows, &body}) {
    spread(space, layout.batch_axes, each->variable("batch", layout.shape.batches), point);
    spread(space, layout.row_axes, each->variable("row", layout.shape.rows), point);
  }
  const Index row_start = stored_offset(job.graph, job.kernel.root, substitute(space.root_at, point));
  const Index column = column_of(body, layout.shape.columns, lanes);
  spread(space, layout.column_axes, column, point);
  const Coordinates at = substitute(space.root_at, point);
  for (size_t i = 0; i < layout.contractions.size(); ++i) {
    const Instance& contraction = space[layout.contractions[i]];
    body.give(contraction.node, start_of(job.graph, contraction), i == 0 ? "sums" : "twins");
  }
  const CudaBody::Value result = body.value(job.kernel.root, at);
  const bool returns_pairs = lanes == 2 && is_float(root.dtype) && byte_size(root.dtype) == 2 &&
                             job.kernel.side_outputs.empty() &&
                             stored_offset(job.graph, job.kernel.root, at) == row_start + column &&
                             row_start % 8 == 0 && layout.shape.columns % 8 == 0;
  std::string members =
      fmt::format("  {}\n  {}\n\n", form_number("kLanes", lanes), form_flag("kReturnsPairs", returns_pairs));
  const std::string parameters =
      "(int batch, int row, int column, Pack<float, kLanes> sums, Pack<float, kLanes> twins) const {\n";
  if (!returns_pairs) {
    body.store(job.kernel.root, at, result);
    return members + "  DEVICE void finish" + parameters + body.text() + "  }\n";
  }
  body.collect(result, "pair");
  const std::string start = rows.text_of(row_start).text;
  return members + fmt::format(
                       "  DEVICE {0}* row_at(int batch, int row) const {{\n{1}    return {2} + ({3});\n  }}\n\n"
                       "  DEVICE u32 finish{4}{5}    return narrow_pair({0}{{}}, pair[0], pair[1]);\n  }}\n",
                       cuda_type(root.dtype), rows.text(),
                       CudaBody::pointer(job.names, destination_of(job.graph, job.kernel.root, at).tensor), start,
                       parameters, body.text());
}

/// Writes the Problem of convolution.cuh for one cut.
class LineWriter {
 public:
  LineWriter(const CudaJob& job, const LineLayout& layout, const LineCut& cut)
      : job_(job),
        space_(job.kernel.space),
        layout_(layout),
        cut_(cut),
        node_(job.graph[space_[layout.contraction].node]) {}

  std::string members() const {
    std::optional<std::string> finish = stores_pairs(job_, layout_.column_axes) ? finishing(2) : std::nullopt;
    const int lanes = finish ? 2 : 1;
    if (!finish) finish = finishing(1);
    CudaBody body(job_.graph, job_.kernel, job_.names, 1);
    Place place = place_in(body);
    locate(body, place);
    const Shape& summed = node_.as<Contract>()->summed;
    const int64_t weights = has_absent_taps(node_) ? fixed(summed.back()) : fixed(element_count(summed));
    const std::string is_real = body.condition(place.real).text;
    return fmt::format(
        "  {}\n  {}\n\n  DEVICE float input(int variant, int position, int channel) const {{\n{}  }}\n\n"
        "  DEVICE float weight(int variant, int column, int tap, int channel) const {{\n{}  }}\n\n"
        "  DEVICE bool is_real(int variant, int position) const {{\n{}    return {};\n  }}\n\n"
        "  DEVICE void finish(int variant, int position, int column, Pack<float, kLanes> sums) const {{\n{}  }}\n",
        form_number("kLanes", lanes), form_number("kFewestWeights", weights / 8), input(), weight(), body.text(),
        is_real.empty() ? "true" : is_real, finish.value_or(""));
  }

 private:
  struct Place {
    Coordinates point;  ///< by the space's axes
    Index strip;
    Index first_column;
    Index outer;
    std::vector<Bound> real;  ///< where the position has a result
  };

  Place place_in(CudaBody& body) const {
    const int64_t groups = fixed(space_.points(layout_.group_axes));
    const int64_t strips = ceil_div(layout_.across.extent, cut_.strip);
    const Coordinates parts = unflatten(body.variable("variant", cut_.shape.variants),
                                        Shape{groups, strips, cut_.shape.variants / groups / strips});
    Place place{Coordinates(space_.axes.size()), parts[1], parts[2] * cut_.shape.columns};
    spread(space_, layout_.group_axes, parts[0], place.point);
    return place;
  }

  void locate(CudaBody& body, Place& place) const {
    const int64_t pitch = cut_.pitch;
    const int64_t height = layout_.down.extent + layout_.down.reach();
    const Index position = body.variable("position", cut_.shape.positions + cut_.shape.reaches.back() + 192);
    const Index x = position % pitch;
    const Index y = position / pitch % height;
    place.outer = position / (pitch * height);
    place.point[layout_.across.axis] = place.strip * cut_.strip + x;
    if (layout_.down.axis >= 0) place.point[layout_.down.axis] = y;
    place.real = {{x, cut_.strip},
                  {place.point[layout_.across.axis], layout_.across.extent},
                  {y, layout_.down.extent},
                  {place.outer, fixed(space_.points(layout_.outer_axes))}};
  }

  /// Puts `channel`, at these shifts down and across, on the summed axes. Gives where those are real.
  std::vector<Bound> sum_at(CudaBody& body, const Index& down, const Index& across, Place& place) const {
    const Index given = body.variable("channel", ceil_div(cut_.shape.channels, 32) * 32 + 32);
    body.require({{given, cut_.shape.channels}}, "return 0");
    const Coordinates each = unflatten(body.variable("channel", cut_.shape.channels), layout_.channel_extents);
    for (size_t i = 0; i < each.size(); ++i) place.point[layout_.channel_axes[i]] = each[i];
    std::vector<Bound> bounds;
    for (const auto& [line, shift] : {std::pair{layout_.down, down}, std::pair{layout_.across, across}}) {
      if (line.tap < 0) continue;
      Index& tap = place.point[line.tap];
      tap = line.is_reversed ? Index(line.shifts - 1) - shift : shift * line.stride + tap;
      bounds.push_back({tap, fixed(space_.axes[line.tap].extent)});
    }
    return bounds;
  }

  std::string operand(CudaBody& body, size_t which, Access access, const std::vector<Bound>& bounds) const {
    access.bounds.insert(access.bounds.end(), bounds.begin(), bounds.end());
    const std::string value = body.read(node_.operands[which], access, 0.0).text;
    return body.text() + "    return " + value + ";\n";
  }

  std::string input() const {
    CudaBody body(job_.graph, job_.kernel, job_.names, 1);
    Place place = place_in(body);
    sum_at(body, 0, 0, place);
    locate(body, place);
    spread(space_, layout_.outer_axes, place.outer, place.point);
    return operand(body, 0, layout_.input.at(place.point), {place.real.back()});
  }

  std::string weight() const {
    CudaBody body(job_.graph, job_.kernel, job_.names, 1);
    Place place = place_in(body);
    const Index tap = body.variable("tap", layout_.down.shifts * layout_.across.shifts);
    std::vector<Bound> bounds = sum_at(body, tap / layout_.across.shifts, tap % layout_.across.shifts, place);
    const Index column = place.first_column + body.variable("column", cut_.shape.columns);
    bounds.push_back({column, fixed(space_.points(layout_.column_axes))});
    spread(space_, layout_.column_axes, column, place.point);
    return operand(body, 1, layout_.weight.at(place.point), bounds);
  }

  std::optional<std::string> finishing(int lanes) const {
    CudaBody body(job_.graph, job_.kernel, job_.names, lanes);
    Place place = place_in(body);
    locate(body, place);
    for (const LineAxis& line : {layout_.down, layout_.across}) {
      if (line.axis >= 0) place.point[line.axis] = body.narrowed(place.point[line.axis], line.extent, "at");
    }
    spread(space_, layout_.outer_axes, body.narrowed(place.outer, fixed(space_.points(layout_.outer_axes)), "outer"),
           place.point);
    const int64_t columns = fixed(space_.points(layout_.column_axes));
    const Index packs = (place.first_column + column_of(body, cut_.shape.columns, lanes) - body.lane()) / lanes;
    body.require({{packs, columns / lanes}}, "return");
    spread(space_, layout_.column_axes, body.narrowed(packs, columns / lanes, "columns") * lanes + body.lane(),
           place.point);
    if (!body.require(Access{{}, space_.guards}.at(place.point).bounds, "return")) return std::nullopt;
    body.give(space_[layout_.contraction].node, 0, "sums");
    const Coordinates at = substitute(space_.root_at, place.point);
    body.store(job_.kernel.root, at, body.value(job_.kernel.root, at));
    return body.text();
  }

  const CudaJob& job_;
  const Space& space_;
  const LineLayout& layout_;
  const LineCut& cut_;
  const Node& node_;
};

/// Adds the parameter through which a template reports what did not fit float16, if it has `count` numbers for that.
std::string misfits_parameter(int64_t count, CudaCall& call, std::vector<std::string>& parameters) {
  if (count == 0) return "nullptr";
  call.misfits = {"cuda_misfits", {count}};
  call.arguments.push_back(call.misfits->name);
  parameters.emplace_back("float* misfits");
  return "misfits";
}

}  // namespace

std::vector<CudaSchedule> cuda_matmul(const CudaJob& job) {
  const MatmulLayout layout = matmul_layout(job.graph, job.kernel.space).value_or(MatmulLayout{});
  std::vector<CudaSchedule> schedules;
  for (const MatmulForm& form : matmul_forms(layout.shape, job.chip.cores)) {
    if (schedules.size() == kMostSchedules) break;
    schedules.push_back(
        {"cuda " + form.name, form.seconds, [=](const std::string& name) {
           const MatmulShape& shape = layout.shape;
           const CudaProblem problem(job, matmul_members(job, layout));
           CudaCall call{.blocks = form.blocks};
           std::vector<std::string> parameters;
           for (const Matrices& matrices : layout.operands) {
             const bool is_a = parameters.empty();
             parameters.push_back(fmt::format("const __grid_constant__ TensorMap {}",
                                              std::array{"a", "b", "second_b"}.at(parameters.size())));
             call.arguments.push_back(tiles_argument(job.names.tensors[matrices.tensor], is_a ? 128 : form.tile_rows,
                                                     {shape.depth, is_a ? shape.rows : shape.columns, shape.batches, 1},
                                                     {matrices.row_stride, matrices.batch_stride, 16}, matrices.start));
           }
           parameters.insert(parameters.end(), problem.parameters.begin(), problem.parameters.end());
           call.arguments.insert(call.arguments.end(), problem.arguments.begin(), problem.arguments.end());
           const std::string misfits =
               misfits_parameter(shape.element == "float" ? 8 * form.blocks : 0, call, parameters);
           call.kernel = kernel_of(name, form.instantiation, problem.declaration, parameters,
                                   fmt::format("matmul<Form>({}, a, b, {}, {{{}, {}, {}, {}}}, {});", problem.value,
                                               layout.operands.size() > 2 ? "second_b" : "b", shape.batches, shape.rows,
                                               shape.columns, shape.depth, misfits));
           return call;
         }});
  }
  return schedules;
}

std::vector<CudaSchedule> cuda_convolution(const CudaJob& job) {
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
    if (schedules.size() == 2 * kMostSchedules) break;
    const LineCut& cut = entry.second;
    schedules.push_back(
        {fmt::format("cuda strip={} {}", cut.strip, cut.form.name), cut.form.seconds, [=](const std::string& name) {
           const CudaProblem problem(job, LineWriter(job, layout, cut).members());
           CudaCall call{.blocks = cut.form.blocks, .arguments = problem.arguments};
           std::vector<std::string> parameters = problem.parameters;
           const std::string misfits =
               misfits_parameter(cut.shape.element == "float" ? cut.form.blocks : 0, call, parameters);
           call.kernel = kernel_of(name, cut.form.instantiation, problem.declaration, parameters,
                                   fmt::format("convolution<Form>({}, {});", problem.value, misfits));
           return call;
         }});
  }
  return schedules;
}

}  // namespace kw
