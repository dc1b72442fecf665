#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

struct SourceTensor {
  std::string name;  ///< a unique Python identifier taken from the model: "x", "conv_weight"
  Shape shape;
  DType dtype = DType::Float32;
};

/// A tensor that `forward` is given or finds on the module.
struct SourceInput {
  SourceTensor tensor;
  /// Python that yields it inside `forward`: "x", "pair[0]", "self.conv.weight". It may use the local `device`,
  /// except in the first input, whose device that is.
  std::string expression;
};

/// One operator of the captured framework graph.
struct SourceOperator {
  std::string target;  ///< "aten.linear.default"
  std::string name;    ///< a unique Python identifier for its result: the module's attribute ("fc1"), else "relu_2"
  Precision precision = Precision::Float32;  ///< of a contraction: what eager was seen to use
};

/// Something that capture took as fixed, which `forward` checks: ("self.training", "True"), ("scale", "3.14").
struct Guard {
  std::string expression;
  std::string literal;
};

/// A captured module: its operators, and what is needed to write a module with the same interface.
struct SourceGraph {
  /// Python that follows the file's imports and defines `base_class` with the reference's constructor and no forward.
  std::string preamble;
  std::string base_class;  ///< "Model"; the emitted class is this plus "New"
  std::string parameters;  ///< of `forward`, after self: "x, y, scale=1.0"
  std::vector<Guard> guards;
  std::vector<SourceInput> inputs;
  std::vector<SourceOperator> operators;
  /// What `forward` returns, with {0}, {1}, ... for the graph's results: "({0}, [{1}, 3])". Other braces are doubled.
  std::string result;
  /// Positions in `inputs` of the tensors that `forward` overwrites.
  std::vector<int> updates;
};

/// Reads the JSON that `kernelwright.capture` writes.
SourceGraph parse_source_graph(std::string_view json);

}  // namespace kw
