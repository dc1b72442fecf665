#include "compiler/targets/pallas/mosaic/windows.h"

#include <algorithm>

#include "compiler/targets/pallas/mosaic/threads.h"

namespace kw::mosaic {

namespace {

using tile::Statement;

constexpr int64_t kWidestSwizzle = 128;
constexpr int64_t kNarrowestSwizzle = 32;
constexpr int64_t kSwizzledRows = 8;
/// The bytes that `cp.async` moves at least.
constexpr int64_t kShortestCopy = 4;
/// Hopper's, less what barriers and reductions take.
constexpr int64_t kSharedBytes = int64_t{222} << 10;

/// Mosaic cuts the array itself into tiles too.
bool fits(const Box& box, size_t axis, int64_t size, int64_t tile) {
  return size <= box.shape[axis] && size % tile == 0 && box.shape[axis] % tile == 0 &&
         is_aligned(box.starts[axis], tile);
}

/// A dot's operand that is a load of the same step, with zeros where that is masked.
struct Factor {
  const Statement* load = nullptr;
  int depth_axis = 0;
  FixedShape shape;
  int64_t bytes = 0;  ///< of an element

  /// wgmma transposes only half-precision operands.
  bool may_lie_along(int axis) const { return bytes == 2 || axis == depth_axis; }
};

/// A loop that only adds up dots of such operands.
class DotLoop {
 public:
  DotLoop(const Sources& sources, const Statement& statement) : sources_(sources), loop_(statement.as<tile::Loop>()) {
    const auto* count = loop_ != nullptr ? sources.as<tile::Constant>(statement.operands[0]) : nullptr;
    const auto is_sum = [&](const tile::Carried& it) {
      return sources_.as<tile::Dot>(it.next) != nullptr || sources_.as<tile::RoundedAdd>(it.next) != nullptr;
    };
    if (count == nullptr || !std::ranges::all_of(loop_->carried, is_sum)) return;
    steps = static_cast<int64_t>(as_double(count->value));
    const auto is_taken = [&](const Statement& it) {
      return it.as<tile::Dot>() == nullptr || (take(it, 0) && take(it, 1));
    };
    if (!std::ranges::all_of(loop_->body, is_taken)) factors.clear();
  }

  bool is_inside(tile::Value value) const {
    return std::ranges::any_of(loop_->body, [&](const Statement& it) { return it.result == value; });
  }

  /// With the indices that the loop computes written out.
  Index from_outside(const Index& index) const {
    return index.substitute([&](int value, Extent extent) {
      const auto* affine = is_inside(value) ? sources_.as<tile::Affine>(value) : nullptr;
      return affine != nullptr ? from_outside(affine->index) : Index::variable(value, extent);
    });
  }

  int64_t stages() const {
    std::map<const Statement*, int64_t> sizes;
    for (const Factor& factor : factors) sizes[factor.load] = element_count(factor.shape) * factor.bytes;
    int64_t bytes = 0;
    for (const auto& [load, size] : sizes) bytes += size;
    return std::min({int64_t{std::max(sources_.program.stages, 3)}, steps, kSharedBytes / bytes});
  }

  std::vector<Factor> factors;  ///< empty if it is no such loop
  int64_t steps = 0;

 private:
  bool take(const Statement& dot, int side) {
    tile::Value value = dot.operands[side];
    const bool is_permuted = sources_.as<tile::Permute>(value) != nullptr;
    if (is_permuted) value = sources_.of(value)->operands[0];
    const auto* load = sources_.as<tile::Load>(value);
    if (load == nullptr || !is_inside(value) || as_double(load->fill) != 0) return false;
    const auto& [dtype, shape, name] = sources_.program.values[value];
    factors.push_back({sources_.of(value), is_permuted ? side : 1 - side, shape, byte_size(dtype)});
    return byte_size(dtype) == 2 || dot.as<tile::Dot>()->precision == Precision::Tf32;
  }

