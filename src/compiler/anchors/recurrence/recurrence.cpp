#include "compiler/anchors/recurrence/recurrence.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/ir/tile_builder.h"

namespace kw {

namespace {

/// What cuDNN takes for a step of one direction of a small layer on an H100, most of it to launch.
constexpr double kLibraryStepSeconds = 14e-6;
constexpr double kLeastStepSeconds = 1e-6;
constexpr double kCoreCacheBytesPerSecond = 100e9;
constexpr double kPeakShare = 0.3;
/// Weights in flight take at most this many registers of a thread.
constexpr int64_t kWeightRegisters = 64;
constexpr int64_t kLongestProduct = 512;
/// The matrix unit truncates its sums, so it adds no more than this many products at a time.
constexpr int64_t kLongestDot = 64;

struct Layer {
  Layer(const Graph& graph, NodeId id)
      : recur(*graph[id].as<Recur>()),
        steps(graph[id].shape[1]),
        batch(graph[id].shape[2]),
        units(fixed(graph[graph[id].operands[1]].shape[1])),
        directions(fixed(graph[id].shape[3]) / units),
        weights(graph[graph[id].operands[1]].dtype) {}

  bool stays_on_chip(const RecurrenceSchedule& how) const { return how.units >= units && how.depth >= units; }

  Recur recur;
  Extent steps;
  Extent batch;
  int64_t units;
  int64_t directions;
  DType weights;
};

double step_seconds(const Layer& layer, const RecurrenceSchedule& how, const Chip& chip) {
  const auto weights = static_cast<double>(layer.recur.gates() * layer.units * layer.units);
  const int64_t programs = layer.directions * ceil_div(typical(layer.batch), how.rows);
  const double dot_rate = layer.weights == DType::Float32 ? chip.tf32_flops / 3 : chip.half_flops;
  const double rate = (how.rows == 1 ? chip.float32_flops : dot_rate) / chip.cores * kPeakShare;
  const double bytes = layer.stays_on_chip(how) ? 0 : weights * static_cast<double>(byte_size(layer.weights));
  const double alone = std::max(2 * weights * static_cast<double>(how.rows) / rate, bytes / kCoreCacheBytesPerSecond);
  return std::max((kLeastStepSeconds + alone) * static_cast<double>(ceil_div(programs, chip.cores)),
                  bytes * static_cast<double>(programs) / (2 * chip.memory_bytes_per_s));
}

/// Tiles are [units, rows].
class LoopWriter {
 public:
  LoopWriter(const Graph& graph, NodeId id, const RecurrenceSchedule& how, const Names& names)
      : layer_(graph, id), how_(how), dtype_(graph[id].dtype) {
    std::map<NodeId, int> buffers;
    const auto buffer = [&](NodeId tensor) {
      if (!buffers.contains(tensor))
        buffers[tensor] = b_.buffer({names.tensors[tensor], graph[tensor].shape, graph[tensor].dtype});
      return buffers[tensor];
    };
    for (const NodeId operand : graph[id].operands) operands_.push_back(buffer(operand));
    result_ = buffer(id);
  }

  tile::Program write() && {
    const Index program = b_.program_id(layer_.directions * tiles_in(layer_.batch, how_.rows));
    direction_ = b_.named(program % layer_.directions, "direction");
    row_ = b_.named(program / layer_.directions * how_.rows + b_.lanes(how_.rows, 1, 2, "row_lane"), "row");
    step_ = open_loop(layer_.steps, "step");
    layer_.stays_on_chip(how_) ? write_step_on_chip() : write_step_through_memory();
    b_.close_loop();
    tile::Program written = std::move(b_).finish();
    written.warps = how_.warps;
    tile::verify(written);
    return written;
  }

 private:
  using Tiles = std::vector<tile::Value>;

  Index open_loop(Extent count, const std::string& name) { return b_.open_loop(b_.number(count), count, name, {}); }

  tile::Value add(tile::Value a, tile::Value b) { return b_.apply(Op::Add, {a, b}); }
  tile::Value times(tile::Value a, tile::Value b) { return b_.apply(Op::Mul, {a, b}); }
  tile::Value whole_tile(tile::Value value) { return b_.broadcast(value, {how_.units, how_.rows}); }
  std::vector<Bound> inside(const Index& unit) const { return {{unit, layer_.units}, {row_, layer_.batch}}; }
  Index gate_of(int64_t gate, const Index& unit) const {
    return (direction_ * layer_.recur.gates() + gate) * layer_.units + unit;
  }

