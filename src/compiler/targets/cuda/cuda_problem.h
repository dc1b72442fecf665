#pragma once

#include "compiler/tiler/launches.h"

namespace kw {

/// A kernel with what its names and limits come from.
struct CudaJob {
  const Graph& graph;
  const Kernel& kernel;
  const Names& names;
  const Chip& chip;

  tile::Buffer buffer(NodeId tensor) const { return {names.tensors[tensor], graph[tensor].shape, graph[tensor].dtype}; }
};

/// A tensor as TMA reads it. Sizes and strides are innermost first, and the first stride, 1, is left out.
struct TensorTiles {
  std::string tensor;
  int64_t lines = 0;  ///< of 128 bytes, in one load
  Shape sizes;
  Shape strides;
  Extent start = 0;
};

/// A template's Problem as it is being written: a struct of its prologues and epilogues, with the pointers and run-time
/// sizes that they ask for. The kernel has those as parameters of the same names.
class CudaProblem {
 public:
  std::string pointer(const tile::Buffer& buffer, bool is_written);
  /// An `int`: "768", "length_size * 768".
  std::string number(Extent extent);
  std::string tiles(const std::string& name, const TensorTiles& tiles);
  /// Where the template reports what did not fit float16, if it has `count` numbers for that.
  std::string misfits(int64_t count);

  void declare(const std::string& member) { declarations_ += "  " + member + "\n"; }
  void define(const std::string& signature, const std::string& body);

  /// Of a kernel that calls `entry` with the Problem and then `arguments`.
  CudaCall call(const std::string& name, const Instantiation& instantiation, Extent blocks, const std::string& entry,
                const std::vector<std::string>& arguments) const;

 private:
  struct Parameter {
    std::string type;
    std::string name;
    std::string argument;  ///< in Python
  };

  std::vector<Parameter> tiles_;
  std::vector<Parameter> pointers_;
  std::vector<Parameter> sizes_;
  std::vector<Extent> size_names_;
  std::optional<tile::Buffer> misfits_;
  std::string declarations_;
  std::string definitions_;
};

/// The lesser of the two.
Extent at_most(Extent extent, int64_t most);
/// `more` is not negative.
Extent plus(Extent extent, int64_t more);
/// The same number, which the launcher refuses if it grows past what a template can count.
Extent counted(Extent extent);

/// Whether `divisor` divides it term by term.
bool is_aligned(const Index& index, int64_t divisor);

}  // namespace kw
