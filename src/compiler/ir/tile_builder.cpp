#include "compiler/ir/tile_builder.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace kw::tile {

namespace {

/// x / d + c < limit is x < (limit - c) * d, which needs no division.
Bound without_quotient(const Bound& bound) {
  const Index& value = bound.value;
  if (value.terms().size() != 1 || value.range().low < 0) return bound;
  const Index::Term& term = value.terms()[0];
  if (term.kind != Index::Kind::Quotient || term.factor != 1) return bound;
  const std::optional<Extent> limit = (Index(bound.limit) - value.constant()).as_extent();
  return limit ? Bound{*term.dividend, *limit * term.size} : bound;
}

bool mark_needed(const std::vector<Statement>& body, std::vector<bool>& needed, bool& changed) {
  const auto need = [&](Value value) {
    changed = changed || !needed[value];
    needed[value] = true;
  };
  bool any = false;
  for (auto it = body.rbegin(); it != body.rend(); ++it) {
    if (const Loop* loop = it->as<Loop>()) {
      for (const Carried& carried : loop->carried) {
        if (!needed[carried.last] && !needed[carried.current]) continue;
        for (const Value value : {carried.initial, carried.current, carried.next, it->result}) need(value);
      }
      if (mark_needed(loop->body, needed, changed)) need(it->result);
    }
    if (it->result >= 0 && !needed[it->result]) continue;
    any = true;
    for (const Value read : it->as<Loop>() != nullptr ? it->operands : reads(*it)) need(read);
  }
  return any;
}

void drop_unneeded(std::vector<Statement>& body, const std::vector<bool>& needed) {
  std::erase_if(body, [&](const Statement& statement) { return statement.result >= 0 && !needed[statement.result]; });
  for (Statement& statement : body) {
    if (Loop* loop = std::get_if<Loop>(&statement.instruction)) {
      std::erase_if(loop->carried, [&](const Carried& carried) { return !needed[carried.current]; });
      drop_unneeded(loop->body, needed);
    }
  }
}

}  // namespace

Value Builder::name(Value value, const std::string& name) {
  if (program_.values[value].name.empty() && !constants_.contains(value)) program_.values[value].name = name;
  return value;
}

int Builder::buffer(Buffer buffer) {
  program_.buffers.push_back(std::move(buffer));
  return static_cast<int>(program_.buffers.size()) - 1;
}

Value Builder::new_value(ValueInfo info, size_t depth) {
  program_.values.push_back(std::move(info));
  depths_.push_back(depth);
  return static_cast<Value>(depths_.size()) - 1;
}

Value Builder::add(Instruction instruction, std::vector<Value> operands, DType dtype, FixedShape shape) {
  Statement statement{std::move(instruction), std::move(operands)};
  size_t depth = 0;
  for (size_t level = 0; level < scopes_.size(); ++level) {
    if (scopes_[level].may_not_run && statement.as<Constant>() == nullptr) depth = level;
  }
  for (const Value read : reads(statement)) depth = std::max(depth, depths_[read]);
  ensure(depth < scopes_.size(), "a value is used after its loop");
  const std::string key = fmt::format("{}|{}|{}|{}", to_string(statement.instruction), join_numbers(statement.operands),
                                      name_of(dtype), join_numbers(shape));
  Scope& scope = scopes_[depth];
  if (const auto found = scope.known.find(key); found != scope.known.end()) return found->second;
  if (statement.as<Store>() == nullptr && statement.as<Assert>() == nullptr)
    statement.result = new_value({dtype, std::move(shape), {}}, depth);
  scope.known[key] = statement.result;
  return std::get<Loop>(scope.loop.instruction).body.emplace_back(std::move(statement)).result;
}

FixedShape Builder::joint_shape(const std::vector<Value>& values) const {
  FixedShape joint;
  for (const Value value : values) {
    const FixedShape& shape = (*this)[value].shape;
    if (joint.empty()) joint = shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) joint.at(axis) = std::max(joint.at(axis), shape[axis]);
  }
  return joint;
}

