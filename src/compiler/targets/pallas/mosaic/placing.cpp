#include "compiler/targets/pallas/mosaic/placing.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "compiler/targets/pallas/mosaic/slicing.h"
#include "compiler/targets/pallas/mosaic/threads.h"

namespace kw::mosaic {

namespace {

using tile::Statement;
using tile::Value;

constexpr int64_t kWarpgroupRows = 64;

/// Where an axis of a tile lies: it is a digit of the position on an axis of the layout.
struct Digit {
  int axis = 0;
  int64_t stride = 1;
  auto operator<=>(const Digit&) const = default;
};

struct Place {
  int layout = -1;
  std::vector<Digit> digits;  ///< by axis of the tile
  auto operator<=>(const Place&) const = default;
};

bool has_rows_of_sums(const Layout& layout) {
  return layout.kind == Layout::Kind::Sums || layout.kind == Layout::Kind::Stored;
}

class Placer {
 public:
  explicit Placer(const tile::Program& program) : sources_(program), wanted_(program.values.size()) {}

  /// `rearranged` numbers the stores that get a layout of their own.
  Placed place(const std::set<int>& rearranged) && {
    placed_.program = sources_.program;
    placed_.program.values.clear();
    placed_.program.body.clear();
    find_copies();
    find_main();
    int number = 0;
    for (const Statement* access : sources_.accesses) {
      if (access->as<tile::Store>() == nullptr || !rearranged.contains(number++)) continue;
      stored_[access] = {static_cast<int>(placed_.layouts.size()), main_.digits};
      placed_.layouts.push_back({Layout::Kind::Stored, placed_.layouts[sums_.layout].shape});
    }
    want_all(sources_.program.body);
    share_rows();
    std::vector<Statement> body = copied(sources_.program.body);
    placed_.program.body.insert(placed_.program.body.end(), body.begin(), body.end());
    choose_threads(placed_);
    return std::move(placed_);
  }

 private:
  const FixedShape& shape_of(Value value) const { return sources_.program.values[value].shape; }

  /// In a layout with the tile's axes in this order.
  Place in_order(Layout::Kind kind, const FixedShape& shape, const std::vector<int>& order, int depth_axis = 1) {
    Layout layout{kind, {}, depth_axis};
    Place place{0, std::vector<Digit>(shape.size())};
    for (const int axis : order) {
      place.digits[axis].axis = static_cast<int>(layout.shape.size());
      layout.shape.push_back(shape[axis]);
    }
    const auto same = std::ranges::find_if(placed_.layouts, [&](const Layout& it) {
      return it.kind == kind && it.shape == layout.shape && it.depth_axis == depth_axis;
    });
    place.layout = static_cast<int>(same - placed_.layouts.begin());
    if (same == placed_.layouts.end()) placed_.layouts.push_back(layout);
    return place;
  }

  void find_copies() {
    for (const Statement* statement : sources_.statements) {
      if (const std::optional<Pipeline> pipeline = find_pipeline(sources_, *statement)) {
        for (const auto& [load, box] : pipeline->windows)
          copied_[load->result] = {Layout::Kind::Window, box.tile_axes.back()};
      } else if (const std::optional<Gathering> gathering = find_gathering(sources_, *statement)) {
        for (const auto& [load, inner] : gathering->operands) copied_[load->result] = {Layout::Kind::Gathered, inner};
      }
    }
  }

  /// The place of the tiles that the kernel stores: that of a dot's sums, or else one along the memory.
  void find_main() {
    std::set<Value> factors;
    for (const Statement* statement : sources_.statements) {
      if (statement->as<tile::Dot>() == nullptr) continue;
      factors.insert({statement->operands[0], statement->operands[1]});
      main_shape_ = shape_of(statement->result);
      main_ = sums_ = in_order(Layout::Kind::Sums, main_shape_, {0, 1});
    }
    if (factors.empty()) return find_stream_main();
    for (const Statement* statement : sources_.statements) {
      if (statement->as<tile::Reshape>() != nullptr) main_ = reshaped(main_shape_ = shape_of(statement->result));
    }
    const Place unpermuted = main_;
    for (const Statement* statement : sources_.statements) {
      const auto* permute = statement->as<tile::Permute>();
      if (permute == nullptr || factors.contains(statement->result)) continue;
      main_shape_ = shape_of(statement->result);
      for (size_t i = 0; i < permute->order.size(); ++i) main_.digits[i] = unpermuted.digits[permute->order[i]];
    }
  }

