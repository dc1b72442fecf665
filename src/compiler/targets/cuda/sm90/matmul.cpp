#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "compiler/targets/cuda/cuda_ops.h"
#include "compiler/targets/cuda/device_function.h"
#include "compiler/targets/cuda/sm90/matmul_layout.h"
#include "compiler/targets/cuda/templates.h"

namespace kw::sm90 {

namespace {

constexpr size_t kMostSchedules = 8;
/// A cluster's tiles end on a multiple of this.
constexpr int64_t kClusterRows = 256;

/// Writes the Problem of matmul.cuh, and its call.
class MatmulWriter {
 public:
  MatmulWriter(const CudaJob& job, const MatmulLayout& layout)
      : job_(job),
        space_(job.kernel.space),
        layout_(layout),
        batches_(space_.points(layout.batch_axes)),
        rows_(space_.points(layout.row_axes)),
        columns_(space_.points(layout.column_axes)),
        depth_(space_.points(space_[layout.contractions[0]].own_axes)) {}

  CudaCall call(const std::string& name, const MatmulForm& form) && {
    std::vector<std::string> arguments;
    for (const Matrices& matrices : layout_.operands) {
      const bool is_a = arguments.empty();
      Shape sizes{depth_, is_a ? rows_ : columns_, batches_, 1};
      if (matrices.is_transposed) std::swap(sizes[0], sizes[1]);
      arguments.push_back(problem_.tiles(std::array{"a", "b", "second_b"}.at(arguments.size()),
                                         {job_.names.tensors[matrices.tensor],
                                          is_a ? form.a_lines : form.b_lines,
                                          sizes,
                                          {matrices.line_stride, matrices.batch_stride, 16},
                                          matrices.start}));
    }
    arguments.resize(3, "b");
    layout_.reduced_axes.empty() ? define_elementwise() : define_reducing();
    arguments.push_back(fmt::format("{{{}, {}, {}, {}}}", problem_.number(batches_), problem_.number(rows_),
                                    problem_.number(columns_), problem_.number(depth_)));
    arguments.push_back(problem_.misfits(layout_.shape.element == "float" ? 8 * form.blocks : 0));
    CudaCall call = problem_.call(name, form.instantiation, form.blocks, "matmul<Form>", arguments);
    call.partials = std::move(partials_);
    return call;
  }

 private:
  void bind_row(DeviceFunction& function, Extent rows) const {
    function.frame.bind(layout_.batch_axes, function.parameter("batch", batches_));
    function.frame.bind(layout_.row_axes, function.parameter("row", rows));
  }

  void give_sums(DeviceFunction& finish) const {
    for (size_t i = 0; i < layout_.contractions.size(); ++i)
      finish.give(layout_.contractions[i], i == 0 ? "sums" : "twins");
  }

  void define_finish(int64_t lanes, std::string_view output, const std::string& body) {
    problem_.declare(form_number("kLanes", lanes));
    problem_.declare(fmt::format("static constexpr Output kOutput = Output::{};", output));
    problem_.define(fmt::format("{} finish(int batch, int row, int column, Pack<float, kLanes> sums, "
                                "Pack<float, kLanes> twins)",
                                output == "kReturned" ? "u32" : "void"),
                    body);
  }

  /// Whether the kernel's one result is in half precision, in rows of whole 16-byte vectors.
  bool returns_pairs() const {
    const DType dtype = job_.graph[job_.kernel.root].dtype;
    const Index offset = stored_offset(job_.graph, job_.kernel.root, space_.root_at);
    const Index row_start = offset.substitute([&](int axis, Extent extent) {
      return std::ranges::count(layout_.column_axes, axis) > 0 ? Index() : Index::variable(axis, extent);
    });
    return is_float(dtype) && byte_size(dtype) == 2 && job_.kernel.side_outputs.empty() && is_affine(offset) &&
           stride_along(space_, offset, layout_.column_axes, 0) == 1 && is_aligned(row_start, 8) &&
           is_multiple(columns_, 8);
  }

