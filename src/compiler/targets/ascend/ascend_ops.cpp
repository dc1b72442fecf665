#include "compiler/targets/ascend/ascend_ops.h"

#include <algorithm>

#include "compiler/host/definitions.h"

namespace kw {

namespace {

const Definitions& formulas() {
  static const Definitions table{
#include "npu_functions.inc"
  };
  return table;
}

}  // namespace

std::string ascend_function(Op op) {
  const std::string name(name_of(op));
  if (op == Op::Exp || op == Op::Sigmoid || op == Op::Sin || op == Op::Cos) return "tl." + name;
  return std::ranges::count(formulas(), "npu_" + name, &Definition::name) > 0 ? "npu_" + name : "";
}

std::string ascend_functions(const std::string& code) { return definitions_in(code, formulas()).definitions; }

}  // namespace kw
