#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "compiler/ir/evaluate.h"
#include "compiler/lower/lower.h"
#include "compiler/rewrite/rewrite.h"

namespace kw {

namespace {

Graph graph_of(const std::string& capture, bool rewritten) {
  Graph graph = lower(parse_source_graph(capture));
  verify(graph);
  if (rewritten) graph = rewrite(std::move(graph));
  verify(graph);
  return graph;
}

}  // namespace

void bind_graph(nanobind::module_& module) {
  using nanobind::arg;
  module.def("whole_operators", whole_operators);
  module.def(
      "graph_text", [](const std::string& capture, bool rewritten) { return to_string(graph_of(capture, rewritten)); },
      arg("capture"), arg("rewritten") = true);
  module.def(
      "evaluate",
      [](const std::string& capture, const std::vector<Elements>& inputs, bool rewritten) {
        return evaluate(graph_of(capture, rewritten), inputs);
      },
      arg("capture"), arg("inputs"), arg("rewritten") = true);
}

}  // namespace kw