  Place reshaped(const FixedShape& shape) const {
    const int64_t columns = placed_.layouts[sums_.layout].shape[1];
    Place place{sums_.layout, {}};
    int64_t stride = element_count(shape);
    for (const int64_t size : shape) {
      stride /= size;
      place.digits.push_back(stride >= columns ? Digit{0, stride / columns} : Digit{1, stride});
    }
    return place;
  }

  void find_stream_main() {
    for (const tile::ValueInfo& value : sources_.program.values) {
      if (value.shape.size() < 2) continue;
      main_shape_.resize(value.shape.size(), 1);
      for (size_t i = 0; i < value.shape.size(); ++i) main_shape_[i] = std::max(main_shape_[i], value.shape[i]);
    }
    if (main_shape_.empty()) return;
    std::vector<int> order(main_shape_.size());
    std::iota(order.begin(), order.end(), 0);
    const int last = most_contiguous_axis(sources_, main_shape_.size());
    std::rotate(order.begin() + last, order.begin() + last + 1, order.end());
    main_ = in_order(Layout::Kind::Registers, main_shape_, order);
  }

  /// For a tile whose reader does not mind.
  Place usual(const FixedShape& shape) {
    if (shape.empty()) return {};
    return shape.size() == 1 ? in_order(Layout::Kind::Registers, shape, {0}) : main_;
  }

  Place of_factor(const Statement& dot, int side) {
    const Value value = dot.operands[side];
    const bool is_permuted = sources_.as<tile::Permute>(value) != nullptr;
    const auto copy = copied_.find(is_permuted ? sources_.of(value)->operands[0] : value);
    const int depth = 1 - side;
    if (copy == copied_.end()) return in_order(Layout::Kind::Staged, shape_of(value), {side, depth});
    const auto [kind, axis] = copy->second;
    const int inner = is_permuted ? 1 - axis : axis;
    return in_order(kind, shape_of(value), {1 - inner, inner}, inner == depth ? 1 : 0);
  }

  /// Where a statement at `place` wants `value`, which is its operand of that number or else an index's variable.
  Place of_read(const Statement& statement, const Place& place, Value value, size_t number) {
    if (shape_of(value).empty()) return {};
    if (statement.as<tile::Dot>() != nullptr && number < 2) return of_factor(statement, static_cast<int>(number));
    if (statement.as<tile::Reshape>() != nullptr) return sums_;
    if (stored_.contains(&statement) && number == 0) return main_;
    Place found = place.layout < 0 ? usual(shape_of(value)) : place;
    if (const auto* permute = statement.as<tile::Permute>()) {
      for (size_t i = 0; i < permute->order.size(); ++i) found.digits[permute->order[i]] = place.digits[i];
    }
    return found;
  }

  std::set<Place> places_of(const Statement& statement) {
    if (statement.as<tile::Store>() == nullptr) return wanted_[statement.result];
    if (stored_.contains(&statement)) return {stored_.at(&statement)};
    return {usual(access_shape(sources_.program, statement))};
  }

  Place of_carried(const tile::Carried& carried) {
    const std::set<Place>& places = wanted_[carried.last];
    return places.empty() ? usual(shape_of(carried.last)) : *places.begin();
  }

  void want_all(const std::vector<Statement>& body) {
    for (auto it = body.rbegin(); it != body.rend(); ++it) {
      if (const auto* loop = it->as<tile::Loop>()) {
        wanted_[it->operands[0]].insert(Place{});
        for (const tile::Carried& carried : loop->carried) {
          for (const Value value : {carried.initial, carried.next}) wanted_[value].insert(of_carried(carried));
        }
        want_all(loop->body);
        continue;
      }
      const std::vector<Value> read = reads(*it);
      for (const Place& place : places_of(*it)) {
        for (size_t i = 0; i < read.size(); ++i) wanted_[read[i]].insert(of_read(*it, place, read[i], i));
      }
    }
  }

