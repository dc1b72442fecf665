#include "compiler/targets/pallas/pallas_kernel.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "compiler/targets/pallas/kernel_printer.h"

namespace kw {

namespace {

using tile::Statement;

Expression transposed(const Expression& tile) {
  if (tile.binding == Expression::Atom && tile.text.ends_with(".T")) return {tile.text.substr(0, tile.text.size() - 2)};
  return {tile.at_least(Expression::Atom) + ".T"};
}

class TritonPrinter : public KernelPrinter {
 public:
  TritonPrinter(const tile::Program& program, const BlockViews& views, const std::vector<std::string>& refs,
                Identifiers identifiers, const PallasDialect& dialect)
      : KernelPrinter(program, refs, std::move(identifiers), dialect), views_(views) {}

 private:
  const Slices* slices_of(const Statement& statement) const {
    const auto found = views_.of_access.find(&statement);
    return found == views_.of_access.end() ? nullptr : &found->second;
  }

  /// What only a block spec needs is not among them.
  std::vector<tile::Value> needs(const Statement& statement) const override {
    const Slices* slices = slices_of(statement);
    return slices != nullptr ? with_variables(statement.operands, slices->starts) : reads(statement);
  }

  /// Tiles broadcast against each other by themselves.
  Expression operand(tile::Value value, const FixedShape& /*among*/) override { return text(value); }

  static Expression spread(const Expression& tile, const FixedShape& from, const FixedShape& to) {
    return from == to ? tile : Expression{fmt::format("jnp.broadcast_to({}, {})", tile.text, python_tuple(to))};
  }

  /// What goes between a ref's brackets. `plgpu`'s load and store cannot lower an index that is a Python integer.
  std::string subscript(const Statement& access, const Index& offset, bool is_plain) {
    const Slices* slices = slices_of(access);
    if (slices == nullptr) {
      const FixedShape spanned = access_shape(program_, {tile::Affine{offset}});
      return spread(index_text(offset, {}), spanned, access_shape(program_, access)).text;
    }
    std::vector<std::string> items;
    for (size_t axis = 0; axis < slices->starts.size(); ++axis) {
      const int64_t size = slices->sizes[axis];
      const std::string start = index_text(slices->starts[axis], {}).text;
      const bool is_whole = start == "0" && size == slices->block[axis];
      const std::string one = is_plain || !slices->starts[axis].is_constant() ? start : "jnp.int32(" + start + ")";
      items.push_back(size == 0 ? one : (is_whole ? ":" : fmt::format("pl.ds({}, {})", start, size)));
    }
    return std::count(items.begin(), items.end(), ":") == std::ssize(items) ? "..." : join(items, ", ");
  }

  void write_load(const Statement& statement, const tile::Load& load, const std::string& indent) override {
    const std::string at =
        subscript(statement, load.offset, statement.operands.empty() && load.reuse == tile::Reuse::Unknown);
    const std::string& ref = refs_[load.buffer];
    std::vector<std::string> arguments{at == "..." ? ref : fmt::format("{}.at[{}]", ref, at)};
    if (!statement.operands.empty()) {
      arguments.push_back("mask=" + text(statement.operands[0]).text);
      arguments.push_back("other=" + dialect_.number(load.fill, info(statement.result).dtype).text);
    }
    if (load.reuse != tile::Reuse::Unknown) {
      arguments.push_back(
          fmt::format("eviction_policy=\"evict_{}\"", load.reuse == tile::Reuse::Again ? "last" : "first"));
    }
    const std::string name = define(statement.result);
    code_ += arguments.size() == 1 ? fmt::format("{}{} = {}[{}]\n", indent, name, ref, at)
                                   : call_lines(indent, name + " = plgpu.load", arguments);
    const Slices* slices = slices_of(statement);
    if (slices != nullptr && slices->is_transposed) values_[statement.result].text = transposed({name});
  }

