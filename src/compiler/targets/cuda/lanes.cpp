#include "compiler/targets/cuda/lanes.h"

#include <algorithm>
#include <numeric>

#include "compiler/targets/cuda/cuda_problem.h"

namespace kw {

namespace {

constexpr int64_t kWidestLoad = 16;
constexpr int64_t kWidestStore = 8;

bool is_index(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

}  // namespace

LaneAnalysis::LaneAnalysis(const tile::Program& program, int64_t lanes) : lanes_(lanes) {
  for (const tile::Statement& statement : program.body) {
    const tile::Value value = statement.result;
    if (value < 0) continue;
    const tile::ValueInfo& info = program.values[value];
    statements_[value] = &statement;
    if (statement.as<tile::Lanes>() != nullptr && info.shape[0] > 1) lane_ = value;
    widths_[value] = width_of(statement, program);
    const auto* apply = statement.as<tile::Apply>();
    const auto* constant = statement.as<tile::Constant>();
    if (const auto* size = statement.as<tile::SizeOf>()) {
      definitions_[value] = size->extent;
    } else if (const auto* affine = statement.as<tile::Affine>(); affine != nullptr && varies(value)) {
      definitions_[value] = expanded(affine->index);
    } else if (constant != nullptr && is_index(info.dtype) &&
               std::abs(as_double(constant->value)) <= std::numeric_limits<int32_t>::max()) {
      definitions_[value] = std::get<int64_t>(constant->value);
    } else if (apply != nullptr && apply->op == Op::Cast && info.dtype == DType::Int64 &&
               program.values[statement.operands[0]].dtype == DType::Int32) {
      const tile::Value narrow = statement.operands[0];
      if (narrow == lane_ || definitions_.contains(narrow)) definitions_[value] = expanded(narrow);
    }
  }
}

int64_t LaneAnalysis::width_of(const tile::Statement& statement, const tile::Program& program) const {
  const FixedShape& shape = program.values[statement.result].shape;
  if (shape.empty() || shape[0] == 1) return lanes_;
  if (statement.as<tile::Lanes>() != nullptr || statement.as<tile::Given>() != nullptr) return 1;
  int64_t width = lanes_;
  for (const tile::Value read : reads(statement)) width = std::gcd(width, uniform_lanes(read));
  const auto* apply = statement.as<tile::Apply>();
  const auto is_known = [&](tile::Value value) { return value == lane_ || definitions_.contains(value); };
  if (apply == nullptr || (apply->op != Op::Lt && apply->op != Op::Le) ||
      !std::ranges::all_of(statement.operands, is_known)) {
    return width;
  }
  // The test holds where this is not negative, and no aligned run has both signs.
  const Index room = expanded(statement.operands[1]) - expanded(statement.operands[0]) - (apply->op == Op::Lt ? 1 : 0);
  for (const int64_t run : {lanes_, int64_t{8}, int64_t{4}, int64_t{2}}) {
    if (run > width && lanes_ % run == 0 && stays_within(room, run, run)) return run;
  }
  return width;
}

Index LaneAnalysis::expanded(const Index& index) const {
  return index.substitute([&](int value, Extent extent) {
    const auto defined = definitions_.find(value);
    return defined != definitions_.end() ? defined->second : Index::variable(value, value == lane_ ? lanes_ : extent);
  });
}

Index LaneAnalysis::at(const Index& index, int64_t lane) const {
  return index.substitute(
      [&](int value, Extent extent) { return value == lane_ ? lane : Index::variable(value, extent); });
}

bool LaneAnalysis::stays_within(const Index& index, int64_t count, int64_t width) const {
  if (std::ranges::any_of(index.variables(), [&](int value) { return value != lane_ && varies(value); })) return false;
  for (int64_t first = 0; first < lanes_; first += count) {
    const Index start = at(index, first);
    if (!is_aligned(start - start.constant(), width)) return false;
    for (int64_t lane = first + 1; lane < first + count; ++lane) {
      const Index next = at(index, lane);
      if (!(next - start).is_constant() || floor_div(next.constant(), width) != floor_div(start.constant(), width))
        return false;
    }
  }
  return true;
}

std::optional<Run> LaneAnalysis::run_of(const Index& offset) const {
  const Index whole = expanded(offset);
  for (int64_t width = 2; whole.uses(lane_) && width <= std::min(2 * lanes_, kWidestLoad); width *= 2) {
    if (!stays_within(whole, lanes_, width)) continue;
    const Index first = at(whole, 0);
    const Index start = first - first.constant() + floor_div(first.constant(), width) * width;
    if ((whole - start).variables() == std::vector{lane_}) return Run{start, whole - start, width};
  }
  return std::nullopt;
}

int64_t LaneAnalysis::vector_lanes(const Index& offset) const {
  const Index whole = expanded(offset);
  for (int64_t width = std::gcd(lanes_, kWidestStore); width > 1; width /= 2) {
    bool is_in_order = stays_within(whole, width, width);
    for (int64_t lane = 0; is_in_order && lane < lanes_; ++lane)
      is_in_order = (at(whole, lane).constant() - lane) % width == 0;
    if (is_in_order) return width;
  }
  return 1;
}

}  // namespace kw