  const Sources& sources_;
  const tile::Loop* loop_;
};

bool add_window(Pipeline& pipeline, const Sources& sources, const DotLoop& loop, const Factor& factor) {
  std::optional<Box> box = find_box(sources, *factor.load);
  if (!box || !box->is_clipped || box->tile_axes.back() < 0) return false;
  const int inner = box->tile_axes.back();
  const size_t outer = std::ranges::find(box->tile_axes, 1 - inner) - box->tile_axes.begin();
  if (!factor.may_lie_along(inner) || outer == box->shape.size() ||
      !fits(*box, outer, factor.shape[1 - inner], kSwizzledRows)) {
    return false;
  }
  int64_t& swizzle = pipeline.buffers.swizzle;
  swizzle = std::min(swizzle, factor.shape[factor.depth_axis] * factor.bytes);
  while (swizzle >= kNarrowestSwizzle &&
         !fits(*box, box->shape.size() - 1, factor.shape[inner], swizzle / factor.bytes))
    swizzle /= 2;
  for (Index& start : box->starts) {
    start = loop.from_outside(start);
    if (std::ranges::any_of(start.variables(), [&](int it) { return loop.is_inside(it); })) return false;
  }
  for (const Window& other : pipeline.windows) {
    if (other.load == factor.load) return true;
    if (buffer_of(*other.load) == buffer_of(*factor.load) && other.box.shape != box->shape) return false;
  }
  pipeline.windows.push_back({factor.load, *box});
  return true;
}

}  // namespace

std::optional<Pipeline> find_pipeline(const Sources& sources, const Statement& statement) {
  const DotLoop loop(sources, statement);
  if (loop.factors.empty()) return {};
  Pipeline found{.buffers = {kWidestSwizzle, loop.stages()}};
  for (const Factor& factor : loop.factors) {
    if (!add_window(found, sources, loop, factor)) return {};
  }
  return found.buffers.swizzle >= kNarrowestSwizzle && found.buffers.stages > 0 ? std::optional(found) : std::nullopt;
}

std::optional<Gathering> find_gathering(const Sources& sources, const Statement& statement) {
  const DotLoop loop(sources, statement);
  if (loop.factors.empty() || loop.stages() < 2) return {};
  Gathering found{.buffers = {kWidestSwizzle, loop.stages()}};
  for (const Factor& factor : loop.factors) {
    const auto bytes_in_run = [&](int axis) {
      const int64_t most = longest_run(sources.program.values[factor.load->result].dtype);
      return factor.may_lie_along(axis) ? run_of(sources, *factor.load, axis, most) * factor.bytes : 0;
    };
    const int inner = bytes_in_run(0) > bytes_in_run(1) ? 0 : 1;
    if (bytes_in_run(inner) < kShortestCopy) return {};
    found.buffers.swizzle =
        std::min(found.buffers.swizzle, std::min(factor.shape[inner], factor.shape[factor.depth_axis]) * factor.bytes);
    const std::pair operand{factor.load, inner};
    if (std::ranges::count(found.operands, operand) == 0) found.operands.push_back(operand);
  }
  return found;
}

std::optional<int64_t> swizzle_for_store(const Box& box, const FixedShape& shape, DType dtype) {
  const size_t rows = std::ranges::find(box.tile_axes, 0) - box.tile_axes.begin();
  if (!is_float(dtype) || !fits(box, rows, shape[0], kSwizzledRows)) return {};
  for (int64_t swizzle = kWidestSwizzle; swizzle >= kNarrowestSwizzle; swizzle /= 2) {
    if (fits(box, box.shape.size() - 1, shape[1], swizzle / byte_size(dtype))) return swizzle;
  }
  return {};
}

bool is_aligned(const Index& index, int64_t to) {
  return index.constant() % to == 0 &&
         std::ranges::all_of(index.terms(), [&](const Index::Term& term) { return fixed(term.factor) % to == 0; });
}

}  // namespace kw::mosaic
