#include "compiler/targets/pallas/pallas_kernel.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace kw {

namespace {

using tile::Statement;

/// A longer expression gets a line of its own.
constexpr size_t kLongestInlined = 56;

Expression transposed(const Expression& tile) {
  if (tile.binding == Expression::Atom && tile.text.ends_with(".T")) return {tile.text.substr(0, tile.text.size() - 2)};
  return {tile.at_least(Expression::Atom) + ".T"};
}

class KernelWriter {
 public:
  KernelWriter(const tile::Program& program, const BlockViews& views, const std::vector<std::string>& refs,
               Identifiers identifiers, const PallasDialect& dialect)
      : program_(program),
        views_(views),
        refs_(refs),
        identifiers_(std::move(identifiers)),
        dialect_(dialect),
        values_(program.values.size()) {}

  std::string write() && {
    count_uses(program_.body, 0);
    write(program_.body, "    ");
    return std::move(code_);
  }

 private:
  struct Known {
    Expression text;
    std::optional<Scalar> literal;
    int uses = 0;
    int deepest_use = 0;  ///< in loops
  };

  const tile::ValueInfo& info(tile::Value value) const { return program_.values[value]; }
  const Expression& text(tile::Value value) const { return values_[value].text; }

  const Slices* slices_of(const Statement& statement) const {
    const auto found = views_.of_access.find(&statement);
    return found == views_.of_access.end() ? nullptr : &found->second;
  }

  /// What only a block spec needs is never used, and is not written.
  void count_uses(const std::vector<Statement>& body, int depth) {
    const auto use = [&](tile::Value value, int at) {
      ++values_[value].uses;
      values_[value].deepest_use = std::max(values_[value].deepest_use, at);
    };
    for (auto it = body.rbegin(); it != body.rend(); ++it) {
      if (const auto* loop = it->as<tile::Loop>()) {
        for (const tile::Carried& carried : loop->carried) use(carried.next, depth + 1);
        count_uses(loop->body, depth + 1);
      } else if (it->result >= 0 && values_[it->result].uses == 0) {
        continue;
      }
      const Slices* slices = slices_of(*it);
      for (const tile::Value value : slices != nullptr ? it->operands : reads(*it)) use(value, depth);
      for (const Index& start : slices != nullptr ? slices->starts : Coordinates{}) {
        for (const tile::Value value : start.variables()) use(value, depth);
      }
    }
  }

  Expression index_text(const Index& index) const {
    const bool is_wide = tile::needs_64_bits(index);
    if (is_wide && !dialect_.has_64_bits) {
      throw UserError("a tensor has 2^31 elements or more, which JAX cannot index unless the task sets jax_enable_x64");
    }
    const auto name = [&](int value) {
      return text(value).at_least(Expression::Atom) + (is_wide ? ".astype(jnp.int64)" : "");
    };
    const std::vector<int> variables = index.variables();
    if (variables.size() == 1 && index.terms()[0].dividend && !info(variables[0]).shape.empty()) {
      // On a tile, // and % would also correct for negative numbers, of which there are none.
      const Index::Term& term = index.terms()[0];
      const DType dtype = is_wide ? DType::Int64 : info(variables[0]).dtype;
      return {fmt::format("lax.{}({}, {})", term.kind == Index::Kind::Quotient ? "div" : "rem",
                          term.dividend->str(name), dialect_.typed(fixed(term.size), dtype).text)};
    }
    return {index.str(name), index.as_variable() >= 0 ? Expression::Atom : Expression::Sum};
  }

  static Expression spread(const Expression& tile, const FixedShape& from, const FixedShape& to) {
    return from == to ? tile : Expression{fmt::format("jnp.broadcast_to({}, {})", tile.text, python_tuple(to))};
  }

  /// What goes between a ref's brackets. `plgpu`'s load and store cannot lower an index that is a Python integer.
  std::string subscript(const Statement& access, const Index& offset, bool is_plain) const {
    const Slices* slices = slices_of(access);
    if (slices == nullptr) {
      const FixedShape spanned = access_shape(program_, {tile::Affine{offset}});
      return spread(index_text(offset), spanned, access_shape(program_, access)).text;
    }
    std::vector<std::string> items;
    for (size_t axis = 0; axis < slices->starts.size(); ++axis) {
      const int64_t size = slices->sizes[axis];
      const std::string start = index_text(slices->starts[axis]).text;
      const bool is_whole = start == "0" && size == slices->block[axis];
      const std::string one = is_plain || !slices->starts[axis].is_constant() ? start : "jnp.int32(" + start + ")";
      items.push_back(size == 0 ? one : (is_whole ? ":" : fmt::format("pl.ds({}, {})", start, size)));
    }
    return std::count(items.begin(), items.end(), ":") == std::ssize(items) ? "..." : join(items, ", ");
  }

