#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "compiler/ir/source_graph.h"

/// The host program: what an emitted file does around its kernels. Its functions are in SSA form, and have no control
/// flow but Repeat.
namespace kw::host {

/// A position in Program::variables. A function that takes one of its caller's unchanged has it under the same number.
using Variable = int;

enum class Holds {
  Tensor,
  LargeTensor,  ///< worth giving back after its last use
  Module,
  Shelf,  ///< of tensors that follow from frozen weights
  Turns,  ///< a list with a tensor from each turn of a loop; its name is that of one
  Other,
};

struct VariableInfo {
  std::string name;
  Holds holds = Holds::Tensor;
  bool is_exact = false;  ///< Python from capture may use this name. Any other is a hint.
};

/// A variable, something that is reached from one, as a weight is from the module, or a number.
struct Operand {
  Variable variable = -1;  ///< none for a number
  std::vector<PathStep> path;
  int64_t number = 0;

  bool operator==(const Operand&) const = default;
};

// Guards. Each raises a ValueError unless the call is one that the kernels were built for.

struct Expect {
  std::string expression;
  std::string literal;
  bool operator==(const Expect&) const = default;
};
/// Its result is the input.
struct CheckInput {
  std::string label;
  std::string expression;
  Shape shape;
  std::string dtype;  ///< in Python
  bool operator==(const CheckInput&) const = default;
};
/// Of the run-time sizes.
struct Require {
  std::string condition;
  std::string origin;  ///< the user's file and line that it comes from, if any does
  bool operator==(const Require&) const = default;
};
/// Compares its operand, the module, with the file's table. Its result stays the same until the module changes.
struct Watch {
  bool operator==(const Watch&) const = default;
};

// Work. A statement may have more operands than these say: the module, device and sizes that it reads by name.

/// Python from capture: a statement, or with a result an expression.
struct Captured {
  std::string code;
  bool operator==(const Captured&) const = default;
};
/// An expression with {0}, {1}, ... for its operands: a library call, or what `forward` returns.
struct Evaluate {
  std::string pattern;
  bool operator==(const Evaluate&) const = default;
};
/// One of the tensors that a library call gave.
struct Pick {
  int position = 0;
  bool operator==(const Pick&) const = default;
};
/// Calls a step, which allocates its results and launches its kernels.
struct CallStep {
  std::string function;
  bool operator==(const CallStep&) const = default;
};

// Buffers.

/// On its operand, the device.
struct Allocate {
  Shape shape;
  DType dtype = DType::Float32;
  bool operator==(const Allocate&) const = default;
};
struct Reshape {
  Shape shape;
  bool operator==(const Reshape&) const = default;
};
/// Operands (contiguous tensor, number): its memory, without so many times `unit` elements.
struct Skip {
  Extent unit = 1;
  bool operator==(const Skip&) const = default;
};
/// Operands (contiguous tensor, number): its memory from that element on, with a shape and strides.
struct Window {
  Shape shape;
  Shape strides;
  Index further;  ///< the run-time part of the start
  bool operator==(const Window&) const = default;
};
/// Its operand, or a copy if that has other strides.
struct Contiguous {
  bool operator==(const Contiguous&) const = default;
};
/// A contiguous copy.
struct Clone {
  bool operator==(const Clone&) const = default;
};

// State.

/// Operands (target, value).
struct CopyInto {
  bool operator==(const CopyInto&) const = default;
};
/// An empty list of targets and their new values.
struct NewUpdates {
  bool operator==(const NewUpdates&) const = default;
};
/// Operands (updates, target, value, target, value, ...).
struct AddUpdates {
  bool operator==(const AddUpdates&) const = default;
};
/// Operands (target, updates): as Contiguous, and a copy is added to the updates.
struct Writable {
  bool operator==(const Writable&) const = default;
};
/// Makes the updates.
struct Overwrite {
  bool operator==(const Overwrite&) const = default;
};
/// Tells autograd that its operands have changed. The last may be a watch, and stands for the module's.
struct MarkChanged {
  bool has_watch = false;
  bool operator==(const MarkChanged&) const = default;
};
/// Gives attributes new values, which are written as an Evaluate's.
struct Assign {
  std::string targets;
  std::string pattern;
  bool operator==(const Assign&) const = default;
};
/// Operands (module, device): the shelf that the function has filled, since the weights last changed.
struct Prepare {
  std::string function;
  bool operator==(const Prepare&) const = default;
};
/// Operands (shelf, tensors...).
struct Keep {
  std::vector<std::string> names;
  bool operator==(const Keep&) const = default;
};

// Control.

/// How a loop gives its function one argument.
enum class Passing {
  Each,     ///< an operand for each turn
  Carried,  ///< one for the first turn. The nth such argument is then the nth value that the turn before returned.
  Same,
};
/// Its results are what the last turn returned, and then for each of `collected` a list of what every turn did.
struct Repeat {
  std::string function;
  int turns = 0;
  std::vector<Passing> arguments;
  std::vector<int> collected;
  bool operator==(const Repeat&) const = default;
};

enum class Replay { None, LaunchList, CudaGraph };
/// Operands (module, device, tensors..., sizes...) for the function, and then any watch.
struct Run {
  std::string function;
  Replay replay = Replay::None;
  int tensors = 0;
  int overwritten = 0;  ///< how many of the tensors, from the first
  bool has_watch = false;
  bool watches_meanwhile = false;  ///< it can do no harm, so the module is checked while it runs
  bool builds_first = false;       ///< its kernels are compiled side by side before its first call
  bool launches_quickly = false;   ///< with no record, kernels that have been launched skip Triton's Python
  bool operator==(const Run&) const = default;
};
/// Ends a function. Without a pattern, it gives a list or else its operands as they are.
struct Return {
  std::string pattern;
  bool is_list = false;
  std::string function;                ///< if given, it gives a call of this instead
  std::vector<std::string> arguments;  ///< Python from capture
  bool operator==(const Return&) const = default;
};

using Operation = std::variant<Expect, CheckInput, Require, Watch, Captured, Evaluate, Pick, CallStep, Allocate,
                               Reshape, Skip, Window, Contiguous, Clone, CopyInto, NewUpdates, AddUpdates, Writable,
                               Overwrite, MarkChanged, Assign, Prepare, Keep, Repeat, Run, Return>;

struct Statement {
  Operation operation;
  std::vector<Operand> operands;
  std::vector<Variable> results;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&operation);
  }
};

struct Function {
  std::string name;
  std::string purpose;
  std::vector<Variable> parameters;
  std::vector<Statement> body;
  std::string decorator;
  /// Of the function that the user calls: its parameters after `self`, as the task writes them. Their names are its
  /// own.
  std::optional<std::string> signature;
  /// If it is a method: the class that its own, named so plus "New", derives from. Empty if that has begun before it.
  std::optional<std::string> base_class;
};

struct Program {
  std::vector<VariableInfo> variables;
  std::vector<Function> functions;
  std::vector<std::string> taken_names;  ///< of steps, and all that Python from capture uses
  bool is_jax = false;

  Variable add(VariableInfo variable);
  const Function& function(const std::string& name) const;
};

/// Whether the operands differ only in numbers, each of which moves by the same amount from one to the next.
bool is_progression(std::span<const Operand> operands);
/// How many of the operands, from the first, are neighbours in one loop's list. At least one.
size_t neighbours_in_list(const Program& program, std::span<const Operand> operands);

/// Throws an InternalError for a variable that is used before it is defined or defined twice, or a call that does not
/// fit its function.
void verify(const Program& program);

}  // namespace kw::host
