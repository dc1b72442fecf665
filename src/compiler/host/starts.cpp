#include "compiler/host/starts.h"

#include <algorithm>
#include <set>

namespace kw {

namespace {

/// Calls `visit(buffer, offset)` for every access to memory.
template <class Visit>
void visit_offsets(std::vector<tile::Statement>& body, const Visit& visit) {
  for (tile::Statement& statement : body) {
    std::visit(
        [&](auto& it) {
          if constexpr (requires { it.offset; }) visit(it.buffer, it.offset);
          if constexpr (requires { it.body; }) visit_offsets(it.body, visit);
        },
        statement.instruction);
  }
}

/// Where an offset begins, and the term of it that says so: a number, or the value that holds a run-time size.
struct Beginning {
  Extent start;
  Index term;
  tile::Program* program = nullptr;
};

Beginning beginning_of(const Index& offset, tile::Program& program) {
  for (const tile::Statement& statement : program.body) {
    const auto* size = statement.as<tile::SizeOf>();
    if (size != nullptr && offset.factor_of(statement.result) == 1)
      return {size->extent, Index::variable(statement.result, Extent::unbounded()), &program};
  }
  return {offset.constant(), offset.constant(), &program};
}

/// Calls `visit(argument, offset, beginning)` for every access to one of the step's arguments.
template <class Visit>
void visit_arguments(Launches& all, const Visit& visit) {
  for (Launch& launch : all.launches) {
    visit_offsets(launch.program.body, [&](int buffer, Index& offset) {
      const auto input = std::ranges::find(all.inputs, launch.program.buffers[buffer].name, &tile::Buffer::name);
      if (input != all.inputs.end())
        visit(static_cast<size_t>(input - all.inputs.begin()), offset, beginning_of(offset, launch.program));
    });
  }
}

bool is_read(tile::Value value, const std::vector<tile::Statement>& body) {
  return std::ranges::any_of(body, [&](const tile::Statement& statement) {
    const auto* loop = statement.as<tile::Loop>();
    const auto carries = [&](const tile::Carried& it) { return it.initial == value || it.next == value; };
    return std::ranges::count(reads(statement), value) > 0 ||
           (loop != nullptr && (std::ranges::any_of(loop->carried, carries) || is_read(value, loop->body)));
  });
}

}  // namespace

Starts starts_of(Launches all) {
  Starts starts;
  if (all.cuda) return starts;
  visit_arguments(all, [&](size_t argument, const Index& /*offset*/, const Beginning& at) {
    Extent& least = starts.try_emplace(argument, at.start).first->second;
    if (least == at.start) return;
    least = is_run_time(least) || is_run_time(at.start) ? 0 : std::min(fixed(least), fixed(at.start));
  });
  // A masked access may lie outside its tensor.
  std::erase_if(starts, [&](const auto& it) {
    const Extent count = element_count(all.inputs[it.first].shape);
    return it.second.factor() <= 0 || it.second.factor() >= count.factor() ||
           !is_multiple(count, it.second.run_time_part());
  });
  return starts;
}

Launches counted_from(Launches all, const Starts& starts) {
  if (starts.empty()) return all;
  std::map<tile::Program*, std::vector<tile::Statement>> added;
  visit_arguments(all, [&](size_t argument, Index& offset, const Beginning& at) {
    const auto start = starts.find(argument);
    if (start == starts.end()) return;
    if (start->second == at.start || !is_run_time(start->second)) {
      offset = offset - (start->second == at.start ? at.term : Index(start->second));
      return;
    }
    // Another schedule than the one that the start is from may have added to it.
    const auto value = static_cast<tile::Value>(at.program->values.size());
    at.program->values.push_back({DType::Int32});
    added[at.program].push_back({tile::SizeOf{start->second}, {}, value});
    offset = offset - Index::variable(value, Extent::unbounded());
  });
  for (Launch& launch : all.launches) {
    launch.program.body.insert(launch.program.body.begin(), added[&launch.program].begin(),
                               added[&launch.program].end());
    std::set<tile::Value> unread;
    for (const tile::Statement& statement : launch.program.body) {
      if (statement.as<tile::SizeOf>() != nullptr && !is_read(statement.result, launch.program.body))
        unread.insert(statement.result);
    }
    std::erase_if(launch.program.body, [&](const tile::Statement& it) { return unread.contains(it.result); });
  }
  return all;
}

void keep_differences(const std::vector<Starts*>& calls) {
  std::set<size_t> arguments;
  for (const Starts* starts : calls) {
    for (const auto& entry : *starts) arguments.insert(entry.first);
  }
  for (const size_t argument : arguments) {
    const Extent first = (*calls[0])[argument];
    bool differs = false;
    for (Starts* starts : calls) differs = (*starts)[argument] != first || differs;
    for (Starts* starts : calls) {
      if (!differs) starts->erase(argument);
    }
  }
}

}  // namespace kw
