#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "syntax/python_tree.h"

namespace kw {

/// The places in a candidate at which a fault can be made: its Triton and Pallas kernels, and their launches.
class KernelSites {
 public:
  using Nodes = std::vector<PythonNode>;
  using Words = std::initializer_list<std::string_view>;

  explicit KernelSites(const std::string& code);

  PythonNode root() const { return tree_.root(); }

  /// The nodes of a kind inside the kernels, and outside them.
  Nodes inside(std::string_view kind) const;
  Nodes outside(std::string_view kind) const;
  /// The calls inside the kernels whose function's last word is one of these.
  Nodes calls(Words words) const;
  /// Each `kernel[grid](...)`.
  Nodes launches() const;
  /// The function that a launch starts.
  PythonNode kernel_of(PythonNode launch) const;

  /// The operations with one of these operators that lead to an address, a mask or a loop's bound.
  Nodes index_operations(Words operators) const { return operations(operators, true); }
  /// The others, which compute values.
  Nodes value_operations(Words operators) const { return operations(operators, false); }

  /// Whether an expression reads anything that leads to an address, a mask or a loop's bound.
  bool reads_index(PythonNode expression) const;

  /// The integers that give a `tl.arange` its extent, there or at the launch.
  Nodes block_sizes() const;

 private:
  Nodes operations(Words operators, bool of_indices) const;
  void find_indices(PythonNode kernel);

  PythonTree tree_;
  Nodes kernels_;
  Nodes indices_;  ///< whole expressions
};

/// Of a load, a store or an atomic; the empty node if it has none.
PythonNode mask_of(PythonNode access);

}  // namespace kw