  void write_store(const Statement& statement, const tile::Store& store, const std::string& indent) override {
    const std::string at = subscript(statement, store.offset, statement.operands.size() == 1);
    const std::string& ref = refs_[store.buffer];
    const tile::Value stored = statement.operands[0];
    Expression value = spread(text(stored), info(stored).shape, access_shape(program_, statement));
    const Slices* slices = slices_of(statement);
    if (slices != nullptr && slices->is_transposed) value = transposed(value);
    if (statement.operands.size() == 1) {
      code_ += fmt::format("{}{}[{}] = {}\n", indent, ref, at, value.text);
      return;
    }
    const std::string& mask = text(statement.operands[1]).text;
    const std::string target = at == "..." ? ref : fmt::format("{}.at[{}]", ref, at);
    code_ += slices == nullptr ? call_lines(indent, "store_where", {ref, at, value.text, mask})
                               : call_lines(indent, "plgpu.store", {target, value.text, "mask=" + mask});
  }

  Expression dot_text(const Statement& statement, Precision precision) const {
    const std::string factors = text(statement.operands[0]).text + ", " + text(statement.operands[1]).text;
    const std::string product =
        info(statement.operands[0]).dtype != DType::Float32
            ? fmt::format("jnp.dot({}, preferred_element_type=jnp.float32)", factors)
            : fmt::format("{}({})", precision == Precision::Tf32 ? "dot_tf32" : "dot_tf32x3", factors);
    if (statement.operands.size() == 2) return {product};
    // Triton adds in the matrix unit only if the new product comes first.
    return {product + " + " + text(statement.operands[2]).at_least(Expression::Product), Expression::Sum};
  }

  Expression fold_text(const std::string& operand, const tile::Fold& fold, const tile::ValueInfo& result) const {
    const std::string over = result.shape.empty() ? "" : fmt::format(", axis={}, keepdims=True", fold.axis);
    const std::string function = "jnp." + std::string(name_of(fold.reducer));
    if (fold.reducer == Reducer::Sum) {
      return {fmt::format("jnp.sum({}{}{})", operand, over, is_float(result.dtype) ? "" : ", promote_integers=False")};
    }
    ensure(fold.reducer != Reducer::Product, "products are left to JAX");
    if (is_float(result.dtype)) return {fmt::format("nan_reduce({}, {}{})", function, operand, over)};
    return {fmt::format("{}({}{})", function, operand, over)};
  }

  Expression expression(const Statement& statement) override {
    const tile::ValueInfo& result = info(statement.result);
    if (statement.as<tile::ProgramId>() != nullptr) return {"pl.program_id(0)"};
    if (statement.as<tile::Lanes>() != nullptr) {
      return {
          fmt::format("lax.broadcasted_iota(jnp.int32, {}, {})", python_tuple(result.shape), long_axis(result.shape))};
    }
    if (const auto* constant = statement.as<tile::Constant>()) {
      return {fmt::format("jnp.full({}, {}, {})", python_tuple(result.shape),
                          dialect_.number(constant->value, result.dtype).text, dialect_.type(result.dtype))};
    }
    const Expression& first = text(statement.operands[0]);
    if (const auto* dot = statement.as<tile::Dot>()) return dot_text(statement, dot->precision);
    if (statement.as<tile::RoundedAdd>() != nullptr)
      return {"rounded_add(" + first.text + ", " + text(statement.operands[1]).text + ")"};
    if (const auto* fold = statement.as<tile::Fold>()) return fold_text(first.text, *fold, result);
    if (const auto* prefix = statement.as<tile::Prefix>()) {
      return {fmt::format("lax.cumsum({}, {})", first.text, prefix->axis)};
    }
    if (const auto* permute = statement.as<tile::Permute>()) {
      if (permute->order.size() == 2) return transposed(first);
      return {fmt::format("{}.transpose({})", first.at_least(Expression::Atom), join_numbers(permute->order))};
    }
    if (statement.as<tile::Broadcast>() != nullptr) return spread(first, {}, result.shape);
    return {fmt::format("{}.reshape({})", first.at_least(Expression::Atom), python_tuple(result.shape))};
  }

  const BlockViews& views_;
};

}  // namespace

std::string pallas_kernel_body(const tile::Program& program, const BlockViews& views,
                               const std::vector<std::string>& refs, Identifiers identifiers,
                               const PallasDialect& dialect) {
  return TritonPrinter(program, views, refs, std::move(identifiers), dialect).write();
}

}  // namespace kw
