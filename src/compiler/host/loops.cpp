#include "compiler/host/loops.h"

#include <algorithm>
#include <map>

#include "compiler/host/python.h"

namespace kw::host {

namespace {

/// A turn is taken to end at one of the next so many statements that are like its first.
constexpr int kMostPeriodsTried = 48;
/// A loop must save this many statements, after what it costs to list and to collect.
constexpr int kLeastWorth = 3;

/// A result of a statement, which is counted from the start of its function or of its turn.
using Place = std::pair<int, int>;

/// `turns` runs of `period` statements.
struct Stretch {
  int start = 0;
  int period = 0;
  int turns = 0;

  int at(int turn, int offset = 0) const { return start + turn * period + offset; }
  int end() const { return at(turns); }
  int saved() const { return (turns - 1) * period; }
};

/// Where an operand comes from, for one turn.
struct Origin {
  enum Kind { Outside, ThisTurn, LastTurn, EarlierTurn } kind = Outside;
  Place place;

  bool operator==(const Origin&) const = default;
};

/// One argument of a loop's function.
struct Argument {
  Passing passing = Passing::Same;
  std::vector<Operand> operands;
  Place source;  ///< of a carried one
  Variable parameter = -1;
};

/// A stretch as a function and its arguments.
struct Outline {
  std::vector<Statement> body;
  std::vector<Argument> arguments;
  std::vector<Place> returned;  ///< the carried ones first
  std::vector<int> collected;
  int listed = 0;  ///< the items that must be written out, as they follow no rule
};

int64_t last_index(const Operand& operand) { return operand.path.empty() ? -1 : operand.path.back().index; }

class Roller {
 public:
  Roller(Program& program, std::vector<Statement> body, Identifiers& function_names)
      : program_(program), body_(std::move(body)), function_names_(function_names), next_like_(body_.size(), size()) {
    std::vector<int> latest;  // by form
    for (int i = 0; i < size(); ++i) {
      const Statement& statement = body_[i];
      const auto is_like = [&](int other) {
        return body_[other].operation == statement.operation &&
               body_[other].results.size() == statement.results.size() &&
               body_[other].operands.size() == statement.operands.size();
      };
      const auto found = std::ranges::find_if(latest, is_like);
      forms_.push_back(static_cast<int>(found - latest.begin()));
      if (found == latest.end()) {
        latest.push_back(i);
      } else {
        next_like_[*found] = i;
        *found = i;
      }
      for (const Operand& operand : statement.operands) last_use_[operand.variable] = i;
      for (int result = 0; result < std::ssize(statement.results); ++result)
        defined_[statement.results[result]] = {i, result};
    }
  }

  std::vector<Statement> roll() && {
    std::vector<Statement> rolled;
    for (int next = 0; next < size();) {
      const std::optional<Stretch> stretch = loop_near(next);
      for (const int end = stretch ? stretch->start : next + 1; next < end; ++next) rolled.push_back(body_[next]);
      if (!stretch) continue;
      rolled.push_back(loop_of(*stretch));
      next = stretch->end();
    }
    return rolled;
  }

 private:
  int size() const { return static_cast<int>(body_.size()); }
  Holds holds(const Operand& it) const {
    return it.variable < 0 ? Holds::Other : program_.variables[it.variable].holds;
  }
  Variable variable_at(const Stretch& stretch, int turn, Place place) const {
    return body_[stretch.at(turn, place.first)].results[place.second];
  }

  Origin origin_of(const Operand& operand, const Stretch& stretch, int turn) const {
    const auto found = defined_.find(operand.variable);
    if (found == defined_.end() || found->second.first < stretch.start) return {};
    const int distance = found->second.first - stretch.start;
    const int ago = operand.path.empty() ? turn - distance / stretch.period : 2;
    return {ago == 0 ? Origin::ThisTurn : (ago == 1 ? Origin::LastTurn : Origin::EarlierTurn),
            {distance % stretch.period, found->second.second}};
  }

