#include "compiler/targets/cuda/cuda_problem.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/words.h"
#include "compiler/host/python.h"
#include "compiler/targets/cuda/cuda_ops.h"

namespace kw {

namespace {

Extent derived(Extent from, Size size) {
  add_size_names(from, size.names);
  return Extent(size);
}

}  // namespace

std::string CudaProblem::pointer(const tile::Buffer& buffer, bool is_written) {
  const std::string type = cuda_type(buffer.dtype) + "*";
  auto known = std::ranges::find(pointers_, buffer.name, &Parameter::argument);
  if (known == pointers_.end()) known = pointers_.insert(known, {"const " + type, buffer.name + "_ptr", buffer.name});
  if (is_written) known->type = type;
  return known->name;
}

std::string CudaProblem::number(Extent extent) {
  add_size_names(extent, size_names_);
  std::vector<std::string> factors;
  for (const Size* size : extent.sizes()) {
    auto known = std::ranges::find(sizes_, size->text, &Parameter::argument);
    if (known == sizes_.end()) {
      // The host works out those that follow from others.
      const bool is_named = std::ranges::all_of(size->text, is_in_word);
      const std::string name = is_named ? size->text : fmt::format("derived_{}", sizes_.size());
      known = sizes_.insert(known, {"int", name + "_size", size->text});
    }
    factors.push_back(known->name);
  }
  if (factors.empty() || extent.factor() != 1) factors.push_back(std::to_string(extent.factor()));
  return join(factors, " * ");
}

std::string CudaProblem::tiles(const std::string& name, const TensorTiles& tiles) {
  for (const Shape& extents : {tiles.sizes, tiles.strides, Shape{tiles.start}}) {
    for (const Extent extent : extents) add_size_names(extent, size_names_);
  }
  tiles_.push_back({"const __grid_constant__ TensorMap", name,
                    fmt::format("CudaTiles({}, {}, {}, {}{})", tiles.tensor, tiles.lines, python_tuple(tiles.sizes),
                                python_tuple(tiles.strides), tiles.start == 0 ? "" : ", " + spelled(tiles.start))});
  return name;
}

std::string CudaProblem::misfits(int64_t count) {
  if (count == 0) return "nullptr";
  misfits_ = {"cuda_misfits", {count}};
  return "misfits";
}

void CudaProblem::define(const std::string& signature, const std::string& body) {
  definitions_ += fmt::format("\n  DEVICE {} const {{\n{}  }}\n", signature, body);
}

CudaCall CudaProblem::call(const std::string& name, const Instantiation& instantiation, Extent blocks,
                           const std::string& entry, const std::vector<std::string>& arguments) const {
  CudaCall call{.blocks = blocks, .sizes = size_names_, .misfits = misfits_};
  add_size_names(blocks, call.sizes);
  std::vector<std::string> parameters;
  std::vector<std::string> fields;
  std::string declaration = "struct Problem {\n";
  for (const std::vector<Parameter>* kind : {&tiles_, &pointers_, &sizes_}) {
    for (const Parameter& parameter : *kind) {
      parameters.push_back(parameter.type + (kind == &pointers_ ? " __restrict__ " : " ") + parameter.name);
      call.arguments.push_back(parameter.argument);
      if (kind == &tiles_) continue;
      declaration += fmt::format("  {} {};\n", parameter.type, parameter.name);
      fields.push_back(parameter.name);
    }
  }
  if (misfits_) {
    parameters.emplace_back("float* misfits");
    call.arguments.push_back(misfits_->name);
  }
  std::vector<std::string> all{"problem"};
  all.insert(all.end(), arguments.begin(), arguments.end());
  call.kernel =
      kernel_of(name, instantiation, declaration + declarations_ + definitions_ + "};\n", parameters,
                statement_of("const Problem problem{", fields, "};") + "\n  " + statement_of(entry + "(", all, ");"));
  return call;
}

Extent at_most(Extent extent, int64_t most) {
  if (!is_run_time(extent)) return std::min(fixed(extent), most);
  return derived(extent, {fmt::format("min({}, {})", spelled(extent), most), std::min(typical(extent), most), 1, most});
}

Extent plus(Extent extent, int64_t more) {
  if (more == 0) return extent;
  if (!is_run_time(extent)) return fixed(extent) + more;
  return derived(extent, {fmt::format("({} + {})", spelled(extent), more), typical(extent) + more, 1 + more});
}

Extent counted(Extent extent) {
  return is_run_time(extent) ? derived(extent, {fmt::format("cuda_count({})", spelled(extent)), typical(extent)})
                             : extent;
}

bool is_aligned(const Index& index, int64_t divisor) {
  return index.constant() % divisor == 0 &&
         std::ranges::all_of(index.terms(), [&](const Index::Term& it) { return it.factor.factor() % divisor == 0; });
}

}  // namespace kw
