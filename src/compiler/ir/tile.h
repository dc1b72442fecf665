#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/ir/graph.h"

/// The tile program: what one program of a kernel's grid does, on whole tiles and with no threads.
namespace kw::tile {

/// A position in Program::values. An integer value may be a variable of an Index, under the same number.
using Value = int;

struct ValueInfo {
  DType dtype = DType::Float32;
  FixedShape shape;  ///< empty for a scalar; tiles of one rank broadcast against each other
  std::string name;  ///< a hint for printers; a value without one is printed inside its only user
};

/// A contiguous tensor in device memory.
struct Buffer {
  std::string name;
  Shape shape;
  DType dtype = DType::Float32;
};

struct ProgramId {};
/// What the code around the program has under this name, as a template has its sums and their place.
struct Given {
  std::string name;
  int64_t divisor = 1;  ///< which divides that integer, and is divided out
};
/// 0, 1, ... along the one axis of the result that is longer than one.
struct Lanes {};
struct Constant {
  Scalar value;
};
/// An extent with run-time sizes, as an Int32 scalar.
struct SizeOf {
  Extent extent;
};

/// An index expression's value: Int32 if every part of it fits, else Int64.
struct Affine {
  Index index;
};
struct Apply {
  Op op = Op::Cast;
};
/// What a program will do with the memory that it loads, for caches to act on.
enum class Reuse { Unknown, Again, Never };
/// With an operand, only where that mask is set, and `fill` elsewhere.
struct Load {
  int buffer = 0;
  Index offset;
  Scalar fill = int64_t{0};
  Reuse reuse = Reuse::Unknown;
};
/// Operands (value) or (value, mask).
struct Store {
  int buffer = 0;
  Index offset;
  std::optional<Reducer> reducer;  ///< combines each lane with what is there, atomically and in any order
};
/// Operands (a, b) or (a, b, addend). For float32 tiles, Tf32 truncates them and Float32 is exact.
struct Dot {
  Precision precision = Precision::Float32;
  bool in_thirds = false;  ///< exact by six products of bfloat16 parts, and not three of TF32 parts
};
/// a + b, never moved into the matrix unit that made b: that unit truncates its sums.
struct RoundedAdd {};
/// Sum, Product, Max or Min along one axis, which keeps extent one. A result of one element is a scalar.
struct Fold {
  Reducer reducer = Reducer::Sum;
  int axis = 0;
};
/// An inclusive scan.
struct Prefix {
  Reducer reducer = Reducer::Sum;
  int axis = 0;
};
/// The largest integers along the last axis, the largest first: as many as the result has.
struct Largest {};
struct Reshape {};
struct Broadcast {};
struct Permute {
  std::vector<int> order;
};

/// Loads that follow it see all that this program stored before it. It has no result.
struct Barrier {};
/// The kernel before this one may run until here, and the next may start from here. It has no result.
struct Await {};
/// Stops the device with an error unless its operand holds everywhere: an index was in range. It has no result.
struct Assert {};

struct Statement;

/// A value that a loop carries. `current` names it in the body, and its last value afterwards.
struct Carried {
  Value initial = -1;
  Value current = -1;
  Value next = -1;
  Value last = -1;
};

/// Its operand is the number of iterations, and its result is the counter. Under a Bool it runs once or not at all.
struct Loop {
  std::vector<Statement> body;
  std::vector<Carried> carried;
  int unroll = 1;
};

using Instruction = std::variant<ProgramId, Given, Lanes, Constant, SizeOf, Affine, Apply, Load, Store, Dot, RoundedAdd,
                                 Fold, Prefix, Largest, Reshape, Broadcast, Permute, Barrier, Await, Assert, Loop>;

struct Statement {
  Instruction instruction;
  std::vector<Value> operands;
  Value result = -1;  ///< none for a Store, a Barrier, an Await or an Assert

  template <class T>
  const T* as() const {
    return std::get_if<T>(&instruction);
  }
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<ValueInfo> values;
  std::vector<Statement> body;
  Extent grid = 1;
  int warps = 4;
  int stages = 1;
};

/// Everything that a statement reads, index variables included, but for what is read inside a loop's body.
std::vector<Value> reads(const Statement& statement);
/// Whether evaluating `index` could overflow 32 bits on the way. The host sees to it that run-time sizes do not.
bool needs_64_bits(const Index& index);
/// Whether it rounds a float to an integer, where a quotient's last bit would show.
bool rounds_to_integers(const Program& program);

/// The instruction and its attributes, without operands.
std::string to_string(const Instruction& instruction);
std::string to_string(const Program& program);
/// The named sizes that its statements use.
std::vector<Extent> sizes_of(const Program& program);
/// Throws an InternalError for a value used out of scope, a tile that is no power of two, or shapes that disagree.
void verify(const Program& program);

}  // namespace kw::tile
