#include "compiler/targets/cuda/sm90/choice.h"

#include "compiler/anchors/contraction/pack.h"
#include "compiler/targets/cuda/sm90/line_layout.h"
#include "compiler/targets/cuda/sm90/matmul_layout.h"

namespace kw::sm90 {

namespace {

Space space_alone(const Graph& graph, NodeId node) {
  return find_space(graph, node, [](NodeId) { return true; });
}

/// Tries the matmul template on a graph of the contraction alone.
std::optional<TemplateChoice> matmul_choice(const Graph& graph, Node node, bool lays_out, const Chip& chip) {
  Builder builder;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Node& operand = graph[node.operands[i]];
    node.operands[i] = builder.add({Input{static_cast<int>(i)}, {}, operand.shape, operand.dtype});
  }
  TemplateChoice choice{Anchor::MatmulTemplate, 0, lays_out};
  const NodeId result = for_template(builder, node, choice);
  const Graph trial = std::move(builder).finish({result});
  for (NodeId id = 0; id < trial.size(); ++id) {
    if (!trial[id].is<Contract>() || !trial[id].as<Contract>()->is_packed) continue;
    const std::optional<MatmulLayout> layout = matmul_layout(trial, space_alone(trial, id));
    if (!layout) break;
    const MatmulForm form = matmul_forms(layout->shape, chip.cores)[0];
    choice.seconds = form.seconds;
    for (const NodeId operand : trial[id].operands) {
      const int64_t bytes = typical(element_count(trial[operand].shape)) * byte_size(trial[operand].dtype);
      if (!trial[operand].is<Input>()) choice.seconds += 2 * static_cast<double>(bytes) / chip.memory_bytes_per_s;
    }
    choice.wants_slices = form.busy_blocks * 3 < chip.cores && layout->shape.depth >= 2048;
    return choice;
  }
  return std::nullopt;
}

}  // namespace

std::optional<TemplateChoice> template_choice(const Graph& graph, NodeId contraction, const Chip& chip) {
  const Node& node = graph[contraction];
  const Sides sides = sides_alone(graph, contraction);
  if (std::min(sides.rows, sides.columns) < 4 || sides.depth < 4 || node.dtype == DType::Float64) return std::nullopt;
  const Space space = space_alone(graph, contraction);
  const std::optional<TemplateChoice> in_place =
      byte_size(graph[node.operands[0]].dtype) <= 2 ? matmul_choice(graph, node, false, chip) : std::nullopt;
  if (const std::optional<LineLayout> layout = line_layout(graph, space); layout && !in_place) {
    const std::vector<LineCut> cuts = line_cuts(graph, space, *layout, chip);
    if (!cuts.empty()) return TemplateChoice{Anchor::ConvolutionTemplate, cuts[0].form.seconds};
  }
  if (in_place) return in_place;
  return can_pack(graph, contraction) ? matmul_choice(graph, node, true, chip) : std::nullopt;
}

NodeId for_template(Builder& builder, Node contraction, const TemplateChoice& choice) {
  const Node exact = contraction;
  Contract& how = std::get<Contract>(contraction.operation);
  how.anchor = choice.anchor;
  if (choice.lays_out) return packed_contraction(builder, contraction, exact);
  how.is_packed = choice.anchor == Anchor::MatmulTemplate;
  return builder.add(contraction);
}

}  // namespace kw::sm90
