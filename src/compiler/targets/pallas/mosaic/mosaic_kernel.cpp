#include "compiler/targets/pallas/mosaic/mosaic_kernel.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "compiler/targets/pallas/kernel_printer.h"
#include "compiler/targets/pallas/mosaic/slicing.h"
#include "compiler/targets/pallas/mosaic/threads.h"
#include "compiler/targets/pallas/pallas_step.h"

namespace kw::mosaic {

namespace {

using tile::Statement;
using tile::Value;

/// The statements that `wanted` are computed by, from the values that are `given`.
std::vector<Statement> needed_for(std::set<Value> wanted, const std::vector<Statement>& body,
                                  const std::set<Value>& given) {
  std::vector<Statement> found;
  for (auto it = body.rbegin(); it != body.rend(); ++it) {
    if (!wanted.contains(it->result) || given.contains(it->result)) continue;
    found.push_back(*it);
    for (const Value value : reads(*it)) wanted.insert(value);
  }
  return {found.rbegin(), found.rend()};
}

/// What is left of a loop once these values are there.
tile::Loop after(const std::set<Value>& given, const tile::Loop& loop) {
  std::set<Value> results;
  for (const tile::Carried& carried : loop.carried) results.insert(carried.next);
  return {.body = needed_for(results, loop.body, given), .carried = loop.carried};
}

class MosaicPrinter : public KernelPrinter {
 public:
  MosaicPrinter(const Placed& placed, const Sources& sources, const Slicing& slicing,
                const std::vector<std::string>& refs, Identifiers identifiers, const PallasDialect& dialect)
      : KernelPrinter(placed.program, refs, std::move(identifiers), dialect),
        placed_(placed),
        sources_(sources),
        slicing_(slicing) {}

  std::string kernel_body() {
    const std::string body = write();
    return tiles_ + body;
  }

 private:
  const Layout& layout(Value value) const { return placed_.layouts[placed_.layout_of[value]]; }

  const Box* box_of(const Statement& access) const {
    const auto found =
        slicing_.boxes.find(access.result >= 0 ? sources_.of(access.result) : &access);  // it may be a copy
    return found == slicing_.boxes.end() ? nullptr : &found->second;
  }

  /// The name of the `Tile` for values of this shape, which is defined at the kernel's top.
  std::string tile_name(int number, const FixedShape& shape) {
    if (const auto known = tile_names_.find({number, shape}); known != tile_names_.end()) return known->second;
    const Layout& it = placed_.layouts[number];
    std::string name = it.kind == Layout::Kind::Stored ? "lines" : (it.is_factor() ? "factor" : "tile");
    std::string made = "Tile(" + python_tuple(shape) + ")";
    if (shape != it.shape) {
      const std::string whole = tile_name(number, it.shape);
      name = whole + "_axis_" + join_numbers(axes_in(shape), "_");
      made = fmt::format("{}.along({})", whole, join_numbers(axes_in(shape)));
    } else if (it.kind != Layout::Kind::Sums) {
      const bool is_shared = it.kind == Layout::Kind::Gathered && placed_.warpgroups > 1;
      made = fmt::format("threads({}, warps={}, lanes={}, runs={}){}", python_tuple(shape), python_tuple(it.warps),
                         python_tuple(it.lanes), python_tuple(it.runs), is_shared ? ".halved()" : "");
    }
    name = identifiers_.fresh(name);
    tiles_ += fmt::format("    {} = {}\n", name, made);
    return tile_names_[{number, shape}] = name;
  }

  std::string tile_name(Value value) { return tile_name(placed_.layout_of[value], info(value).shape); }

  std::vector<Value> needs(const Statement& statement) const override {
    if (statement.as<tile::Dot>() != nullptr && placed_.warpgroups > 1)
      return with_variables(statement.operands, {Index::variable(placed_.warpgroup, 2)});
    const Box* box = box_of(statement);
    if (box == nullptr) return reads(statement);
    return with_variables(statement.as<tile::Store>() != nullptr ? statement.operands : std::vector<Value>{},
                          box->starts);
  }

  Expression operand(Value value, const FixedShape& among) override {
    const FixedShape& shape = info(value).shape;
    if (shape.empty() || shape == among) return text(value);
    const FixedShape all = axes_in(among);
    FixedShape own = axes_in(shape);
    for (int64_t& axis : own) axis = std::ranges::find(all, axis) - all.begin();
    return {fmt::format("{}.spread({}, {})", tile_name(placed_.layout_of[value], among), text(value).text,
                        join_numbers(own))};
  }

