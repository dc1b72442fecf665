#include "compiler/targets/cuda/device_function.h"

#include <fmt/core.h>

#include <algorithm>

#include "compiler/targets/cuda/cuda_ops.h"

namespace kw {

DeviceFunction::DeviceFunction(const CudaJob& job, const Space& space, FixedShape tile, FixedShape folded)
    : frame(builder, job.graph, space),
      evaluator(builder, buffers_, job.graph, job.kernel, space, job.names,
                [this](Frame& /*frame*/, int instance) { return accumulator_of(instance).results(reduced(instance)); }),
      job_(job),
      space_(space),
      tile_(std::move(tile)),
      folded_(std::move(folded)) {}

Index DeviceFunction::parameter(const std::string& name, Extent extent, int64_t divisor) {
  return tile::Builder::as_index(builder.given({name, divisor}, DType::Int32), extent);
}

Index DeviceFunction::lanes(int axis) {
  return builder.lanes(tile_[axis], axis, static_cast<int>(tile_.size()), "thread");
}

Index DeviceFunction::narrowed(const Index& index, Extent extent, const std::string& name) {
  if (Bound{index, extent}.always_holds()) return index;
  return tile::Builder::as_index(builder.name(builder.affine(index), name), extent);
}

void DeviceFunction::give(int instance, const std::string& pack) {
  evaluator.keep(frame, instance, {builder.given({pack}, DType::Float32, tile_)});
}

tile::Value DeviceFunction::unrounded_value(int instance, int from) {
  std::set<int> after{from};
  for (const int id : closure(space_, instance)) {
    const Node& node = job_.graph[space_[id].node];
    if (std::ranges::none_of(space_[id].operands, [&](int it) { return after.contains(it); })) continue;
    after.insert(id);
    if (!space_[id].is_computed() || !node.is<Map>() || node.as<Map>()->op != Op::Cast) continue;
    const tile::Value exact = value(space_[id].operands[0]);
    if (!is_float(node.dtype) || byte_size(node.dtype) != 2 || builder[exact].dtype != DType::Float32) continue;
    frame.values[id] = {exact};
    coarse_.insert(exact);
  }
  return value(instance);
}

tile::Value DeviceFunction::holds(const std::vector<Bound>& bounds) {
  const std::optional<tile::Value> test = builder.holds(bounds);
  return test ? *test : builder.constant(int64_t{1}, DType::Bool);
}

Accumulator DeviceFunction::accumulator_of(int instance) {
  const Reduce* reduce = job_.graph[space_[instance].node].as<Reduce>();
  ensure(reduce != nullptr, "a template gives the results of its contractions");
  return {builder, reduce->reducer};
}

State DeviceFunction::reduced(int instance) {
  const Accumulator accumulator = accumulator_of(instance);
  const Instance& reduction = space_[instance];
  const State elements = accumulator.of_elements(value(reduction.operands[0]), frame.at(reduction.position));
  State state = accumulator.fold(accumulator.masked(builder.holds(frame.real(reduction.own_axes)), elements), folded_);
  for (size_t i = 0; i < state.size(); ++i) builder.name(state[i], accumulator.names()[i]);
  return state;
}

void DeviceFunction::store_root() { evaluator.store_root(frame, evaluator.evaluate(frame, space_.root)); }

std::vector<tile::Buffer> DeviceFunction::store_root_part(const Index& part, Extent parts) {
  return evaluator.store_partials(frame, reduced(space_.root), part, parts, {{part, parts}});
}

std::string DeviceFunction::effects(CudaProblem& problem) {
  const tile::Program program = std::move(builder).finish();
  CudaPrinter printer(program, tile_, problem);
  printer.print_effects();
  return printer.text();
}

std::string DeviceFunction::returning(CudaProblem& problem, tile::Value value, const std::string& before) {
  const tile::Program program = std::move(builder).finish({value});
  CudaPrinter printer(program, tile_, problem);
  printer.print_effects();
  const std::string result = printer.scalar(value);
  return fmt::format("{}    return {}{};\n", printer.text(), before, result);
}

std::string DeviceFunction::collected(CudaProblem& problem, tile::Value value, bool is_narrowed) {
  const tile::Program program = std::move(builder).finish({value});
  CudaPrinter printer(program, tile_, problem);
  printer.coarsen(coarse_);
  printer.print_effects();
  printer.collect(value, "results", is_narrowed);
  return printer.text();
}

std::string DeviceFunction::returning_lanes(CudaProblem& problem, tile::Value value) {
  return collected(problem, value, false) + "    return results;\n";
}

std::string DeviceFunction::returning_pair(CudaProblem& problem, tile::Value value, DType dtype) {
  return collected(problem, builder.cast(value, dtype), true) +
         fmt::format("    return narrow_pair({}{{}}, results[0], results[1]);\n", cuda_type(dtype));
}

}  // namespace kw
