#include "judge/backends/ascend/npu_buffers.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace kw {
namespace {

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_load(const TracedOperation& it) { return is_among(it.name, {"tt.load", "tt.descriptor_load"}); }
bool is_loop(const TracedOperation& it) { return is_among(it.name, {"scf.for", "scf.while"}); }
bool opens(const TracedOperation& it) { return it.name.starts_with("scf."); }
bool is_view(const TracedOperation& it) {
  return is_among(it.name, {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast",
                            "arith.constant", "ub.poison"});
}
bool is_store(const TracedOperation& it) {
  return it.operands.size() >= 2 && (it.name.ends_with("store") || it.name.starts_with("tt.atomic"));
}
bool is_dot(const TracedOperation& it) { return it.name == "tt.dot" && it.operands.size() >= 2 && !it.results.empty(); }

class Ledger {
 public:
  Ledger(const TracedLaunch& launch, const NpuLimits& limits, const Resizing& sizes)
      : launch_(launch),
        steps_(launch.operations),
        limits_(limits),
        sizes_(sizes),
        tiles_(launch.values.size()),
        changes_(steps_.size() + 2) {
    for (size_t value = 0; value < tiles_.size(); ++value) tiles_[value].owner = value;
    std::vector<size_t> open;
    for (size_t at = 0; at < steps_.size(); ++at) define(at, open);
    for (size_t at = steps_.size(); at-- > 0;) require_operands(at);
  }

  BufferUse close(bool as_if_looped) && {
    for (size_t value = 0; value < tiles_.size(); ++value) {
      const Tile& tile = tiles_[value];
      if (tile.until > 0 && tile.has_room && !tile.is_on_cube) hold(value, 1, tile.from, tile.until);
    }
    for (size_t at = 0; at < steps_.size(); ++at) {
      const TracedOperation& step = steps_[at];
      const Span* loop = loop_around(at, 0);
      const Span span = loop != nullptr ? *loop : Span{0, steps_.size()};
      const int doubled = as_if_looped || (loop != nullptr && launch_.multibuffer) ? 1 : 0;
      if (is_dot(step)) {
        use_.l1 = std::max(use_.l1, (1 + doubled) * (weigh(step.operands[0]) + weigh(step.operands[1])));
        use_.l0c = std::max(use_.l0c, weigh(step.results[0]));
      } else if (is_load(step) && !step.results.empty() && tiles_[step.results[0]].until > 0) {
        hold(step.results[0], doubled, span.start, span.end);
        note_padding(step.results[0]);
      } else if (is_store(step) && !tiles_[tiles_[step.operands[1]].owner].is_on_cube) {
        hold(step.operands[1], 2 * doubled, span.start, span.end);
        // What is stored was made in one of those two places.
        const Tile& made = tiles_[tiles_[step.operands[1]].owner];
        if (made.has_room && !made.is_loaded && made.from >= span.start && made.until == at)
          hold(tiles_[step.operands[1]].owner, -doubled, made.from, made.until);
      }
    }
    std::partial_sum(changes_.begin(), changes_.end(), changes_.begin());
    // The two vector cores beside a cube core may take half of each tile.
    use_.unified = *std::max_element(changes_.begin(), changes_.end()) / (use_.l0c > 0 ? 2 : 1);
    return use_;
  }

 private:
  struct Tile {
    size_t owner = 0;  ///< the value that it is a view of, or itself
    size_t from = 0;
    size_t until = 0;  ///< 0 if only addresses and masks are made of it
    bool has_room = false;
    bool is_loaded = false;
    bool is_on_cube = false;  ///< a dot's result, or a sum of them
  };

  struct Span {
    size_t start = 0;
    size_t end = 0;
  };

  void define(size_t at, std::vector<size_t>& open) {
    const TracedOperation& step = steps_[at];
    const auto any_operand = [&](auto test) { return std::any_of(step.operands.begin(), step.operands.end(), test); };
    const bool from_cube = any_operand([&](size_t value) { return tiles_[value].is_on_cube; });
    const bool is_carried = any_operand([&](size_t value) { return !tiles_[value].has_room; });
    for (const size_t result : step.results) {
      Tile& tile = tiles_[result];
      tile.from = at;
      tile.has_room = !is_view(step) && !opens(step) && !launch_.values[result].element.starts_with('!');
      tile.is_loaded = is_load(step);
      tile.is_on_cube =
          is_dot(step) ||
          (from_cube && (is_among(step.name, {"end", "arith.truncf"}) || (step.name == "arith.addf" && is_carried)));
      if (is_view(step) && !step.operands.empty()) tile.owner = tiles_[step.operands[0]].owner;
    }
    if (opens(step)) open.push_back(at);
    if (step.name != "end" || open.empty()) return;
    if (is_loop(steps_[open.back()])) {
      loops_.push_back({open.back(), at});
      for (const size_t carried : step.operands) tiles_[carried].from = std::min(tiles_[carried].from, open.back());
    }
    open.pop_back();
  }