  /// Two warpgroups have no way to add up each other's rows, or to stage an operand together.
  void share_rows() {
    const auto is_own = [&](const Statement* statement) {
      const auto* fold = statement->as<tile::Fold>();
      return fold == nullptr || (shape_of(statement->operands[0]).size() > 1 && main_.digits[fold->axis].axis == 1);
    };
    if (sums_.layout < 0 || sources_.program.warps < 8 || placed_.has(Layout::Kind::Staged)) return;
    const int64_t rows = placed_.layouts[sums_.layout].shape[0];
    if (rows == kWarpgroupRows || !std::ranges::all_of(sources_.statements, is_own)) return;
    placed_.warpgroups = 2;
    for (Layout& layout : placed_.layouts) {
      if (has_rows_of_sums(layout)) layout.shape[0] /= 2;
    }
    placed_.warpgroup = add(placed_.program.body, {tile::Given{}}, {DType::Int32, {}, "warpgroup"}, -1);
  }

  Value add(std::vector<Statement>& body, Statement statement, const tile::ValueInfo& info, int layout) {
    statement.result = new_value(info, layout);
    return body.emplace_back(std::move(statement)).result;
  }

  Value new_value(const tile::ValueInfo& info, int layout) {
    placed_.program.values.push_back(info);
    placed_.layout_of.push_back(layout);
    return static_cast<Value>(placed_.layout_of.size()) - 1;
  }

  tile::ValueInfo info_at(Value value, const Place& place) const {
    tile::ValueInfo info = sources_.program.values[value];
    if (place.layout < 0) return info;
    const FixedShape& whole = placed_.layouts[place.layout].shape;
    info.shape.assign(whole.size(), 1);
    for (size_t i = 0; i < place.digits.size(); ++i) {
      if (shape_of(value)[i] > 1) info.shape[place.digits[i].axis] = whole[place.digits[i].axis];
    }
    return info;
  }

  Index lane_at(Value lanes, const Place& place) {
    const int along = long_axis(shape_of(lanes));
    const auto [axis, stride] = place.digits[along];
    const auto [known, is_new] = lanes_.try_emplace({place.layout, axis});
    if (is_new) known->second = add(placed_.program.body, {tile::Lanes{}}, info_at(lanes, place), place.layout);
    const int64_t extent = placed_.layouts[place.layout].shape[axis];
    const bool is_halved = placed_.warpgroups > 1 && has_rows_of_sums(placed_.layouts[place.layout]) && axis == 0;
    const Index first = is_halved ? Index::variable(placed_.warpgroup, 2) * extent : Index();
    return (first + Index::variable(known->second, extent)) / stride % shape_of(lanes)[along];
  }

  Value copy_of(Value value, const Place& place) const {
    const auto found = copies_.find({value, place});
    ensure(found != copies_.end(), "a loop carries each value in one layout");
    return found->second;
  }

  Statement moved(const Statement& statement, const Place& place) {
    Statement copy{statement.instruction};
    for (const Value value : statement.operands)
      copy.operands.push_back(copy_of(value, of_read(statement, place, value, copy.operands.size())));
    const auto move = [&](Index& index) {
      index = index.substitute([&](int value, Extent extent) {
        if (sources_.as<tile::Lanes>(value) != nullptr) return lane_at(value, place);
        return Index::variable(copy_of(value, shape_of(value).empty() ? Place{} : place), extent);
      });
    };
    if (auto* affine = std::get_if<tile::Affine>(&copy.instruction)) move(affine->index);
    if (auto* load = std::get_if<tile::Load>(&copy.instruction)) move(load->offset);
    if (auto* store = std::get_if<tile::Store>(&copy.instruction)) move(store->offset);
    if (auto* fold = std::get_if<tile::Fold>(&copy.instruction))
      fold->axis = of_read(statement, place, statement.operands[0], 0).digits[fold->axis].axis;
    if (statement.as<tile::Lanes>() != nullptr) copy.instruction = tile::Affine{lane_at(statement.result, place)};
    return copy;
  }

