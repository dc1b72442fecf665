#include "compiler/targets/pallas/mosaic/threads.h"

#include <algorithm>

#include "compiler/targets/pallas/mosaic/windows.h"

namespace kw::mosaic {

namespace {

using tile::Statement;

constexpr int64_t kLanes = 32;
constexpr int64_t kWarps = 4;
constexpr int64_t kVectorBytes = 16;
/// So many lanes with a vector each cover all of shared memory's banks, or a line of the cache.
constexpr int64_t kLanesInLine = 8;

bool varies(const Sources& sources, tile::Value value, int axis) {
  const FixedShape& shape = sources.program.values[value].shape;
  return !shape.empty() && shape[axis] > 1;
}

/// Whether `index` counts up by one along `axis`, from a multiple of `run` at the start of each run.
bool counts_up(const Sources& sources, const Index& index, int axis, int64_t run) {
  const Index within = Index::variable(static_cast<int>(sources.program.values.size()), run);
  bool is_known = true;
  const Index start = sources.expanded(index, true).substitute([&](int value, Extent extent) {
    if (!varies(sources, value, axis)) return Index::variable(value, extent);
    is_known = is_known && sources.as<tile::Lanes>(value) != nullptr;
    return Index::variable(value, ceil_div(fixed(extent), run)) * run + within;
  }) - within;
  return is_known && !start.uses(within.as_variable()) && is_aligned(start, run);
}

bool is_shared_by_run(const Sources& sources, tile::Value condition, int axis, int64_t run) {
  if (!varies(sources, condition, axis)) return true;
  const auto* apply = sources.as<tile::Apply>(condition);
  if (apply == nullptr || (apply->op != Op::Lt && apply->op != Op::Le)) return false;
  // position < limit, or limit <= position
  const std::vector<tile::Value>& sides = sources.of(condition)->operands;
  const tile::Value position = sides[apply->op == Op::Lt ? 0 : 1];
  const auto* limit = sources.as<tile::Constant>(sides[apply->op == Op::Lt ? 1 : 0]);
  const Index lanes = Index::variable(
      position, sources.program.values[position].shape.empty() ? 1 : sources.program.values[position].shape[axis]);
  return limit != nullptr && static_cast<int64_t>(as_double(limit->value)) % run == 0 &&
         counts_up(sources, lanes, axis, run);
}

bool is_contiguous(const Sources& sources, const Statement& access, int axis) {
  const Index offset = sources.expanded(offset_of(access), true);
  return std::ranges::any_of(offset.variables(), [&](int value) {
    return sources.as<tile::Lanes>(value) != nullptr && varies(sources, value, axis) &&
           std::abs(stride_of(offset, value)) < 2;
  });
}

DType dtype_of(const Sources& sources, const Statement& access) {
  return sources.program.buffers[buffer_of(access)].dtype;
}

int64_t bytes_of(const Sources& sources, const Statement& access) {
  return element_count(access_shape(sources.program, access)) * byte_size(dtype_of(sources, access));
}

/// Takes up to `count` threads for an axis, as far as it has room.
int64_t take(int64_t& count, int64_t room) {
  const int64_t taken = std::min(count, room);
  count /= taken;
  return taken;
}

/// Each axis has the runs of the largest access along it.
void choose_runs(Layout& layout, const Sources& sources, const std::vector<const Statement*>& accesses,
                 bool& is_transposed) {
  const int last = static_cast<int>(layout.shape.size()) - 1;
  FixedShape heaviest(layout.shape.size(), element_count(layout.shape) / 2);
  for (const Statement* access : accesses) {
    for (int axis = 0; axis <= last; ++axis) {
      if (axis < last && access_shape(sources.program, *access)[last] == 1) continue;
      if (bytes_of(sources, *access) <= heaviest[axis] || !is_contiguous(sources, *access, axis)) continue;
      heaviest[axis] = bytes_of(sources, *access);
      layout.runs[axis] = run_of(sources, *access, axis, longest_run(dtype_of(sources, *access)));
      is_transposed = is_transposed || axis < last;
    }
  }
  // Mosaic sums at most one vector of float32 across warps.
  const auto keeps_runs = [&](const Statement* it) { return it->as<tile::Fold>() != nullptr && last > 0; };
  if (std::ranges::any_of(sources.statements, keeps_runs))
    layout.runs[last] = std::min(layout.runs[last], longest_run(DType::Float32));
  for (int64_t& run : layout.runs) {
    while (run > 1 && element_count(layout.shape) / element_count(layout.runs) < kLanes * kWarps) run /= 2;
  }
}

/// Lanes go along the memory, and warps across it, so that a short row is reduced within one warp.
void spread(Layout& layout, bool has_narrow_rows) {
  const auto room = [&](size_t axis) {
    return layout.shape[axis] / (layout.runs[axis] * layout.lanes[axis] * layout.warps[axis]);
  };
  int64_t lanes = kLanes;
  int64_t warps = kWarps;
  const size_t last = layout.shape.size() - 1;
  layout.lanes[last] = take(lanes, has_narrow_rows ? std::min(room(last), kLanesInLine) : room(last));
  for (size_t axis = last; axis-- > 0;) layout.lanes[axis] = take(lanes, room(axis));
  layout.lanes[last] *= take(lanes, room(last));
  for (size_t axis = 0; axis <= last; ++axis) layout.warps[axis] = take(warps, room(axis));
}

}  // namespace

int64_t run_of(const Sources& sources, const Statement& access, int axis, int64_t most) {
  const std::optional<tile::Value> mask = mask_of(access);
  const std::vector<tile::Value> conditions = mask ? sources.conditions(*mask) : std::vector<tile::Value>{};
  int64_t run = std::min(most, access_shape(sources.program, access)[axis]);
  const auto is_shared = [&](tile::Value condition) { return is_shared_by_run(sources, condition, axis, run); };
  while (run > 1 && !(counts_up(sources, offset_of(access), axis, run) && std::ranges::all_of(conditions, is_shared)))
    run /= 2;
  return run;
}

/// Booleans would be packed into bits.
int64_t longest_run(DType dtype) { return dtype == DType::Bool ? 1 : kVectorBytes / std::min(byte_size(dtype), 4); }

int most_contiguous_axis(const Sources& sources, size_t rank) {
  FixedShape bytes(rank);
  for (const Statement* access : sources.accesses) {
    if (access_shape(sources.program, *access).size() != rank) continue;
    for (int axis = 0; axis < std::ssize(bytes); ++axis) {
      if (is_contiguous(sources, *access, axis)) bytes[axis] += bytes_of(sources, *access);
    }
  }
  return static_cast<int>(bytes.rend() - std::max_element(bytes.rbegin(), bytes.rend())) - 1;
}

int layout_of(const Placed& placed, const Statement& access) {
  int layout = -1;
  for (const tile::Value value : reads(access)) layout = std::max(layout, placed.layout_of[value]);
  return layout;
}

void choose_threads(Placed& placed) {
  const Sources sources(placed.program);
  for (int number = 0; number < std::ssize(placed.layouts); ++number) {
    Layout& layout = placed.layouts[number];
    layout.warps = layout.lanes = layout.runs = FixedShape(layout.shape.size(), 1);
    if (layout.kind == Layout::Kind::Sums) {
      layout.runs[1] = 2;
    } else if (layout.kind == Layout::Kind::Staged) {
      for (const Statement* dot : sources.statements) {
        if (dot->as<tile::Dot>() != nullptr)
          layout.runs[1] = longest_run(placed.program.values[dot->operands[0]].dtype);
      }
      spread(layout, true);
    } else {
      std::vector<const Statement*> accesses = sources.accesses;
      std::erase_if(accesses, [&](const Statement* access) { return layout_of(placed, *access) != number; });
      bool is_transposed = false;
      choose_runs(layout, sources, accesses, is_transposed);
      spread(layout, is_transposed);
    }
  }
}

}  // namespace kw::mosaic