  /// A tile is divided by `quotient` and `remainder`.
  Expression index_text(const Index& index, const FixedShape& among) override {
    const int first_call = static_cast<int>(program_.values.size());
    std::vector<std::string> calls;
    Index sum = index.constant();
    for (const Index::Term& term : index.terms()) {
      const auto is_tile = [&](Value value) { return !info(value).shape.empty(); };
      if (!term.dividend || std::ranges::none_of(term.dividend->variables(), is_tile)) {
        sum = sum + Index::of(term);
        continue;
      }
      sum = sum + Index::variable(first_call + static_cast<int>(calls.size()), 2) * term.factor;
      calls.push_back(fmt::format("{}({}, {})", term.kind == Index::Kind::Quotient ? "quotient" : "remainder",
                                  index_text(*term.dividend, among).text, fixed(term.size)));
    }
    if (calls.empty() || tile::needs_64_bits(index)) return KernelPrinter::index_text(index, among);
    const auto name = [&](int value) {
      return value < first_call ? operand(value, among).at_least(Expression::Atom) : calls[value - first_call];
    };
    return {sum.str(name), sum.as_variable() >= 0 ? Expression::Atom : Expression::Sum};
  }

  /// As `operand`, but a scalar becomes a tile too.
  std::string whole(Value value, int number, const FixedShape& shape) {
    if (info(value).shape.empty() && !shape.empty())
      return tile_name(number, shape) + ".full(" + text(value).text + ")";
    return operand(value, shape).text;
  }

  std::string subscript(const Statement& access, const Box& box) {
    const FixedShape shape = access_shape(program_, access);
    std::vector<std::string> items;
    for (size_t axis = 0; axis < box.shape.size(); ++axis) {
      const std::string start = index_text(box.starts[axis], {}).text;
      const int64_t size = box.tile_axes[axis] < 0 ? 0 : shape[box.tile_axes[axis]];
      const bool is_whole = box.starts[axis] == Index() && size == box.shape[axis];
      items.push_back(size == 0 ? start : (is_whole ? ":" : fmt::format("pl.ds({}, {})", start, size)));
    }
    return join(items, ", ");
  }

  /// The arguments of `gather` or `scatter`, or for a scalar of `load_one` or `store_one`.
  std::vector<std::string> by_offsets(const Statement& access) {
    const FixedShape shape = access_shape(program_, access);
    const int number = layout_of(placed_, access);
    std::vector<std::string> arguments{refs_[buffer_of(access)], index_text(offset_of(access), shape).text};
    if (!shape.empty()) {
      if (access_shape(program_, {tile::Affine{offset_of(access)}}).empty())
        arguments.back() = fmt::format("{}.full({})", tile_name(number, shape), arguments.back());
      arguments.insert(arguments.begin() + 1, tile_name(number, shape));
    }
    for (const Value value : access.operands) arguments.push_back(whole(value, number, shape));
    const DType dtype = program_.buffers[buffer_of(access)].dtype;
    if (const auto* load = access.as<tile::Load>(); load != nullptr && mask_of(access))
      arguments.push_back(dialect_.number(load->fill, dtype).text);
    FixedShape runs;
    for (const int64_t axis : axes_in(shape)) {
      const int64_t most = std::min(placed_.layouts[number].runs[axis], longest_run(dtype));
      runs.push_back(run_of(sources_, access, static_cast<int>(axis), most));
    }
    if (element_count(runs) > 1)
      arguments.push_back(fmt::format("axis={}, run={}", long_axis(runs), runs[long_axis(runs)]));
    return arguments;
  }