  /// wgmma can read a window either way round, so these transpositions stay.
  void turn_windows(Statement& dot, std::vector<Statement>& body) {
    for (const int side : {0, 1}) {
      Value& factor = dot.operands[side];
      const int number = placed_.layout_of[factor];
      const Layout& layout = placed_.layouts[number];
      if (!layout.is_copied() || layout.depth_axis == 1 - side) continue;
      const tile::ValueInfo turned{placed_.program.values[factor].dtype, {layout.shape[1], layout.shape[0]}};
      factor = add(body, {tile::Permute{{1, 0}}, {factor}}, turned, number);
    }
  }

  Statement copied_loop(const Statement& statement, const tile::Loop& loop) {
    const auto copy_value = [&](Value value, const Place& place) {
      return copies_[{value, place}] = new_value(info_at(value, place), place.layout);
    };
    const Value counter = copy_value(statement.result, {});
    tile::Loop copy{.unroll = loop.unroll};
    for (const tile::Carried& carried : loop.carried) {
      const Place place = of_carried(carried);
      copy.carried.push_back(
          {copy_of(carried.initial, place), copy_value(carried.current, place), -1, copy_value(carried.last, place)});
    }
    copy.body = copied(loop.body);
    for (size_t i = 0; i < loop.carried.size(); ++i)
      copy.carried[i].next = copy_of(loop.carried[i].next, of_carried(loop.carried[i]));
    return {std::move(copy), {copy_of(statement.operands[0], {})}, counter};
  }

  std::vector<Statement> copied(const std::vector<Statement>& body) {
    std::vector<Statement> copies;
    for (const Statement& statement : body) {
      if (const auto* loop = statement.as<tile::Loop>()) {
        copies.push_back(copied_loop(statement, *loop));
        continue;
      }
      for (const Place& place : places_of(statement)) {
        Statement copy = moved(statement, place);
        if (copy.as<tile::Dot>() != nullptr) turn_windows(copy, copies);
        const auto* affine = copy.as<tile::Affine>();
        if (stored_.contains(&statement)) {
          const tile::ValueInfo sums = placed_.program.values[copy.operands[0]];
          copy.operands[0] = add(copies, {tile::Reshape{}, {copy.operands[0]}}, sums, place.layout);
        }
        if (statement.result < 0) {
          copies.push_back(copy);
        } else if (copy.as<tile::Reshape>() != nullptr || copy.as<tile::Permute>() != nullptr) {
          copies_[{statement.result, place}] = copy.operands[0];
        } else if (affine != nullptr && affine->index.as_variable() >= 0) {
          copies_[{statement.result, place}] = affine->index.as_variable();
        } else {
          copies_[{statement.result, place}] = add(copies, copy, info_at(statement.result, place), place.layout);
        }
      }
    }
    return copies;
  }

  const Sources sources_;
  std::vector<std::set<Place>> wanted_;                   ///< by value
  std::map<Value, std::pair<Layout::Kind, int>> copied_;  ///< loads into shared memory, and their inner axes
  std::map<const Statement*, Place> stored_;
  Place sums_;
  Place main_;
  FixedShape main_shape_;
  std::map<std::pair<Value, Place>, Value> copies_;
  std::map<std::pair<int, int>, Value> lanes_;  ///< by layout and axis
  Placed placed_;
};

/// The stores of whole tiles of sums that TMA cannot make, and that as wgmma leaves them would write parts of sectors.
std::set<int> stores_to_rearrange(const Placed& placed) {
  const Sources sources(placed.program);
  const Slicing slicing(placed, sources);
  std::set<int> found;
  int number = -1;
  for (const Statement* access : sources.accesses) {
    if (access->as<tile::Store>() == nullptr) continue;
    ++number;
    const auto& [dtype, shape, name] = placed.program.values[access->operands[0]];
    if (!is_float(dtype) || axes_in(shape).size() < 2 || slicing.swizzles.contains(access)) continue;
    if (writes_parts_of_sectors(sources, *access)) found.insert(number);
  }
  return found;
}

}  // namespace

Placed place(const tile::Program& program) {
  Placed placed = Placer(program).place({});
  const std::set<int> rearranged = placed.has(Layout::Kind::Sums) ? stores_to_rearrange(placed) : std::set<int>{};
  return rearranged.empty() ? placed : Placer(program).place(rearranged);
}

}  // namespace kw::mosaic
