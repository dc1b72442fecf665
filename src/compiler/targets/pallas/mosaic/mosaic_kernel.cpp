#include "compiler/targets/pallas/mosaic/mosaic_kernel.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "compiler/targets/pallas/kernel_printer.h"
#include "compiler/targets/pallas/mosaic/threads.h"
#include "compiler/targets/pallas/mosaic/windows.h"
#include "compiler/targets/pallas/pallas_step.h"

namespace kw::mosaic {

namespace {

using tile::Statement;
using tile::Value;

/// The axes that a tile is longer than one on, which are those of its array.
FixedShape axes_in(const FixedShape& shape) {
  FixedShape axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  return axes;
}

/// The accesses that are slices of a ref, which Pallas can say. The others go by offsets.
struct Slicing {
  std::map<const Statement*, Pipeline> pipelines;
  std::map<const Statement*, Box> boxes;
  std::map<int, FixedShape> shapes;  ///< of the buffers that are sliced

  Slicing(const Placed& placed, const Sources& sources) {
    for (const Statement* statement : sources.statements) {
      const std::optional<Pipeline> pipeline = find_pipeline(sources, *statement);
      if (!pipeline) continue;
      pipelines[statement] = *pipeline;
      for (const Window& window : pipeline->windows) add(*window.load, window.box);
    }
    for (const Statement* access : sources.accesses) {
      const int layout = layout_of(placed, *access);
      if (layout >= 0 && placed.layouts[layout].kind == Layout::Kind::Window) {
        ensure(boxes.contains(access), "a window is still one in its layout");
      } else if (const auto box = find_box(sources, *access); box && is_plain(placed, sources, *access, *box)) {
        add(*access, *box);
      }
    }
  }

  void add(const Statement& access, const Box& box) {
    if (shapes.try_emplace(buffer_of(access), box.shape).first->second == box.shape) boxes[&access] = box;
  }

  static bool is_plain(const Placed& placed, const Sources& sources, const Statement& access, const Box& box) {
    const FixedShape shape = access_shape(placed.program, access);
    FixedShape order(box.tile_axes.begin(), box.tile_axes.end());
    std::erase(order, -1);
    if (mask_of(access) || order != axes_in(shape)) return false;
    if (shape.empty()) return true;
    const int64_t run = std::min(shape.back(), placed.layouts[layout_of(placed, access)].runs.back());
    return box.tile_axes.back() >= 0 && placed.program.buffers[buffer_of(access)].dtype != DType::Bool &&
           run_of(sources, access, static_cast<int>(shape.size()) - 1, run) == run && box.shape.back() % run == 0;
  }
};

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
    const auto found = slicing_.boxes.find(&access);
    return found == slicing_.boxes.end() ? nullptr : &found->second;
  }

  /// The name of the `Tile` for values of this shape, which is defined at the kernel's top.
  std::string tile_name(int number, const FixedShape& shape) {
    if (const auto known = tile_names_.find({number, shape}); known != tile_names_.end()) return known->second;
    const Layout& it = placed_.layouts[number];
    std::string name = it.kind == Layout::Kind::Staged ? "factor" : "tile";
    std::string made = "Tile(" + python_tuple(shape) + ")";
    if (shape != it.shape) {
      const std::string whole = tile_name(number, it.shape);
      name = whole + "_axis_" + join_numbers(axes_in(shape), "_");
      made = fmt::format("{}.along({})", whole, join_numbers(axes_in(shape)));
    } else if (it.kind != Layout::Kind::Sums) {
      made = fmt::format("threads({}, warps={}, lanes={}, runs={})", python_tuple(shape), python_tuple(it.warps),
                         python_tuple(it.lanes), python_tuple(it.runs));
    }
    name = identifiers_.fresh(name);
    tiles_ += fmt::format("    {} = {}\n", name, made);
    return tile_names_[{number, shape}] = name;
  }

  std::string tile_name(Value value) { return tile_name(placed_.layout_of[value], info(value).shape); }

  std::vector<Value> needs(const Statement& statement) const override {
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
      const std::string start = index_text(box.starts[axis]).text;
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
    if (box == nullptr) {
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
    const bool is_product = axes_in(shape).size() == 2 && placed_.layouts[number].kind == Layout::Kind::Sums;
    const auto swizzle =
        is_product ? swizzle_for_store(*box, shape, program_.buffers[store.buffer].dtype) : std::nullopt;
    code_ += swizzle ? call_lines(indent, "copy_out",
                                  {fmt::format("{}.at[{}]", refs_[store.buffer], at), value,
                                   fmt::format("swizzle={}, warpgroups={}", *swizzle, placed_.warpgroups)})
                     : fmt::format("{}{}[{}] = {}\n", indent, refs_[store.buffer], at, value);
  }

  void write_loop(const Statement& statement, const tile::Loop& loop, const std::string& indent) override {
    const auto found = slicing_.pipelines.find(&statement);
    if (found == slicing_.pipelines.end()) return KernelPrinter::write_loop(statement, loop, indent);
    const Pipeline& pipeline = found->second;
    const std::string counter = define(statement.result);
    const std::string windows = identifiers_.fresh("windows");
    std::vector<std::string> slices;
    std::vector<std::string> names;
    for (const auto& [load, box] : pipeline.windows) {
      slices.push_back(fmt::format("{}.at[{}]", refs_[buffer_of(*load)], subscript(*load, box)));
      names.push_back(define(load->result));
    }
    code_ +=
        fmt::format("\n{}def {}({}):\n", indent, windows, counter) + list_lines(indent + "    ", "return ", slices);
    const std::string carried = define_carried(loop);
    const std::string function = identifiers_.fresh("each_" + counter);
    const std::string initial = write_body(loop, function, join(names, ", "), indent);
    const std::string steps = python_literal(sources_.as<tile::Constant>(statement.operands[0])->value);
    code_ +=
        call_lines(indent, carried + " = pipelined",
                   {steps, windows, function, initial, fmt::format("stages={}", pipeline.stages),
                    fmt::format("swizzle={}", pipeline.swizzle), fmt::format("warpgroups={}", placed_.warpgroups)});
  }

  /// The dots of windows that add to each other are one call, at the last of them.
  bool is_continued(const Statement& dot) const {
    return layout(dot.operands[0]).kind == Layout::Kind::Window && values_[dot.result].uses == 1 &&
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
    if (layout(last.operands[0]).kind == Layout::Kind::Window)
      return {fmt::format("wgmma({}, \"{}\"{})", total, form_of(last), pairs)};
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
  const bool stages = std::ranges::count(placed.layouts, Layout::Kind::Staged, &Layout::kind) > 0;
  return fmt::format("    [{}] = launch(\n        {},\n{}        programs={},\n{}{}{}", join(names, ", "), name,
                     list_lines("        ", "", results, ","), fixed(placed.program.grid),
                     placed.warpgroups > 1 ? "        warpgroups=2,\n" : "", stages ? "        barriers=True,\n" : "",
                     call_lines("    ", ")", operands));
}

}  // namespace kw::mosaic
