#include "data/formats/format.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

struct Layout {
  std::string_view name;
  std::array<const char*, 2> marks;  ///< columns that no other format has together
  std::string_view columns;
};

constexpr std::array kLayouts{
    Layout{"kernelbook", {"python_code", "triton_code"}, R"({
      "entry_point": "string", "original_triton_code": "string", "python_code": "string", "triton_code": "string",
      "repo_name": "string", "module_name": "string", "synthetic": "bool", "uuid": "int64", "licenses": ["string"],
      "stars": "int64", "sha": "string", "repo_link": "string"})"},
    Layout{"chat", {"messages", "messages"}, R"({"messages": [{"content": "string", "role": "string"}]})"},
    Layout{"verl", {"reward_model", "prompt"}, R"({
      "data_source": "string", "prompt": [{"content": "string", "role": "string"}], "ability": "string",
      "reward_model": {"ground_truth": "string", "style": "string"},
      "extra_info": {
        "entry_point": "string", "level": "string", "module_name": "string", "ops": "string",
        "original_prompt": [{"content": "string", "role": "string"}], "repo_name": "string", "type": "string",
        "uuid": "string"}})"},
    Layout{"archive", {"Op_Name", "Pallas_Code"}, R"({
      "Op_Name": "large_string", "Level_ID": "int64", "Task_ID": "int64", "Kernel_Name": "large_string",
      "Category": "large_string", "Generation_Idx": "int64", "LLM_Model": "large_string", "Pallas_Runtime": "double",
      "JAX_Native_Runtime": "double", "JAX_XLA_Compiled_Runtime": "double", "Pallas_Speedup_Native": "double",
      "Pallas_Speedup_Compiled": "double", "Pallas_Code": "large_string", "JAX_Code_Module": "large_string",
      "JAX_Code_Functional": "large_string", "Pallas_Code_Original": "large_string", "Diff": "large_string",
      "Correct": "bool", "Max_Diff": "double", "Error": "large_string", "fast_0": "bool", "fast_1": "bool",
      "fast_2": "bool", "fast_5": "bool", "Jaxpr_IR": "large_string", "StableHLO_IR": "large_string",
      "PTX_Code": "large_string", "SASS_Code": "large_string", "Block_Shape": "large_string",
      "Grid_Shape": "large_string", "NCU_Profile": "large_string", "JAX_Profile": "large_string",
      "Input_Shapes": "large_string", "Input_Dtypes": "large_string", "Target_Hardware": "large_string",
      "Compute_Capability": "large_string", "JAX_Version": "large_string", "Triton_Version": "large_string",
      "GitHub_URL": "large_string", "GitHub_Raw_URL": "large_string", "Pallas_Backend": "large_string",
      "Status": "large_string", "Framework": "large_string", "Backend": "large_string",
      "Original_Source": "large_string", "Fixed_Source": "large_string"})"},
    Layout{"repair", {"failed_triton_attempt", "fixed_triton_code"}, R"({
      "record_uuid": "string", "target_hardware_platform": "string", "problem_statement": "string",
      "naive_cpu_code_reference": "string", "failed_triton_attempt": "string", "compiler_exception_class": "string",
      "execution_error_log": "string", "expert_root_cause_analysis": "string", "fixed_triton_code": "string",
      "pipeline_metadata": {
        "dataset_tier": "string", "internal_fidelity_rating": "string", "logical_consistency_verified": "bool",
        "generation_engine_type": "string", "variant_id": "int64"}})"},
    Layout{"corpus", {"file_path", "content"}, R"({
      "repo": "string", "file_path": "string", "extension": "string", "content": "string", "num_lines": "int64",
      "size_bytes": "int64"})"},
    Layout{"preference", {"chosen", "rejected"}, R"({
      "prompt": [{"content": "string", "role": "string"}], "chosen": [{"content": "string", "role": "string"}],
      "rejected": [{"content": "string", "role": "string"}], "reason": "string"})"},
};

constexpr std::string_view kAscendColumns = R"({
  "difficulty_level": "string", "difficulty_score": "double", "has_3d": "bool", "heavy_ops": "int64",
  "num_ops": "int64"})";

}  // namespace

std::string_view name_of(DatasetFormat format) { return kLayouts.at(static_cast<size_t>(format)).name; }

DatasetFormat format_named(std::string_view name) {
  for (size_t i = 0; i < kLayouts.size(); ++i) {
    if (kLayouts[i].name == name) return static_cast<DatasetFormat>(i);
  }
  throw UserError(fmt::format("unknown format '{}': choose from {}", name,
                              join(kLayouts, ", ", [](const Layout& layout) { return layout.name; })));
}

std::optional<DatasetFormat> format_of(const Json& row) {
  // Any format may have gained a column of messages, so that one is asked last.
  using enum DatasetFormat;
  for (const DatasetFormat format : {kernelbook, verl, archive, repair, corpus, preference, chat}) {
    const auto& marks = kLayouts.at(static_cast<size_t>(format)).marks;
    if (row.contains(marks[0]) && row.contains(marks[1])) return format;
  }
  return std::nullopt;
}

Json columns_of(DatasetFormat format, bool for_ascend) {
  Json columns = Json::parse(kLayouts.at(static_cast<size_t>(format)).columns);
  if (for_ascend && format == DatasetFormat::verl) columns["extra_info"].update(Json::parse(kAscendColumns));
  return columns;
}

}  // namespace kw
