#include "compiler/tiler/prefetch.h"

#include <algorithm>
#include <bit>

namespace kw {

namespace {

constexpr int64_t kLineBytes = 128;
constexpr int64_t kSmallestPrefetched = int64_t{1} << 20;
/// For all programs: about what the memory delivers while a short kernel runs.
constexpr int64_t kMostPrefetchedBytes = int64_t{13} << 20;

int64_t bytes_loaded(const tile::Program& program, const tile::Statement& statement) {
  if (statement.as<tile::Load>() == nullptr) return 0;
  const tile::ValueInfo& loaded = program.values[statement.result];
  return element_count(loaded.shape) * byte_size(loaded.dtype);
}

/// The lanes that run on in memory, the innermost first, and then the loop's counter. Empty if that does not continue
/// them.
std::vector<Index::Term> contiguous_terms(const tile::Program& program, const Index& offset, tile::Value counter) {
  std::vector<Index::Term> found;
  for (Extent run = 1; found.empty() || found.back().variable != counter; run *= found.back().size) {
    const auto next = std::ranges::find_if(offset.terms(), [&](const Index::Term& term) {
      const bool is_lanes = term.kind == Index::Kind::Variable && !program.values[term.variable].shape.empty();
      return term.factor == run && (is_lanes || (term.variable == counter && !found.empty()));
    });
    if (next == offset.terms().end()) return {};
    found.push_back(*next);
  }
  return found;
}

}  // namespace

const tile::Statement* dot_loop_of(const tile::Program& program) {
  const auto found = std::ranges::find_if(program.body, [](const tile::Statement& it) {
    const auto is_dot = [](const tile::Statement& inner) { return inner.as<tile::Dot>() != nullptr; };
    return it.as<tile::Loop>() != nullptr && std::ranges::any_of(it.as<tile::Loop>()->body, is_dot);
  });
  return found == program.body.end() ? nullptr : &*found;
}

int64_t bytes_in_a_step(const tile::Program& program) {
  int64_t bytes = 0;
  if (const tile::Statement* loop = dot_loop_of(program)) {
    for (const tile::Statement& it : loop->as<tile::Loop>()->body) bytes += bytes_loaded(program, it);
  }
  return bytes;
}

std::vector<tile::Statement> prefetches(tile::Program& program, const std::set<tile::Value>& known) {
  const tile::Statement* loop = dot_loop_of(program);
  if (loop == nullptr) return {};
  std::vector<tile::Statement> loads = loop->as<tile::Loop>()->body;
  std::erase_if(loads, [&](const tile::Statement& it) {
    const auto* load = it.as<tile::Load>();
    return load == nullptr || typical(element_count(program.buffers[load->buffer].shape)) < kSmallestPrefetched ||
           !it.operands.empty();
  });
  int64_t step_bytes = 1;
  for (const tile::Statement& it : loads) step_bytes += bytes_loaded(program, it) * typical(program.grid);
  std::vector<tile::Statement> statements;
  for (const tile::Statement& it : loads) {
    tile::Load load = *it.as<tile::Load>();
    // A loop that skips hidden keys finds its first block at run time. That is most often the first of all.
    const std::vector<int> variables = load.offset.variables();
    const auto counter = std::ranges::find_if(
        variables, [&](tile::Value value) { return program.values[value].shape.empty() && !known.contains(value); });
    if (counter == variables.end() || !load.offset.is_fixed()) continue;
    const std::vector<Index::Term> run = contiguous_terms(program, load.offset, *counter);
    for (const Index::Term& term : run) load.offset = load.offset - Index::of(term);
    const auto is_known = [&](tile::Value value) { return known.contains(value); };
    if (run.empty() || !std::ranges::all_of(load.offset.variables(), is_known)) continue;
    const int64_t line = kLineBytes / byte_size(program.buffers[load.buffer].dtype);
    const int64_t steps = std::min(fixed(run.back().size), kMostPrefetchedBytes / step_bytes);
    const auto lines = static_cast<int64_t>(std::bit_floor<uint64_t>(steps * fixed(run.back().factor) / line));
    if (lines < 2) continue;
    tile::ValueInfo info{DType::Int32, program.values[run[0].variable].shape, "line"};
    *std::ranges::max_element(info.shape) = lines;
    statements.push_back({tile::Lanes{}, {}, static_cast<tile::Value>(program.values.size())});
    program.values.push_back(std::move(info));
    load.offset = load.offset + Index::variable(statements.back().result, lines) * line;
    statements.push_back({std::move(load)});
  }
  return statements;
}

}  // namespace kw
