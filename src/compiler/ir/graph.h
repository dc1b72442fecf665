#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/ir/dtype.h"
#include "compiler/ir/index.h"
#include "compiler/ir/scalar.h"

namespace kw {

/// A node's position in its graph. Operands come before their users.
using NodeId = int;

/// The tensor `SourceGraph::inputs[position]`.
struct Input {
  int position = 0;
};

/// The same literal everywhere.
struct Fill {
  Scalar value;
};

/// An index expression of the node's own axes, as an Int64 tensor.
struct Iota {
  Index value;
};

/// Why a Cast narrows.
enum class Rounding {
  Asked,
  /// An operator on bfloat16 rounds its result. That type has float32's range, so only accuracy is lost.
  Implied,
  Skipped,  ///< an implied one that no kernel makes
};

/// An elementwise operation. Every operand has the node's shape: broadcasting is a View.
struct Map {
  Op op = Op::Cast;
  Rounding rounding = Rounding::Asked;
};

/// Its operand, read through an access over the node's own axes, and `fill` where a bound fails.
/// Reshapes, permutations, slices, flips, broadcasts, padding and pooling windows are all views.
struct View {
  Access access;
  Scalar fill = int64_t{0};
};

/// Its operand, stored even though it would be cheap to compute again: a layout that its readers want.
struct Copy {};

/// Its operands, one after the other along an axis.
struct Join {
  int axis = 0;
};

/// The first four give a tensor. The others give a pair, whose halves Part nodes pick.
enum class Reducer {
  Sum,
  Product,
  Max,
  Min,  ///< NaN wins; on Bool they are any and all
  ArgMax,
  ArgMin,   ///< (value, Int64 row-major position among the reduced axes); the first NaN, else the first extreme
  Moments,  ///< (mean, sum of squared deviations from it)
  Softmax,  ///< (m, sum of exp(x - m)); m is the maximum, or 0 where that is infinite
};

/// Where the values of a write go. The variables of `at` are the values' axes, and then one for each operand of
/// positions: an Int64 tensor of the values' shape. Where a position is negative or not below its extent, nothing is
/// written.
///
/// Only positions can send two values to one element. Any of them may then stay, unless a reducer takes them all in.
struct Region {
  Coordinates at;
  Shape extents;                   ///< of the positions
  std::optional<Reducer> reducer;  ///< with positions: Sum, or for integers Max or Min, of the values and what is there
};

/// Operands (values, target, positions...): the target with the values written to a region of it.
struct Update {
  Region region;
};

/// Memory that nothing has written yet.
struct Blank {
  int number = 0;  ///< tells blanks of one shape apart
};

/// Operands (values, destination, positions...): the values, which are stored in the destination's memory and have no
/// tensor of their own. With Filled, it is how a Join or an Update is written in place. A Join's destination is a
/// flat view of a Blank.
struct Slot {
  Region region;
};

/// Operands (tensor, slots...): the tensor, once these slots are stored. Of a Blank, only what they cover may be read.
struct Filled {};

/// What a Reduce is to a matmul of few rows, whose time is that of reading its weights.
enum class ThinPart {
  None,
  Products,  ///< the whole of it, as a sum of products
  Slices,    ///< the sum of its slices
};

/// Reduces the sorted `axes`, which stay in the shape with extent one. The dtype is the operand's, and never a half
/// type: lowerings cast first.
struct Reduce {
  Reducer reducer = Reducer::Sum;
  std::vector<int> axes;
  ThinPart thin = ThinPart::None;
};

/// An inclusive scan by Sum or Product, towards higher positions. The dtype is never a half type.
struct Scan {
  Reducer reducer = Reducer::Sum;
  int axis = 0;
};

/// The recurrent cells, with their gates in PyTorch's order.
enum class Cell { Tanh, Relu, Gru, Lstm };

/// One recurrent layer, over all time steps. A second direction runs from the last step to the first.
///
/// Its operands are the inputs' share of the gates [time, batch, directions × gates × units], the weights of the hidden
/// state [directions × gates × units, units] and the first hidden state [directions, batch, units]. An LSTM adds its
/// first cell state, and a GRU the bias that goes with the weights. The result is the state after each step,
/// [states, time, batch, directions × units]: the hidden one, then an LSTM's cell. It and the first operand have the
/// weights' compute type.
struct Recur {
  Cell cell = Cell::Tanh;

