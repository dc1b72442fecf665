#include "compiler/host/program.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace kw::host {

namespace {

void verify_repeat(const Program& program, const Statement& statement, const Repeat& repeat) {
  const Function& function = program.function(repeat.function);
  const auto count = [&](Passing passing) { return std::ranges::count(repeat.arguments, passing); };
  const auto returned = std::ssize(function.body.back().operands);
  ensure(repeat.turns > 1 && repeat.arguments.size() == function.parameters.size() &&
             std::ssize(statement.operands) == std::ssize(repeat.arguments) + count(Passing::Each) * (repeat.turns - 1),
         "a loop has each of its function's arguments for every turn");
  ensure(count(Passing::Carried) <= returned &&
             std::ssize(statement.results) == returned + std::ssize(repeat.collected) &&
             std::ranges::all_of(repeat.collected, [&](int position) { return position < returned; }),
         "a loop carries and collects only what its function returns");
}

void verify_run(const Program& program, const Statement& statement, const Run& run) {
  const Function& function = program.function(run.function);
  ensure(statement.operands.size() == function.parameters.size() + (run.has_watch ? 1 : 0) &&
             statement.results.size() == function.body.back().operands.size(),
         "the launches get their arguments and give their results");
  ensure(run.overwritten <= run.tensors && !(run.watches_meanwhile && run.overwritten > 0),
         "nothing is overwritten before the module is checked");
}

void verify_function(const Program& program, const Function& function) {
  std::set<Variable> defined;
  const auto define = [&](Variable variable) {
    ensure(variable >= 0 && variable < std::ssize(program.variables) && defined.insert(variable).second,
           "a variable of the host is defined once");
  };
  std::ranges::for_each(function.parameters, define);
  for (const Statement& statement : function.body) {
    for (const Operand& operand : statement.operands)
      ensure(operand.variable < 0 || defined.contains(operand.variable), "the host defines a variable before its use");
    std::ranges::for_each(statement.results, define);
    ensure((statement.as<Return>() != nullptr) == (&statement == &function.body.back()), "a return ends a function");
    if (const auto* repeat = statement.as<Repeat>()) verify_repeat(program, statement, *repeat);
    if (const auto* run = statement.as<Run>()) verify_run(program, statement, *run);
    if (const auto* keep = statement.as<Keep>())
      ensure(keep->names.size() + 1 == statement.operands.size(), "each tensor on a shelf has a name");
  }
}

}  // namespace

Variable Program::add(VariableInfo variable) {
  variables.push_back(std::move(variable));
  return static_cast<Variable>(variables.size()) - 1;
}

const Function& Program::function(const std::string& name) const {
  const auto found = std::ranges::find(functions, name, &Function::name);
  ensure(found != functions.end() && !found->body.empty(), "the host calls only functions that it has");
  return *found;
}

bool is_progression(std::span<const Operand> operands) {
  const Operand& first = operands[0];
  const Operand& second = operands[1];
  if (first.path.size() != second.path.size()) return false;
  for (size_t turn = 1; turn < operands.size(); ++turn) {
    const auto moved = [&](int64_t from, int64_t next) { return from + static_cast<int64_t>(turn) * (next - from); };
    Operand expected = first;
    expected.number = moved(first.number, second.number);
    for (size_t i = 0; i < first.path.size(); ++i) {
      if (first.path[i].is_index()) expected.path[i].index = moved(first.path[i].index, second.path[i].index);
    }
    if (operands[turn] != expected) return false;
  }
  return true;
}

size_t neighbours_in_list(const Program& program, std::span<const Operand> operands) {
  const Operand& first = operands[0];
  if (first.variable < 0 || program.variables[first.variable].holds != Holds::Turns || first.path.size() != 1) return 1;
  size_t count = 1;
  for (Operand next = first; count < operands.size(); ++count) {
    ++next.path[0].index;
    if (operands[count] != next) break;
  }
  return count;
}

void verify(const Program& program) {
  for (const Function& function : program.functions) verify_function(program, function);
}

}  // namespace kw::host
