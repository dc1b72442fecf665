#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"
#include "hardware/chip.h"

namespace kw {

class Builder;
class Call;
class Value;
struct Choices;
struct Compilation;
struct HostPlan;
struct Kernel;
struct Launches;
struct Names;
struct Schedule;
struct SourceGraph;
struct Space;

/// What a target can do, and so which of the shared passes run for it.
struct TargetTraits {
  /// A core runs many programs at once, each of many threads, so that small programs pay.
  bool has_threads = false;
  /// Its matrix unit is faster on operands that an earlier kernel has laid out or narrowed, and takes a dual product.
  bool packs_operands = false;
  /// Its dots are several times slower on operands that are not copied as they lie, in aligned vectors.
  bool needs_aligned_operands = false;
  bool slices_sums = false;      ///< a long sum with few results may be cut up among programs
  bool has_float64 = false;      ///< a rewrite may count on it for a few values
  bool chooses_layouts = false;  ///< between kernels
  /// A kernel may store into a tensor that exists: a piece of a concatenation, or an update.
  bool stores_in_place = false;
  bool fuses_attention = false;
  bool fuses_horizontally = false;
  bool loops_recurrences = false;
  bool replays_launches = false;
  bool overlaps_launches = false;  ///< it has tile::Await
  bool has_run_time_sizes = false;
  bool has_row_major_tiles = false;  ///< as Schedule::is_row_major
  /// The most elements in a contraction's tile, if an epilogue passes over them twice.
  int64_t largest_held_tile = 8192;
  int most_tile_axes = std::numeric_limits<int>::max();  ///< a kernel loops over any others
};

/// One way to run a kernel: a schedule in one of the target's languages.
struct Implementation {
  std::string name;
  double estimated_seconds = 0;
  /// It refers to the graph, the kernel and the names that it was found for.
  std::function<Launches(bool with_fallback)> launches;
};

/// A language on a chip: all that the compiler asks of a target. Each is in a folder of `targets`, and `targets.h`
/// picks one. What is not pure has the answer for a target that prints tile programs as they are.
class TargetMachine {
 public:
  TargetMachine(const Chip& on, const TargetTraits& with) : chip(on), traits(with) {}
  TargetMachine(const TargetMachine&) = delete;
  TargetMachine& operator=(const TargetMachine&) = delete;
  virtual ~TargetMachine() = default;

  // What it accepts.

  /// The whole result, for a module that it does not plan as tile programs.
  virtual std::optional<Compilation> compile_apart(const SourceGraph& source, const Choices& choices) const;
  /// The positions of the source operators that it leaves to the library.
  virtual std::set<int> declined(const SourceGraph& source) const;
  /// The results of an operator that only it can lower, in their captured shapes, or else none.
  virtual std::vector<Value> lowered(const Call& call) const;
  /// Why it cannot run a kernel that the shared rules allow.
  virtual std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel) const;

  // How it runs a kernel. The favourite comes first.

  /// For a contraction among `contractions` in the module.
  virtual std::vector<std::string> strategies(const Graph& graph, NodeId contraction, size_t contractions) const;
  /// `node` for a strategy of its own, or nothing for a shared one. It was `contraction` of `graph`.
  virtual std::optional<NodeId> with_own_strategy(const Graph& graph, NodeId contraction, const std::string& strategy,
                                                  Builder& builder, const Node& node) const;
  virtual double recurrence_seconds(const Graph& graph, NodeId recurrence) const;
  virtual std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space) const;
  /// `step` names the function that they will be called from.
  virtual std::vector<Implementation> implementations(const Graph& graph, const Kernel& kernel, const Names& names,
                                                      const std::string& step) const;

  // Its printer.

  /// The framework whose calls are its library: "PyTorch".
  virtual std::string_view library() const = 0;
  /// Whether a step that reads no tensor is given an empty one, `like`, for its device.
  virtual bool needs_device_argument() const = 0;
  /// A step's kernels, and the function that allocates its results and launches them.
  virtual std::string step_code(const Launches& launches, const std::string& name,
                                const std::string& purpose) const = 0;
  /// A file of `code` with all that it needs.
  virtual std::string step_file(const std::string& code) const = 0;
  /// The whole file, around the code of all steps.
  virtual std::string module_file(const HostPlan& planned, const std::string& code) const = 0;

  const Chip& chip;
  const TargetTraits traits;
};

}  // namespace kw