  /// Whether they are one thing, or one part of two layers of a container.
  bool are_alike(const Operand& a, const Operand& b) const {
    return a.variable == b.variable && (a == b || holds(a) != Holds::Turns) &&
           std::ranges::equal(a.path, b.path, {}, &PathStep::text, &PathStep::text);
  }

  /// Whether the statement does in this turn what it did in the one before.
  bool repeats(const Stretch& stretch, int turn, int offset) const {
    if (forms_[stretch.at(turn, offset)] != forms_[stretch.at(0, offset)]) return false;
    for (size_t i = 0; i < body_[stretch.at(0, offset)].operands.size(); ++i) {
      const auto operand = [&](int ago) -> const Operand& { return body_[stretch.at(turn - ago, offset)].operands[i]; };
      const Origin now = origin_of(operand(0), stretch, turn);
      const Origin before = origin_of(operand(1), stretch, turn - 1);
      const bool begins_carrying = turn == 1 && now.kind == Origin::LastTurn && before.kind == Origin::Outside;
      if (now.kind == Origin::EarlierTurn || (now != before && !begins_carrying)) return false;
      // The last layer's successor may be a final norm, and the first one's predecessor an embedding.
      if (turn > 1 && now.kind == Origin::Outside &&
          are_alike(operand(0), operand(1)) != are_alike(operand(1), operand(2)))
        return false;
    }
    return true;
  }

  Stretch longest(int start, int period) const {
    Stretch stretch{start, period, 1};
    for (; stretch.end() + period <= size(); ++stretch.turns) {
      for (int offset = 0; offset < period; ++offset) {
        if (!repeats(stretch, stretch.turns, offset)) return stretch;
      }
    }
    return stretch;
  }

  /// The outline without its new variables, which is enough to judge it by.
  Outline sketch(const Stretch& stretch) {
    const size_t known = program_.variables.size();
    Outline sketched = outline(stretch);
    program_.variables.resize(known);
    return sketched;
  }

  /// Among the starts within two turns, one with the most turns and then the fewest arguments.
  Stretch best_aligned(const Stretch& first) {
    Stretch best = first;
    std::optional<size_t> fewest;
    for (int start = first.start; start < first.at(2); ++start) {
      const Stretch other = longest(start, first.period);
      if (other.turns < best.turns) continue;
      const size_t arguments = sketch({start, first.period, std::min(other.turns, 3)}).arguments.size();
      if (other.turns == best.turns && fewest && *fewest <= arguments) continue;
      best = other;
      fewest = arguments;
    }
    return best;
  }

  std::optional<Stretch> loop_near(int start) {
    std::vector<Stretch> found;
    int like = next_like_[start];
    for (int tried = 0; tried < kMostPeriodsTried && like < size(); ++tried, like = next_like_[like]) {
      if (worthless_until_[like - start] > start) continue;
      if (const Stretch stretch = longest(start, like - start); stretch.saved() >= kLeastWorth)
        found.push_back(stretch);
    }
    std::ranges::stable_sort(found, std::greater<>(), &Stretch::saved);
    for (const Stretch& candidate : found) {
      Stretch stretch = best_aligned(candidate);
      // Two turns of a long period may be a short one's loop that only began badly.
      for (const int divisor : {2, 3}) {
        const Stretch finer =
            candidate.period % divisor == 0 ? longest(stretch.at(1), candidate.period / divisor) : Stretch{};
        if (finer.turns >= divisor * (stretch.turns - 1) && finer.turns > 1)
          stretch = best_aligned(earliest(finer, start));
      }
      const Outline sketched = sketch(stretch);
      const int listed = program_.is_jax ? 0 : sketched.listed;  // there, each is only a parameter's name
      if (stretch.saved() - 2 * (listed + std::ssize(sketched.collected)) >= kLeastWorth) return stretch;
      worthless_until_[candidate.period] = candidate.at(candidate.turns - 1);
    }
    return std::nullopt;
  }

  /// The same loop, with as many turns before it as there are from `limit` on.
  Stretch earliest(Stretch stretch, int limit) const {
    while (stretch.start > limit && longest(stretch.start - 1, stretch.period).turns >= stretch.turns)
      stretch = longest(stretch.start - 1, stretch.period);
    return stretch;
  }