  void write_load(const Statement& statement, const tile::Load& load, const std::string& indent) {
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

  void write_store(const Statement& statement, const tile::Store& store, const std::string& indent) {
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

  Expression expression(const Statement& statement) const {
    const tile::ValueInfo& result = info(statement.result);
    if (statement.as<tile::ProgramId>() != nullptr) return {"pl.program_id(0)"};
    if (statement.as<tile::Lanes>() != nullptr) {
      const auto axis = std::max_element(result.shape.begin(), result.shape.end()) - result.shape.begin();
      return {fmt::format("lax.broadcasted_iota(jnp.int32, {}, {})", python_tuple(result.shape), axis)};
    }
    if (const auto* affine = statement.as<tile::Affine>()) return index_text(affine->index);
    std::vector<Expression> operands;
    std::vector<std::optional<Scalar>> literals;
    for (const tile::Value operand : statement.operands) {
      operands.push_back(text(operand));
      literals.push_back(values_[operand].literal);
    }
    if (const auto* apply = statement.as<tile::Apply>()) {
      return dialect_.operation(apply->op, info(statement.operands.back()).dtype, result.dtype, operands, literals);
    }
    const Expression& first = operands[0];
    if (const auto* dot = statement.as<tile::Dot>()) return dot_text(statement, dot->precision);
    if (statement.as<tile::RoundedAdd>() != nullptr)
      return {"rounded_add(" + first.text + ", " + operands[1].text + ")"};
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

  std::string define(tile::Value value) {
    std::string name = info(value).name;
    if (name.empty())
      name = is_float(info(value).dtype) ? "value" : (info(value).dtype == DType::Bool ? "mask" : "index");
    return (values_[value].text = {identifiers_.fresh(name)}).text;
  }

  void write_loop(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
    const auto each = [&](tile::Value tile::Carried::*role) {
      return join(loop.carried, ", ", [&](const tile::Carried& it) { return text(it.*role).text; });
    };
    const std::optional<Scalar>& fixed = values_[statement.operands[0]].literal;
    const std::string count = fixed ? python_literal(*fixed) : text(statement.operands[0]).text;
    const std::string counter = define(statement.result);
    for (const tile::Carried& carried : loop.carried) values_[carried.last].text = {define(carried.current)};
    const std::string carried = each(&tile::Carried::current);
    const std::string inner = indent + "    ";
    if (loop.unroll > 1 && fixed == Scalar(int64_t{loop.unroll})) {
      if (!carried.empty()) code_ += fmt::format("{}{} = {}\n", indent, carried, each(&tile::Carried::initial));
      code_ += fmt::format("{}for {} in map(jnp.int32, range({})):\n", indent, counter, count);
      write(loop.body, inner);
      if (!carried.empty()) code_ += fmt::format("{}{} = {}\n", inner, carried, each(&tile::Carried::next));
      return;
    }
    const std::string function = identifiers_.fresh("each_" + counter);
    const bool has_several = loop.carried.size() > 1;
    code_ += fmt::format("\n{}def {}({}, {}):\n", indent, function, counter,
                         carried.empty() ? "_" : (has_several ? "carried" : carried));
    if (has_several) code_ += fmt::format("{}{} = carried\n", inner, carried);
    write(loop.body, inner);
    if (!carried.empty()) code_ += fmt::format("{}return {}\n", inner, each(&tile::Carried::next));
    const std::string initial = has_several ? "(" + each(&tile::Carried::initial) + ")" : each(&tile::Carried::initial);
    code_ += "\n" + call_lines(indent, carried + (carried.empty() ? "" : " = ") + "lax.fori_loop",
                               {"0", count, function, carried.empty() ? "None" : initial});
  }

  void write(const std::vector<Statement>& body, const std::string& indent) {
    const int depth = static_cast<int>(indent.size()) / 4 - 1;
    for (const Statement& statement : body) {
      const tile::Value result = statement.result;
      if (const auto* loop = statement.as<tile::Loop>()) {
        write_loop(statement, *loop, indent);
      } else if (const auto* store = statement.as<tile::Store>()) {
        write_store(statement, *store, indent);
      } else if (values_[result].uses == 0) {
        continue;
      } else if (const auto* load = statement.as<tile::Load>()) {
        write_load(statement, *load, indent);
      } else if (const auto* constant = statement.as<tile::Constant>()) {
        const auto& [dtype, shape, name] = info(result);
        values_[result].text = {fmt::format("jnp.full({}, {}, {})", python_tuple(shape),
                                            dialect_.number(constant->value, dtype).text, dialect_.type(dtype))};
        if (shape.empty()) values_[result] = {dialect_.typed(constant->value, dtype), constant->value};
      } else {
        const Expression value = values_[result].text = expression(statement);
        const bool is_used_here = values_[result].uses == 1 && values_[result].deepest_use == depth;
        const bool is_name = value.text.find_first_of(" (") == std::string::npos;
        if (is_name || (is_used_here && info(result).name.empty() && value.text.size() <= kLongestInlined)) continue;
        code_ += fmt::format("{}{} = {}\n", indent, define(result), value.text);
      }
    }
  }

  const tile::Program& program_;
  const BlockViews& views_;
  const std::vector<std::string>& refs_;
  Identifiers identifiers_;
  const PallasDialect& dialect_;
  std::vector<Known> values_;
  std::string code_;
};

}  // namespace

std::string pallas_kernel_body(const tile::Program& program, const BlockViews& views,
                               const std::vector<std::string>& refs, Identifiers identifiers,
                               const PallasDialect& dialect) {
  return KernelWriter(program, views, refs, std::move(identifiers), dialect).write();
}

}  // namespace kw
