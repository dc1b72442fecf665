#include "compiler/targets/pallas/pallas_machine.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/lower/lower.h"
#include "compiler/rewrite/rewrite.h"
#include "compiler/rewrite/select_gathers.h"
#include "compiler/targets/pallas/mosaic/limits.h"
#include "compiler/targets/pallas/pallas_file.h"
#include "compiler/targets/pallas/pallas_step.h"
#include "compiler/targets/pallas/pallas_tpu.h"

namespace kw {

namespace {

Decision whole_module(const std::string& chosen) { return {std::string(kWholeModule), {"kernels", "library"}, chosen}; }

void add_library_call(Compilation& result, const std::string& name) {
  if (std::count(result.library_calls.begin(), result.library_calls.end(), name) == 0)
    result.library_calls.push_back(name);
}

Compilation left_to_jax(const SourceGraph& source, const JaxInterface& jax) {
  Compilation result{.source = unchanged_task_file(source), .decisions = {whole_module("library")}};
  for (const SourceOperator& op : source.operators) {
    if (op.target != "jax.literal") add_library_call(result, op.target);
  }
  result.explanation.push_back("the whole task is left to JAX" +
                               (jax.unspelled.empty() ? "" : ", for its " + join(jax.unspelled, ", ")));
  return result;
}

/// Why a TPU's kernel cannot compute the node, whatever it is fused with.
std::optional<std::string> never_on_tpu(const Graph& graph, const Node& node, bool has_64_bits) {
  if (node.is<Input>() || node.is<Library>() || node.is<Fill>() ||
      (node.is<Part>() && graph[node.operands[0]].is<Library>()))
    return {};
  const auto is_unheld = [&](DType dtype) { return dtype == DType::Float16 || (has_64_bits && byte_size(dtype) == 8); };
  if (is_unheld(node.dtype) ||
      std::any_of(node.operands.begin(), node.operands.end(), [&](NodeId id) { return is_unheld(graph[id].dtype); })) {
    return "a TPU has no float16 and no 64-bit types";
  }
  if (const Map* map = node.as<Map>()) {
    static const std::set<Op> missing{Op::Expm1, Op::Asin, Op::Acos, Op::Atan, Op::Sinh, Op::Cosh};
    const bool is_missing = missing.contains(map->op) || (map->op == Op::Fmod && is_float(node.dtype));
    if (is_missing) return fmt::format("Mosaic has no {}", name_of(map->op));
  }
  if (const View* view = node.as<View>()) {
    const Coordinates& at = view->access.coordinates;
    const auto runs_back = [](const Index& index) {
      return std::any_of(index.terms().begin(), index.terms().end(),
                         [](const auto& term) { return fixed(term.factor) < 0; });
    };
    if (!view->access.bounds.empty() || std::any_of(at.begin(), at.end(), runs_back)) return "it is not read in blocks";
  }
  return {};
}

/// Leaves to XLA whatever cannot be done in a TPU's blocks, one operator at a time.
Compilation compile_for_tpu(const SourceGraph& source, const TargetMachine& target, const TpuLimits& limits,
                            const PallasDialect& dialect) {
  Compilation result{.decisions = {whole_module("kernels")}};
  std::set<int> kept;
  const auto keep = [&](int position, const std::string& reason) {
    if (!kept.insert(position).second) return;
    const SourceOperator& op = source.operators.at(position);
    result.explanation.push_back(fmt::format("{}: left to JAX as {}: {}", op.name, op.target, reason));
  };
  while (true) {
    const size_t kept_before = kept.size();
    const Graph lowered = lower(source, kept);
    for (const Node& node : lowered.nodes) {
      if (const auto reason = never_on_tpu(lowered, node, dialect.has_64_bits)) keep(node.source, *reason);
    }
    if (kept.size() > kept_before) continue;
    const Graph graph = apply_strategies(rewrite(select_gathers(lowered)), target, {});
    verify(graph);
    const Plan plan = fuse(graph, target, [](const Recomputable& /*choice*/) { return false; });
    Naming naming = name_plan(source, graph, plan);
    HostPlan planned_host{source, graph, plan, naming};
    for (std::string& step : naming.steps) planned_host.calls.push_back({step = naming.step_names.fresh(step)});
    std::string code;
    std::vector<std::string> explanation;
    result.steps.clear();
    for (size_t i = 0; i < plan.kernels.size(); ++i) {
      const Kernel& kernel = plan.kernels[i];
      const auto planned = tpu_blocks(graph, kernel, limits);
      const TpuBlocks* blocks = std::get_if<TpuBlocks>(&planned);
      if (blocks == nullptr) {
        const std::vector<int> gathers = computed<Gather>(graph, kernel.space);
        keep(graph[gathers.empty() ? kernel.root : kernel.space[gathers[0]].node].source,
             std::get<std::string>(planned));
        ensure(kept.size() > kept_before, "an operator that is left to JAX needs no kernel");
        continue;
      }
      const std::string step =
          tpu_step_code(graph, kernel, *blocks, naming.names, naming.steps[i], naming.purposes[i], limits);
      code += step;
      result.steps.push_back({naming.steps[i], first_digest(step), {}, {}, {to_string(*blocks)}, to_string(*blocks)});
      explanation.push_back(fmt::format("{}: {} It takes {:.1f} of {} MiB of VMEM.", naming.steps[i],
                                        naming.purposes[i], static_cast<double>(blocks->vmem_bytes) / (1 << 20),
                                        limits.vmem_bytes >> 20));
      for (const TpuArray& array : blocks->arrays) {
        if (!array.access.cuts.empty()) add_library_call(result, "jax.slice");
        if (array.order != array.access.variables) add_library_call(result, "jax.transpose");
      }
    }
    if (kept.size() > kept_before) {
      result.library_calls.clear();
      continue;
    }
    for (const Node& node : graph.nodes) {
      if (const Library* library = node.as<Library>()) add_library_call(result, library->name);
    }
    result.explanation.insert(result.explanation.begin(), explanation.begin(), explanation.end());
    result.source = pallas_module_file(planned_host, code, target.chip, dialect);
    return result;
  }
}

TargetTraits traits_on(const Chip& chip, PallasBackEnd back_end) {
  const bool is_gpu = chip.is_gpu();
  return {.has_threads = is_gpu,
          .packs_operands = is_gpu,
          .needs_aligned_operands = back_end == PallasBackEnd::MosaicGpu,
          .slices_sums = is_gpu,
          .has_row_major_tiles = true};
}

class PallasMachine : public TargetMachine {
 public:
  PallasMachine(const Chip& on, const PallasDialect& dialect)
      : TargetMachine(on, traits_on(on, dialect.back_end)), dialect_(dialect) {}