Index Builder::program_id(Extent grid) {
  program_.grid = grid;
  return as_index(name(add(ProgramId{}, {}, DType::Int32, {}), "program"), grid);
}

Index Builder::lanes(int64_t size, int axis, int rank, const std::string& name) {
  FixedShape shape(rank, 1);
  shape[axis] = size;
  if (size == 1) return {};
  return as_index(*lanes_.insert(this->name(add(Lanes{}, {}, DType::Int32, shape), name)).first, size);
}

Index Builder::linear(const Index& index) {
  Index result = index.constant();
  for (Index::Term term : index.terms()) {
    if (term.kind == Index::Kind::Variable) {
      result = result + Index::of(term);
      continue;
    }
    if (term.kind == Index::Kind::Size) {
      const bool is_negative = term.factor.factor() < 0;
      const Index size = as_index(number(is_negative ? -term.factor : term.factor), Extent::unbounded());
      result = is_negative ? result - size : result + size;
      continue;
    }
    const Extent factor = std::exchange(term.factor, 1);
    const Extent extent = Index::of(term).end();
    const Extent end = term.dividend->end();
    // With run-time sizes it may be, in lanes that are all masked.
    ensure(end.factor() > 0 || !index.is_fixed(), "a dividend is not negative");
    term.dividend = std::make_shared<const Index>(as_index(affine(*term.dividend), is_at_most(end, 1) ? 2 : end));
    const Index atom = Index::of(term);
    const Value value = add(Affine{atom}, {}, needs_64_bits(atom) ? DType::Int64 : (*this)[atom.variables()[0]].dtype,
                            joint_shape(atom.variables()));
    result = result + as_index(value, extent) * factor;
  }
  return result;
}

Value Builder::affine(const Index& index) {
  const Index flat = linear(index);
  if (flat.as_variable() >= 0) return flat.as_variable();
  const std::vector<int> variables = flat.variables();
  const bool wide = needs_64_bits(flat) || std::any_of(variables.begin(), variables.end(), [&](Value variable) {
                      return (*this)[variable].dtype == DType::Int64;
                    });
  const DType dtype = wide ? DType::Int64 : DType::Int32;
  return flat.is_constant() ? constant(flat.constant(), dtype) : add(Affine{flat}, {}, dtype, joint_shape(variables));
}

Index Builder::named(const Index& index, const std::string& name) {
  return index.is_constant() ? index : as_index(this->name(affine(index), name), index.end());
}

std::optional<Value> Builder::holds(const std::vector<Bound>& bounds) {
  std::vector<Value> tests;
  for (const Bound& given : bounds) {
    if (given.always_holds()) continue;
    if (given.never_holds()) return constant(int64_t{0}, DType::Bool);
    const Bound bound = without_quotient(given);
    const Value value = affine(bound.value);
    if (bound.value.range().low < 0) tests.push_back(apply(Op::Le, {constant_like(value, int64_t{0}), value}));
    if (!bound.value.stays_below(bound.limit))
      tests.push_back(apply(Op::Lt, {value, number(bound.limit, (*this)[value].dtype)}));
  }
  // Tests of one shape are joined first, so that the fewest are made on a whole tile.
  std::sort(tests.begin(), tests.end(), [&](Value a, Value b) {
    return std::tie((*this)[a].shape, depths_[a], a) < std::tie((*this)[b].shape, depths_[b], b);
  });
  tests.erase(std::unique(tests.begin(), tests.end()), tests.end());
  std::optional<Value> all;
  for (size_t next = 0; next < tests.size();) {
    Value alike = tests[next++];
    while (next < tests.size() && (*this)[tests[next]].shape == (*this)[alike].shape) {
      alike = apply(Op::And, {alike, tests[next++]});
    }
    all = all ? apply(Op::And, {*all, alike}) : alike;
  }
  return all;
}

