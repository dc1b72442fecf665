#pragma once

#include <map>

#include "compiler/host/naming.h"
#include "compiler/host/program.h"
#include "compiler/host/starts.h"

namespace kw {

/// How the host calls one kernel's step.
struct StepCall {
  std::string function;
  std::vector<Extent> sizes;  ///< the run-time sizes that follow its tensors
  Starts starts;              ///< of the arguments that it is given only a part of
};

/// A plan, ready to be written out as calls.
struct HostPlan {
  const SourceGraph& source;
  const Graph& graph;
  const Plan& plan;
  const Naming& naming;
  std::vector<StepCall> calls;  ///< by kernel
  bool is_replayed = false;     ///< as a CUDA graph
  std::vector<Extent> counts;   ///< of the elements of the steps' scratch buffers, which also bound their grids
};

namespace host {

inline constexpr std::string_view kPreparation = "prepare_weights";

/// A program with no function yet, and the variables that all its functions may read.
struct Scope {
  explicit Scope(const HostPlan& planned);

  /// The check that defines an input's variable.
  Statement check_of(int position) const;

  const SourceGraph& source;
  Program program;
  Variable module;
  Variable device;
  std::vector<Variable> sizes;
  std::vector<Variable> inputs;  ///< by position; weights are read from the module instead
};

/// Writes a plan's nodes as statements.
class Work {
 public:
  /// Python for a view that no kernel makes, with {0} for its operand.
  using ViewWriter = std::function<std::string(const Node& view)>;

  /// Without `write_view`, views are PyTorch's and tensors have strides. With `gathers_updates`, many buffers of one
  /// dtype are overwritten by one launch.
  Work(const HostPlan& planned, Scope& scope, bool gathers_updates, ViewWriter write_view = {});

  /// The function that computes and keeps what follows from frozen weights, if anything does.
  std::optional<Function> preparation();
  /// All that a call does. It ends in a Return of the results, each contiguous and in memory of its own.
  std::vector<Statement> launches();

 private:
  void begin();
  Operand add(Operation operation, std::vector<Operand> operands, NodeId like);
  Variable variable_for(NodeId tensor);
  std::vector<Operand> with_context(std::vector<Operand> operands) const;
  std::vector<NodeId> reads(NodeId id) const;
  NodeId memory_of(NodeId tensor) const;
  bool may_have_strides(NodeId tensor) const;
  Operand input(int position);
  Operand value_of(NodeId tensor);
  Operand contiguous(NodeId tensor);
  Operand updates();
  void add_step(size_t kernel);
  Operand add_alias(NodeId id);
  std::vector<NodeId> add_node(NodeId id);
  void plan_shelves();
  std::vector<Operand> own_results();
  void add_updates(const std::vector<NodeId>& made);

  const HostPlan& planned_;
  const SourceGraph& source_;
  const Graph& graph_;
  const Plan& plan_;
  Scope& scope_;
  ViewWriter write_view_;
  const std::vector<bool>& frozen_;
  std::map<NodeId, size_t> kernel_at_;
  std::set<NodeId> destinations_;      ///< the tensors that steps write into
  std::multimap<NodeId, int> copied_;  ///< each new value that must be copied, and the input that it is for
  std::set<int> gathered_;             ///< of those inputs, the ones that are overwritten together
  std::map<NodeId, Operand> kept_;     ///< where each frozen tensor that a call reads is, from the root shelf
  bool is_preparing_ = false;
  // The function being written.
  std::vector<Statement> opening_;
  std::vector<Statement> body_;
  std::map<NodeId, Operand> values_;
  std::map<NodeId, Operand> contiguous_;
  Variable shelf_ = -1;
  Variable updates_ = -1;
};

}  // namespace host

}  // namespace kw
