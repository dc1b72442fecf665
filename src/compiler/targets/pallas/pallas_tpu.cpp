#include "compiler/targets/pallas/pallas_tpu.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "compiler/ir/arithmetic.h"
#include "compiler/targets/pallas/pallas_file.h"
#include "compiler/targets/pallas/pallas_step.h"
#include "compiler/tile/axis_names.h"

namespace kw {

namespace {

constexpr PallasDialect kDialect{PallasBackEnd::Tpu};
/// What a kernel may use unless it asks for more.
constexpr int64_t kUsualVmemBytes = int64_t{16} << 20;

int position_in(const std::vector<int>& axes, int axis) {
  const auto found = std::find(axes.begin(), axes.end(), axis);
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

/// `value`, whose axes are `from`, with the axes `to`. Those that only one of them has, and -1, have extent one.
std::string rearranged(std::string value, const std::vector<int>& from, const std::vector<int>& to) {
  std::vector<int> places;
  std::vector<std::string> picks;
  for (const int axis : from) {
    const int place = axis < 0 ? -1 : position_in(to, axis);
    picks.emplace_back(place < 0 ? "0" : ":");
    if (place >= 0) places.push_back(place);
  }
  const bool is_turned = !std::is_sorted(places.begin(), places.end());
  bool is_alike = from.size() == to.size();
  for (size_t i = 0; is_alike && i < from.size(); ++i) {
    is_alike = from[i] == to[i] || (picks[i] == "0" && (to[i] < 0 || position_in(from, to[i]) < 0));
  }
  if (is_alike) return value;
  if (places.size() < from.size()) value += "[" + join(picks, ", ") + "]";
  if (is_turned) value += ".T";
  picks.assign(to.size(), "None");
  for (const int place : places) picks[place] = ":";
  return places.size() < to.size() ? value + "[" + join(picks, ", ") + "]" : value;
}

class TpuWriter {
 public:
  TpuWriter(const Graph& graph, const Kernel& kernel, const TpuBlocks& plan, const Names& names)
      : graph_(graph),
        space_(kernel.space),
        plan_(plan),
        names_(names),
        identifiers_(pallas_identifiers(kDialect.back_end)) {
    for (const std::string& name : axis_names(graph, space_)) steps_.push_back(identifiers_.fresh(name));
    for (const int id : plan.prefetched) prefetched_[id] = identifiers_.fresh(names.tensors[space_[id].node] + "_smem");
    for (const TpuArray& array : plan.arrays) refs_.push_back(identifiers_.fresh(names.tensors[array.tensor] + "_ref"));
  }

  /// The kernel's body. It adds the scratch memory that it needs to `scratch`, as names and their shapes.
  std::string body(std::vector<std::pair<std::string, std::string>>& scratch) {
    std::vector<int> totals;
    if (!plan_.accumulated.empty()) {
      totals = plan_.contraction >= 0 ? std::vector{plan_.contraction} : space_.axes[plan_.accumulated[0]].reducers;
    }
    for (const int axis : plan_.accumulated)
      line(fmt::format("{} = pl.program_id({})", steps_[axis], position_in(plan_.grid, axis)));
    find_positions();
    for (const int id : totals) {
      const auto& [ref, shape] =
          scratch.emplace_back(identifiers_.fresh("total_ref"), python_tuple(shape_of(space_[id].uses)));
      const Reduce* reduce = graph_[space_[id].node].as<Reduce>();
      const Reducer reducer = reduce != nullptr ? reduce->reducer : Reducer::Sum;
      const std::string type = kDialect.type(working_type(id));
      open_when(false, "start");
      line(fmt::format("{}[...] = jnp.full({}, {}, {})\n", ref, shape, identity(reducer, working_type(id)), type));
      indent_ = "    ";
      const std::string part = reduce != nullptr ? fold(id, reducer, folded_operand(id, reducer)) : dot();
      line(reducer == Reducer::Sum ? fmt::format("{}[...] += {}", ref, part)
                                   : fmt::format("{0}[...] = jnp.{1}imum({0}[...], {2})", ref, name_of(reducer), part));
      values_[id] = {{ref + "[...]" + (graph_[space_[id].node].dtype == DType::Bool ? ".astype(bool)" : "")}};
      scratch.back().second += ", " + type;
    }
    for (const bool is_last : {false, true}) {
      if (is_last && !totals.empty()) open_when(true, "finish");
      for (size_t i = 0; i < refs_.size(); ++i) {
        const std::vector<int>& axes = plan_.arrays[i].order;
        const bool is_streamed =
            std::any_of(axes.begin(), axes.end(), [&](int axis) { return position_in(plan_.accumulated, axis) >= 0; });
        if (plan_.arrays[i].is_result && is_streamed != is_last) store(i);
      }
    }
    return std::move(code_);
  }

  std::vector<std::string> prefetched_refs() const {
    std::vector<std::string> refs;
    for (const int id : plan_.prefetched) refs.push_back(prefetched_.at(id));
    return refs;
  }
  const std::vector<std::string>& refs() const { return refs_; }

  PallasArray passed(const TpuArray& array) const {
    PallasArray passed{names_.tensors[array.tensor], {}, graph_[array.tensor].dtype};
    FixedShape block;
    std::vector<std::string> index;
    for (const std::vector<int>& axes : array.axes) {
      Index number;
      for (const int axis : axes) number = number * parts(axis) + Index::variable(axis, parts(axis));
      passed.shape.push_back(fixed(space_.points(axes)));
      block.push_back(axes.empty() ? 1 : (is_dropped(axes.back()) ? 0 : plan_.block[axes.back()]));
      index.push_back(scalar_index(number));
    }
    std::vector<std::string> parameters;
    for (const int axis : plan_.grid) parameters.push_back(steps_[axis]);
    for (const std::string& ref : prefetched_refs()) parameters.push_back(ref);
    passed.spec = block_spec(block, parameters, index);
    return passed;
  }

  int64_t parts(int axis) const { return ceil_div(fixed(space_.axes[axis].extent), plan_.block[axis]); }

 private:
  void line(const std::string& text) { code_ += indent_ + text + "\n"; }
  bool is_dropped(int axis) const { return plan_.block[axis] == 1; }

  /// Mosaic reduces only 32 bits.
  DType working_type(int id) const { return is_float(graph_[space_[id].node].dtype) ? DType::Float32 : DType::Int32; }

  static std::string identity(Reducer reducer, DType dtype) {
    const bool rises = reducer == Reducer::Max || reducer == Reducer::ArgMax;
    return kDialect.number(reducer == Reducer::Sum ? Scalar(0.0) : (rises ? lowest(dtype) : highest(dtype)), dtype)
        .text;
  }

  FixedShape shape_of(const std::vector<int>& uses, const std::vector<int>* axes = nullptr) const {
    FixedShape shape;
    for (const int axis : axes != nullptr ? *axes : plan_.tile)
      shape.push_back(position_in(uses, axis) >= 0 ? plan_.block[axis] : 1);
    return shape;
  }

  std::vector<int> block_axes(const TpuArray& array) const {
    std::vector<int> axes;
    for (const std::vector<int>& joined : array.axes) {
      if (joined.empty() || !is_dropped(joined.back())) axes.push_back(joined.empty() ? -1 : joined.back());
    }
    return axes;
  }

  void open_when(bool is_last, const std::string& name) {
    const std::string test = join(plan_.accumulated, ") & (", [&](int axis) {
      return fmt::format("{} == {}", steps_[axis], is_last ? parts(axis) - 1 : 0);
    });
    code_ += code_.ends_with("\n\n") ? "" : "\n";
    line("@pl.when(" + (plan_.accumulated.size() > 1 ? "(" + test + ")" : test) + ")");
    line("def " + identifiers_.fresh(name) + "():");
    indent_ += "    ";
  }

  /// A program's id can be asked for only outside `pl.when`.
  void find_positions() {
    std::set<int> counted;
    for (const int id : computed<Iota>(graph_, space_)) {
      for (const int axis : space_[id].uses) counted.insert(axis);
    }
    for (const int axis : counted) {
      const int place = position_in(plan_.grid, axis);
      if (place >= 0 && position_in(plan_.accumulated, axis) < 0)
        line(fmt::format("{} = pl.program_id({})", steps_[axis], place));
    }
  }

  /// An axis's positions in this block, in a value that has the axes `among`.
  std::string positions(int axis, const std::vector<int>& among) const {
    if (is_dropped(axis)) return steps_[axis];
    const std::string lanes = fmt::format("lax.broadcasted_iota(jnp.int32, {}, {})",
                                          python_tuple(shape_of({axis}, &among)), position_in(among, axis));
    return parts(axis) == 1 ? lanes : fmt::format("({} * {} + {})", steps_[axis], plan_.block[axis], lanes);
  }

  /// The last block of an accumulated axis may hang over the array's end, where it holds anything.
  std::string within_ends(std::string value, const std::vector<int>& among, const std::string& fill) const {
    for (const int axis : plan_.accumulated) {
      const int64_t extent = fixed(space_.axes[axis].extent);
      if (extent % plan_.block[axis] != 0)
        value = fmt::format("jnp.where({} < {}, {}, {})", positions(axis, among), extent, value, fill);
    }
    return value;
  }

  /// In an index map: a gathered axis stands for its position.
  std::string scalar_index(const Index& index) const {
    return index.str([&](int axis) {
      const int chooser = space_.axes[axis].chosen_by;
      return chooser < 0 ? steps_[axis] : scalar(chooser).at_least(Expression::Atom);
    });
  }

  Expression scalar(int id) const {
    const Instance& instance = space_[id];
    const Node& node = graph_[instance.node];
    if (instance.is_load)
      return {fmt::format("{}[{}]", prefetched_.at(id), scalar_index(flatten(instance.at, node.shape)))};
    if (node.is<Iota>()) return {scalar_index(instance.position), Expression::Sum};
    return mapped(id, [&](int operand) { return scalar(operand); });
  }

  /// Of a Fill or a Map. Half types are held as float32.
  Expression mapped(int id, const std::function<Expression(int)>& evaluate) const {
    const Node& node = graph_[space_[id].node];
    if (const Fill* fill = node.as<Fill>()) return kDialect.typed(fill->value, compute_type(node.dtype));
    const Op op = std::get<Map>(node.operation).op;
    std::vector<Expression> operands;
    std::vector<std::optional<Scalar>> literals;
    for (const int operand : space_[id].operands) {
      const Fill* fill = space_[operand].is_load ? nullptr : graph_[space_[operand].node].as<Fill>();
      literals.push_back(fill != nullptr ? std::optional(fill->value) : std::nullopt);
      operands.push_back(fill != nullptr ? Expression{} : evaluate(operand));
    }
    const DType from = graph_[node.operands.back()].dtype;
    if (op == Op::Bitcast) operands[0] = cast(operands[0], compute_type(from), from);
    const Expression value = kDialect.operation(op, compute_type(from), node.dtype, operands, literals);
    return op == Op::Cast || op == Op::Bitcast ? cast(value, node.dtype, compute_type(node.dtype)) : value;
  }

  static Expression cast(const Expression& value, DType from, DType to) {
    return from == to ? value : kDialect.operation(Op::Cast, from, to, {value}, {std::nullopt});
  }

  size_t array_of(int load) const {
    const auto is_it = [&](const TpuArray& array) { return !array.is_result && array.instance == load; };
    return std::find_if(plan_.arrays.begin(), plan_.arrays.end(), is_it) - plan_.arrays.begin();
  }

  std::string dot() {
    std::vector<int> operands = space_[plan_.contraction].operands;
    if (!space_[operands[0]].depends_on(plan_.tile[0])) std::swap(operands[0], operands[1]);
    std::vector<std::string> factors;
    std::vector<int> depths;
    for (const int operand : operands) {
      const std::vector<int> axes = block_axes(plan_.arrays[array_of(operand)]);
      factors.push_back(
          named(names_.tensors[space_[operand].node], {within_ends(refs_[array_of(operand)] + "[...]", axes, "0")})
              .text);
      depths.push_back(position_in(axes, plan_.depth));
    }
    const Node& node = graph_[space_[plan_.contraction].node];
    const bool is_exact = is_full_float32(graph_, node);
    const bool is_plain = depths == std::vector{1, 0};
    if (!is_plain) factors.push_back(fmt::format("((({},), ({},)), ((), ()))", depths[0], depths[1]));
    factors.push_back(fmt::format("precision=\"{}\"", is_exact ? "highest" : "default"));
    factors.emplace_back("preferred_element_type=jnp.float32");
    std::string product = identifiers_.fresh("product");
    code_ += call_lines(indent_, product + (is_plain ? " = jnp.dot" : " = lax.dot_general"), factors);
    return product;
  }

  std::string spread(int id, const Expression& value, const std::vector<int>& uses) const {
    const bool is_tile =
        std::any_of(space_[id].uses.begin(), space_[id].uses.end(), [&](int axis) { return !is_dropped(axis); });
    if (is_tile && shape_of(space_[id].uses) == shape_of(uses)) return value.at_least(Expression::Atom);
    return fmt::format("jnp.broadcast_to({}, {})", value.text, python_tuple(shape_of(uses)));
  }

  std::string folded_operand(int id, Reducer reducer) {
    const int operand = space_[id].operands[0];
    std::vector<int> uses = space_[id].uses;
    uses.insert(uses.end(), space_[id].own_axes.begin(), space_[id].own_axes.end());
    const std::string value =
        spread(operand, cast(evaluate(operand)[0], graph_[space_[id].node].dtype, working_type(id)), uses);
    const bool is_accumulated =
        !plan_.accumulated.empty() && position_in(space_[id].own_axes, plan_.accumulated[0]) >= 0;
    return is_accumulated ? within_ends(value, plan_.tile, identity(reducer, working_type(id))) : value;
  }

  std::string fold(int id, Reducer reducer, const std::string& operand) const {
    FixedShape axes;
    for (const int axis : space_[id].own_axes) {
      if (!is_dropped(axis)) axes.push_back(position_in(plan_.tile, axis));
    }
    std::sort(axes.begin(), axes.end());
    return fmt::format("jnp.{}({}, axis={}, keepdims=True)", name_of(reducer), operand,
                       axes.size() == 1 ? std::to_string(axes[0]) : python_tuple(axes));
  }

  std::vector<Expression> reduced(int id, const Node& node) {
    const Reducer reducer = node.as<Reduce>()->reducer;
    const std::string operand = folded_operand(id, reducer);
    if (!gives_pair(reducer)) return {cast({fold(id, reducer, operand)}, working_type(id), node.dtype)};
    const Expression best =
        named("best", {fold(id, reducer == Reducer::ArgMax ? Reducer::Max : Reducer::Min, operand)});
    const std::string first = fmt::format("jnp.where(({0} == {1}) | ({0} != {0}), {2}, {3})", operand, best.text,
                                          tile_index(space_[id].position).text, identity(Reducer::Min, DType::Int32));
    return {cast(best, working_type(id), node.dtype), named("best_at", {fold(id, Reducer::Min, first)})};
  }

  Expression tile_index(const Index& index) const {
    if (index.is_constant()) return kDialect.typed(index.constant(), DType::Int32);
    return {index.str([&](int axis) {
              return space_.axes[axis].chosen_by < 0 ? positions(axis, plan_.tile)
                                                     : scalar_index(Index::variable(axis, 2));
            }),
            index.as_variable() >= 0 ? Expression::Atom : Expression::Sum};
  }

  Expression named(const std::string& wish, const Expression& value) {
    if (value.text.find_first_of(" ([") == std::string::npos) return value;
    const std::string name = identifiers_.fresh(wish.empty() ? "value" : wish);
    line(name + " = " + value.text);
    return {name};
  }

  const std::vector<Expression>& evaluate(int id) {
    if (const auto found = values_.find(id); found != values_.end()) return found->second;
    const Instance& instance = space_[id];
    const Node& node = graph_[instance.node];
    std::vector<Expression> value;
    if (instance.is_load) {
      const Expression block{refs_[array_of(id)] + "[...]"};
      const std::string wide = cast(block, node.dtype, compute_type(node.dtype)).text;
      value = {{rearranged(wide, block_axes(plan_.arrays[array_of(id)]), plan_.tile)}};
    } else if (node.is<Iota>()) {
      value = {tile_index(instance.position)};
    } else if (const Part* part = node.as<Part>()) {
      value = {evaluate(instance.operands[0])[part->position]};
    } else if (node.is<Gather>()) {
      value = evaluate(instance.operands[0]);
    } else if (node.is<Contract>()) {
      value = {{dot()}};
    } else {
      value = node.is<Reduce>() ? reduced(id, node)
                                : std::vector{mapped(id, [&](int operand) { return evaluate(operand)[0]; })};
    }
    value[0] = named((instance.is_load ? names_.tensors : names_.values)[instance.node], value[0]);
    return values_[id] = value;
  }

  void store(size_t position) {
    const TpuArray& array = plan_.arrays[position];
    const Node& tensor = graph_[array.tensor];
    const Expression value = evaluate(array.instance)[tensor.is<Part>() ? tensor.as<Part>()->position : 0];
    const Expression block{rearranged(spread(array.instance, value, array.order), plan_.tile, block_axes(array))};
    line(refs_[position] + "[...] = " + cast(block, compute_type(tensor.dtype), tensor.dtype).text);
  }

  const Graph& graph_;
  const Space& space_;
  const TpuBlocks& plan_;
  const Names& names_;
  Identifiers identifiers_;
  std::vector<std::string> steps_;  ///< by axis: the name of its place on the grid
  std::map<int, std::string> prefetched_;
  std::vector<std::string> refs_;
  std::map<int, std::vector<Expression>> values_;
  std::string indent_ = "    ";
  std::string code_;
};

/// A result in its tensor's own shape.
std::string restored(const TpuArray& array, const PallasArray& given, const Graph& graph) {
  Strided moved{{}, array.order};
  for (const int axis : array.order)
    moved.extents.push_back(array.access.extents[position_in(array.access.variables, axis)]);
  return strided_text(given.text, given.shape, moved, array.access.variables, fixed(graph[array.tensor].shape));
}

}  // namespace

std::string tpu_step_code(const Graph& graph, const Kernel& kernel, const TpuBlocks& blocks, const Names& names,
                          const std::string& name, const std::string& purpose, const TpuLimits& limits) {
  TpuWriter writer(graph, kernel, blocks, names);
  PallasCall call{name + "_kernel"};
  for (const int id : blocks.prefetched) {
    call.prefetched.push_back(names.tensors[kernel.space[id].node] + ".reshape(-1).astype(jnp.int32)");
  }
  std::vector<std::string> results;
  for (const TpuArray& array : blocks.arrays) {
    PallasArray passed = writer.passed(array);
    if (array.is_result) {
      results.push_back(restored(array, passed, graph));
    } else {
      passed.text =
          strided_text(passed.text, fixed(graph[array.tensor].shape), array.access, array.order, passed.shape);
    }
    (array.is_result ? call.results : call.operands).push_back(passed);
  }
  std::vector<std::string> semantics;
  for (const int axis : blocks.grid) {
    call.grid.push_back(writer.parts(axis));
    semantics.emplace_back(position_in(blocks.accumulated, axis) < 0 ? "\"parallel\"" : "\"arbitrary\"");
  }
  std::vector<std::pair<std::string, std::string>> scratch;
  const std::string body = writer.body(scratch);
  std::vector<std::string> parameters = writer.prefetched_refs();
  parameters.insert(parameters.end(), writer.refs().begin(), writer.refs().end());
  for (const auto& [ref, type] : scratch) parameters.push_back(ref);
  if (!scratch.empty()) {
    call.grid_settings.push_back("scratch_shapes=[" +
                                 join(scratch, ", ", [](auto& it) { return "pltpu.VMEM(" + it.second + ")"; }) + "]");
  }
  std::vector<std::string> settings{"dimension_semantics=[" + join(semantics, ", ") + "]"};
  if (const int64_t limit = std::min(limits.vmem_bytes, blocks.vmem_bytes / 4 * 5); limit > kUsualVmemBytes) {
    settings.push_back(fmt::format("vmem_limit_bytes={} << 20", ceil_div(limit, 1 << 20)));
  }
  const std::string lines = call_lines("        ", "compiler_params=pltpu.CompilerParams", settings);
  call.settings.push_back(lines.substr(8, lines.size() - 9));

  std::vector<std::string> inputs;
  for (const NodeId tensor : tensors_read(graph, kernel)) inputs.push_back(names.tensors[tensor]);
  return function_head(call.kernel, parameters, "") + body + function_head(name, inputs, purpose) +
         pallas_call_lines(call, kDialect) + "    return " + join(results, ", ") + "\n";
}

}  // namespace kw
