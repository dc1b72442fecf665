#pragma once

#include <complex>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

struct SourceTensor {
  std::string name;  ///< a unique Python identifier taken from the model: "x", "conv_weight"
  Shape shape;
  DType dtype = DType::Float32;
};

/// Of a complex tensor, which is opaque but whose parts kernels can hold.
struct ComplexType {
  Shape shape;
  DType part = DType::Float32;
};

enum class InputRole {
  Argument,
  Weight,  ///< a parameter or a buffer
  Other,   ///< a plain attribute or a constant
};

/// One step from an object to a part of it: a position in a container, or Python such as ".weight".
struct PathStep {
  std::string text;
  int64_t index = -1;
  int64_t count = 0;  ///< the container's length, if a loop may go through it

  bool is_index() const { return text.empty(); }
  bool operator==(const PathStep&) const = default;
};

/// A tensor that `forward` is given or finds on the module.
struct SourceInput {
  SourceTensor tensor;
  /// Python that yields it inside `forward`: "x", "pair[0]", "self.conv.weight". It may use the local `device`,
  /// except in the first input, whose device that is.
  std::string expression;
  /// PyTorch's name for a dtype that kernels cannot hold, else empty. Only library calls read such a tensor.
  std::string opaque_dtype;
  InputRole role = InputRole::Argument;
  std::string short_name = tensor.name;  ///< without its layer's number: "q_proj_weight"
  std::vector<PathStep> path;            ///< of a weight, from the module: how `expression` begins. It may be empty.
  /// If not empty, `tensor` and `expression` have the axes in their order in memory: axis i of them is axis order[i] of
  /// what the operators read.
  std::vector<int> order;
  std::optional<ComplexType> complex;  ///< as the operators see it

  /// As the operators see it.
  Shape seen_shape() const;
};

/// A tensor of the captured graph. The inputs come first, then each operator's results in order.
struct TensorId {
  int number = 0;
};

/// Stands for the device that `forward` runs on.
struct Device {};

/// Python for a value that no real operator's lowering reads: "torch.channels_last", "length - 1", "2j".
struct Verbatim {
  std::string code;
  bool reads_sizes = false;
  std::optional<std::complex<double>> complex;
};

/// An operator's argument. The first alternative is None, and an Extent has a run-time size.
struct SourceValue {
  std::variant<std::monostate, bool, int64_t, Extent, double, std::string, DType, TensorId, Device, Verbatim,
               std::vector<SourceValue>>
      value;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
};

struct SourceArgument {
  std::string name;  ///< in the operator's schema
  SourceValue value;
  bool is_keyword = false;
  bool is_default = false;  ///< the call left it out
};

struct SourceResult {
  Shape shape;
  DType dtype = DType::Bool;
  /// Not a tensor of a fixed shape and a known dtype. Only library calls can make or read it.
  bool is_opaque = false;
  std::optional<ComplexType> complex;

  /// Whether it may be no tensor at all, or one of any shape.
  bool is_unknown() const { return is_opaque && !complex; }
};

/// One operator of the captured framework graph.
struct SourceOperator {
  std::string target;  ///< "aten.linear.default"
  std::string name;    ///< a unique Python identifier for its result: the module's attribute ("fc1"), else "relu_2"
  Precision precision = Precision::Float32;  ///< of a contraction: what eager was seen to use
  std::vector<SourceArgument> arguments;     ///< all that its schema names
  std::vector<SourceResult> results;
  bool returns_tuple = false;
  bool is_random = false;  ///< may draw from PyTorch's generator
  bool is_view = false;    ///< its result may share the memory of its first tensor
  std::string short_name;  ///< the last name of its layer's path, if that is no number: "q_proj"
  std::string origin;      ///< the user's file and line: "model.py:12"
};

/// Something that capture took as fixed, which `forward` checks: ("self.training", "True"), ("scale", "3.14").
struct Guard {
  std::string expression;
  std::string literal;
};

/// What one part of the module must stay: an entry of the table that `host/watching.py` reads. All of it is Python.
struct WatchedPart {
  std::string path;
  std::vector<std::string> settings;  ///< each "name: description"
};

/// An attribute that `forward` gives a new value, which is written as `SourceGraph::result` is.
struct AssignedAttribute {
  std::string target;
  std::string value;
};

/// What only a JAX task has. Its `base_class` may be a function's name.
struct JaxInterface {
  bool is_class = false;
  bool has_64_bits = false;  ///< the task turns JAX's 64-bit types on
  std::string reference;     ///< Python that defines `base_class` as the task does
  /// The primitives that have neither a lowering nor a spelling as a call. With any, the whole task is left to JAX.
  std::vector<std::string> unspelled;
};

/// A size that has a name in the emitted file.
struct RunTimeSize {
  std::string name;        ///< a Python identifier
  std::string expression;  ///< Python that yields it inside `forward`, from the inputs or from earlier sizes
};

struct SizeCondition {
  std::string condition;  ///< Python
  std::string origin;     ///< the user's file and line that it comes from, if any does
};

/// A captured module: its operators, and what is needed to write a module with the same interface.
struct SourceGraph {
  /// Python that follows the file's imports and defines `base_class` with the reference's constructor and no forward.
  std::string preamble;
  std::string base_class;  ///< "Model"; the emitted class is this plus "New"
  std::string parameters;  ///< of `forward`, after self: "x, y, scale=1.0"
  std::vector<Guard> guards;
  std::vector<WatchedPart> built_for;
  std::vector<std::string> checks;  ///< Python statements, on how the inputs lie in memory
  std::vector<std::string> names;   ///< all that the Python here reads or binds, but for the preamble
  std::vector<SourceInput> inputs;
  std::vector<SourceOperator> operators;
  /// What `forward` returns, with {0}, {1}, ... for the graph's results: "({0}, [{1}, 3])". Other braces are doubled.
  std::string result;
  std::vector<AssignedAttribute> assignments;
  /// Positions in `inputs` of the tensors that `forward` overwrites.
  std::vector<int> updates;
  /// The results, then the new value of each of `updates`.
  std::vector<TensorId> outputs;
  std::optional<JaxInterface> jax;
  bool is_frozen = false;         ///< what follows from the weights alone is computed once
  bool is_lean = false;           ///< the file is to have the kernels and their calls, and neither checks nor replay
  bool arguments_move = false;    ///< it serves many layers, so no CUDA graph could read its arguments where they lie
  bool is_deterministic = false;  ///< as `torch.use_deterministic_algorithms` asks

  std::vector<RunTimeSize> sizes;
  std::vector<SizeCondition> size_conditions;  ///< Python: what capture took to be true of them
  bool is_frozen_input(int position) const;
};

std::vector<TensorId> tensors_read_by(const SourceOperator& op);
/// Tensor i becomes `moved[i]`.
void renumber(SourceValue& value, const std::vector<TensorId>& moved);

/// Reads the JSON that `kernelwright.capture` writes.
SourceGraph parse_source_graph(std::string_view json);

}  // namespace kw
