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

/// Calls `visit(argument, offset)` for every access to one of the step's arguments.
template <class Visit>
void visit_arguments(Launches& all, const Visit& visit) {
  for (Launch& launch : all.launches) {
    visit_offsets(launch.program.body, [&](int buffer, Index& offset) {
      const auto input = std::ranges::find(all.inputs, launch.program.buffers[buffer].name, &tile::Buffer::name);
      if (input != all.inputs.end()) visit(static_cast<size_t>(input - all.inputs.begin()), offset);
    });
  }
}

Extent start_of(const Index& offset) {
  const auto size = std::ranges::find(offset.terms(), Index::Kind::Size, &Index::Term::kind);
  return size != offset.terms().end() ? size->factor : Extent(offset.constant());
}

}  // namespace

Starts starts_of(Launches all) {
  Starts starts;
  if (all.cuda) return starts;
  visit_arguments(all, [&](size_t argument, const Index& offset) {
    const Extent start = start_of(offset);
    Extent& least = starts.try_emplace(argument, start).first->second;
    if (least.run_time_part() != start.run_time_part()) least = 0;
    if (least != 0 && start.factor() < least.factor()) least = start;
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
  visit_arguments(all, [&](size_t argument, Index& offset) {
    if (const auto start = starts.find(argument); start != starts.end()) offset = offset - start->second;
  });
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
