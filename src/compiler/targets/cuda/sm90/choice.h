#pragma once

#include <optional>

#include "compiler/ir/builder.h"
#include "hardware/chip.h"

namespace kw::sm90 {

/// The template that can run a contraction, and about how long it takes.
struct TemplateChoice {
  Anchor anchor = Anchor::Tiles;
  double seconds = 0;
  bool lays_out = false;      ///< its operands, which TMA cannot read as they are
  bool wants_slices = false;  ///< a few blocks would take long sums whole, where Triton cuts them up
};

std::optional<TemplateChoice> template_choice(const Graph& graph, NodeId contraction, const Chip& chip);

/// The contraction for that template.
NodeId for_template(Builder& builder, Node contraction, const TemplateChoice& choice);

}  // namespace kw::sm90
