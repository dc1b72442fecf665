#include "compiler/anchors/contraction/strategy.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/anchors/contraction/expanding.h"
#include "compiler/anchors/contraction/merged_slices.h"
#include "compiler/anchors/contraction/pack.h"
#include "compiler/anchors/contraction/scaled_blocks.h"
#include "compiler/anchors/contraction/widen.h"
#include "compiler/ir/value.h"
#include "compiler/space/gathered.h"
#include "compiler/space/sides.h"
#include "compiler/space/workload.h"

namespace kw {

namespace {

/// Shares of the chip's peak rates that each strategy reaches.
constexpr double kPackedShare = 0.55;
constexpr double kDirectShare = 0.5;
constexpr double kGatheredShare = 0.25;
/// How much faster than memory the cache serves tiles.
constexpr double kCacheSpeedup = 2;
constexpr std::array<int64_t, 3> kWidths{2, 4, 8};
constexpr double kPackingLaunchSeconds = 40e-6;
constexpr double kGatheredPerSecond = 4e9;   // elements, by one core
constexpr double kScatteredPerSecond = 1e9;  // likewise, where each has a sector to itself
/// A convolution with a sum as short as this keeps its float32 weights on chip, and gathers mostly from the cache.
constexpr int64_t kLongestKeptSum = 128;
constexpr double kRoundingSeconds = 5e-9;
/// A strategy estimated to be this many times slower than the best is not worth timing.
constexpr double kHopeless = 2.5;
constexpr int64_t kTileArea = int64_t{128} * 128;
constexpr int64_t kShortestSlice = 512;
constexpr int64_t kThinSide = 16;
constexpr int64_t kMostThinRows = 64;
constexpr int64_t kLongestThinSum = 32768;
/// The columns of a thin matmul's tile.
constexpr int64_t kThinTile = 64;
constexpr double kMostThinProducts = 1.2e7;

std::string wide_name(int64_t width) { return "packed" + std::to_string(width); }

double bytes_of(const Node& node) {
  return static_cast<double>(typical(element_count(node.shape)) * byte_size(node.dtype));
}

/// A depthwise convolution that has its channels last wants its weights so too.
Node with_weights_along_results(Builder& builder, Node node) {
  Access& weights = std::get<Contract>(node.operation).rhs;
  const int last = static_cast<int>(node.shape.size()) - 1;
  const Value given(builder, node.operands[1]);
  if (!is_windowed(node.as<Contract>()->lhs, node.shape.size()) || given.rank() < 2 ||
      weights.coordinates[0].as_variable() != last || !node.as<Contract>()->lhs.uses(last)) {
    return node;
  }
  std::vector<int> order = axis_range(1, given.rank());
  order.push_back(0);
  std::rotate(weights.coordinates.begin(), weights.coordinates.begin() + 1, weights.coordinates.end());
  const Value moved = given.permuted(order);
  node.operands[1] = builder.add({Copy{}, {moved.id()}, moved.shape(), moved.dtype()});
  return node;
}

/// Whether a tensor comes from an exponential, as a softmax's does, and so is likely to underflow float16.
bool may_vanish(const Graph& graph, NodeId id) {
  constexpr int kFurthest = 24;
  std::set<NodeId> waiting{id};
  for (int seen = 0; seen < kFurthest && !waiting.empty(); ++seen) {
    const Node& node = graph[waiting.extract(*waiting.rbegin()).value()];
    if (node.is<Reduce>() && node.as<Reduce>()->reducer == Reducer::Softmax) return true;
    if (!node.is<Contract>()) waiting.insert(node.operands.begin(), node.operands.end());
  }
  return false;
}

/// The left operand is not read where the right one has no tap. That costs a dot its columns.
Node without_absent_taps(Node node) {
  Contract& how = std::get<Contract>(node.operation);
  if (has_absent_taps(node)) how.lhs.bounds.insert(how.lhs.bounds.end(), how.rhs.bounds.begin(), how.rhs.bounds.end());
  return node;
}

NodeId summed_as(ThinPart thin, Builder& builder, NodeId terms, const std::vector<int>& axes) {
  Node sum = builder[builder.reduce(Reducer::Sum, terms, axes)];
  std::get<Reduce>(sum.operation).thin = thin;
  return builder.add(std::move(sum));
}

/// Whether it multiplies few rows by a large matrix of weights, and so takes as long as it takes to read those.
bool is_thin(const Node& node, const Sides& sides, const TargetMachine& target) {
  const Contract& how = *node.as<Contract>();
  return target.traits.has_threads && how.summed.size() == 1 && !depends_on_sizes(node) && sides.batch == 1 &&
         sides.rows <= kMostThinRows && sides.columns >= int64_t{2} * target.chip.cores &&
         sides.depth >= kShortestSlice && sides.depth <= kLongestThinSum &&
         how.rhs.coordinates.back().as_variable() == static_cast<int>(node.shape.size());
}

/// Whether it is a large convolution down to two or three channels, as an image's last is. Its sums are so long that a
/// dot with mostly empty columns is still much faster than products.
bool fills_padded_dots(const Node& node, const Sides& sides, const TargetMachine& target) {
  constexpr int64_t kShortestSum = 128;
  return target.traits.has_threads && is_windowed(node.as<Contract>()->lhs, node.shape.size()) && sides.columns > 1 &&
         sides.depth >= kShortestSum && sides.rows >= int64_t{64} * target.chip.cores;
}

/// A dot needs a guard for the taps that a transposed convolution's phases lack. Its two launches can take longer than
/// all of the products.
bool is_brief_with_absent_taps(const Node& node, const Sides& sides, const Chip& chip) {
  constexpr double kShareOfPeak = 0.03;
  constexpr double kGuardSeconds = 5e-6;
  constexpr int64_t kLongestSum = 64;
  return has_absent_taps(node) && sides.depth <= kLongestSum &&
         2 * sides.products() < kGuardSeconds * kShareOfPeak * chip.float32_flops;
}

/// Whether an operand's neighbours in memory belong to different products, as with `einsum("ikc,jkc->ijc")`. A tile
/// then uses one element of each sector that it loads.
bool has_batch_innermost(const Graph& graph, const Node& node) {
  const Contract& how = *node.as<Contract>();
  const std::array offsets{flatten(how.lhs.coordinates, graph[node.operands[0]].shape),
                           flatten(how.rhs.coordinates, graph[node.operands[1]].shape)};
  return std::ranges::any_of(axis_range(0, static_cast<int>(node.shape.size())), [&](int axis) {
    return typical(node.shape[axis]) >= kNarrowestLoad && how.lhs.uses(axis) && how.rhs.uses(axis) &&
           (offsets[0].factor_of(axis) == 1 || offsets[1].factor_of(axis) == 1);
  });
}

/// Whether both operands are read in aligned runs of 8 bytes.
bool has_aligned_runs(const Graph& graph, const Node& node) {
  const auto is_aligned = [&](const Node& operand, const Access& access) {
    const int64_t run = std::max(8 / byte_size(operand.dtype), 1);
    const Index offset = flatten(access.coordinates, operand.shape);
    int runs = 0;
    for (const Index::Term& term : offset.terms()) {
      if (is_multiple(term.factor, run)) continue;
      if (term.factor != 1 || !is_multiple(term.size, run)) return false;
      ++runs;
    }
    return runs == 1 && is_multiple(offset.constant(), run);
  };
  const Contract& how = *node.as<Contract>();
  return is_aligned(graph[node.operands[0]], how.lhs) && is_aligned(graph[node.operands[1]], how.rhs);
}

/// For all that tiles of the usual size load, when a core gathers `per_second` elements.
double gathering_seconds(const Sides& sides, double per_second, const Chip& chip) {
  const double elements = sides.products() * (1 / std::min(static_cast<double>(sides.columns), 128.0) + 1.0 / 128);
  return elements / (per_second * chip.cores);
}

NodeId as_products(Builder& builder, const Node& node, ThinPart thin) {
  const Contract& how = *node.as<Contract>();
  Shape shape = node.shape;
  shape.insert(shape.end(), how.summed.begin(), how.summed.end());
  std::vector<int> summed(how.summed.size());
  std::iota(summed.begin(), summed.end(), static_cast<int>(node.shape.size()));
  const auto factor = [&](NodeId operand, const Access& access) {
    return builder.cast(builder.view(operand, shape, access), node.dtype);
  };
  const NodeId products = builder.map(Op::Mul, {factor(node.operands[0], how.lhs), factor(node.operands[1], how.rhs)});
  return builder.reshape(summed_as(thin, builder, products, summed), node.shape);
}

/// Where the result has too few tiles to fill the chip, a long sum is cut into slices that run side by side.
NodeId with_sliced_sum(Builder& builder, const Node& node, const Sides& sides, const TargetMachine& target,
                       bool expands = false) {
  const Contract& how = *node.as<Contract>();
  const bool thin = is_thin(node, sides, target) && byte_size(builder[node.operands[1]].dtype) <= 2;
  // Nearly a tile for each core is enough to read weights at the memory's rate.
  const int64_t tiles =
      thin ? ceil_div(sides.columns, kThinTile) * 9 / 8 : sides.batch * ceil_div(sides.rows * sides.columns, kTileArea);
  int64_t slices = 1;
  const bool may_slice = how.summed.size() == 1 || how.is_packed;
  const int64_t innermost = typical(how.summed.back());
  // A few tiles wait for memory at each step, so shorter slices still pay for their merge.
  const int64_t shortest =
      tiles * 16 <= target.chip.cores && target.traits.has_threads ? kShortestSlice / 2 : kShortestSlice;
  // Expanding weights takes more instructions than one program on a core can issue.
  while (tiles * slices <= target.chip.cores * (thin && expands ? 3 : 1) && may_slice &&
         sides.depth / slices >= 2 * shortest && innermost / slices >= 128)
    slices *= 2;
  if (slices < (thin ? 2 : 4) || !target.traits.slices_sums || is_run_time(element_count(how.summed)))
    return builder.add(node);
  const int64_t length = ceil_div(innermost, slices * 64) * 64;
  Shape shape{ceil_div(innermost, length)};
  shape.insert(shape.end(), node.shape.begin(), node.shape.end());
  Coordinates point = axes_of(node.shape, 1);
  Contract sliced = how;
  sliced.summed.back() = length;
  for (const Index& summed : axes_of(sliced.summed, static_cast<int>(shape.size()))) point.push_back(summed);
  point.back() = point.back() + Index::variable(0, shape[0]) * length;
  sliced.lhs = how.lhs.at(point);
  sliced.rhs = how.rhs.at(point);
  if (const Bound inside{point.back(), innermost}; !inside.always_holds()) {
    sliced.lhs.bounds.push_back(inside);
    sliced.rhs.bounds.push_back(inside);
  }
  const NodeId partial = builder.add({sliced, node.operands, shape, node.dtype});
  return builder.reshape(summed_as(thin ? ThinPart::Slices : ThinPart::None, builder, partial, {0}), node.shape);
}

}  // namespace

std::vector<std::string> strategies_for(const Graph& graph, NodeId contraction, const TargetMachine& target) {
  const Node& node = graph[contraction];
  const Contract& how = *node.as<Contract>();
  const Chip& chip = target.chip;
  const Sides sides = sides_alone(graph, contraction);
  const DType given = graph[node.operands[0]].dtype;
  const bool is_narrow = std::min(sides.rows, sides.columns) < 4;
  if ((is_narrow && !fills_padded_dots(node, sides, target)) || sides.depth < 4 || given == DType::Float64)
    return {"fma"};
  if (!target.traits.packs_operands || chooses_matrices(graph, node)) return {"direct"};
  if (expands_in_tiles(graph, contraction)) return {"direct", "expanded"};
  if (has_scaled_blocks(graph, contraction)) return {has_expansion(graph, contraction) ? "expanded" : "direct"};
  if (!can_pack(graph, contraction)) {
    // Arranging takes no scale for each image, so it serves one of a run-time size.
    const bool gathers_long_sums = is_windowed(how.lhs, node.shape.size()) && sides.depth > kLongestKeptSum &&
                                   !is_run_time(element_count(how.summed)) && !has_packed_lhs(graph, contraction);
    if (!gathers_long_sums || how.precision != Precision::Tf32) return {"direct"};
    const double gathering = gathering_seconds(sides, kGatheredPerSecond, chip);
    if (gathering > kPackingLaunchSeconds + 2 * bytes_of(graph[node.operands[0]]) / chip.memory_bytes_per_s)
      return {"arranged", "direct"};
    return {"direct", "arranged"};
  }

  const bool is_wide = given == DType::Float32;
  const bool windowed = is_windowed(how.lhs, node.shape.size()) || is_windowed(how.rhs, node.shape.size());
  const double flops = 2 * sides.products();
  const double terms = is_full_float32(graph, node) ? 3 : 1;
  const double read = (bytes_of(graph[node.operands[0]]) + bytes_of(graph[node.operands[1]])) / chip.memory_bytes_per_s;
  const double floor = read + bytes_of(node) / chip.memory_bytes_per_s;
  const double direct_rate = (is_wide ? chip.tf32_flops : chip.half_flops) * (windowed ? kGatheredShare : kDirectShare);
  std::vector<std::pair<double, std::string>> ranked{{std::max(floor, flops * terms / direct_rate), "direct"}};
  const bool is_laid_out = has_packed_lhs(graph, contraction);
  const double weights = bytes_of(graph[node.operands[1]]) / chip.memory_bytes_per_s;
  const double packing =
      is_laid_out && !is_wide ? 2 * weights : kPackingLaunchSeconds + read * (terms > 1 || !is_wide ? 2 : 1.5);
  // `growth` is how much longer each sum is than the original, and each row of the product gives `width` results.
  const auto packed_seconds = [&](double growth, int64_t width, int64_t run) {
    const auto columns = static_cast<double>(sides.columns * width);
    const double narrowness = std::max(1.0, (64 + columns) / (2 * columns));
    const double loaded = flops * growth * (terms > 1 ? 2 : 1) * (1 / std::min(columns, 128.0) + 1.0 / 256);
    const double load_rate =
        chip.memory_bytes_per_s * kCacheSpeedup * std::min(1.0, std::sqrt(static_cast<double>(run) / 64));
    return packing + std::max({floor, flops * growth * terms * narrowness / (chip.half_flops * kPackedShare),
                               loaded / load_rate});
  };
  const std::optional<Slide> slide = find_slide(node);
  const int64_t channels = std::max<int64_t>(typical(how.summed.back()), 4);
  const bool is_scattered = !windowed && has_batch_innermost(graph, node);
  // A dot rounds or splits float32 in its registers.
  const bool is_staged = target.traits.needs_aligned_operands && (is_wide ? !windowed : !has_aligned_runs(graph, node));
  if (is_wide || ((windowed || is_scattered || is_staged) && given != DType::Float8))
    ranked.emplace_back(packed_seconds(1, 1, slide ? slide->taps * channels : 64), "packed");
  for (const int64_t width : kWidths) {
    if (!slide || is_run_time(node.shape.back()) || !is_guarded_when_packed(given, how.precision) ||
        fixed(node.shape.back()) < 4 * width)
      break;
    if (sides.columns * width > 128 || (sides.columns * width < 32 && width < kWidths.back())) continue;
    const double growth = static_cast<double>(slide->span(width)) / static_cast<double>(slide->taps);
    ranked.emplace_back(packed_seconds(growth, width, slide->span(width) * channels), wide_name(width));
  }
  const bool stores_channels_last =
      node.shape.size() > 2 && is_convolution(node, static_cast<int>(node.shape.size()) - 1);
  const bool is_tf32 = how.precision == Precision::Tf32;
  const bool may_arrange = is_wide && how.precision <= Precision::Tf32 && (windowed || is_tf32) &&
                           (is_laid_out || stores_channels_last || (is_staged && is_tf32));
  if (may_arrange) {
    // The kernel that computes an operand can store it in any layout.
    const double copied =
        (is_laid_out && !target.traits.needs_aligned_operands) || !graph[node.operands[0]].is<Input>() ? weights : read;
    const double seconds = 2 * copied + std::max(floor, flops * terms / (chip.tf32_flops * kPackedShare));
    ranked.emplace_back(seconds, "arranged");
    for (auto& [estimate, name] : ranked) {
      if (name.starts_with("packed") && may_vanish(graph, node.operands[0])) estimate = std::max(estimate, 2 * seconds);
    }
  }
  // Operands that a dot must round or gather hold up each of its steps.
  if (may_arrange || (windowed && is_laid_out))
    ranked[0].first += 2 * weights + floor / 2 + kRoundingSeconds * static_cast<double>(sides.depth);
  if (is_scattered || is_staged || (windowed && (!is_wide || sides.depth > kLongestKeptSum))) {
    const double gathering = gathering_seconds(sides, is_scattered ? kScatteredPerSecond : kGatheredPerSecond, chip);
    ranked[0].first = std::max(ranked[0].first, gathering);
  }
  // Loading halves one by one takes longer than any copy.
  if (is_staged && !is_wide && ranked.size() > 1 && sides.depth > kSmallestDot)
    ranked[0].first = std::max(ranked[0].first, 2 * ranked[1].first);
  std::sort(ranked.begin(), ranked.end());
  std::vector<std::string> names;
  for (const auto& [seconds, name] : ranked) {
    if (seconds <= kHopeless * ranked[0].first + kPackingLaunchSeconds) names.push_back(name);
  }
  if (has_expansion(graph, contraction)) names.insert(std::ranges::find(names, "direct"), "expanded");
  // A dot would give a small, long product to a few programs, which each wait for memory at every step.
  const bool is_small_and_thin = is_wide && !windowed && std::min(sides.rows, sides.columns) <= kThinSide &&
                                 sides.depth >= kShortestSlice && sides.products() <= kMostThinProducts;
  if (is_small_and_thin || is_brief_with_absent_taps(node, sides, chip)) {
    names.insert(names.begin(), "fma");
  } else if (is_narrow) {
    names.emplace_back("fma");
  }
  return names;
}

bool needs_tiles(const Graph& graph, NodeId contraction) {
  return expands_in_tiles(graph, contraction) || has_scaled_blocks(graph, contraction);
}

Graph apply_strategies(const Graph& graph, const TargetMachine& target, const std::map<int, std::string>& by_operator) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  // Such a tensor can be stored rounded by the kernel that computes it.
  const auto is_only_contracted = [&](NodeId id) {
    return (graph[id].is<Map>() || graph[id].is<Reduce>() || graph[id].is<Contract>()) &&
           std::all_of(users[id].begin(), users[id].end(),
                       [&](NodeId user) { return user >= 0 && graph[user].is<Contract>(); });
  };
  const Graph chosen = rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    if (!node.is<Contract>() || node.as<Contract>()->anchor != Anchor::Tiles) return builder.add(node);
    const std::vector<std::string> possible = strategies_for(graph, old, target);
    const auto given = by_operator.find(node.source);
    // Packing float32, in a kernel or in the template, has a guard of its own.
    const bool spreads = has_absent_taps(node);
    const auto guarded = [&](NodeId fast) {
      const Node& result = builder[fast];
      const bool has_guard = !result.is<Contract>() || (result.as<Contract>()->anchor == Anchor::ConvolutionTemplate &&
                                                        builder[node.operands[0]].dtype == DType::Float32);
      return spreads && !has_guard ? unless_not_finite(builder, fast, node) : fast;
    };
    if (given != by_operator.end()) {
      if (const auto own = target.with_own_strategy(graph, old, given->second, builder, node)) return guarded(*own);
    }
    const bool applies = given != by_operator.end() && std::count(possible.begin(), possible.end(), given->second) > 0;
    const std::string& strategy = applies ? given->second : possible[0];
    if (strategy == "fma")
      return as_products(
          builder, without_absent_taps(target.traits.has_threads ? with_weights_along_results(builder, node) : node),
          is_thin(node, sides_alone(graph, old), target) && sides_alone(graph, old).rows < 4 ? ThinPart::Products
                                                                                             : ThinPart::None);
    if (strategy == "packed") return guarded(packed_contraction(builder, node, node));
    if (strategy == "arranged") {
      const Node arranged = arranged_contraction(
          builder, node, target.traits.needs_aligned_operands || is_only_contracted(graph[old].operands[0]));
      return spreads ? guarded(builder.add(arranged))
                     : with_sliced_sum(builder, arranged, sides_alone(graph, old), target);
    }
    for (const int64_t width : kWidths) {
      if (strategy != wide_name(width)) continue;
      return packed_contraction(builder, widened(builder, node, find_slide(node).value_or(Slide{}), width), node);
    }
    if (spreads)
      return target.traits.packs_operands ? guarded(builder.add(node)) : builder.add(without_absent_taps(node));
    return with_sliced_sum(builder, strategy == "expanded" ? with_stored_expansions(builder, graph, old, node) : node,
                           sides_alone(graph, old), target, strategy == "direct" && has_expansion(graph, old));
  });
  return target.traits.packs_operands ? with_slices_added_by_readers(with_cheap_expansions(chosen)) : chosen;
}

}  // namespace kw