  /// Where in time this direction is at a step.
  Index time_at(const Index& step, const std::string& name) {
    if (layer_.directions == 1) return step;
    const tile::Value is_forward = b_.apply(Op::Eq, {b_.affine(direction_), b_.constant(int64_t{0}, DType::Int32)});
    const tile::Value time =
        b_.apply(Op::Where, {is_forward, b_.affine(step), b_.affine(Index(layer_.steps) - 1 - step)});
    return tile::Builder::as_index(b_.name(time, name), layer_.steps);
  }

  tile::Value first_state(size_t state, const Index& unit, const std::vector<Bound>& bounds) {
    const tile::Value loaded = b_.load(operands_[2 + state], {direction_, row_, unit}, bounds);
    return b_.cast(b_.name(loaded, "first"), dtype_);
  }

  tile::Value stored_state(int64_t state, const Index& unit) {
    std::vector<Bound> at_first = inside(unit);
    std::vector<Bound> later = at_first;
    at_first.push_back({step_, 1});
    later.push_back({step_ - 1, layer_.steps});
    const Coordinates at{state, time_at(step_ - 1, "time_before"), row_, direction_ * layer_.units + unit};
    return b_.name(add(first_state(state, unit, at_first), b_.name(b_.load(result_, at, later), "stored")),
                   kStateNames.at(state));
  }

  /// The weights of each gate's `unit` at the depths from `start`, times `hidden`. That is [depth, rows], but a single
  /// row is [1, depth].
  Tiles multiply(const Index& unit, const Index& start, tile::Value hidden) {
    const Index k = start + b_.lanes(how_.depth, 1, 2, "k_lane");
    Tiles products;
    for (int64_t gate = 0; gate < layer_.recur.gates(); ++gate) {
      const tile::Value weight =
          b_.name(b_.load(operands_[1], {gate_of(gate, unit), k}, {{unit, layer_.units}, {k, layer_.units}}), "weight");
      products.push_back(
          b_.name(how_.rows == 1 ? b_.fold(Reducer::Sum, times(weight, hidden), 1)
                                 : b_.dot(weight, b_.cast(hidden, layer_.weights), std::nullopt, Precision::Float32),
                  "product"));
    }
    return products;
  }

  Tiles multiply_stored(const Index& unit) {
    const auto slice = [&](const Index& start) {
      const Index k = start + b_.lanes(how_.depth, how_.rows == 1 ? 1 : 0, 2, "k_lane");
      const FixedShape shape = how_.rows == 1 ? FixedShape{1, how_.depth} : FixedShape{how_.depth, how_.rows};
      return multiply(unit, start, b_.broadcast(stored_state(0, k), shape));
    };
    if (how_.depth >= layer_.units) return slice(0);
    for (const tile::Value product : slice(open_loop(ceil_div(layer_.units, how_.depth), "k_step") * how_.depth)) {
      const tile::Value total = b_.carry(whole_tile(b_.constant(0.0, dtype_)), "acc");
      b_.set_next(total, how_.rows == 1 ? add(total, product) : b_.rounded_add(total, product));
    }
    return b_.close_loop();
  }

  /// Applies the cell and stores the new states. `before` gives an old one.
  template <class Before>
  Tiles advance(const Index& unit, Tiles products, const Before& before) {
    const Index time = time_at(step_, "time");
    const Cell cell = layer_.recur.cell;
    for (int64_t gate = 0; cell == Cell::Gru && gate < std::ssize(products); ++gate) {
      const tile::Value bias = b_.load(operands_[3], {gate_of(gate, unit)}, {{unit, layer_.units}});
      products[gate] = add(products[gate], b_.name(bias, "bias"));
    }
    const auto sum = [&](int64_t gate) {
      const tile::Value from_input = b_.load(operands_[0], {time, row_, gate_of(gate, unit)}, inside(unit));
      return add(b_.name(from_input, "from_input"), products[gate]);
    };
    const auto gate = [&](int64_t which, Op op, const std::string& name) {
      return b_.name(b_.apply(op, {sum(which)}), name);
    };
    Tiles next;
    if (cell == Cell::Lstm) {
      const tile::Value input = gate(0, Op::Sigmoid, "input_gate");
      const tile::Value kept = times(gate(1, Op::Sigmoid, "forget_gate"), before(1));
      const tile::Value memory = add(kept, times(input, gate(2, Op::Tanh, "candidate")));
      const tile::Value output = gate(3, Op::Sigmoid, "output_gate");
      next = {times(output, b_.apply(Op::Tanh, {memory})), memory};
    } else if (cell == Cell::Gru) {
      products[2] = times(gate(0, Op::Sigmoid, "reset_gate"), products[2]);
      const tile::Value update = gate(1, Op::Sigmoid, "update_gate");
      const tile::Value fresh = gate(2, Op::Tanh, "candidate");
      next = {add(fresh, times(update, b_.apply(Op::Sub, {before(0), fresh})))};
    } else {
      next = {cell == Cell::Tanh ? b_.apply(Op::Tanh, {sum(0)})
                                 : b_.apply(Op::Max, {sum(0), b_.constant(0.0, dtype_)})};
    }
    for (int64_t state = 0; state < std::ssize(next); ++state) {
      b_.store(result_, {state, time, row_, direction_ * layer_.units + unit}, inside(unit),
               b_.name(next[state], fmt::format("next_{}", kStateNames.at(state))));
    }
    return next;
  }

