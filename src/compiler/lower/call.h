#pragma once

#include <functional>
#include <map>
#include <optional>

#include "compiler/ir/source_graph.h"
#include "compiler/ir/value.h"

namespace kw {

/// What lowering knows of a tensor of the source graph.
struct LoweredTensor {
  NodeId node = -1;
  int readers = 0;  ///< operators' arguments and outputs
  bool is_opaque = false;
  bool is_updated = false;  ///< an input that `forward` overwrites
  std::optional<ComplexType> complex;
};

/// One source operator being lowered. Arguments go by their names in the ATen schema.
class Call {
 public:
  Call(Builder& builder, const SourceOperator& op, const std::vector<LoweredTensor>& tensors, int first_result)
      : builder_(builder), op_(op), tensors_(tensors), first_result_(first_result) {}

  Builder& builder() const { return builder_; }
  const SourceOperator& op() const { return op_; }
  const LoweredTensor& lowered(TensorId id) const { return tensors_[id.number]; }
  /// Of the first result.
  const Shape& shape() const { return op_.results[0].shape; }
  DType dtype() const { return op_.results[0].dtype; }
  /// Whether anything reads this result.
  bool wants(size_t result) const { return tensors_[first_result_ + result].readers > 0; }

  /// None if the schema has no such argument.
  const SourceValue& argument(std::string_view name) const;
  bool has(std::string_view name) const { return argument(name).as<std::monostate>() == nullptr; }
  bool is_tensor(std::string_view name) const { return argument(name).as<TensorId>() != nullptr; }

  Value tensor(std::string_view name = "self") const { return tensor(argument(name)); }
  Value tensor(const SourceValue& value) const;
  const std::vector<SourceValue>& list(std::string_view name) const;
  /// A tensor or a number, in this dtype.
  Value operand(std::string_view name, DType dtype) const;
  /// A tensor or a number, in the type that the first result is computed in.
  Value operand(std::string_view name = "self") const { return operand(name, compute_type(dtype())); }
  /// The dtype that PyTorch promotes these two tensors or numbers to.
  DType promoted(std::string_view a, std::string_view b) const;

  /// These throw NeedsFixedSize for a number that is known only at run time.
  Scalar scalar(std::string_view name) const;
  double real(std::string_view name, double otherwise = 0) const;
  int64_t integer(std::string_view name, int64_t otherwise = 0) const;
  bool flag(std::string_view name) const { return integer(name) != 0; }
  std::string text(std::string_view name) const;
  /// None is empty. A single number is repeated `count` times.
  FixedShape integers(std::string_view name, size_t count = 1) const;
  /// As `integer` and `integers`, with run-time sizes.
  Extent extent(std::string_view name, int64_t otherwise = 0) const;
  Shape extents(std::string_view name, size_t count = 1) const;
  /// An axis of a tensor of this rank, counted from the front.
  int axis(std::string_view name, int rank) const;
  /// The sorted axes in "dim"; all of them if it names none.
  std::vector<int> reduced_axes(int rank) const;

 private:
  Builder& builder_;
  const SourceOperator& op_;
  const std::vector<LoweredTensor>& tensors_;
  int first_result_;
};

/// An operator's results, which are then cast and reshaped to the captured ones. Unwanted ones at the end may be left
/// out. None at all leaves the operator to the library, as NeedsFixedSize does.
using Results = std::vector<Value>;
using Lowering = std::function<Results(const Call&)>;

/// Lowerings by target. They never see an empty tensor, but for one that `cat` skips.
class Lowerings {
 public:
  /// `names` are separated by spaces, and lack "aten." and ".default": "relu add.Tensor".
  void add(std::string_view names, const Lowering& lowering);
  const std::map<std::string, Lowering, std::less<>>& by_target() const { return table_; }

 private:
  std::map<std::string, Lowering, std::less<>> table_;
};

}  // namespace kw
