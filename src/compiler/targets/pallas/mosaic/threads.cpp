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

/// The first value of `index` in each run along `axis`, if it grows by `step` within one.
std::optional<Index> start_of_runs(const Sources& sources, const Index& index, int axis, int64_t run, int64_t step) {
  const Index within = Index::variable(static_cast<int>(sources.program.values.size()), run);
  bool is_known = true;
  const Index start = sources.expanded(index, true).substitute([&](int value, Extent extent) {
    if (!varies(sources, value, axis)) return Index::variable(value, extent);
    is_known = is_known && sources.as<tile::Lanes>(value) != nullptr;
    return Index::variable(value, ceil_div(fixed(extent), run)) * run + within;
  }) - within * step;
  return is_known && !start.uses(within.as_variable()) ? std::optional(start) : std::nullopt;
}

/// Whether `index` counts up by one along `axis`, from a multiple of `run` at the start of each run.
bool counts_up(const Sources& sources, const Index& index, int axis, int64_t run) {
  const std::optional<Index> start = start_of_runs(sources, index, axis, run, 1);
  return start && is_aligned(*start, run);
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
  if (limit == nullptr) return false;
  return start_of_runs(sources, lanes, axis, run, 0) ||
         (static_cast<int64_t>(as_double(limit->value)) % run == 0 && counts_up(sources, lanes, axis, run));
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

std::vector<const Statement*> gathered_loads(const Sources& sources) {
  std::vector<const Statement*> loads;
  for (const Statement* statement : sources.statements) {
    const Gathering gathering = find_gathering(sources, *statement).value_or(Gathering{});
    for (const auto& [load, inner] : gathering.operands) loads.push_back(load);
  }
  return loads;
}

/// Lanes go along the memory, and warps across it, so that a short row is reduced within one warp.
void spread(Layout& layout, const FixedShape& shape, int64_t most_in_row) {
  const auto room = [&](size_t axis) {
    return shape[axis] / (layout.runs[axis] * layout.lanes[axis] * layout.warps[axis]);
  };
  int64_t lanes = kLanes;
  int64_t warps = kWarps;
  const size_t last = layout.shape.size() - 1;
  layout.lanes[last] = take(lanes, std::min(room(last), most_in_row));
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

bool starts_contiguous(const Sources& sources, const Statement& access, int axis) {
  const auto at = [&](int64_t lane) {
    return sources.expanded(offset_of(access), true).substitute([&](int value, Extent /*extent*/) {
      return Index(sources.as<tile::Lanes>(value) != nullptr && varies(sources, value, axis) ? lane : 0);
    });
  };
  return at(1) - at(0) == Index(1);
}

bool writes_parts_of_sectors(const Sources& sources, const Statement& store) {
  const bool is_narrow = byte_size(dtype_of(sources, store)) < 4;
  if (starts_contiguous(sources, store, 1)) return is_narrow || run_of(sources, store, 1, 2) < 2;
  return starts_contiguous(sources, store, 0) && (is_narrow || run_of(sources, store, 0, 8) < 8);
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
    std::vector<const Statement*> accesses = sources.accesses;
    std::erase_if(accesses, [&](const Statement* access) { return layout_of(placed, *access) != number; });
    if (layout.kind == Layout::Kind::Sums) {
      layout.runs[1] = 2;
    } else if (layout.kind == Layout::Kind::Staged) {
      for (const Statement* dot : sources.statements) {
        if (dot->as<tile::Dot>() != nullptr)
          layout.runs[1] = longest_run(placed.program.values[dot->operands[0]].dtype);
      }
      spread(layout, layout.shape, kLanesInLine);
    } else if (layout.kind == Layout::Kind::Gathered) {
      layout.runs[1] = layout.shape[1];
      for (const Statement* load : gathered_loads(sources)) {
        if (placed.layout_of[load->result] == number)
          layout.runs[1] = run_of(sources, *load, 1, std::min(layout.runs[1], longest_run(dtype_of(sources, *load))));
      }
      spread(layout, {layout.shape[0] / placed.warpgroups, layout.shape[1]}, kLanes);
    } else if (layout.kind == Layout::Kind::Stored) {
      const Statement& store = **std::ranges::find_if(accesses, [](auto* it) { return it->result < 0; });
      layout.runs[1] = run_of(sources, store, 1, longest_run(dtype_of(sources, store)));
      spread(layout, layout.shape, starts_contiguous(sources, store, 1) ? kLanes : 1);
    } else {
      bool is_transposed = false;
      choose_runs(layout, sources, accesses, is_transposed);
      spread(layout, layout.shape, is_transposed ? kLanesInLine : kLanes);
    }
  }
}

}  // namespace kw::mosaic
