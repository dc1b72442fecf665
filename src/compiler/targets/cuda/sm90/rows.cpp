#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "compiler/targets/cuda/device_function.h"
#include "compiler/targets/cuda/templates.h"
#include "kernels/sm90/row_forms.h"

namespace kw::sm90 {

namespace {

constexpr size_t kMostSchedules = 4;
constexpr int64_t kLongestRowForTriton = 16384;
constexpr int64_t kMostHeldPacks = 16384;
constexpr int64_t kLargestIndex = std::numeric_limits<int32_t>::max() - 1024;

/// A space as rows that are each reduced once, and then passed over again.
struct RowLayout {
  int reduction = -1;
  std::vector<int> row_axes;
  Extent rows;
  Extent columns;
  int lanes = 1;
};

std::optional<RowLayout> row_layout(const CudaJob& job) {
  const Space& space = job.kernel.space;
  const std::vector<int> reductions = computed<Reduce>(job.graph, space);
  const Instance& reduction = space[reductions[0]];
  const std::vector<int> axes = space.tiled_axes();
  const std::vector<int>& along = reduction.own_axes;
  if (reductions.size() > 1 || reduction.operands.size() > 1 || axes != variables_of(space.root_at) || along.empty() ||
      along.size() > axes.size() || !std::equal(along.rbegin(), along.rend(), axes.rbegin())) {
    return std::nullopt;
  }
  RowLayout layout{reductions[0], {axes.begin(), axes.end() - std::ssize(along)}};
  layout.rows = space.points(layout.row_axes);
  layout.columns = space.points(along);
  layout.lanes = streaming_lanes(job, gcd(layout.columns, job.graph[job.kernel.root].shape.back()));
  const bool fits = layout.rows == element_count(job.graph[reduction.node].shape) &&
                    std::max(typical(layout.rows), 2 * typical(layout.columns)) <= kLargestIndex;
  return fits ? std::optional(layout) : std::nullopt;
}

/// One program has both passes. The second is printed to take what the first has read, and makes all the stores.
CudaProblem problem_of(const CudaJob& job, const RowLayout& layout) {
  const Space& space = job.kernel.space;
  const Instance& reduction = space[layout.reduction];
  DeviceFunction both(job, space, {layout.lanes});
  const Index pack = both.parameter("column", layout.columns / layout.lanes, layout.lanes);
  both.frame.bind(layout.row_axes, both.parameter("row", layout.rows));
  both.frame.bind(reduction.own_axes, pack * layout.lanes + both.lanes());
  both.evaluator.store_once_along(reduction.own_axes.back(), {pack, 1});
  const tile::Value terms = both.value(reduction.operands[0]);
  const auto given = [&](const char* name) { return both.builder.given({name}, DType::Float32); };
  both.evaluator.keep(both.frame, layout.reduction, {given("summary.value"), given("summary.squares")});
  both.store_root();

  const tile::Program program = std::move(both.builder).finish({terms});
  CudaProblem problem;
  CudaPrinter first(program, {layout.lanes}, problem);
  CudaPrinter second(program, {layout.lanes}, problem);
  first.collect(terms, "terms");
  second.follow(first);
  second.print_effects();
  problem.declare("struct Held {\n" + join(first.held(), "", [](const std::string& it) { return "    " + it + "\n"; }) +
                  "  };");
  problem.define(fmt::format("Pack<float, {}> read(int row, int column, Held& held)", layout.lanes),
                 first.text() + "    return terms;\n");
  problem.define("void write(int row, int column, const Held& held, Summary summary)", second.text());
  return problem;
}

}  // namespace

std::vector<CudaSchedule> row_schedules(const CudaJob& job) {
  const std::optional<RowLayout> found = row_layout(job);
  if (!found) return {};
  const RowLayout& layout = *found;
  const Node& node = job.graph[job.kernel.space[layout.reduction].node];
  const std::map<Reducer, std::string> known{
      {Reducer::Sum, "kSum"}, {Reducer::Max, "kMax"}, {Reducer::Moments, "kMoments"}, {Reducer::Softmax, "kSoftmax"}};
  const auto reduction = known.find(node.as<Reduce>()->reducer);
  if (reduction == known.end() || node.dtype != DType::Float32) return {};
  // Triton reads such a row twice, and takes a third exponential.
  const bool is_favourite = reduction->first == Reducer::Softmax && layout.lanes >= 4 && !is_run_time(layout.columns) &&
                            fixed(layout.columns) > kLongestRowForTriton &&
                            fixed(layout.columns) <= kMostHeldPacks * layout.lanes;
  std::vector<CudaSchedule> schedules;
  for (const RowForm& form : row_forms(reduction->second, typical(layout.rows), typical(layout.columns), layout.lanes,
                                       job.chip.cores, is_run_time(layout.columns))) {
    if (schedules.size() == kMostSchedules) break;
    const Extent blocks =
        at_most(tiles_in(layout.rows, form.block_rows) * form.instantiation.cluster, form.most_blocks);
    schedules.push_back({"cuda " + form.name, streaming_seconds(job),
                         [=](const std::string& name) {
                           CudaProblem problem = problem_of(job, layout);
                           return problem.call(name, form.instantiation, blocks, "reduce_rows<Form>",
                                               {problem.number(layout.rows), problem.number(layout.columns)});
                         },
                         is_favourite});
  }
  return schedules;
}

}  // namespace kw::sm90