  void write_load(const Statement& statement, const tile::Load& load, const std::string& indent) override {
    const bool is_scalar = info(statement.result).shape.empty();
    if (!is_scalar && layout(statement.result).kind == Layout::Kind::Window) return;
    const Box* box = box_of(statement);
    const std::string name = define(statement.result);
    if (gathered_.contains(statement.result)) {
      std::vector<std::string> arguments = by_offsets(statement);
      arguments.resize(mask_of(statement) ? 4 : 3);  // its fill is zero, and its runs are along the last axis
      arguments.push_back(fmt::format("run={}", layout(statement.result).runs[1]));
      code_ += call_lines(indent, name + " = Runs", arguments);
    } else if (box == nullptr) {
      code_ += call_lines(indent, name + (is_scalar ? " = load_one" : " = gather"), by_offsets(statement));
    } else if (is_scalar) {
      code_ += fmt::format("{}{} = {}[{}]\n", indent, name, refs_[load.buffer], subscript(statement, *box));
    } else {
      code_ += call_lines(indent, fmt::format("{} = {}.load", name, tile_name(statement.result)),
                          {fmt::format("{}.at[{}]", refs_[load.buffer], subscript(statement, *box))});
    }
  }

  void write_store(const Statement& statement, const tile::Store& store, const std::string& indent) override {
    const FixedShape shape = access_shape(program_, statement);
    const Box* box = box_of(statement);
    if (box == nullptr) {
      code_ += call_lines(indent, shape.empty() ? "store_one" : "scatter", by_offsets(statement));
      return;
    }
    const int number = layout_of(placed_, statement);
    const std::string value = whole(statement.operands[0], number, shape);
    const std::string at = subscript(statement, *box);
    const std::string window = fmt::format("{}.at[{}]", refs_[store.buffer], at);
    if (slicing_.swizzles.contains(&statement)) {
      const int64_t swizzle = slicing_.swizzles.at(&statement);
      code_ += call_lines(indent, "copy_out",
                          {window, value, fmt::format("swizzle={}, warpgroups={}", swizzle, placed_.warpgroups)});
    } else if (shape.empty()) {
      code_ += fmt::format("{}{}[{}] = {}\n", indent, refs_[store.buffer], at, value);
    } else {
      code_ += call_lines(indent, tile_name(number, shape) + ".store", {window, value});
    }
  }

  void write_loop(const Statement& statement, const tile::Loop& loop, const std::string& indent) override {
    const auto multiplies = [&](Layout::Kind kind) {
      return std::ranges::any_of(loop.body, [&](const Statement& it) {
        return it.as<tile::Dot>() != nullptr && layout(it.operands[0]).kind == kind;
      });
    };
    const auto has_effect = [](const Statement& it) { return it.result < 0 || it.as<tile::Loop>() != nullptr; };
    if (slicing_.pipelines.contains(&statement)) return write_pipeline(statement, loop, indent);
    if (multiplies(Layout::Kind::Gathered)) return write_gathering(statement, loop, indent);
    if (multiplies(Layout::Kind::Staged) && std::ranges::none_of(loop.body, has_effect) &&
        values_[statement.operands[0]].literal)
      return write_prefetching(statement, loop, indent);
    KernelPrinter::write_loop(statement, loop, indent);
  }

  void write_pipeline(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
    const Pipeline& pipeline = slicing_.pipelines.at(&statement);
    const std::string windows = open_ahead("windows", statement, indent);
    std::vector<std::string> slices;
    std::vector<std::string> names;
    for (const auto& [load, box] : pipeline.windows) {
      slices.push_back(fmt::format("{}.at[{}]", refs_[buffer_of(*load)], subscript(*load, box)));
      names.push_back(define(load->result));
    }
    code_ += list_lines(indent + "    ", "return ", slices);
    write_steps("pipelined", statement, loop, windows, names, pipeline.buffers, indent);
  }

  void write_gathering(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
    const std::optional<Gathering> gathering = find_gathering(sources_, statement);
    ensure(gathering.has_value(), "gathered operands are still so in their layout");
    std::set<Value> loads;
    for (const auto& [load, inner] : gathering->operands) loads.insert(load->result);
    gathered_.insert(loads.begin(), loads.end());
    const std::string operands = open_ahead("operands", statement, indent);
    std::vector<std::string> names = write_loads(loads, loop, indent + "    ");
    const auto is_dot = [](const Statement& it) { return it.as<tile::Dot>() != nullptr; };
    copying_dot_ = std::find_if(loop.body.rbegin(), loop.body.rend(), is_dot)->result;
    names.push_back(copy_ahead_ = identifiers_.fresh("copy_ahead"));
    write_steps("gathering", statement, after(loads, loop), operands, names, gathering->buffers, indent);
  }

