#pragma once

#include "compiler/fuse/fusion.h"
#include "compiler/host/python.h"
#include "compiler/ir/source_graph.h"
#include "compiler/tiler/tiler.h"

namespace kw {

/// Names for a plan's tensors and steps, taken from the model.
struct Naming {
  std::vector<std::string> hints;     ///< by node: what it is, in words that hold for every repeat of its layer
  Names names;                        ///< the hints, with a number where two tensors of one kernel have the same
  std::vector<std::string> steps;     ///< by kernel; several may want one name
  std::vector<std::string> purposes;  ///< by kernel: a sentence on what it fuses
  Identifiers step_names;             ///< with all that a step may not be called
};

Naming name_plan(const SourceGraph& source, const Graph& graph, const Plan& plan);

/// The name of the operator that a node came from.
std::string operator_name(const SourceGraph& source, const Node& node);

}  // namespace kw