  VariableInfo parameter_for(const Argument& argument, const Stretch& stretch, bool is_whole) const {
    if (argument.passing == Passing::Carried) return program_.variables[variable_at(stretch, 0, argument.source)];
    const Operand& operand = argument.operands[1];
    if (operand.variable < 0) return {"start", Holds::Other};
    if (holds(operand) == Holds::Module)
      return is_whole ? VariableInfo{"weight"} : VariableInfo{"layer", Holds::Module};
    if (holds(operand) == Holds::Shelf) return is_whole ? VariableInfo{"kept"} : VariableInfo{"kept", Holds::Shelf};
    return {program_.variables[operand.variable].name};
  }

  /// What stands in the function for an operand that is `given` in each turn.
  Operand passed(std::vector<Operand> given, const Stretch& stretch, Outline& outlined) {
    const Origin second = origin_of(given[1], stretch, 1);
    if (second.kind == Origin::ThisTurn) return given[0];
    Argument argument{Passing::Each};
    Operand inside;
    if (second.kind == Origin::LastTurn) {
      argument = {Passing::Carried, {given[0]}, second.place};
    } else if (std::ranges::count(given, given[0]) == std::ssize(given)) {
      if (given[0].variable < 0) return given[0];
      argument = {Passing::Same, {{given[0].variable}}, {}, given[0].variable};
      inside.path = given[0].path;
    } else {
      const auto ends_alike = [&](const Operand& it) {
        return !it.path.empty() && it.path.back() == given[0].path.back();
      };
      while (std::ranges::all_of(given, ends_alike)) {
        inside.path.insert(inside.path.begin(), given[0].path.back());
        for (Operand& operand : given) operand.path.pop_back();
      }
      argument.operands = std::move(given);
    }
    auto known = std::ranges::find_if(outlined.arguments, [&](const Argument& it) {
      return it.passing == argument.passing && it.source == argument.source && it.operands == argument.operands;
    });
    if (known == outlined.arguments.end()) {
      const bool is_whole = inside.path.empty() || inside.path[0].text.ends_with(')');
      if (argument.parameter < 0) argument.parameter = program_.add(parameter_for(argument, stretch, is_whole));
      known = outlined.arguments.insert(known, std::move(argument));
    }
    inside.variable = known->parameter;
    return inside;
  }

  /// Adds what later statements read.
  void add_results(const Stretch& stretch, Outline& outlined) const {
    for (int offset = 0; offset < stretch.period; ++offset) {
      for (int result = 0; result < std::ssize(outlined.body[offset].results); ++result) {
        const Place place{offset, result};
        int first_read = 0;
        for (; first_read < stretch.turns; ++first_read) {
          const auto use = last_use_.find(variable_at(stretch, first_read, place));
          if (use != last_use_.end() && use->second >= stretch.end()) break;
        }
        if (first_read == stretch.turns) continue;
        const auto position = std::ranges::find(outlined.returned, place) - outlined.returned.begin();
        if (position == std::ssize(outlined.returned)) outlined.returned.push_back(place);
        if (first_read + 1 < stretch.turns) outlined.collected.push_back(static_cast<int>(position));
      }
    }
  }

  Outline outline(const Stretch& stretch) {
    Outline outlined{{body_.begin() + stretch.start, body_.begin() + stretch.at(1)}};
    for (int offset = 0; offset < stretch.period; ++offset) {
      std::vector<Operand>& operands = outlined.body[offset].operands;
      for (size_t i = 0; i < operands.size(); ++i) {
        std::vector<Operand> given;
        for (int turn = 0; turn < stretch.turns; ++turn) given.push_back(body_[stretch.at(turn, offset)].operands[i]);
        operands[i] = passed(std::move(given), stretch, outlined);
      }
    }
    std::ranges::stable_sort(outlined.arguments, {}, [&](const Argument& it) {
      const bool is_each = it.passing == Passing::Each;
      return std::tuple(it.passing, !is_each || holds(it.operands[0]) != Holds::Module,
                        is_each ? last_index(it.operands[0]) : (it.passing == Passing::Same ? it.parameter : 0));
    });
    for (const Argument& argument : outlined.arguments) {
      if (argument.passing == Passing::Carried) outlined.returned.push_back(argument.source);
      if (argument.passing != Passing::Each || is_progression(argument.operands)) continue;
      for (std::span rest(argument.operands); !rest.empty(); ++outlined.listed)
        rest = rest.subspan(neighbours_in_list(program_, rest));
    }
    add_results(stretch, outlined);
    return outlined;
  }

