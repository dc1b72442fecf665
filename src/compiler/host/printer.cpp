#include "compiler/host/printer.h"

#include <fmt/args.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "compiler/host/python.h"

namespace kw::host {

namespace {

using Texts = std::vector<std::string>;

std::string filled_in(const std::string& pattern, const Texts& values) {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& value : values) arguments.push_back(value);
  arguments.push_back(fmt::arg("device", "device"));
  return fmt::vformat(pattern, arguments);
}

/// A loop's variable, which runs through `first`, `first + step`, ...
struct Counter {
  std::string name;
  int64_t first = 0;
  int64_t step = 1;

  /// Python for a number that is `from` in the first turn and `next` in the second.
  std::string text(int64_t from, int64_t next) const {
    const int64_t factor = (next - from) / step;
    const int64_t rest = from - factor * first;
    if (factor == 0) return std::to_string(from);
    const std::string term = std::abs(factor) == 1 ? name : fmt::format("{} * {}", std::abs(factor), name);
    if (factor < 0) return fmt::format("{} - {}", rest, term);
    return rest == 0 ? term : fmt::format("{} {} {}", term, rest < 0 ? '-' : '+', std::abs(rest));
  }
};

/// The numbers that change along a progression: each in the first turn, and in the second.
std::vector<std::pair<int64_t, int64_t>> moving_numbers(std::span<const Operand> turns) {
  std::vector<std::pair<int64_t, int64_t>> numbers{{turns[0].number, turns[1].number}};
  for (size_t i = 0; i < turns[0].path.size(); ++i)
    numbers.emplace_back(turns[0].path[i].index, turns[1].path[i].index);
  std::erase_if(numbers, [](const auto& it) { return it.first == it.second; });
  return numbers;
}

class FunctionPrinter {
 public:
  FunctionPrinter(const Program& program, const Function& function, Identifiers taken, Python& out)
      : program_(program), function_(function), identifiers_(std::move(taken)), out_(out) {
    for (const Statement& statement : function.body) {
      for (const Operand& operand : statement.operands) last_use_[operand.variable] = &statement;
      reserve_exact(statement.results);
      if (const auto* it = statement.as<Evaluate>()) read_by_name_.reserve_words(it->pattern);
      if (const auto* it = statement.as<Assign>()) read_by_name_.reserve_words(it->pattern);
      if (const auto* it = statement.as<Return>()) read_by_name_.reserve_words(it->pattern);
    }
    reserve_exact(function.parameters);
  }

