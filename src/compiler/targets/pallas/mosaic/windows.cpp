#include "compiler/targets/pallas/mosaic/windows.h"

#include <algorithm>

namespace kw::mosaic {

namespace {

using tile::Statement;

constexpr int64_t kWidestSwizzle = 128;
constexpr int64_t kNarrowestSwizzle = 32;
constexpr int64_t kSwizzledRows = 8;
/// Hopper's, less what barriers and reductions take.
constexpr int64_t kSharedBytes = int64_t{222} << 10;

/// Mosaic cuts the array itself into tiles too.
bool fits(const Box& box, size_t axis, int64_t size, int64_t tile) {
  return size <= box.shape[axis] && size % tile == 0 && box.shape[axis] % tile == 0 &&
         is_aligned(box.starts[axis], tile);
}

class PipelineFinder {
 public:
  PipelineFinder(const Sources& sources, const tile::Loop& loop) : sources_(sources), loop_(loop) {}

  std::optional<Pipeline> find(int64_t steps) && {
    for (const Statement& statement : loop_.body) {
      if (statement.as<tile::Dot>() != nullptr && !(take(statement, 0) && take(statement, 1))) return {};
    }
    const auto is_sum = [&](const tile::Carried& it) {
      return sources_.as<tile::Dot>(it.next) != nullptr || sources_.as<tile::RoundedAdd>(it.next) != nullptr;
    };
    if (found_.windows.empty() || !std::ranges::all_of(loop_.carried, is_sum)) return {};
    found_.stages = std::min({int64_t{std::max(sources_.program.stages, 3)}, steps, kSharedBytes / stage_bytes_});
    return found_.swizzle >= kNarrowestSwizzle && found_.stages > 0 ? std::optional(found_) : std::nullopt;
  }

 private:
  bool is_inside(tile::Value value) const {
    return std::ranges::any_of(loop_.body, [&](const Statement& it) { return it.result == value; });
  }

  /// With the indices that the loop computes written out.
  Index from_outside(const Index& index) const {
    return index.substitute([&](int value, Extent extent) {
      const auto* affine = is_inside(value) ? sources_.as<tile::Affine>(value) : nullptr;
      return affine != nullptr ? from_outside(affine->index) : Index::variable(value, extent);
    });
  }

  bool take(const Statement& dot, int side) {
    tile::Value value = dot.operands[side];
    const bool is_permuted = sources_.as<tile::Permute>(value) != nullptr;
    if (is_permuted) value = sources_.of(value)->operands[0];
    const auto* load = sources_.as<tile::Load>(value);
    std::optional<Box> box =
        load != nullptr && is_inside(value) ? find_box(sources_, *sources_.of(value)) : std::nullopt;
    if (!box || !box->is_clipped || as_double(load->fill) != 0 || box->tile_axes.back() < 0) return false;
    const auto& [dtype, shape, name] = sources_.program.values[value];
    const int inner = box->tile_axes.back();
    const size_t outer = std::ranges::find(box->tile_axes, 1 - inner) - box->tile_axes.begin();
    const int depth_axis = is_permuted ? side : 1 - side;
    const int64_t bytes = byte_size(dtype);
    // wgmma transposes only half-precision operands.
    const bool is_readable = bytes == 2 || (inner == depth_axis && dot.as<tile::Dot>()->precision == Precision::Tf32);
    if (!is_readable || outer == box->shape.size() || !fits(*box, outer, shape[1 - inner], kSwizzledRows)) return false;
    found_.swizzle = std::min(found_.swizzle, shape[depth_axis] * bytes);
    while (found_.swizzle >= kNarrowestSwizzle &&
           !fits(*box, box->shape.size() - 1, shape[inner], found_.swizzle / bytes))
      found_.swizzle /= 2;
    for (Index& start : box->starts) {
      start = from_outside(start);
      if (std::ranges::any_of(start.variables(), [&](int it) { return is_inside(it); })) return false;
    }
    for (const Window& other : found_.windows) {
      if (other.load->result == value) return true;
      if (buffer_of(*other.load) == load->buffer && other.box.shape != box->shape) return false;
    }
    found_.windows.push_back({sources_.of(value), *box});
    stage_bytes_ += element_count(shape) * bytes;
    return true;
  }

  const Sources& sources_;
  const tile::Loop& loop_;
  Pipeline found_{.swizzle = kWidestSwizzle};
  int64_t stage_bytes_ = 0;
};

}  // namespace

std::optional<Pipeline> find_pipeline(const Sources& sources, const Statement& statement) {
  const auto* loop = statement.as<tile::Loop>();
  const auto* steps = loop != nullptr ? sources.as<tile::Constant>(statement.operands[0]) : nullptr;
  if (steps == nullptr) return {};
  return PipelineFinder(sources, *loop).find(static_cast<int64_t>(as_double(steps->value)));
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