  Function function_of(Outline outlined, const Stretch& stretch) {
    Function function;
    std::map<Holds, int> seen;
    for (const Argument& argument : outlined.arguments) {
      function.parameters.push_back(argument.parameter);
      VariableInfo& parameter = program_.variables[argument.parameter];
      const bool is_part = parameter.holds == Holds::Module || parameter.holds == Holds::Shelf;
      if (argument.passing == Passing::Each && is_part && ++seen[parameter.holds] == 2)
        parameter.name.insert(0, "next_");
    }
    const bool prepares =
        std::ranges::any_of(outlined.body, [](const Statement& it) { return it.as<Keep>() != nullptr; });
    function.name =
        function_names_.fresh(std::string(prepares ? "prepare_" : "launch_") + (seen.empty() ? "turn" : "layer"));
    std::vector<Operand> returned;
    for (const Place& place : outlined.returned) returned.push_back({variable_at(stretch, 0, place)});
    outlined.body.push_back({Return{}, returned});
    function.body = Roller(program_, std::move(outlined.body), function_names_).roll();
    return function;
  }

  /// Adds the function, and has later statements read the loop's results.
  Statement loop_of(const Stretch& stretch) {
    const Outline outlined = outline(stretch);
    Function function = function_of(outlined, stretch);
    Repeat repeat{function.name, stretch.turns, {}, outlined.collected};
    program_.functions.push_back(std::move(function));
    Statement loop;
    for (const Argument& argument : outlined.arguments) {
      repeat.arguments.push_back(argument.passing);
      loop.operands.insert(loop.operands.end(), argument.operands.begin(), argument.operands.end());
    }
    loop.operation = repeat;
    std::map<Variable, Operand> replaced;
    for (const Place& place : outlined.returned) {
      const Variable last = variable_at(stretch, stretch.turns - 1, place);
      loop.results.push_back(program_.add(program_.variables[last]));
      replaced[last] = {loop.results.back()};
    }
    for (const int position : outlined.collected) {
      const Place& place = outlined.returned[position];
      loop.results.push_back(program_.add({program_.variables[loop.results[position]].name, Holds::Turns}));
      for (int turn = 0; turn < stretch.turns; ++turn)
        replaced[variable_at(stretch, turn, place)] = {loop.results.back(), {{"", turn, stretch.turns}}};
    }
    for (int i = stretch.end(); i < size(); ++i) {
      for (Operand& operand : body_[i].operands) {
        if (const auto found = replaced.find(operand.variable); found != replaced.end()) operand = found->second;
      }
    }
    return loop;
  }

  Program& program_;
  std::vector<Statement> body_;
  Identifiers& function_names_;
  std::vector<int> next_like_;
  std::vector<int> forms_;  ///< equal for statements that differ only in their variables
  std::map<Variable, Place> defined_;
  std::map<Variable, int> last_use_;
  std::map<int, int> worthless_until_;  ///< by period
};

}  // namespace

void roll_loops(Program& program) {
  Identifiers function_names;
  for (const std::string& name : program.taken_names) function_names.reserve(name);
  for (const VariableInfo& variable : program.variables) function_names.reserve(variable.name);
  for (size_t i = 0, count = program.functions.size(); i < count; ++i) {
    std::vector<Statement> body = Roller(program, std::move(program.functions[i].body), function_names).roll();
    program.functions[i].body = std::move(body);
  }
}

}  // namespace kw::host