  void write_prefetching(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
    std::set<Value> loads;
    for (const Statement& it : loop.body) {
      if (it.as<tile::Load>() != nullptr && !info(it.result).shape.empty() && layout(it.result).is_factor())
        loads.insert(it.result);
    }
    const std::string function = open_ahead("loads", statement, indent);
    std::vector<std::string> names = write_loads(loads, loop, indent + "    ");
    names.insert(names.begin(), text(statement.result).text);
    write_steps("prefetching", statement, after(loads, loop), function, names, std::nullopt, indent);
  }

  /// Returns their names.
  std::vector<std::string> write_loads(const std::set<Value>& loads, const tile::Loop& loop,
                                       const std::string& indent) {
    write(needed_for(loads, loop.body, {}), indent);
    std::vector<std::string> names;
    names.reserve(loads.size());
    for (const Value load : loads) names.push_back(text(load).text);
    code_ += list_lines(indent, "return ", names);
    return names;
  }

  /// Starts the function of a loop's step that runs ahead of the rest, and returns its name.
  std::string open_ahead(const std::string& name, const Statement& loop, const std::string& indent) {
    std::string function = identifiers_.fresh(name);
    code_ += fmt::format("\n{}def {}({}):\n", indent, function, define(loop.result));
    return function;
  }

  void write_steps(const std::string& runner, const Statement& statement, const tile::Loop& loop,
                   const std::string& ahead, const std::vector<std::string>& given, std::optional<Buffers> buffers,
                   const std::string& indent) {
    const std::string carried = define_carried(loop);
    const std::string function = identifiers_.fresh("each_" + text(statement.result).text);
    const std::string initial = write_body(loop, function, join(given, ", "), indent);
    const std::string steps = python_literal(sources_.as<tile::Constant>(statement.operands[0])->value);
    std::vector<std::string> arguments{steps, ahead, function, initial};
    if (buffers) {
      arguments.push_back(
          fmt::format("stages={}, swizzle={}, warpgroups={}", buffers->stages, buffers->swizzle, placed_.warpgroups));
    }
    code_ += call_lines(indent, carried + " = " + runner, arguments);
  }

  /// The dots of windows that add to each other are one call, at the last of them.
  bool is_continued(const Statement& dot) const {
    return layout(dot.operands[0]).is_copied() && values_[dot.result].uses == 1 &&
           std::ranges::any_of(sources_.statements, [&](const Statement* it) {
             return it->as<tile::Dot>() != nullptr && it->operands.back() == dot.result && form_of(*it) == form_of(dot);
           });
  }

  std::string form_of(const Statement& dot) const {
    return std::string(layout(dot.operands[0]).depth_axis == 1 ? "mk" : "km") +
           (layout(dot.operands[1]).depth_axis == 1 ? ",nk" : ",kn");
  }

  Expression dot_text(const Statement& last, Precision precision) {
    if (is_continued(last)) return {};
    const auto factors = [&](const Statement& dot) {
      return text(dot.operands[0]).text + ", " + text(dot.operands[1]).text;
    };
    const Statement* first = &last;
    std::string pairs = ", (" + factors(last) + ")";
    while (first->operands.size() == 3 && text(first->operands[2]).text.empty()) {
      first = sources_.of(first->operands[2]);
      pairs.insert(0, ", (" + factors(*first) + ")");
    }
    const std::string total = first->operands.size() == 3 ? text(first->operands[2]).text
                                                          : tile_name(last.result) + ".full(jnp.float32(0.0))";
    if (placed_.warpgroups > 1) pairs += ", warpgroup=" + text(placed_.warpgroup).text;
    if (last.result == copying_dot_) pairs += ", meanwhile=" + copy_ahead_;
    if (layout(last.operands[0]).is_copied()) return {fmt::format("wgmma({}, \"{}\"{})", total, form_of(last), pairs)};
    const bool is_exact = info(last.operands[0]).dtype == DType::Float32 && precision != Precision::Tf32;
    return {fmt::format("{}({}, {})", is_exact ? "dot_tf32x3" : "dot", total, factors(last))};
  }

