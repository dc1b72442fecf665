#include "data/faults/mutations.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <regex>

#include "base/digest.h"
#include "data/faults/kernel_sites.h"
#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

namespace kw {

namespace {

/// By the kind of fault, each way to make it.
using Places = std::map<std::string_view, std::vector<TextEdits>>;

/// 0 for what is no integer.
int64_t number_at(PythonNode node) {
  return node.is("integer")
             ? std::clamp<int64_t>(std::strtoll(std::string(node.text()).c_str(), nullptr, 0), 0, 1 << 30)
             : 0;
}

/// Its text, in brackets if an operator beside it could tear it apart.
std::string operand(PythonNode node) {
  return node.kind().ends_with("_operator") ? fmt::format("({})", node.text()) : std::string(node.text());
}

/// Takes out an argument that is not the first.
TextEdit removing(PythonNode value) {
  const PythonNode argument = value.parent().is("keyword_argument") ? value.parent() : value;
  const std::vector<PythonNode> all = argument.parent().children();
  const auto place = std::find(all.begin(), all.end(), argument);
  return {place == all.begin() ? argument.begin() : place[-1].end(), argument.end(), ""};
}

/// Makes a count of blocks too small, wherever `count` holds one that is rounded up or is a plain number.
void shorten(PythonNode count, std::vector<TextEdits>& places) {
  if (number_at(count) > 1) places.push_back({replacing(count, std::to_string(number_at(count) - 1))});
  for (const PythonNode node : count.all()) {
    if (last_word(node["function"]) == "cdiv") {
      places.push_back(
          {replacing(node, operand(argument_of(node, "", 0)) + " // " + operand(argument_of(node, "", 1)))});
    }
    PythonNode sum = node["left"].child(0);
    if (node["operator"].text() != "//" || !node["left"].is("parenthesized_expression")) continue;
    if (sum["operator"].text() == "-" && sum["right"].text() == "1") sum = sum["left"];
    if (sum["operator"].text() == "+") places.push_back({replacing(node["left"], operand(sum["left"]))});
  }
}

void add_faults_of_values(const KernelSites& sites, Places& places) {
  for (const PythonNode sum : sites.value_operations({"+", "-"})) {
    const bool is_difference = sum["operator"].text() == "-";
    const bool is_exponent = last_word(sum.enclosing("call")["function"]).starts_with("exp");
    places["wrong_sign"].push_back({replacing(sum["operator"], is_difference ? "+" : "-")});
    if (!is_exponent) places["dropped_term"].push_back({replacing(sum, sum["left"].text())});
    if (sum.enclosing("for_statement") && sum.parent()["left"].text() == sum["left"].text() &&
        sum.parent().is("assignment"))
      places["lost_accumulator"].push_back({replacing(sum, sum["right"].text())});
  }
  for (const PythonNode product : sites.value_operations({"*", "/"})) {
    places["dropped_factor"].push_back({replacing(product, product["left"].text())});
  }
  for (const PythonNode update : sites.inside("augmented_assignment")) {
    const bool moves_pointer = update["left"].text().find("ptr") != std::string_view::npos;
    if (update["operator"].text() == "+=" && !moves_pointer && !update.enclosing("while_statement"))
      places["lost_accumulator"].push_back({replacing(update["operator"], "=")});
  }
  for (const PythonNode call : sites.calls({"float"})) {
    const PythonNode whole = call.parent().is("unary_operator") ? call.parent() : call;
    if (call.text().find("inf") != std::string_view::npos && !whole.enclosing("comparison_operator"))
      places["wrong_identity"].push_back({replacing(whole, "0.0")});
  }
}

void add_faults_of_indices(const KernelSites& sites, Places& places) {
  for (const PythonNode product : sites.index_operations({"*"})) {
    const std::string_view left = product["left"].text();
    if (left.find("program") != std::string_view::npos || left.starts_with("pid")) {
      places["wrong_block_index"].push_back({replacing(product, "0")});
    } else if (const int64_t stride = number_at(product["right"]); stride > 2) {
      places["stride"].push_back({replacing(product["right"], std::to_string(stride - 1))});
    } else if (product["right"].is("identifier")) {
      places["stride"].push_back({replacing(product, left)});
    }
  }
  for (const PythonNode comparison : sites.inside("comparison_operator")) {
    // Values that are drawn at random are never equal.
    if (comparison["operators"].text() == "<" && sites.reads_index(comparison))
      places["off_by_one"].push_back({replacing(comparison["operators"], "<=")});
  }
  for (const PythonNode loop : sites.calls({"range", "static_range"})) {
    const std::vector<PythonNode> bounds = loop["arguments"].children();
    if (bounds.size() == 3 && !bounds[2].is("keyword_argument")) {
      places["short_loop"].push_back({replacing(bounds[1], operand(bounds[1]) + " - " + operand(bounds[2]))});
    } else if (!bounds.empty()) {
      shorten(argument_of(loop, "", 1) ? bounds[1] : bounds[0], places["short_loop"]);
    }
  }
}

void add_faults_of_triton_accesses(const KernelSites& sites, Places& places) {
  for (const PythonNode store : sites.calls({"store", "atomic_add"})) {
    if (const PythonNode mask = mask_of(store)) places["tail_mask"].push_back({removing(mask)});
  }
  for (const PythonNode load : sites.calls({"load"})) {
    if (load.parent().is("assignment"))
      places["low_precision"].push_back({inserting(load.end(), ".to(tl.float16).to(tl.float32)")});
  }
  for (const PythonNode dot : sites.calls({"dot"})) {
    if (const PythonNode sum = argument_of(dot, "acc", 2)) places["lost_accumulator"].push_back({removing(sum)});
    if (const PythonNode precision = argument_of(dot, "input_precision"))
      places["tf32_dot"].push_back({removing(precision)});
  }
  for (const PythonNode lanes : sites.calls({"arange"})) {
    const PythonNode extent = argument_of(lanes, "end", 1);
    if (extent.is("integer") && number_at(extent) < 256) continue;
    places["uncoalesced"].push_back(
        {replacing(lanes, fmt::format("({0} % 32 * ({1} // 32) + {0} // 32)", lanes.text(), operand(extent)))});
  }
}

void add_faults_of_triton_language(const KernelSites& sites, Places& places) {
  static const std::map<std::string, std::string_view> kPyTorchs{
      {"tl.dot", "tl.matmul"},     {"tl.max", "tl.amax"},           {"tl.min", "tl.amin"},
      {"tl.maximum", "tl.fmax"},   {"tl.minimum", "tl.fmin"},       {"tl.clamp", "tl.clip"},
      {"tl.abs", "tl.absolute"},   {"tl.sigmoid", "tl.expit"},      {"libdevice.tanh", "tl.tanh"},
      {"libdevice.pow", "tl.pow"}, {"libdevice.log1p", "tl.log1p"}, {"libdevice.expm1", "tl.expm1"}};
  for (const PythonNode call : sites.inside("call")) {
    const auto other = kPyTorchs.find(dotted_name(call["function"]));
    if (other != kPyTorchs.end()) places["missing_function"].push_back({replacing(call["function"], other->second)});
  }
  for (const PythonNode product : sites.value_operations({"*"})) {
    if (product["left"].text() == product["right"].text())
      places["missing_function"].push_back({replacing(product, fmt::format("tl.square({})", product["left"].text()))});
  }
  for (const PythonNode number : sites.inside("float")) {
    PythonNode statement = number;
    while (statement.parent() != sites.root()) statement = statement.parent();
    if (!number.parent().is("binary_operator")) continue;
    places["python_global"].push_back(
        {inserting(statement.lines_begin(), fmt::format("CONSTANT = {}\n\n\n", number.text())),
         replacing(number, "CONSTANT")});
  }
  for (const PythonNode index : sites.inside("subscript")) {
    if (index.text().ends_with("[:, None]"))
      places["wrong_broadcast"].push_back({{index["value"].end(), index.end(), "[None, :]"}});
  }
  for (const PythonNode parameter : sites.inside("typed_parameter")) {
    const std::string_view name = parameter.child(0).text();
    const std::string_view body = parameter.enclosing("function_definition").text();
    if (body.find(fmt::format("arange(0, {})", name)) != std::string_view::npos)
      places["runtime_block"].push_back({replacing(parameter, name)});
  }
}

void add_faults_of_triton_launches(const KernelSites& sites, bool is_for_npu, Places& places) {
  for (const PythonNode size : sites.block_sizes()) {
    const int64_t extent = number_at(size);
    if (extent < 8) continue;
    if (is_for_npu) {
      places["oversized_block"].push_back({replacing(size, "65536")});
      continue;
    }
    places["odd_block"].push_back({replacing(size, std::to_string(extent / 4 * 3))});
    if (extent >= 512) places["huge_block"].push_back({replacing(size, "2097152")});
  }
  for (const PythonNode launch : sites.launches()) {
    const PythonNode grid = launch["function"]["subscript"];
    for (PythonNode value : grid.is("identifier") ? values_of(sites.root(), grid.text()) : std::vector{grid}) {
      if (value.is("lambda")) value = value["body"];
      for (const PythonNode count : value.is("tuple") ? value.children() : std::vector{value})
        shorten(count, places["short_grid"]);
    }
    if (is_for_npu) continue;
    places["odd_warps"].push_back({setting_keyword(launch, "num_warps", "6")});
    if (number_at(argument_of(launch, "num_warps")) >= 4)
      places["spill"].push_back({setting_keyword(launch, "num_warps", "1")});
    if (sites.kernel_of(launch).text().find("tl.dot(") != std::string_view::npos)
      places["too_many_stages"].push_back({setting_keyword(launch, "num_stages", "16")});
  }
}

void add_faults_of_pallas_calls(const KernelSites& sites, Places& places) {
  for (const PythonNode call : sites.root().all("call")) {
    for (const PythonNode count : argument_of(call, "grid").children()) shorten(count, places["short_grid"]);
    if (const PythonNode count = argument_of(call, "programs")) shorten(count, places["short_grid"]);
    if (last_word(call["function"]) != "BlockSpec") continue;
    for (const PythonNode index : argument_of(call, "index_map", 1)["body"].children()) {
      if (!index.is("integer")) places["wrong_block_index"].push_back({replacing(index, "0")});
    }
  }
}

/// To Python's parser, CUDA C++ is a string.
void add_faults_of_cuda(const KernelSites& sites, Places& places) {
  static const std::vector<std::tuple<std::string_view, std::regex, std::string>> kMistakes{
      {"missing_barrier", std::regex(R"(__syncthreads\(\);)"), ""},
      {"off_by_one", std::regex(R"(if \((\w{1,40}) < )"), "if ($1 <= "},
      {"wrong_block_index", std::regex(R"(blockIdx\.[xyz] \* blockDim\.[xyz] \+ )"), ""},
      {"lost_accumulator", std::regex(R"(\b((?:sum|acc|total)\w{0,40}) \+= )"), "$1 = "},
      {"short_grid", std::regex(R"(\((\w{1,40}) \+ (?:\w{1,40} - 1|\d{1,9})\) / (\w{1,40}))"), "$1 / $2"},
      {"missing_semicolon", std::regex(R"((threadIdx\.[xyz]);)"), "$1"}};
  for (const PythonNode string : sites.outside("string_content")) {
    const std::string_view text = string.text();
    if (text.find("__global__") == std::string_view::npos) continue;
    for (const auto& [kind, pattern, mistake] : kMistakes) {
      for (std::cregex_iterator match(text.begin(), text.end(), pattern); match != std::cregex_iterator(); ++match) {
        const size_t at = string.begin() + match->position();
        places[kind].push_back({{at, at + match->length(), match->format(mistake)}});
      }
    }
  }
}

}  // namespace

std::vector<Mutant> mutants_of(const std::string& code, Target language) {
  const KernelSites sites(code);
  Places places;
  add_faults_of_values(sites, places);
  add_faults_of_indices(sites, places);
  add_faults_of_cuda(sites, places);
  if (language == Target::Pallas) {
    add_faults_of_pallas_calls(sites, places);
  } else {
    add_faults_of_triton_accesses(sites, places);
    add_faults_of_triton_language(sites, places);
    add_faults_of_triton_launches(sites, language == Target::Ascend, places);
  }
  std::map<std::string, Mutant> by_lot;
  for (const auto& [kind, edits] : places) {
    const std::string lot = digest(code + std::string(kind));
    if (!edits.empty()) by_lot[lot] = {kind, edited(code, edits[number_of_digest(lot) % edits.size()])};
  }
  std::vector<Mutant> mutants;
  mutants.reserve(by_lot.size());
  for (auto& [lot, mutant] : by_lot) mutants.push_back(std::move(mutant));
  return mutants;
}

}  // namespace kw