  int64_t gates() const { return cell == Cell::Lstm ? 4 : (cell == Cell::Gru ? 3 : 1); }
  int64_t states() const { return cell == Cell::Lstm ? 2 : 1; }
};

/// The largest keys along the last axis of its operand, the largest first. Keys are Int32 or Int64.
struct Sort {
  int64_t run = 1;  ///< each run of this many is in that order already
};

struct Graph;

/// A loop that carries tensors. Its operands, and the inputs of its body, are the states, then sequences, of which a
/// step reads one position of the first axis, then what every step reads whole. The body gives the next states, then
/// other outputs. Part nodes pick the last states, then those outputs with the steps as a first axis.
struct Iterate {
  std::shared_ptr<const Graph> body;
  int64_t steps = 1;
  int states = 1;
  int sequences = 0;
};

/// How exactly a contraction of float32 operands must multiply. Sums are always float32.
enum class Precision { Float32, Tf32, Float16, BFloat16 };

/// Added to a float32's bits and then masking them, these round it to TF32.
inline constexpr int64_t kTf32Half = 0x1000;
inline constexpr int64_t kTf32Mask = -0x2000;

/// What a contraction's kernel is built around.
enum class Anchor {
  Tiles,
  MatmulTemplate,       ///< kernels/sm90/matmul.cuh
  ConvolutionTemplate,  ///< kernels/sm90/convolution.cuh
  Scores,               ///< the kernel of the Attention that reads it
  /// Its left operand is float32, and first passes through a softmax along the one summed axis. Its dtype is the right
  /// operand's.
  Attention,
};

/// Every matmul and convolution: the sum, over the `summed` axes, of lhs times rhs. The accesses' variables are the
/// node's own axes followed by the summed axes; an operand is zero where one of its bounds fails.
/// The operands share a float dtype and the node's dtype is its compute_type. With four operands, the last two are
/// small corrections to the first two, and the product of the two corrections is left out. With three, the
/// first is float32, and the last is a correction to the second.
struct Contract {
  Shape summed;
  Access lhs;
  Access rhs;
  Precision precision = Precision::Float32;
  bool is_packed = false;  ///< its operands must be in memory just as they are
  Anchor anchor = Anchor::Tiles;
  bool zeroes_masked_rows = false;   ///< of an Attention: a row with no weight gives 0, and not NaN
  std::array<bool, 2> is_rounded{};  ///< by operand: it is float32, and holds only values of TF32
};

/// Operands (fast, exact, misfits...): `fast`, unless any element of a misfit is positive, and then `exact`.
/// `exact` is a Contract, and `fast` is one times its scales. An operand that its kernel splits has no misfit here.
struct Guarded {};

/// Operands (source, positions): the source with its coordinate on `axis` replaced by `positions`, an integer tensor
/// of the node's shape and the source's rank, as in torch.gather. A position outside it reads the nearest element:
/// those that come from the user pass through Op::Within first.
struct Gather {
  int axis = 0;
};

/// A call left to PyTorch. In `call`, a Python expression, {0}, {1}, ... stand for the operands and {device} for the
/// device; other braces are doubled. If it returns several tensors, Part nodes pick them and the node has no shape.
struct Library {
  std::string name;  ///< "aten.sort.default"
  std::string call;
  bool returns_tuple = false;
  bool is_random = false;    ///< draws from PyTorch's generator: never merged, dropped or reordered
  bool reads_sizes = false;  ///< `call` names a run-time size
  bool is_view = false;      ///< its result may share the memory of its first operand
  bool is_opaque = false;    ///< a result is no tensor of a fixed shape and a known dtype
  /// Python that the file must hold for `call`, which then runs kernels of the file's own.
  std::vector<std::string> definitions;
};

/// One tensor of a Reduce's pair, or of the tuple of a Library call or an Iterate.
struct Part {
  int position = 0;
};

using Operation = std::variant<Input, Fill, Iota, Map, View, Copy, Join, Update, Blank, Slot, Filled, Reduce, Scan,
                               Recur, Sort, Iterate, Contract, Guarded, Gather, Library, Part>;

struct Node {
  Operation operation;
  std::vector<NodeId> operands;
  Shape shape;
  DType dtype = DType::Float32;
  int source = -1;  ///< the position in `SourceGraph::operators` that this node came from

  template <class T>
  const T* as() const {
    return std::get_if<T>(&operation);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(operation);
  }
};

/// Functional SSA over whole tensors. A stored tensor is row-major, and only Library nodes and outputs may be empty.
struct Graph {
  std::vector<Node> nodes;
  /// The results, then the new value of each `SourceGraph::updates` entry.
  std::vector<NodeId> outputs;

  const Node& operator[](NodeId id) const { return nodes[static_cast<size_t>(id)]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
};

std::string_view name_of(Reducer reducer);
std::string_view name_of(Precision precision);
bool gives_pair(Reducer reducer);
/// Whether only Part nodes read it.
bool gives_tuple(const Node& node);
/// Whether its kernel holds nothing else, and walks its operands in memory by itself.
bool runs_alone(const Node& node);
/// Whether a Contract needs every bit of float32 operands, which no tensor core takes in one product.
bool is_full_float32(const Graph& graph, const Node& contraction);

/// Whether a Contract's right operand is zero at positions where its left one is read: the taps that a phase of a
/// transposed convolution lacks. Those products are no part of the sum, which shows if the left operand is not finite.
bool has_absent_taps(const Node& contraction);
bool checks_index(const Node& node);
/// Whether its shape or its operation has a run-time size.
bool depends_on_sizes(const Node& node);

/// For each node, the nodes that read it, once for each operand that it is. An output has the user -1.
std::vector<std::vector<NodeId>> users_of(const Graph& graph);

/// All that a node computes, without its source: equal for equal nodes.
std::string to_string(const Node& node);
/// One line for each node.
std::string to_string(const Graph& graph);
/// Throws an InternalError that names the first node to break a rule stated in this file.
void verify(const Graph& graph);

}  // namespace kw