  void write_step_on_chip() {
    const Index unit = b_.lanes(how_.units, 0, 2, "unit");
    Tiles states;
    for (int64_t state = 0; state < layer_.recur.states(); ++state)
      states.push_back(b_.carry(whole_tile(first_state(state, unit, inside(unit))), kStateNames.at(state)));
    const tile::Value hidden = how_.rows == 1 ? b_.permute(states[0], {1, 0}) : states[0];
    const Tiles next = advance(unit, multiply(unit, 0, hidden), [&](size_t state) { return states[state]; });
    // Units past the end have weights of zero, which an infinite state would turn to NaN.
    for (size_t state = 0; state < next.size(); ++state)
      b_.set_next(states[state], b_.masked(b_.holds({{unit, layer_.units}}), next[state], 0.0));
  }

  void write_step_through_memory() {
    const int64_t blocks = ceil_div(layer_.units, how_.units);
    const Index block = blocks > 1 ? open_loop(blocks, "unit_block") : Index();
    const Index unit = b_.named(block * how_.units + b_.lanes(how_.units, 0, 2, "unit_lane"), "unit");
    advance(unit, multiply_stored(unit), [&](int64_t state) { return stored_state(state, unit); });
    if (blocks > 1) b_.close_loop();
    b_.barrier();
  }

  static constexpr std::array kStateNames{"hidden", "cell"};

  Layer layer_;
  const RecurrenceSchedule& how_;
  DType dtype_;
  tile::Builder b_;
  std::vector<int> operands_;
  int result_ = 0;
  Index direction_;
  Index row_;
  Index step_;
};

}  // namespace

std::string to_string(const RecurrenceSchedule& schedule) {
  return fmt::format("tile={}x{} k={} warps={}", schedule.units, schedule.rows, schedule.depth, schedule.warps);
}

std::vector<RecurrenceSchedule> recurrence_schedules(const Graph& graph, NodeId node, const Chip& chip) {
  const Layer layer(graph, node);
  const int64_t padded = std::max(round_up_to_power_of_two(layer.units), kSmallestDot);
  std::vector<RecurrenceSchedule> schedules;
  const auto offer = [&](RecurrenceSchedule how) {
    how.estimated_seconds = static_cast<double>(typical(layer.steps)) * step_seconds(layer, how, chip);
    schedules.push_back(how);
  };
  const int64_t words = byte_size(graph[node].dtype) / 4;
  for (const int warps : {16, 8, 4}) {
    const int64_t depth = std::min(padded, kLongestProduct);
    const int64_t room =
        kWeightRegisters * 32 * warps / (round_up_to_power_of_two(layer.recur.gates()) * words * depth);
    // Each thread has some of every tile.
    if (room > 1 && (warps == 4 || padded * depth >= 32 * 8 * warps)) offer({1, std::min(padded, room), depth, warps});
  }
  if (layer.weights != DType::Float64 && typical(layer.batch) > 1) {
    const int64_t side = std::min(padded, kLongestDot);
    offer({kSmallestDot, side, side, 4});
    if (padded > side) offer({kSmallestDot, 2 * side, side / 2, 8});
  }
  std::stable_sort(schedules.begin(), schedules.end(),
                   [](const auto& a, const auto& b) { return a.estimated_seconds < b.estimated_seconds; });
  return schedules;
}

double library_seconds(const Graph& graph, NodeId node) {
  const Layer layer(graph, node);
  return kLibraryStepSeconds * static_cast<double>(layer.directions * typical(layer.steps));
}

tile::Program recurrence_program(const Graph& graph, NodeId node, const RecurrenceSchedule& schedule,
                                 const Names& names) {
  return LoopWriter(graph, node, schedule, names).write();
}

}  // namespace kw
