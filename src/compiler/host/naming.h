#pragma once

#include "compiler/fuse/fusion.h"
#include "compiler/host/python.h"
#include "compiler/ir/source_graph.h"
#include "compiler/tile/tiler.h"

namespace kw {

/// Names for a plan's tensors and steps, taken from the model.
struct Naming {
  Names names;
  std::vector<std::string> steps;     ///< by kernel
  std::vector<std::string> purposes;  ///< by kernel: a sentence on what it fuses
};

Naming name_plan(const SourceGraph& source, const Graph& graph, const Plan& plan);

/// The name of the operator that a node came from.
std::string operator_name(const SourceGraph& source, const Node& node);

}  // namespace kw
