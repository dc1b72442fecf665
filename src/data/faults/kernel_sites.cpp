#include "data/faults/kernel_sites.h"

#include <algorithm>
#include <set>

#include "data/corpus/kernel_finder.h"
#include "syntax/python_forms.h"

namespace kw {

namespace {

bool is_among(std::string_view word, KernelSites::Words words) {
  return std::count(words.begin(), words.end(), word) > 0;
}

bool is_within(PythonNode node, const KernelSites::Nodes& wholes) {
  return std::any_of(wholes.begin(), wholes.end(), [&](PythonNode whole) { return whole.contains(node); });
}

bool is_access(std::string_view word) { return word == "load" || word == "store" || word.starts_with("atomic_"); }

}  // namespace

PythonNode mask_of(PythonNode access) {
  return argument_of(access, "mask", last_word(access["function"]) == "load" ? 1 : 2);
}

KernelSites::KernelSites(const std::string& code) : tree_(code) {
  std::set<int64_t> lines;
  for (const Excerpt& kernel : kernels_in("candidate.py", code)) {
    // Triton's helpers, which touch no memory, are no kernels.
    if (kernel.language == "pallas" || kernel.text.find("store(") != std::string::npos ||
        kernel.text.find("atomic_") != std::string::npos)
      lines.insert(kernel.line);
  }
  for (const PythonNode function : root().all("function_definition")) {
    if (lines.contains(function.line())) find_indices(kernels_.emplace_back(function));
  }
}

void KernelSites::find_indices(PythonNode kernel) {
  std::set<std::string_view> names;
  const auto add = [&](PythonNode expression) {
    indices_.push_back(expression);
    for (const PythonNode name : expression.all("identifier")) names.insert(name.text());
  };
  // From the end, so that a name's uses come before its assignment.
  const Nodes nodes = kernel.all();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const std::string_view word = last_word((*node)["function"]);
    if (is_access(word)) {
      add(argument_of(*node, "pointer", 0));
      add(mask_of(*node));
    } else if (is_among(word, {"range", "static_range", "arange", "cdiv", "ds"}) || node->field() == "subscript") {
      add(*node);
    } else if (node->kind().ends_with("assignment") && names.contains((*node)["left"].text())) {
      add(*node);
    }
  }
}

bool KernelSites::reads_index(PythonNode expression) const {
  const auto is_index = [&](PythonNode name) {
    return std::ranges::any_of(indices_, [&](PythonNode index) {
      return index.enclosing("function_definition") == name.enclosing("function_definition") &&
             std::ranges::count(index.all("identifier"), name.text(), &PythonNode::text) > 0;
    });
  };
  return std::ranges::any_of(expression.all("identifier"), is_index);
}

KernelSites::Nodes KernelSites::inside(std::string_view kind) const {
  Nodes nodes = root().all(kind);
  std::erase_if(nodes, [&](PythonNode node) { return !is_within(node, kernels_); });
  return nodes;
}

KernelSites::Nodes KernelSites::outside(std::string_view kind) const {
  Nodes nodes = root().all(kind);
  std::erase_if(nodes, [&](PythonNode node) { return is_within(node, kernels_); });
  return nodes;
}

KernelSites::Nodes KernelSites::calls(Words words) const {
  Nodes nodes = inside("call");
  std::erase_if(nodes, [&](PythonNode call) { return !is_among(last_word(call["function"]), words); });
  return nodes;
}

KernelSites::Nodes KernelSites::launches() const {
  Nodes nodes = outside("call");
  std::erase_if(nodes, [&](PythonNode call) { return !kernel_of(call); });
  return nodes;
}

PythonNode KernelSites::kernel_of(PythonNode launch) const {
  const auto is_it = [&](PythonNode kernel) { return kernel["name"].text() == launch["function"]["value"].text(); };
  const auto found = std::find_if(kernels_.begin(), kernels_.end(), is_it);
  return found == kernels_.end() ? PythonNode() : *found;
}

KernelSites::Nodes KernelSites::operations(Words operators, bool of_indices) const {
  Nodes nodes = inside("binary_operator");
  std::erase_if(nodes, [&](PythonNode node) {
    return !is_among(node["operator"].text(), operators) || is_within(node, indices_) != of_indices;
  });
  return nodes;
}

KernelSites::Nodes KernelSites::block_sizes() const {
  Nodes sizes;
  for (const PythonNode call : calls({"arange"})) {
    sizes.push_back(argument_of(call, "end", 1));
    if (!sizes.back().is("identifier")) continue;
    for (const PythonNode value : values_of(root(), sizes.back().text())) sizes.push_back(value);
  }
  std::erase_if(sizes, [](PythonNode size) { return !size.is("integer"); });
  return sizes;
}

}  // namespace kw