Value Builder::constant(Scalar value, DType dtype, FixedShape shape) {
  if (is_float(dtype)) {
    value = as_double(value);
  } else if (dtype == DType::Bool) {
    value = int64_t{as_double(value) != 0 ? 1 : 0};
  } else if (std::holds_alternative<double>(value)) {
    value = static_cast<int64_t>(as_double(value));
  }
  const Value result = add(Constant{value}, {}, dtype, std::move(shape));
  constants_[result] = value;
  return result;
}

Value Builder::number(Extent value, DType dtype) {
  return is_run_time(value) ? cast(add(SizeOf{value}, {}, DType::Int32, {}), dtype) : constant(fixed(value), dtype);
}

bool Builder::is_constant(Value value, double number) const {
  const auto found = constants_.find(value);
  return found != constants_.end() && as_double(found->second) == number && (*this)[value].shape.empty();
}

Value Builder::apply(Op op, std::vector<Value> operands) {
  for (Value& operand : operands) operand = cast(operand, compute_type((*this)[operand].dtype));
  if (op == Op::Add && is_constant(operands[0], 0)) return operands[1];
  if ((op == Op::Add || op == Op::Sub) && is_constant(operands[1], 0)) return operands[0];
  if (op == Op::Mul && is_constant(operands[0], 1)) return operands[1];
  if (op == Op::Mul && is_constant(operands[1], 1)) return operands[0];
  const DType dtype = is_comparison(op) ? DType::Bool : (*this)[operands.back()].dtype;
  FixedShape shape = joint_shape(operands);
  return add(Apply{op}, std::move(operands), dtype, std::move(shape));
}

Value Builder::cast(Value value, DType dtype) {
  if ((*this)[value].dtype == dtype) return value;
  if (dtype == DType::Int32 && widened_from_.contains(value)) return widened_from_.at(value);
  const Value result = add(Apply{Op::Cast}, {value}, dtype, (*this)[value].shape);
  if (dtype == DType::Int64 && (*this)[value].dtype == DType::Int32) widened_from_[result] = value;
  return result;
}

Value Builder::bitcast(Value value, DType dtype) {
  return add(Apply{Op::Bitcast}, {value}, dtype, (*this)[value].shape);
}

Value Builder::masked(std::optional<Value> mask, Value value, Scalar fill) {
  return mask && !is_constant(value, as_double(fill)) ? apply(Op::Where, {*mask, value, constant_like(value, fill)})
                                                      : value;
}

Value Builder::load(int buffer, const Coordinates& at, const std::vector<Bound>& bounds, Scalar fill, Reuse reuse) {
  const Buffer& source = program_.buffers[buffer];
  const Index offset = linear(flatten(at, source.shape));
  std::vector<Value> operands;
  if (const auto mask = holds(bounds)) operands.push_back(name(*mask, "mask"));
  std::vector<Value> spanned = offset.variables();
  spanned.insert(spanned.end(), operands.begin(), operands.end());
  return add(Load{buffer, offset, fill, reuse}, operands, source.dtype, joint_shape(spanned));
}

void Builder::store(int buffer, const Coordinates& at, const std::vector<Bound>& bounds, Value value) {
  const Buffer& target = program_.buffers[buffer];
  const Index offset = linear(flatten(at, target.shape));
  std::vector<Value> operands{cast(value, target.dtype)};
  if (const auto mask = holds(bounds)) operands.push_back(name(*mask, "mask"));
  add(Store{buffer, offset}, operands, target.dtype, {});
}

void Builder::scatter(int buffer, const Coordinates& at, Value mask, Value value, std::optional<Reducer> reducer) {
  const Buffer& target = program_.buffers[buffer];
  Statement store{Store{buffer, linear(flatten(at, target.shape)), reducer},
                  {cast(value, target.dtype), name(mask, "mask")}};
  innermost().body.push_back(std::move(store));
}

Value Builder::dot(Value a, Value b, std::optional<Value> addend, Precision precision, bool in_thirds) {
  std::vector<Value> operands{a, b};
  if (addend) operands.push_back(*addend);
  return add(Dot{precision, in_thirds}, operands, compute_type((*this)[a].dtype),
             {(*this)[a].shape[0], (*this)[b].shape[1]});
}

