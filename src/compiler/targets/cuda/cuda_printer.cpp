#include "compiler/targets/cuda/cuda_printer.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "compiler/targets/cuda/cuda_ops.h"
#include "compiler/tile/accumulate.h"

namespace kw {

namespace {

using tile::Statement;

bool is_narrow(DType dtype) { return compute_type(dtype) != dtype; }

/// Narrow floats are held widened.
std::string held_type(DType dtype) { return cuda_type(compute_type(dtype)); }

std::string guarded(const std::string& condition, const std::string& statement) {
  return condition.empty() ? statement : fmt::format("if ({}) {}", condition, statement);
}

}  // namespace

CudaPrinter::CudaPrinter(const tile::Program& program, FixedShape tile, CudaProblem& problem)
    : program_(program), tile_(std::move(tile)), problem_(problem), lanes_(program, tile_[0]) {
  divides_exactly_ = tile::rounds_to_integers(program);
  for (const Statement& statement : program.body) {
    const auto is_from_memory = [&](tile::Value value) { return from_memory_.contains(value); };
    if (statement.as<tile::Load>() != nullptr || std::ranges::any_of(reads(statement), is_from_memory))
      from_memory_.insert(statement.result);
  }
}

CudaPrinter::Stage& CudaPrinter::stage(size_t position) {
  stages_.resize(std::max(stages_.size(), position + 1));
  return stages_[position];
}

/// Every name ends in a number, so that none is a word of C++ or of the templates.
std::string CudaPrinter::fresh(const std::string& name) {
  for (int number = 0;; ++number) {
    if (const auto [taken, is_new] = names_.insert(fmt::format("{}_{}", name, number)); is_new) return *taken;
  }
}

std::string CudaPrinter::define(const std::string& type, const std::string& name, const Code& expression) {
  std::string defined = fresh(name);
  const std::string text = fmt::format("    const {} {} = {};\n", type, defined, expression.text);
  if (expression.varies) {
    stage(expression.stage).inside += "  " + text;
  } else {
    stage(expression.stage).before += text;
  }
  return defined;
}

void CudaPrinter::line(const Code& where, const std::string& text) {
  if (where.varies) {
    stage(where.stage).inside += "      " + text + "\n";
  } else {
    stage(where.stage).after += "    " + text + "\n";
  }
}

const CudaPrinter::Code& CudaPrinter::code(tile::Value value) {
  if (const auto known = codes_.find(value); known != codes_.end()) return known->second;
  const bool is_held = earlier_ != nullptr && earlier_->codes_.contains(value) && from_memory_.contains(value);
  Code computed = is_held ? earlier_->hold(value) : compute(lanes_.statement_of(value));
  return codes_[value] = std::move(computed);
}

CudaPrinter::Code CudaPrinter::place_for(const std::vector<tile::Value>& values) {
  Code place;
  for (const tile::Value value : values) {
    place.varies |= code(value).varies;
    place.stage = std::max(place.stage, code(value).stage);
  }
  return place;
}

std::string CudaPrinter::text_in(size_t position, tile::Value value) {
  const Code& own = code(value);
  const Statement& statement = lanes_.statement_of(value);
  if (!own.varies || own.stage == position || statement.as<tile::Lanes>() != nullptr ||
      statement.as<tile::Given>() != nullptr) {
    return own.text;
  }
  std::string& array = arrays_[value];
  if (array.empty()) {
    array = fresh("all");
    stage(own.stage).before += fmt::format("    {} {}[{}];\n", held_type(info(value).dtype), array, tile_[0]);
    line(own, fmt::format("{}[lane] = {};", array, own.text));
  }
  return array + "[lane]";
}

std::string CudaPrinter::text_in(size_t position, const Index& index) {
  const bool is_wide = tile::needs_64_bits(index);
  std::string text;
  const auto add = [&](std::string atom, Extent factor) {
    const bool is_negative = factor.factor() < 0;
    if (is_negative) factor = -factor;
    if (atom.empty() || factor != 1) atom += (atom.empty() ? "" : " * ") + problem_.number(factor);
    text += (text.empty() ? (is_negative ? "-" : "") : (is_negative ? " - " : " + ")) + atom;
  };
  for (const Index::Term& term : index.terms()) {
    std::string atom;
    Extent factor = term.factor;
    if (term.dividend) {
      atom = fmt::format("{}({}, {})", term.kind == Index::Kind::Quotient ? "quotient" : "rest",
                         text_in(position, *term.dividend), problem_.number(term.size));
    } else if (term.kind == Index::Kind::Variable) {
      const auto* given = lanes_.statement_of(term.variable).as<tile::Given>();
      const bool is_whole = given != nullptr && is_multiple(factor, given->divisor);
      atom = is_whole ? given->name : text_in(position, term.variable);
      if (is_whole) factor /= given->divisor;
    }
    add(is_wide && !atom.empty() ? "i64(" + atom + ")" : atom, factor);
  }
  if (index.constant() != 0 || text.empty()) add("", index.constant());
  return text;
}

CudaPrinter::Code CudaPrinter::defined(tile::Value value, Code expression) {
  const tile::ValueInfo& it = info(value);
  const char* fallback = it.dtype == DType::Bool ? "mask" : (is_float(it.dtype) ? "value" : "index");
  expression.text = define(held_type(it.dtype), it.name.empty() ? fallback : it.name, expression);
  return expression;
}

CudaPrinter::Code CudaPrinter::compute(const Statement& statement) {
  const tile::Value value = statement.result;
  const tile::ValueInfo& result = info(value);
  if (const auto* constant = statement.as<tile::Constant>())
    return {cuda_literal(constant->value, compute_type(result.dtype))};
  if (const auto* size = statement.as<tile::SizeOf>()) {
    const std::string text = problem_.number(size->extent);
    return {spelled(size->extent) == spelled_whole(size->extent) ? text : "(" + text + ")"};
  }
  if (const auto* given = statement.as<tile::Given>()) {
    if (!result.shape.empty()) return {given->name + (tile_[0] > 1 ? "[lane]" : "[0]"), tile_[0] > 1};
    return {given->divisor == 1 ? given->name : fmt::format("quotient({}, {})", given->name, given->divisor)};
  }
  if (statement.as<tile::Lanes>() != nullptr) {
    if (lanes_.varies(value)) return {"lane", true};
    int64_t step = 1;
    for (size_t axis = 1; result.shape[axis] == 1; ++axis) step *= tile_[axis];
    const std::string thread = step == 1 ? "threadIdx.x" : fmt::format("threadIdx.x / {}", step);
    return defined(value, {fmt::format("{} % {}", thread, element_count(result.shape))});
  }
  if (const auto* applied = statement.as<tile::Apply>()) return apply(statement, applied->op);
  if (const auto* loaded = statement.as<tile::Load>()) return load(statement, *loaded);
  if (const auto* folded = statement.as<tile::Fold>()) return fold(statement, *folded);
  Code place = place_for(reads(statement));
  if (const auto* affine = statement.as<tile::Affine>()) {
    place.text = text_in(place.stage, affine->index);
    return defined(value, place);
  }
  ensure(statement.as<tile::Broadcast>() != nullptr, "a template's function is elementwise, but for its folds");
  return code(statement.operands[0]);
}

CudaPrinter::Code CudaPrinter::hold(tile::Value value) {
  const Code kept = codes_.at(value);
  const std::string field = fresh("kept");
  const std::string type = held_type(info(value).dtype);
  held_.push_back(kept.varies ? fmt::format("Pack<{}, {}> {};", type, tile_[0], field) : type + " " + field + ";");
  const std::string place = "held." + field + (kept.varies ? "[lane]" : "");
  line(kept, place + " = " + kept.text + ";");
  return {place, kept.varies};
}

CudaPrinter::Code CudaPrinter::apply(const Statement& statement, Op op) {
  const DType from = info(statement.operands.back()).dtype;
  const DType to = info(statement.result).dtype;
  std::vector<std::string> operands;
  Code place;
  if (!lanes_.varies(statement.result) &&
      std::ranges::any_of(statement.operands, [&](tile::Value value) { return lanes_.varies(value); })) {
    // A bound that the lanes pass or fail together.
    const Coordinates sides{lanes_.in_first_lane(statement.operands[0]), lanes_.in_first_lane(statement.operands[1])};
    place = place_for(variables_of(sides));
    for (const Index& side : sides) operands.push_back(text_in(place.stage, side));
  } else {
    place = place_for(statement.operands);
    for (const tile::Value operand : statement.operands) operands.push_back(text_in(place.stage, operand));
  }
  std::string& text = place.text = operands[0];
  if (op == Op::Bitcast) {
    if (is_narrow(from)) text = fmt::format("narrow<{}>({})", cuda_type(from), text);
    text = fmt::format("same_bits<{}>({})", cuda_type(to), text);
    if (is_narrow(to)) text = "widen(" + text + ")";
  } else if (op == Op::Tanh && coarse_.contains(statement.result)) {
    text = "fast_coarse_tanh(" + text + ")";
  } else if (op != Op::Cast) {
    text = cuda_operation(op, from, operands, divides_exactly_);
  } else if (is_narrow(to)) {
    text = fmt::format("rounded<{}>({})", cuda_type(to), text);
  } else if (compute_type(from) == to) {
    return place;
  } else if (is_float(from) && to != DType::Bool && byte_size(to) < 4) {
    text = "int(" + text + ")";
  }
  return defined(statement.result, place);
}

int64_t CudaPrinter::vector_lanes(const Statement& access, const Index& offset) const {
  const bool is_masked = access.operands.size() > (access.as<tile::Store>() != nullptr ? 1 : 0);
  return std::gcd(lanes_.vector_lanes(offset), is_masked ? lanes_.uniform_lanes(access.operands.back()) : 0);
}

CudaPrinter::Code CudaPrinter::load(const Statement& statement, const tile::Load& load) {
  const tile::Buffer& buffer = program_.buffers[load.buffer];
  const std::string from = problem_.pointer(buffer, false);
  std::optional<Run> run = lanes_.run_of(load.offset);
  if (run && !is_multiple(element_count(buffer.shape), run->width)) run.reset();
  std::vector<tile::Value> needed = run ? variables_of({run->start, run->place}) : load.offset.variables();
  needed.insert(needed.end(), statement.operands.begin(), statement.operands.end());
  Code element = place_for(needed);
  std::string mask = statement.operands.empty() ? "" : text_in(element.stage, statement.operands[0]);
  if (run) {
    const std::string start = text_in(element.stage, run->start);
    const std::string type = fmt::format("Pack<{}, {}>", cuda_type(buffer.dtype), run->width);
    std::string vector = fmt::format("load<{}>({} + ({}))", run->width, from, start);
    if (!mask.empty()) {
      // Where the lanes disagree, the vector is read if it lies in the tensor.
      const bool differs = lanes_.varies(statement.operands[0]);
      const std::string size = differs ? problem_.number(element_count(buffer.shape)) : "";
      vector =
          fmt::format("{} ? {} : {}{{}}", differs ? fmt::format("u64({}) < u64({})", start, size) : mask, vector, type);
      if (!differs && as_double(load.fill) == 0) mask.clear();
    }
    std::string& name = vectors_[vector];
    if (name.empty()) name = define(type, buffer.name, {vector, false, element.stage});
    element.text = fmt::format("{}[{}]", name, text_in(element.stage, run->place));
  } else if (const int64_t width = vector_lanes(statement, load.offset); width > 1) {
    // The lanes of one vector all load it, which the compiler does once.
    element.text = fmt::format("load<{0}>({1} + ({2} - lane % {0}))[lane % {0}]", width, from,
                               text_in(element.stage, load.offset));
  } else {
    element.text = fmt::format("load<1>({} + ({}))[0]", from, text_in(element.stage, load.offset));
  }
  if (is_narrow(buffer.dtype)) element.text = "widen(" + element.text + ")";
  if (!mask.empty())
    element.text = fmt::format("{} ? {} : {}", mask, element.text, cuda_literal(load.fill, compute_type(buffer.dtype)));
  return defined(statement.result, element);
}

CudaPrinter::Code CudaPrinter::fold(const Statement& statement, const tile::Fold& fold) {
  const tile::ValueInfo& result = info(statement.result);
  const std::string type = cuda_type(result.dtype);
  const auto merged = [&](const std::string& a, const std::string& b) {
    return cuda_operation(op_of(fold.reducer), result.dtype, {a, b}, false);
  };
  Code operand = code(statement.operands[0]);
  if (fold.axis > 0) {
    const int64_t step = element_count(std::span(tile_).subspan(1, fold.axis - 1));
    operand.text = fmt::format("across_lanes<{}, {}>({}, []({} a, {} b) {{ return {}; }})", tile_[fold.axis], step,
                               operand.text, type, type, merged("a", "b"));
    return defined(statement.result, operand);
  }
  const std::string total = fresh(result.name.empty() ? "folded" : result.name);
  stage(operand.stage).before += fmt::format("    {} {} = 0;\n", type, total);
  operand.varies = true;
  line(operand, fmt::format("{} = lane == 0 ? {} : {};", total, operand.text, merged(total, operand.text)));
  return {total, false, operand.stage + 1};
}

tile::Value CudaPrinter::unrounded(tile::Value value) const {
  const Statement& statement = lanes_.statement_of(value);
  const auto* cast = statement.as<tile::Apply>();
  const bool rounds = cast != nullptr && cast->op == Op::Cast && is_narrow(info(value).dtype) &&
                      info(statement.operands[0]).dtype == DType::Float32;
  const bool is_held = earlier_ != nullptr && earlier_->codes_.contains(value);
  return rounds && !is_held ? statement.operands[0] : value;
}

void CudaPrinter::store(const Statement& statement, const tile::Store& store) {
  const tile::Buffer& buffer = program_.buffers[store.buffer];
  const std::string to = problem_.pointer(buffer, true);
  const bool is_masked = statement.operands.size() > 1;
  const int64_t width = vector_lanes(statement, store.offset);
  const bool is_whole = width > 1 && width == tile_[0];
  const Index offset = is_whole ? lanes_.in_first_lane(store.offset) : store.offset;
  const tile::Value stored = unrounded(statement.operands[0]);
  std::vector<tile::Value> needed = offset.variables();
  needed.push_back(stored);
  if (is_masked) needed.push_back(statement.operands[1]);
  Code place = place_for(needed);
  const std::string value = text_in(place.stage, stored);
  const std::string mask = is_masked ? text_in(place.stage, statement.operands[1]) : "";
  if (width == 1) {
    const std::string narrowed =
        is_narrow(buffer.dtype) ? fmt::format("narrow<{}>({})", cuda_type(buffer.dtype), value) : value;
    return line(place, guarded(mask, fmt::format("{}[{}] = {};", to, text_in(place.stage, offset), narrowed)));
  }
  const std::string pack = fresh(buffer.name);
  const std::string position = is_whole ? "lane" : fmt::format("lane % {}", width);
  stage(place.stage).before += fmt::format("    Pack<{}, {}> {};\n", held_type(buffer.dtype), width, pack);
  place.varies = true;
  line(place, fmt::format("{}[{}] = {};", pack, position, value));
  place.varies = !is_whole;
  const std::string is_last = is_whole ? "" : fmt::format("{} == {}{}", position, width - 1, is_masked ? " && " : "");
  line(place,
       guarded(is_last + mask, fmt::format("store{}({} + ({}), {});", is_narrow(buffer.dtype) ? "_rounded" : "", to,
                                           text_in(place.stage, is_whole ? offset : offset - (width - 1)), pack)));
}

void CudaPrinter::print_effects() {
  // All that is stored is computed first, as it may be read from where a store goes.
  for (const Statement& statement : program_.body) {
    if (statement.result < 0) code(unrounded(statement.operands[0]));
  }
  for (const Statement& statement : program_.body) {
    if (const auto* stored = statement.as<tile::Store>()) store(statement, *stored);
    if (statement.as<tile::Assert>() == nullptr) continue;
    const Code holds = code(statement.operands[0]);
    line(holds, fmt::format("assert({} || !\"index out of range\");", holds.text));
  }
}

void CudaPrinter::collect(tile::Value value, const std::string& name, bool is_narrowed) {
  Code element = code(is_narrowed ? unrounded(value) : value);
  element.varies = tile_[0] > 1;
  stage(element.stage).before += fmt::format("    Pack<float, {}> {};\n", tile_[0], name);
  line(element, fmt::format("{}[{}] = {};", name, element.varies ? "lane" : "0", element.text));
}

std::string CudaPrinter::text() const {
  std::string text;
  for (const Stage& each : stages_) {
    text += each.before;
    if (!each.inside.empty())
      text += fmt::format("#pragma unroll\n    for (int lane = 0; lane < {}; ++lane) {{\n{}    }}\n", tile_[0],
                          each.inside);
    text += each.after;
  }
  return text;
}

}  // namespace kw