  /// The innermost loop around `at` if `after` is 0, else the outermost that starts at `after` or later.
  const Span* loop_around(size_t at, size_t after) const {
    const Span* found = nullptr;
    for (const Span& loop : loops_) {
      if (loop.start >= at || at >= loop.end || loop.start < after) continue;
      if (after == 0) return &loop;
      found = &loop;
    }
    return found;
  }

  void require(size_t value, size_t at) {
    for (Tile* tile : {&tiles_[value], &tiles_[tiles_[value].owner]}) {
      const Span* loop = loop_around(at, tile->from + 1);
      tile->until = std::max(tile->until, loop != nullptr ? loop->end : at);
    }
  }

  void require_operands(size_t at) {
    const TracedOperation& step = steps_[at];
    if (is_store(step)) return require(step.operands[1], at);
    const bool carries = opens(step) || step.name == "end";
    const bool is_needed =
        std::any_of(step.results.begin(), step.results.end(), [&](size_t value) { return tiles_[value].until > 0; });
    if (is_load(step) || !(carries || is_needed)) return;
    for (const size_t value : step.operands) {
      const bool is_offset = carries && launch_.values[value].element.starts_with('i');
      const bool goes_to_l1 = is_dot(step) && tiles_[tiles_[value].owner].is_loaded;
      if (!is_offset && !goes_to_l1) require(value, at);
    }
  }

  int64_t resized(int64_t extent) const { return sizes_.contains(extent) ? sizes_.at(extent) : extent; }

  /// A tile as rows of so many bytes. Axes of one element do not count.
  std::pair<int64_t, int64_t> rows_of(size_t value) const {
    const TracedType& type = launch_.values[value];
    const size_t digits = type.element.find_first_of("0123456789");
    const int64_t bits = digits == std::string::npos ? 0 : std::strtol(&type.element[digits], nullptr, 10);
    int64_t rows = type.shape.empty() ? 0 : 1;
    int64_t row = 1;
    for (const int64_t extent : type.shape) {
      if (resized(extent) > 1) rows *= std::exchange(row, resized(extent));
    }
    return {rows, (row * std::min<int64_t>(bits, 64) + 7) / 8};
  }

  /// A tile's bytes. It also keeps track of the largest.
  int64_t weigh(size_t value) {
    const auto [rows, row_bytes] = rows_of(value);
    const int64_t unit = limits_.vector_row_bytes;
    const int64_t bytes = rows * ((row_bytes + unit - 1) / unit * unit);
    const std::vector<int64_t>& shape = launch_.values[value].shape;
    const auto longest =
        std::max_element(shape.begin(), shape.end(), [&](int64_t a, int64_t b) { return resized(a) < resized(b); });
    if (bytes > largest_ && resized(*longest) > 1) {
      largest_ = bytes;
      use_.longest_extent = *longest;
    }
    return bytes;
  }

  void hold(size_t value, int copies, size_t from, size_t until) {
    if (from >= until) return;
    changes_[from] += copies * weigh(value);
    changes_[until] -= copies * weigh(value);
  }

  void note_padding(size_t value) {
    const auto [rows, row_bytes] = rows_of(value);
    if (rows > 1 && row_bytes % limits_.vector_row_bytes != 0) use_.padded_row_bytes = row_bytes;
  }

  const TracedLaunch& launch_;
  const std::vector<TracedOperation>& steps_;
  const NpuLimits& limits_;
  const Resizing& sizes_;
  std::vector<Tile> tiles_;
  std::vector<Span> loops_;       ///< an inner one before those around it
  std::vector<int64_t> changes_;  ///< in the unified buffer's use, at each operation
  int64_t largest_ = 0;
  BufferUse use_;
};

}  // namespace

BufferUse buffer_use(const TracedLaunch& launch, const NpuLimits& limits, const Resizing& sizes, bool as_if_looped) {
  return Ledger(launch, limits, sizes).close(as_if_looped);
}

}  // namespace kw