  /// Whether the epilogue moves more than one tensor of the result's size, and can in vectors of eight.
  bool moves_vectors() const {
    const std::vector<Traffic> traffic = traffic_of(job_.graph, job_.kernel, space_);
    const auto results = static_cast<double>(typical(batches_) * typical(rows_) * typical(columns_));
    return byte_size(job_.graph[layout_.operands[0].tensor].dtype) == 2 && traffic.size() > 1 &&
           traffic[1].bytes >= results && is_multiple(space_.axes[layout_.column_axes.back()].extent, 8);
  }

  void define_elementwise() {
    const NodeId root = job_.kernel.root;
    const int lanes = !stores_pairs(job_.graph, job_.kernel, layout_.column_axes) ? 1 : (moves_vectors() ? 8 : 2);
    DeviceFunction finish(job_, space_, {lanes});
    bind_row(finish, rows_);
    finish.frame.bind(layout_.column_axes,
                      finish.parameter("column", columns_ / lanes, lanes) * lanes + finish.lanes());
    give_sums(finish);
    if (lanes != 2 || !returns_pairs()) {
      finish.store_root();
      return define_finish(lanes, "kStored", finish.effects(problem_));
    }
    const DType dtype = job_.graph[root].dtype;
    define_finish(lanes, "kReturned", finish.returning_pair(problem_, finish.value(space_.root), dtype));
    DeviceFunction row_at(job_, space_);
    bind_row(row_at, rows_);
    row_at.frame.bind(layout_.column_axes, 0);
    const tile::Value start = row_at.builder.affine(stored_offset(job_.graph, root, row_at.frame.at(space_.root_at)));
    const std::string to = problem_.pointer(job_.buffer(destination_of(job_.graph, root, space_.root_at).tensor), true);
    problem_.define(cuda_type(dtype) + "* row_at(int batch, int row)", row_at.returning(problem_, start, to + " + "));
  }

  /// Four threads hold a span. Where it has several runs to reduce, they are taken apart into two axes.
  void define_reducing() {
    const int64_t span = layout_.shape.span;
    const Extent length = space_.points(layout_.reduced_axes);
    const bool is_row = layout_.reduced_axes.size() == layout_.column_axes.size();
    const int64_t run = is_row ? span : fixed(length);
    const int64_t sharing = std::min<int64_t>(run / 2, 4);
    DeviceFunction finish(job_, space_, {span / 4, sharing, 4 / sharing}, {span / 4, sharing, 1});
    bind_row(finish, tiles_in(rows_, kClusterRows) * kClusterRows);
    const Extent spans = tiles_in(columns_, span);
    const Index part = finish.parameter("column", spans, span);
    const Index lane = finish.lanes();
    const Index within = lane / 2 * 8 + finish.lanes(1) * 2 + lane % 2;
    finish.frame.bind(layout_.reduced_axes, is_row ? part * span + within : within);
    finish.frame.bind({layout_.column_axes.begin(), layout_.column_axes.end() - std::ssize(layout_.reduced_axes)},
                      part * (span / run) + finish.lanes(2));
    give_sums(finish);
    if (layout_.is_reduced_in_parts) {
      partials_ = finish.store_root_part(part, spans);
    } else {
      finish.store_root();
    }
    define_finish(span / 4, "kReduced", finish.effects(problem_));
  }

  const CudaJob& job_;
  const Space& space_;
  const MatmulLayout& layout_;
  Extent batches_;
  Extent rows_;
  Extent columns_;
  Extent depth_;
  CudaProblem problem_;
  std::vector<tile::Buffer> partials_;
};

}  // namespace

std::vector<CudaSchedule> matmul_schedules(const CudaJob& job) {
  const std::optional<MatmulLayout> found = matmul_layout(job.graph, job.kernel.space);
  if (!found) return {};
  const MatmulLayout& layout = *found;
  std::vector<CudaSchedule> schedules;
  for (const MatmulForm& form : matmul_forms(layout.shape, job.chip.cores)) {
    if (schedules.size() == kMostSchedules) break;
    schedules.push_back({"cuda " + form.name, form.seconds,
                         [=](const std::string& name) { return MatmulWriter(job, layout).call(name, form); }});
  }
  return schedules;
}

}  // namespace kw::sm90
