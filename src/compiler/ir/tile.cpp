#include "compiler/ir/tile.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "compiler/ir/operations.h"

namespace kw::tile {

namespace {

std::string value_text(int value) { return fmt::format("%{}", value); }

std::string place_text(int buffer, const Index& offset) {
  return fmt::format("@{}[{}]", buffer, offset.str(value_text));
}

struct InstructionText {
  std::string operator()(const ProgramId&) const { return "program_id"; }
  std::string operator()(const Given& it) const { return fmt::format("given {} / {}", it.name, it.divisor); }
  std::string operator()(const Lanes&) const { return "lanes"; }
  std::string operator()(const Constant& it) const { return "constant " + kw::to_string(it.value); }
  std::string operator()(const SizeOf& it) const { return "size " + spelled(it.extent); }
  std::string operator()(const Affine& it) const { return "affine " + it.index.str(value_text); }
  std::string operator()(const Apply& it) const { return std::string(name_of(it.op)); }
  std::string operator()(const Load& it) const {
    return fmt::format("load {} else {}", place_text(it.buffer, it.offset), kw::to_string(it.fill));
  }
  std::string operator()(const Store& it) const {
    return fmt::format("{} {}", it.reducer ? name_of(*it.reducer) : "store", place_text(it.buffer, it.offset));
  }
  std::string operator()(const Await&) const { return "await"; }
  std::string operator()(const Dot& it) const {
    return fmt::format("dot {}{}", name_of(it.precision), it.in_thirds ? " in thirds" : "");
  }
  std::string operator()(const RoundedAdd&) const { return "rounded_add"; }
  std::string operator()(const Fold& it) const { return fmt::format("fold {} {}", name_of(it.reducer), it.axis); }
  std::string operator()(const Prefix& it) const { return fmt::format("prefix {} {}", name_of(it.reducer), it.axis); }
  std::string operator()(const Largest&) const { return "largest"; }
  std::string operator()(const Reshape&) const { return "reshape"; }
  std::string operator()(const Broadcast&) const { return "broadcast"; }
  std::string operator()(const Permute& it) const { return "permute " + join_numbers(it.order); }
  std::string operator()(const Barrier&) const { return "barrier"; }
  std::string operator()(const Assert&) const { return "assert"; }
  std::string operator()(const Loop&) const { return "loop"; }
};

void print(const Program& program, const std::vector<Statement>& body, const std::string& indent, std::string& text) {
  for (const Statement& statement : body) {
    text += indent;
    if (statement.result >= 0) {
      const ValueInfo& info = program.values[statement.result];
      text += fmt::format("%{}: {}[{}] = ", statement.result, name_of(info.dtype), join_numbers(info.shape));
    }
    text += fmt::format("{} ({})\n", to_string(statement.instruction), join(statement.operands, ", ", value_text));
    if (const Loop* loop = statement.as<Loop>()) {
      print(program, loop->body, indent + "  ", text);
      for (const Carried& it : loop->carried) {
        text += fmt::format("{}  carry %{} from %{} by %{} to %{}\n", indent, it.current, it.initial, it.next, it.last);
      }
    }
  }
}

bool broadcasts_to(const FixedShape& from, const FixedShape& to) {
  return from.empty() || std::equal(from.begin(), from.end(), to.begin(), to.end(),
                                    [](int64_t a, int64_t b) { return a == 1 || a == b; });
}

void verify_shapes(const Program& program, const Statement& statement) {
  if (statement.result < 0 || statement.as<Loop>() != nullptr) return;
  const FixedShape& shape = program.values[statement.result].shape;
  const auto operand = [&](size_t position) { return program.values[statement.operands.at(position)].shape; };
  ensure(std::has_single_bit(static_cast<uint64_t>(element_count(shape))), "a tile's size is a power of two");
  if (statement.as<Dot>() != nullptr) {
    ensure(operand(0).size() == 2 && operand(1).size() == 2 && operand(0)[1] == operand(1)[0], "a dot's tiles agree");
  } else if (statement.as<Reshape>() != nullptr || statement.as<Permute>() != nullptr) {
    ensure(element_count(operand(0)) == element_count(shape), "a reshape keeps a tile's size");
  } else if (statement.as<Fold>() == nullptr && statement.as<Largest>() == nullptr) {
    for (const Value read : reads(statement)) {
      ensure(broadcasts_to(program.values[read].shape, shape), "an operand broadcasts to its result");
    }
  }
}

void verify_scope(const Program& program, const std::vector<Statement>& body, std::vector<bool>& defined) {
  for (const Statement& statement : body) {
    for (const Value read : reads(statement)) ensure(defined.at(read), "a value is defined before it is used");
    verify_shapes(program, statement);
    const Loop* loop = statement.as<Loop>();
    if (loop == nullptr) {
      if (statement.result >= 0) defined[statement.result] = true;
      continue;
    }
    std::vector<bool> inside = defined;
    inside[statement.result] = true;
    for (const Carried& it : loop->carried) inside[it.current] = true;
    verify_scope(program, loop->body, inside);
    for (const Carried& it : loop->carried) {
      const ValueInfo& initial = program.values[it.initial];
      const ValueInfo& next = program.values.at(it.next);
      ensure(inside[it.next] && initial.shape == next.shape && initial.dtype == next.dtype, "a loop keeps its types");
      defined[it.last] = true;
    }
  }
}

/// The index that a statement evaluates, or null.
const Index* index_in(const Statement& statement) {
  if (const auto* affine = statement.as<Affine>()) return &affine->index;
  if (const auto* load = statement.as<Load>()) return &load->offset;
  const auto* store = statement.as<Store>();
  return store != nullptr ? &store->offset : nullptr;
}

void add_sizes(const std::vector<Statement>& body, std::vector<Extent>& names) {
  for (const Statement& statement : body) {
    if (const Index* index = index_in(statement)) index->add_size_names(names);
    if (const auto* size = statement.as<SizeOf>()) add_size_names(size->extent, names);
    if (const auto* loop = statement.as<Loop>()) add_sizes(loop->body, names);
  }
}

bool rounds_to_integers(const Program& program, const std::vector<Statement>& body) {
  return std::any_of(body.begin(), body.end(), [&](const Statement& statement) {
    if (const auto* loop = statement.as<Loop>()) return rounds_to_integers(program, loop->body);
    const auto* apply = statement.as<Apply>();
    if (apply == nullptr || !is_float(program.values[statement.operands[0]].dtype)) return false;
    return (apply->op == Op::Cast && !is_float(program.values[statement.result].dtype)) ||
           info_of(apply->op).has(OpInfo::kRounds);
  });
}

}  // namespace

bool rounds_to_integers(const Program& program) { return rounds_to_integers(program, program.body); }

std::vector<Value> reads(const Statement& statement) {
  std::vector<Value> found = statement.operands;
  if (const Index* index = index_in(statement)) {
    for (const int variable : index->variables()) found.push_back(variable);
  }
  if (const auto* loop = statement.as<Loop>()) {
    for (const Carried& carried : loop->carried) found.push_back(carried.initial);
  }
  return found;
}

bool needs_64_bits(const Index& index) {
  int64_t reach = std::abs(index.constant());
  for (const Index::Term& term : index.terms()) {
    if (term.dividend && needs_64_bits(*term.dividend)) return true;
    Index::Term atom = term;
    atom.factor = 1;
    reach += std::abs(term.factor.factor()) * (Index::of(atom).end().factor() - 1);
  }
  return reach > std::numeric_limits<int32_t>::max();
}

std::string to_string(const Instruction& instruction) { return std::visit(InstructionText{}, instruction); }

std::string to_string(const Program& program) {
  std::string text =
      fmt::format("grid {}, {} warps, {} stages\n", spelled(program.grid), program.warps, program.stages);
  for (size_t position = 0; position < program.buffers.size(); ++position) {
    const Buffer& buffer = program.buffers[position];
    text += fmt::format("@{}: {}[{}]\n", position, name_of(buffer.dtype), spelled(buffer.shape));
  }
  print(program, program.body, "", text);
  return text;
}

std::vector<Extent> sizes_of(const Program& program) {
  std::vector<Extent> names;
  add_sizes(program.body, names);
  return names;
}

void verify(const Program& program) {
  ensure(program.grid.factor() >= 1 && program.grid.factor() <= std::numeric_limits<int32_t>::max(),
         "a grid fits 31 bits");
  std::vector<bool> defined(program.values.size());
  verify_scope(program, program.body, defined);
}

}  // namespace kw::tile