  Expression expression(const Statement& statement) override {
    const Value result = statement.result;
    if (statement.as<tile::ProgramId>() != nullptr) return {"program_id()"};
    if (statement.as<tile::Given>() != nullptr) return {"warpgroup_id()"};
    if (statement.as<tile::Lanes>() != nullptr) return {tile_name(result) + ".lanes()"};
    if (const auto* constant = statement.as<tile::Constant>())
      return {fmt::format("{}.full({})", tile_name(result), dialect_.typed(constant->value, info(result).dtype).text)};
    if (const auto* dot = statement.as<tile::Dot>()) return dot_text(statement, dot->precision);
    const Value first = statement.operands[0];
    if (statement.as<tile::Permute>() != nullptr) return text(first);
    if (statement.as<tile::Reshape>() != nullptr) {
      return {
          fmt::format("rearranged({}, {}, warpgroups={})", text(first).text, tile_name(result), placed_.warpgroups)};
    }
    if (statement.as<tile::RoundedAdd>() != nullptr)
      return {text(first).text + " + " + text(statement.operands[1]).text, Expression::Sum};
    if (const auto* fold = statement.as<tile::Fold>()) {
      const FixedShape axes = axes_in(info(first).shape);
      const bool widens = fold->reducer == Reducer::Sum && !is_float(info(result).dtype);
      return {fmt::format("jnp.{}({}, {}{})", name_of(fold->reducer), text(first).text,
                          std::ranges::find(axes, fold->axis) - axes.begin(),
                          widens ? ", promote_integers=False" : "")};
    }
    ensure(statement.as<tile::Broadcast>() != nullptr, "running sums are left to JAX");
    const bool is_same = info(first).shape == info(result).shape;
    return is_same ? text(first) : Expression{whole(first, placed_.layout_of[result], info(result).shape)};
  }

  const Placed& placed_;
  const Sources& sources_;
  const Slicing& slicing_;
  std::map<std::pair<int, FixedShape>, std::string> tile_names_;
  std::string tiles_;
  std::set<Value> gathered_;  ///< the loads that go straight to shared memory
  Value copying_dot_ = -1;    ///< while it runs, `copy_ahead_` starts a later step's copies
  std::string copy_ahead_;
};

}  // namespace

std::string launch_lines(const Launch& launch, const std::string& name, std::map<std::string, FixedShape>& shapes,
                         std::string& kernels, const PallasDialect& dialect) {
  const Placed placed = place(launch.program);
  const Sources sources(placed.program);
  const Slicing slicing(placed, sources);
  const std::set<size_t> stored = sources.stored_buffers();
  const std::vector<tile::Buffer>& buffers = placed.program.buffers;
  Identifiers identifiers = pallas_identifiers(dialect.back_end);
  std::vector<std::string> refs;
  std::multimap<int, size_t>
      order;  // operands, then the results of an earlier kernel that this may leave, then new ones
  for (size_t i = 0; i < buffers.size(); ++i) {
    refs.push_back(identifiers.fresh(buffers[i].name + "_ref"));
    order.emplace(stored.contains(i) ? (shapes.contains(buffers[i].name) ? 1 : 2) : 0, i);
  }
  std::vector<std::string> parameters;
  std::vector<std::string> operands;
  std::vector<std::string> results;
  std::vector<std::string> names;
  for (const auto& [role, i] : order) {
    const tile::Buffer& buffer = buffers[i];
    const auto sliced = slicing.shapes.find(static_cast<int>(i));
    const FixedShape shape =
        sliced != slicing.shapes.end() ? sliced->second : FixedShape{fixed(element_count(buffer.shape))};
    parameters.push_back(refs[i]);
    (role == 0 ? operands : results)
        .push_back(role == 2
                       ? fmt::format("jax.ShapeDtypeStruct({}, {})", python_tuple(shape), dialect.type(buffer.dtype))
                       : reshaped(buffer.name, shapes.at(buffer.name), shape));
    if (role == 0) continue;
    names.push_back(buffer.name);
    shapes[buffer.name] = shape;
  }
  kernels += function_head(name, parameters, launch.purpose) +
             MosaicPrinter(placed, sources, slicing, refs, identifiers, dialect).kernel_body();
  return fmt::format("    [{}] = launch(\n        {},\n{}        programs={},\n{}{}{}", join(names, ", "), name,
                     list_lines("        ", "", results, ","), fixed(placed.program.grid),
                     placed.warpgroups > 1 ? "        warpgroups=2,\n" : "",
                     placed.has(Layout::Kind::Staged) ? "        barriers=True,\n" : "",
                     call_lines("    ", ")", operands));
}

}  // namespace kw::mosaic
