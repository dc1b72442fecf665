#include "compiler/targets/pallas/kernel_printer.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace kw {

using tile::Statement;

namespace {

/// A longer expression gets a line of its own.
constexpr size_t kLongestInlined = 56;

}  // namespace

KernelPrinter::KernelPrinter(const tile::Program& program, const std::vector<std::string>& refs,
                             Identifiers identifiers, const PallasDialect& dialect)
    : program_(program),
      refs_(refs),
      identifiers_(std::move(identifiers)),
      dialect_(dialect),
      values_(program.values.size()) {}

std::string KernelPrinter::write() {
  count_uses(program_.body, 0);
  write(program_.body, "    ");
  return std::move(code_);
}

std::vector<tile::Value> KernelPrinter::with_variables(std::vector<tile::Value> values, const Coordinates& indices) {
  for (const Index& index : indices) {
    for (const tile::Value value : index.variables()) values.push_back(value);
  }
  return values;
}

void KernelPrinter::count_uses(const std::vector<Statement>& body, int depth) {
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
    for (const tile::Value value : needs(*it)) use(value, depth);
  }
}

Expression KernelPrinter::index_text(const Index& index, const FixedShape& among) {
  const bool is_wide = tile::needs_64_bits(index);
  if (is_wide && !dialect_.has_64_bits) {
    throw UserError("a tensor has 2^31 elements or more, which JAX cannot index unless the task sets jax_enable_x64");
  }
  const auto name = [&](int value) {
    return operand(value, among).at_least(Expression::Atom) + (is_wide ? ".astype(jnp.int64)" : "");
  };
  const std::vector<int> variables = index.variables();
  const bool is_division =
      index.terms().size() == 1 && index.terms()[0].dividend && index.constant() == 0 && index.terms()[0].factor == 1;
  // On a tile, // and % would also correct for negative numbers, of which there are none. And Triton's back end fails
  // on % of a loop's counter, whose type is weak.
  if (variables.size() == 1 && is_division && (!info(variables[0]).shape.empty() || counters_.contains(variables[0]))) {
    const Index::Term& term = index.terms()[0];
    const DType dtype = is_wide ? DType::Int64 : info(variables[0]).dtype;
    return {fmt::format("lax.{}({}, {})", term.kind == Index::Kind::Quotient ? "div" : "rem", term.dividend->str(name),
                        dialect_.typed(fixed(term.size), dtype).text)};
  }
  return {index.str(name), index.as_variable() >= 0 ? Expression::Atom : Expression::Sum};
}

Expression KernelPrinter::arithmetic(const Statement& statement) {
  const tile::ValueInfo& result = info(statement.result);
  if (const auto* affine = statement.as<tile::Affine>()) {
    if (std::ranges::all_of(affine->index.variables(), [&](int it) { return counters_.contains(it); }))
      counters_.insert(statement.result);
    return index_text(affine->index, result.shape);
  }
  std::vector<Expression> operands;
  std::vector<std::optional<Scalar>> literals;
  for (const tile::Value value : statement.operands) {
    operands.push_back(operand(value, result.shape));
    literals.push_back(values_[value].literal);
  }
  return dialect_.operation(statement.as<tile::Apply>()->op, info(statement.operands.back()).dtype, result.dtype,
                            operands, literals);
}

std::string KernelPrinter::define(tile::Value value) {
  std::string name = info(value).name;
  if (name.empty())
    name = is_float(info(value).dtype) ? "value" : (info(value).dtype == DType::Bool ? "mask" : "index");
  return (values_[value].text = {identifiers_.fresh(name)}).text;
}

std::string KernelPrinter::carried_text(const tile::Loop& loop, tile::Value tile::Carried::*role) const {
  return join(loop.carried, ", ", [&](const tile::Carried& it) { return text(it.*role).text; });
}

void KernelPrinter::write_loop(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
  const std::optional<Scalar>& fixed = values_[statement.operands[0]].literal;
  const std::string count = fixed ? python_literal(*fixed) : text(statement.operands[0]).text;
  const std::string counter = define(statement.result);
  const std::string carried = define_carried(loop);
  if (loop.unroll > 1 && fixed == Scalar(int64_t{loop.unroll})) {
    const std::string inner = indent + "    ";
    if (!carried.empty())
      code_ += fmt::format("{}{} = {}\n", indent, carried, carried_text(loop, &tile::Carried::initial));
    code_ += fmt::format("{}for {} in map(jnp.int32, range({})):\n", indent, counter, count);
    write(loop.body, inner);
    if (!carried.empty()) code_ += fmt::format("{}{} = {}\n", inner, carried, carried_text(loop, &tile::Carried::next));
    return;
  }
  const std::string function = identifiers_.fresh("each_" + counter);
  const std::string initial = write_body(loop, function, counter, indent);
  code_ +=
      call_lines(indent, carried + (carried.empty() ? "" : " = ") + "lax.fori_loop", {"0", count, function, initial});
}

std::string KernelPrinter::define_carried(const tile::Loop& loop) {
  for (const tile::Carried& carried : loop.carried) values_[carried.last].text = {define(carried.current)};
  return carried_text(loop, &tile::Carried::current);
}

std::string KernelPrinter::write_body(const tile::Loop& loop, const std::string& function, const std::string& given,
                                      const std::string& indent) {
  const std::string carried = carried_text(loop, &tile::Carried::current);
  const std::string inner = indent + "    ";
  const bool has_several = loop.carried.size() > 1;
  code_ += fmt::format("\n{}def {}({}, {}):\n", indent, function, given,
                       carried.empty() ? "_" : (has_several ? "carried" : carried));
  if (has_several) code_ += fmt::format("{}{} = carried\n", inner, carried);
  write(loop.body, inner);
  if (!carried.empty()) code_ += fmt::format("{}return {}\n", inner, carried_text(loop, &tile::Carried::next));
  code_ += "\n";
  const std::string initial = carried_text(loop, &tile::Carried::initial);
  return carried.empty() ? "None" : (has_several ? "(" + initial + ")" : initial);
}

void KernelPrinter::write(const std::vector<Statement>& body, const std::string& indent) {
  const int depth = static_cast<int>(indent.size()) / 4 - 1;
  for (const Statement& statement : body) {
    const tile::Value result = statement.result;
    const auto* constant = statement.as<tile::Constant>();
    if (const auto* loop = statement.as<tile::Loop>()) {
      counters_.insert(result);
      write_loop(statement, *loop, indent);
    } else if (const auto* store = statement.as<tile::Store>()) {
      write_store(statement, *store, indent);
    } else if (values_[result].uses == 0) {
      continue;
    } else if (const auto* load = statement.as<tile::Load>()) {
      write_load(statement, *load, indent);
    } else if (constant != nullptr && info(result).shape.empty()) {
      values_[result] = {dialect_.typed(constant->value, info(result).dtype), constant->value};
    } else {
      const bool is_arithmetic = statement.as<tile::Affine>() != nullptr || statement.as<tile::Apply>() != nullptr;
      const Expression value = values_[result].text = is_arithmetic ? arithmetic(statement) : expression(statement);
      const bool is_used_here = values_[result].uses == 1 && values_[result].deepest_use == depth;
      const bool is_short = is_used_here && info(result).name.empty() && value.text.size() <= kLongestInlined;
      if (constant != nullptr || is_short || value.text.find_first_of(" (") == std::string::npos) continue;
      code_ += fmt::format("{}{} = {}\n", indent, define(result), value.text);
    }
  }
}

}  // namespace kw