  /// A TPU's kernels are planned as blocks.
  std::optional<Compilation> compile_apart(const SourceGraph& source, const Choices& choices) const override {
    if (!source.jax) return std::nullopt;
    const auto whole = choices.decisions.find(std::string(kWholeModule));
    if (!source.jax->unspelled.empty() || (whole != choices.decisions.end() && whole->second == "library"))
      return left_to_jax(source, *source.jax);
    if (chip.tpu) return compile_for_tpu(source, *this, *chip.tpu, dialect_);
    return std::nullopt;
  }

  std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel) const override {
    if (!chip.tpu) return std::nullopt;
    auto blocks = tpu_blocks(graph, kernel, *chip.tpu);
    auto* reason = std::get_if<std::string>(&blocks);
    return reason != nullptr ? std::optional(std::move(*reason)) : std::nullopt;
  }

  std::string_view library() const override { return "JAX"; }
  bool needs_device_argument() const override { return false; }

  std::string step_code(const Launches& launches, const std::string& name, const std::string& purpose) const override {
    return pallas_step_code(launches, name, purpose, dialect_);
  }

  std::string step_file(const std::string& code) const override { return pallas_step_file(code, dialect_); }

  std::string module_file(const HostPlan& planned, const std::string& code) const override {
    return pallas_module_file(planned, code, chip, dialect_);
  }

 private:
  PallasDialect dialect_;
};

class MosaicGpuMachine : public PallasMachine {
 public:
  using PallasMachine::PallasMachine;

  std::set<int> declined(const SourceGraph& source) const override { return mosaic::declined(source, chip); }

  std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel) const override {
    return mosaic::refusal(graph, kernel);
  }

  std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space) const override {
    return mosaic::for_warpgroups(TargetMachine::schedules(graph, kernel, space));
  }

  std::vector<Implementation> implementations(const Graph& graph, const Kernel& kernel, const Names& names,
                                              const std::string& step) const override {
    std::vector<Implementation> all = TargetMachine::implementations(graph, kernel, names, step);
    for (Implementation& each : all) each.name += " mosaic";  // so that its time is not taken for Triton's
    return computed<Contract>(graph, kernel.space).empty() ? all : mosaic::best_products(all);
  }
};

}  // namespace

std::unique_ptr<TargetMachine> pallas_machine(const SourceGraph& source, const Chip& chip, const Choices& choices) {
  const bool has_64_bits = source.jax && source.jax->has_64_bits;
  const auto back_end = choices.decisions.find(kPallasBackEnd);
  if (chip.is_gpu() && back_end != choices.decisions.end() && back_end->second == kMosaicGpu)
    return std::make_unique<MosaicGpuMachine>(chip, PallasDialect{PallasBackEnd::MosaicGpu, has_64_bits});
  return std::make_unique<PallasMachine>(
      chip, PallasDialect{chip.tpu ? PallasBackEnd::Tpu : PallasBackEnd::Triton, has_64_bits});
}

}  // namespace kw