  void print() && {
    for (size_t i = 0; function_.signature && i < program_.taken_names.size(); ++i)
      identifiers_.reserve(program_.taken_names[i]);
    Texts parameters;
    for (const Variable parameter : function_.parameters) parameters.push_back(define(parameter));
    if (function_.signature && !function_.signature->empty()) parameters.push_back(*function_.signature);
    const std::optional<std::string>& base = function_.base_class;
    out_.code += base && base->empty() ? "\n" : "\n\n";
    if (base && !base->empty()) line(fmt::format("class {0}New({0}):", *base));
    if (base) indent_ += "    ";
    if (!function_.decorator.empty()) line("@" + function_.decorator);
    out_.code += function_.signature ? fmt::format("{}def {}({}):\n", indent_, function_.name, join(parameters, ", "))
                                     : call_lines(indent_, "def " + function_.name, parameters, ":");
    indent_ += "    ";
    if (!function_.purpose.empty()) line(R"(""")" + function_.purpose + R"(""")");
    for (const Statement& statement : function_.body) print(statement);
  }

 private:
  const VariableInfo& info(Variable variable) const { return program_.variables[variable]; }
  void reserve_exact(const std::vector<Variable>& variables) {
    for (const Variable variable : variables) {
      if (info(variable).is_exact) identifiers_.reserve(info(variable).name);
    }
  }

  void line(const std::string& text) { out_.code += indent_ + text + "\n"; }

  void call(const std::string& function, const Texts& arguments) {
    out_.names.insert(function);
    out_.code += call_lines(indent_, targets() + function, arguments);
  }

  std::string path_text(const Operand& operand, const std::function<std::string(size_t step)>& index) const {
    std::string text = names_.at(operand.variable);
    for (size_t i = 0; i < operand.path.size(); ++i)
      text += operand.path[i].is_index() ? "[" + index(i) + "]" : operand.path[i].text;
    return text;
  }

  std::string text_of(const Operand& operand) const {
    if (operand.variable < 0) return std::to_string(operand.number);
    return path_text(operand, [&](size_t step) { return std::to_string(operand.path[step].index); });
  }

  /// A name is used again once what it stood for is dead, as a person would.
  std::string free_name(const std::string& wanted) {
    std::string name = wanted;
    for (int number = 2; identifiers_.is_taken(name) || !live_.insert(name).second; ++number)
      name = fmt::format("{}_{}", wanted, number);
    return name;
  }

  std::string define(Variable variable) {
    const VariableInfo& it = info(variable);
    return names_[variable] = it.is_exact ? it.name : free_name((it.holds == Holds::Turns ? "all_" : "") + it.name);
  }

  /// Gives the result the operand's name, if nothing else will read that.
  bool inherits(Variable result, const Operand& operand) {
    const auto reads = std::ranges::count(statement_->operands, operand.variable, &Operand::variable);
    const bool is_users = function_.signature && operand.variable >= 0 && info(operand.variable).is_exact &&
                          read_by_name_.is_taken(info(operand.variable).name);
    if (operand.variable < 0 || !operand.path.empty() || reads > 1 || is_users ||
        last_use_[operand.variable] != statement_)
      return false;
    live_.insert(names_[result] = names_.at(operand.variable));
    return true;
  }

  /// "a, b = ", or nothing if no result is read.
  std::string targets() const {
    return std::ranges::count(results_, "_") == std::ssize(results_) ? "" : join(results_, ", ") + " = ";
  }

  void print(const Statement& statement) {
    statement_ = &statement;
    operands_.clear();
    results_.clear();
    std::map<std::string, Variable> dying;
    for (const Operand& operand : statement.operands) {
      operands_.push_back(text_of(operand));
      if (operand.variable >= 0 && last_use_[operand.variable] == &statement)
        dying.emplace(names_.at(operand.variable), operand.variable);
    }
    const bool is_loop = statement.as<Repeat>() != nullptr;
    if (is_loop) print_loop(*statement.as<Repeat>());
    for (const auto& [name, variable] : dying) {
      if (std::ranges::count(results_, name) == 0) live_.erase(name);
    }
    if (!is_loop) {
      const bool is_same = statement.as<Contiguous>() != nullptr || statement.as<Writable>() != nullptr;
      for (const Variable result : statement.results) {
        if (!last_use_.contains(result) && !info(result).is_exact) {
          results_.emplace_back("_");
        } else {
          results_.push_back(is_same && inherits(result, statement.operands[0]) ? names_[result] : define(result));
        }
      }
      std::visit([&](const auto& operation) { write(operation); }, statement.operation);
    }
    free(dying);
  }

  void free(const std::map<std::string, Variable>& dying) {
    Texts freed;
    for (const auto& [name, variable] : dying) {
      const bool is_large = info(variable).holds == Holds::LargeTensor || info(variable).holds == Holds::Turns;
      if (is_large && !live_.contains(name) && std::ranges::count(function_.parameters, variable) == 0)
        freed.push_back(name);
    }
    if (!freed.empty() && &function_.body.back() - statement_ > 1) line("del " + join(freed, ", "));
  }

  void write(const Expect& it) { call("expect", {python_string(it.expression), it.expression, it.literal}); }
  void write(const CheckInput& it) {
    if (results_ == Texts{it.expression} || (!results_.empty() && !last_use_.contains(statement_->results[0])))
      results_.clear();
    call(program_.is_jax ? "check_array" : "checked",
         {python_string(it.label), it.expression, python_tuple(it.shape), it.dtype});
  }
  void write(const Require& it) {
    call("require", {it.condition, python_string(it.condition + (it.origin.empty() ? "" : ", as at " + it.origin))});
  }
  void write(const Watch& /*it*/) { call("watched", {operands_[0], table()}); }
  void write(const Captured& it) {
    if (results_ != Texts{it.code}) line(targets() + it.code);
  }
  void write(const Evaluate& it) { line(targets() + filled_in(it.pattern, operands_)); }
  void write(const Pick& it) { line(fmt::format("{}{}[{}]", targets(), operands_[0], it.position)); }
  void write(const CallStep& it) { call(it.function, operands_); }
  void write(const Allocate& it) {
    call("torch.empty", {python_tuple(it.shape), "dtype=" + torch_type(it.dtype), "device=" + operands_[0]});
  }
  void write(const Reshape& it) { call(operands_[0] + ".reshape", {python_tuple(it.shape)}); }
  void write(const Skip& it) {
    line(fmt::format("{}{}.view(-1)[{}{}:]", targets(), operands_[0], operands_[1],
                     it.unit == 1 ? "" : " * " + spelled(it.unit)));
  }
  void write(const Window& it) {
    const std::string start = it.further == 0 ? operands_[1] : it.further.str() + " + " + operands_[1];
    call(operands_[0] + (start == "0" ? "" : ".view(-1)[" + start + ":]") + ".as_strided",
         {python_tuple(it.shape), python_tuple(it.strides)});
  }
  void write(const Contiguous& /*it*/) { line(targets() + operands_[0] + ".contiguous()"); }
  void write(const Clone& /*it*/) { call(operands_[0] + ".clone", {"memory_format=torch.contiguous_format"}); }
  void write(const CopyInto& /*it*/) { call(operands_[0] + ".copy_", {operands_[1]}); }
  void write(const NewUpdates& /*it*/) { line(targets() + "[]"); }
  void write(const AddUpdates& /*it*/) {
    Texts pairs;
    for (size_t i = 1; i < operands_.size(); i += 2)
      pairs.push_back(fmt::format("({}, {})", operands_[i], operands_[i + 1]));
    out_.code += list_lines(indent_, operands_[0] + " += ", pairs);
  }
  void write(const Writable& /*it*/) { call("writable", operands_); }
  void write(const Overwrite& /*it*/) { call("overwrite", operands_); }
  void write(const MarkChanged& it) {
    if (it.has_watch) operands_.back() = "*" + operands_.back() + ".overwritten.values()";
    out_.code += list_lines(indent_, "torch.autograd.graph.increment_version(", operands_, ")");
  }
  void write(const Assign& it) { line(it.targets + " = " + filled_in(it.pattern, operands_)); }
  void write(const Prepare& it) { call("prepared", {it.function, operands_[0], operands_[1]}); }
  void write(const Keep& it) {
    Texts arguments;
    for (size_t i = 0; i < it.names.size(); ++i) arguments.push_back(it.names[i] + "=" + operands_[i + 1]);
    call(operands_[0] + ".keep", arguments);
  }
  void write(const Repeat& /*it*/) {}

  void write(const Run& it) {
    const auto sizes = operands_.begin() + 2 + it.tensors;
    const auto end = operands_.end() - (it.has_watch ? 1 : 0);
    const bool is_replayed = it.replay != Replay::None;
    const auto listed_up_to = [&](auto last) {
      Texts listed{it.function, operands_[0], operands_[1]};
      // Each item of the list may end a line.
      listed.insert(listed.end(), operands_.begin() + 2, last);
      if (listed.size() == 3) listed.emplace_back();
      listed[3].insert(0, "[");
      listed.back() += "]";
      return listed;
    };
    if (it.builds_first) {
      const Texts results = std::exchange(results_, {});
      call("build_kernels", listed_up_to(end));
      results_ = results;
    }
    Texts arguments = listed_up_to(is_replayed ? sizes : end);
    if (is_replayed) {
      arguments.emplace(arguments.begin(), it.replay == Replay::CudaGraph ? "CudaGraphs" : "LaunchLists");
      out_.names.insert(arguments[0]);
      if (it.watches_meanwhile) arguments.insert(arguments.begin(), table());
      if (sizes != end)
        arguments.push_back("sizes=(" + join(Texts(sizes, end), ", ") + (end - sizes == 1 ? ",)" : ")"));
      if (it.overwritten > 0) arguments.push_back(fmt::format("overwritten={}", it.overwritten));
      if (it.has_watch) arguments.push_back("watch=" + operands_.back());
    }
    if (!results_.empty()) results_ = {"[" + join(results_, ", ") + "]"};
    if (!is_replayed) return call(it.launches_quickly ? "launched_quickly" : "launched", arguments);
    call(it.watches_meanwhile ? "check_and_replay" : "replay", arguments);
  }

  void write(const Return& it) {
    if (!it.function.empty()) {
      out_.code += call_lines(indent_, "return " + it.function, it.arguments);
    } else if (it.is_list) {
      out_.code += list_lines(indent_, "return ", operands_);
    } else if (!it.pattern.empty() || !operands_.empty()) {
      line("return " + (it.pattern.empty() ? join(operands_, ", ") : filled_in(it.pattern, operands_)));
    }
  }

  std::string table() { return *out_.names.emplace(kTableName).first; }

  /// Python for a container's items from `first` on, if the turns are that.
  std::optional<std::string> as_slice(std::span<const Operand> turns) const {
    Operand container = turns[0];
    if (container.path.empty() || container.path.back().count == 0 || !is_progression(turns)) return std::nullopt;
    const PathStep first = container.path.back();
    if (moving_numbers(turns) != std::vector{std::pair(first.index, first.index + 1)} ||
        turns[1].path.back().index != first.index + 1)
      return std::nullopt;
    container.path.pop_back();
    const int64_t end = first.index + std::ssize(turns);
    if (first.index == 0 && end == first.count) return text_of(container);
    // A slice of a module would be a new module.
    const bool is_list = info(container.variable).holds == Holds::Turns;
    return fmt::format("{}[{}:{}]", is_list ? text_of(container) : "list(" + text_of(container) + ")",
                       first.index == 0 ? "" : std::to_string(first.index),
                       end == first.count ? "" : std::to_string(end));
  }

  std::string as_list(std::span<const Operand> turns) const {
    Texts items;
    for (size_t count = 0; !turns.empty(); turns = turns.subspan(count)) {
      count = neighbours_in_list(program_, turns);
      items.push_back(count > 1 ? "*" + as_slice(turns.first(count)).value_or("") : text_of(turns[0]));
    }
    return "[" + join(items, ", ") + "]";
  }

  /// It is the first number that moves, if the others are multiples of that.
  Counter counter_for(const std::vector<std::span<const Operand>>& progressions) {
    const auto [first, second] = moving_numbers(progressions[0])[0];
    Counter counter{free_name("i"), first, second - first};
    bool fits = progressions[0][0].variable >= 0;
    for (const auto& turns : progressions) {
      for (const auto& [from, next] : moving_numbers(turns)) fits = fits && (next - from) % counter.step == 0;
    }
    return fits ? counter : Counter{counter.name};
  }

  /// The loop's first line. `arguments` get what stands for each of `given` in a turn.
  std::string loop_head(const Repeat& repeat, const std::vector<std::span<const Operand>>& given, Texts& arguments,
                        Texts& locals) {
    std::vector<std::span<const Operand>> progressions;
    for (const auto& turns : given) {
      if (is_progression(turns) && (given.size() > 1 || !as_slice(turns))) progressions.push_back(turns);
    }
    Texts sources;
    Counter counter;
    if (!progressions.empty() || given.empty()) {
      counter = given.empty() ? Counter{"_"} : counter_for(progressions);
      const int64_t end = counter.first + (repeat.turns - 1) * counter.step + (counter.step > 0 ? 1 : -1);
      locals.push_back(counter.name);
      sources.push_back(counter.step != 1    ? fmt::format("range({}, {}, {})", counter.first, end, counter.step)
                        : counter.first != 0 ? fmt::format("range({}, {})", counter.first, end)
                                             : fmt::format("range({})", end));
    }
    for (const auto& turns : given) {
      if (progressions.empty() || !is_progression(turns)) {
        locals.push_back(free_name(info(program_.function(repeat.function).parameters[arguments.size()]).name));
        arguments.push_back(locals.back());
        sources.push_back(as_slice(turns).value_or(as_list(turns)));
        continue;
      }
      const auto index = [&](size_t step) {
        return counter.text(turns[0].path[step].index, turns[1].path[step].index);
      };
      arguments.push_back(turns[0].variable < 0 ? counter.text(turns[0].number, turns[1].number)
                                                : path_text(turns[0], index));
    }
    const std::string head = "for " + join(locals, ", ") + " in ";
    return sources.size() == 1 ? indent_ + head + sources[0] + ":\n" : call_lines(indent_, head + "zip", sources, ":");
  }

  void print_loop(const Repeat& repeat) {
    const std::vector<Variable>& results = statement_->results;
    std::vector<std::span<const Operand>> given;
    Texts rest;
    size_t next = 0;
    for (const Passing passing : repeat.arguments) {
      if (passing == Passing::Each) {
        given.push_back(std::span(statement_->operands).subspan(next, repeat.turns));
      } else if (passing == Passing::Same) {
        rest.push_back(operands_[next]);
      } else {
        const Variable carried = results[results_.size()];
        if (!inherits(carried, statement_->operands[next])) line(define(carried) + " = " + operands_[next]);
        results_.push_back(rest.emplace_back(names_[carried]));
      }
      next += passing == Passing::Each ? repeat.turns : 1;
    }
    const size_t returned = results.size() - repeat.collected.size();
    while (results_.size() < returned) results_.push_back(define(results[results_.size()]));
    for (size_t i = returned; i < results.size(); ++i) line(define(results[i]) + " = []");
    Texts arguments;
    Texts locals;
    out_.code += loop_head(repeat, given, arguments, locals);
    arguments.insert(arguments.end(), rest.begin(), rest.end());
    indent_ += "    ";
    call(repeat.function, arguments);
    for (size_t i = 0; i < repeat.collected.size(); ++i)
      line(fmt::format("{}.append({})", names_[results[returned + i]], results_[repeat.collected[i]]));
    indent_.resize(indent_.size() - 4);
    for (const std::string& name : locals) live_.erase(name);
  }

  const Program& program_;
  const Function& function_;
  Identifiers identifiers_;
  Python& out_;
  std::map<Variable, const Statement*> last_use_;
  std::map<Variable, std::string> names_;
  std::set<std::string> live_;
  Identifiers read_by_name_;  ///< in Python that capture wrote, as the user's arguments may be
  std::string indent_;
  // The statement being printed.
  const Statement* statement_ = nullptr;
  Texts operands_;
  Texts results_;
};

void print_with_loops(const Program& program, const Function& function, const Identifiers& taken,
                      std::set<std::string>& printed, Python& out) {
  if (!printed.insert(function.name).second) return;
  FunctionPrinter(program, function, taken, out).print();
  for (const Statement& statement : function.body) {
    if (const auto* repeat = statement.as<Repeat>())
      print_with_loops(program, program.function(repeat->function), taken, printed, out);
  }
}

}  // namespace

Python to_python(const Program& program) {
  verify(program);
  Identifiers taken;
  std::set<std::string> names(program.taken_names.begin(), program.taken_names.end());
  for (const Function& function : program.functions) taken.reserve(function.name);
  for (const VariableInfo& variable : program.variables) {
    if (variable.is_exact) names.erase(variable.name);
  }
  for (const std::string& name : names) taken.reserve(name);
  Python out;
  std::set<std::string> printed;
  for (const Function& function : program.functions) print_with_loops(program, function, taken, printed, out);
  return out;
}

}  // namespace kw::host
