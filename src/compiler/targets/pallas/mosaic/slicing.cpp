#include "compiler/targets/pallas/mosaic/slicing.h"

#include <algorithm>

#include "base/error.h"
#include "compiler/targets/pallas/mosaic/threads.h"

namespace kw::mosaic {

namespace {

using tile::Statement;

bool is_plain(const Placed& placed, const Sources& sources, const Statement& access, const Box& box) {
  const FixedShape shape = access_shape(placed.program, access);
  FixedShape order(box.tile_axes.begin(), box.tile_axes.end());
  std::erase(order, -1);
  if (mask_of(access) || order != axes_in(shape)) return false;
  if (shape.empty()) return true;
  const int64_t run = std::min(shape.back(), placed.layouts[layout_of(placed, access)].runs.back());
  return box.tile_axes.back() >= 0 && placed.program.buffers[buffer_of(access)].dtype != DType::Bool &&
         run_of(sources, access, static_cast<int>(shape.size()) - 1, run) == run && box.shape.back() % run == 0;
}

}  // namespace

FixedShape axes_in(const FixedShape& shape) {
  FixedShape axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  return axes;
}

Slicing::Slicing(const Placed& placed, const Sources& sources) {
  const auto add = [&](const Statement& access, const Box& box) {
    if (shapes.try_emplace(buffer_of(access), box.shape).first->second == box.shape) boxes[&access] = box;
    return boxes.contains(&access);
  };
  const auto is_in = [&](Layout::Kind kind, const Statement& access) {
    const int layout = layout_of(placed, access);
    return layout >= 0 && placed.layouts[layout].kind == kind;
  };
  for (const Statement* statement : sources.statements) {
    const std::optional<Pipeline> pipeline = find_pipeline(sources, *statement);
    if (!pipeline || !is_in(Layout::Kind::Window, *pipeline->windows[0].load)) continue;
    pipelines[statement] = *pipeline;
    for (const Window& window : pipeline->windows) add(*window.load, window.box);
  }
  for (const Statement* access : sources.accesses) {
    if (is_in(Layout::Kind::Window, *access)) {
      ensure(boxes.contains(access), "a window is still one in its layout");
      continue;
    }
    const std::optional<Box> box = is_in(Layout::Kind::Gathered, *access) ? std::nullopt : find_box(sources, *access);
    if (!box || !is_plain(placed, sources, *access, *box) || !add(*access, *box)) continue;
    const FixedShape shape = access_shape(placed.program, *access);
    if (access->as<tile::Store>() == nullptr || !is_in(Layout::Kind::Sums, *access) || axes_in(shape).size() < 2)
      continue;
    if (const auto swizzle = swizzle_for_store(*box, shape, placed.program.buffers[buffer_of(*access)].dtype))
      swizzles[access] = *swizzle;
  }
}

}  // namespace kw::mosaic