Value Builder::rounded_add(Value a, Value b) {
  return add(RoundedAdd{}, {a, b}, (*this)[a].dtype, joint_shape({a, b}));
}

Value Builder::fold(Reducer reducer, Value value, int axis) {
  FixedShape shape = (*this)[value].shape;
  shape.at(axis) = 1;
  if (element_count(shape) == 1) shape.clear();
  const DType dtype = compute_type((*this)[value].dtype);
  // Targets widen narrow integers as they reduce, so that is spelled out.
  const DType wide = byte_size(dtype) < 4 ? DType::Int32 : dtype;
  return cast(add(Fold{reducer, axis}, {cast(value, wide)}, wide, shape), dtype);
}

Value Builder::prefix(Reducer reducer, Value value, int axis) {
  const DType dtype = compute_type((*this)[value].dtype);
  const DType wide = byte_size(dtype) < 4 ? DType::Int32 : dtype;
  return cast(add(Prefix{reducer, axis}, {cast(value, wide)}, wide, (*this)[value].shape), dtype);
}

Value Builder::largest(Value keys, int64_t count) {
  FixedShape shape = (*this)[keys].shape;
  shape.back() = count;
  return add(Largest{}, {keys}, (*this)[keys].dtype, std::move(shape));
}

Value Builder::reshape(Value value, FixedShape shape) {
  return shape == (*this)[value].shape ? value : add(Reshape{}, {value}, (*this)[value].dtype, std::move(shape));
}

Value Builder::permute(Value value, const std::vector<int>& order) {
  if (std::is_sorted(order.begin(), order.end())) return value;
  FixedShape shape;
  for (const int axis : order) shape.push_back((*this)[value].shape[axis]);
  return add(Permute{order}, {value}, (*this)[value].dtype, shape);
}

Value Builder::broadcast(Value value, const FixedShape& shape) {
  const ValueInfo info = (*this)[value];
  if (element_count(shape) == 1 && info.shape.empty()) return value;
  FixedShape joint = info.shape.empty() ? shape : info.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) joint[axis] = std::max(joint[axis], shape[axis]);
  if (joint == info.shape) return value;
  if (constants_.contains(value)) return constant(constants_[value], info.dtype, joint);
  return add(Broadcast{}, {value}, info.dtype, joint);
}

Index Builder::open_loop(Value count, Extent extent, const std::string& name, LoopOptions options) {
  const Value counter = new_value({DType::Int32, {}, name}, scopes_.size());
  scopes_.push_back({{Loop{{}, {}, options.unroll}, {count}, counter}, {}, options.may_not_run});
  return as_index(counter, extent);
}

Value Builder::carry(Value initial, const std::string& name) {
  ValueInfo info = (*this)[initial];
  info.name = name;
  const Value current = new_value(info, scopes_.size() - 1);
  innermost().carried.push_back({initial, current, -1, new_value(info, scopes_.size() - 2)});
  return current;
}

void Builder::set_next(Value current, Value next) {
  for (Carried& carried : innermost().carried) {
    if (carried.current == current) carried.next = next;
  }
}

std::vector<Value> Builder::close_loop() {
  std::vector<Value> last;
  for (const Carried& carried : innermost().carried) last.push_back(carried.last);
  Statement loop = std::move(scopes_.back().loop);
  scopes_.pop_back();
  innermost().body.push_back(std::move(loop));
  return last;
}

Program Builder::finish(const std::vector<Value>& results) && {
  ensure(scopes_.size() == 1, "every loop is closed");
  program_.body = std::move(innermost().body);
  std::vector<bool> needed(program_.values.size());
  for (const Value result : results) needed[result] = true;
  for (bool changed = true; std::exchange(changed, false);) mark_needed(program_.body, needed, changed);
  drop_unneeded(program_.body, needed);
  return std::move(program_);
}

}  // namespace kw::tile
