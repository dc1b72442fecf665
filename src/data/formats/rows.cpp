#include "data/formats/rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "base/digest.h"
#include "base/text.h"
#include "data/formats/conversation.h"
#include "data/formats/format.h"
#include "data/hearing.h"
#include "data/json_view.h"
#include "data/tasks/difficulty.h"
#include "data/tasks/task_text.h"
#include "data/text_diff.h"
#include "hardware/chip.h"
#include "search/writing/writing.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// What `part` gives for each of the candidate's own kernels, by name; null if that is nothing.
Json by_kernel(const Record& record, std::string_view part) {
  Json found = Json::object();
  for (const Json& kernel : value_at(record.verdict, "kernels")) {
    const Json& value = value_at(kernel, part);
    if (flag_at(kernel, "own") == true && !value.empty()) found[text_at(kernel, "name")] = value;
  }
  return found.empty() ? Json() : found;
}

Json as_text(const Json& value) { return value.empty() ? Json() : Json(json_line(value)); }

Json listing(const Record& record, std::string_view name) {
  return text_or_null(join(by_kernel(record, fmt::format("listings.{}", name)), "\n",
                           [](const Json& text) { return text.get<std::string>(); }));
}

/// Of the GPU that an attempt ran on, or else the chip that it was compiled for.
Json capability_of(const Record& record) {
  const std::string gpu = text_at(record.environment, "gpu");
  const Chip* chip = gpu_named_in(gpu.empty() ? text_at(record.environment, "chip") : gpu);
  return chip == nullptr ? Json() : Json(fmt::format("{}.{}", chip->capability / 10, chip->capability % 10));
}

void add_labels(Json& row, const Record& record) {
  const Json& verdict = record.verdict;
  const bool is_correct = record.earned_pass();
  const std::optional<double> ms = number_at(verdict, "candidate_ms");
  const std::optional<double> compiled_ms = number_at(verdict, "peers.compile.ms");
  const std::optional<double> speedup = is_correct ? number_at(verdict, "speedup") : std::nullopt;
  row["Status"] = is_correct ? "pass" : record.failed() ? "error" : "skip";
  if (!is_correct) row["Error"] = feedback_in(verdict);
  if (!is_correct && !record.failed()) return;
  row["Correct"] = row["fast_0"] = is_correct;
  row["Max_Diff"] = value_at(verdict, "error.candidate.worst");
  row["Pallas_Runtime"] = value_at(verdict, "candidate_ms");
  row["JAX_Native_Runtime"] = value_at(verdict, "reference_ms");
  row["JAX_XLA_Compiled_Runtime"] = value_at(verdict, "peers.compile.ms");
  if (speedup) row["Pallas_Speedup_Native"] = *speedup;
  if (speedup && ms && compiled_ms) row["Pallas_Speedup_Compiled"] = *compiled_ms / *ms;
  for (const int threshold : {1, 2, 5}) {
    if (speedup || !is_correct) row[fmt::format("fast_{}", threshold)] = speedup > threshold;
  }
}

void add_profile(Json& row, const Record& record) {
  const Json blocks = by_kernel(record, "block_shapes");
  row["Jaxpr_IR"] = value_at(record.verdict, "jax.jaxpr");
  row["StableHLO_IR"] = value_at(record.verdict, "jax.stablehlo");
  row["PTX_Code"] = listing(record, "ptx");
  row["SASS_Code"] = listing(record, "sass");
  row["Block_Shape"] = as_text(blocks.is_null() ? by_kernel(record, "block") : blocks);
  row["Grid_Shape"] = as_text(by_kernel(record, "grid"));
  row["NCU_Profile"] = as_text(by_kernel(record, "counters"));
  row["JAX_Profile"] = as_text(by_kernel(record, "ms"));
  row["Target_Hardware"] = value_at(record.verdict, "device");
  row["Compute_Capability"] = capability_of(record);
  row["JAX_Version"] = value_at(record.verdict, "jax.version");
  row["Pallas_Backend"] = value_at(record.verdict, "jax.backend");
  if (!is_jax(record.task)) row["Triton_Version"] = value_at(record.environment, "triton");
}

}  // namespace

int level_of(const Task& task, std::optional<int> stated) {
  for (const std::filesystem::path& part : std::filesystem::path(task.source.name).parent_path()) {
    const std::string folder = part;
    if (folder.starts_with("level") && folder.size() <= 7 && std::isdigit(folder.back()) != 0) {
      stated = folder.back() - '0';
    }
  }
  return stated > 0 ? *stated : difficulty_of(operators_in(task.source.text)).level;
}

Json kernelbook_row(const Record& record, const Origin& origin) {
  const std::string entry_point = entry_point_in(record.task);
  return {{"entry_point", entry_point},
          {"original_triton_code", record.reply},
          {"python_code", in_kernelbook_dialect(settled_text(record.task))},
          {"triton_code", record.code},
          {"repo_name", text_or_null(origin.repository)},
          {"module_name", entry_point == "Model" ? short_name_of(record.task) : entry_point},
          {"synthetic", origin.is_synthetic},
          {"uuid", record.number},
          {"licenses", origin.licences.empty() ? Json() : Json(origin.licences)},
          {"stars", origin.stars ? Json(*origin.stars) : Json()},
          {"sha", text_or_null(origin.commit)},
          {"repo_link", text_or_null(origin.link)}};
}

Json verl_row(const Task& task, const Origin& origin, bool for_ascend) {
  const std::string entry_point = entry_point_in(task);
  const std::string text = settled_text(task);
  const auto quoted = [](const std::string& name) { return json_line(name); };
  Json row = {{"data_source", "cuda_llm"},
              {"prompt", nullptr},
              {"ability", "kernel_optimization"},
              {"reward_model", {{"ground_truth", text}, {"style", "rule"}}},
              {"extra_info",
               {{"entry_point", entry_point},
                {"level", std::to_string(level_of(task))},
                {"module_name", entry_point},
                {"ops", "[" + join(operators_in(text), ", ", quoted) + "]"},
                {"original_prompt", nullptr},
                {"repo_name", text_or_null(origin.repository)},
                {"type", origin.is_synthetic ? Json("synthetic") : Json()},
                {"uuid", fmt::format("{}_{:.8}", short_name_of(task), first_digest(text))}}}};
  row["extra_info"].update(difficulty_json(difficulty_of(operators_in(text))));
  change_edition(row, task, false);
  row["extra_info"]["original_prompt"] = row["prompt"];
  if (for_ascend) change_edition(row, task, true);
  return row;
}

void change_edition(Json& row, const Task& task, bool for_ascend) {
  const std::string text = in_ascend_dialect(settled_text(task), for_ascend);
  const Assignment assignment{.task = text,
                              .class_name = entry_point_in(task) + "New",
                              .device = for_ascend ? "an Ascend NPU" : "an NVIDIA GPU",
                              .target = for_ascend ? Target::Ascend : Target::Triton};
  row["prompt"] = Json::array({message("user", prompt_for(assignment, 0))});
  row["reward_model"]["ground_truth"] = text;
  if (!for_ascend) return;
  const Json stated = Json::parse(text_at(row, "extra_info.ops"), nullptr, /*allow_exceptions=*/false);
  const bool is_list =
      stated.is_array() && std::all_of(stated.begin(), stated.end(), [](const Json& it) { return it.is_string(); });
  if (!value_at(row, "extra_info").is_object()) row["extra_info"] = Json::object();
  row["extra_info"].update(
      difficulty_json(difficulty_of(is_list ? stated.get<std::vector<std::string>>() : operators_in(text))));
}

Json archive_row(const Record& record, const ArchiveContext& context) {
  Json row = columns_of(DatasetFormat::archive);
  for (Json& column : row) column = nullptr;
  const std::string name = short_name_of(record.task);
  const std::string text = settled_text(record.task);
  const std::string entry_point = entry_point_in(record.task);
  const bool is_function = text.find(fmt::format("def {}(", entry_point)) != std::string::npos;
  const int64_t named_number = std::strtol(name.c_str(), nullptr, 10);
  row["Op_Name"] = is_function ? entry_point : name;
  row["Level_ID"] = level_of(record.task);
  row["Task_ID"] = named_number > 0 ? named_number : context.task_number;
  row["Kernel_Name"] = fmt::format("{}_{}", name, context.generation);
  row["Generation_Idx"] = context.generation;
  row["LLM_Model"] = record.author;
  row["Pallas_Code"] = record.code;
  row[is_function ? "JAX_Code_Functional" : "JAX_Code_Module"] = text;
  row["GitHub_URL"] = text_or_null(context.origin.link);
  row["Framework"] = is_jax(record.task) ? "jax" : "pytorch";
  row["Backend"] = name_of(target_in(record.code));
  if (context.facts.failure.empty()) {
    row["Input_Shapes"] = json_line(context.facts.input_shapes);
    row["Input_Dtypes"] = json_line(context.facts.input_dtypes);
  }
  if (const std::optional<Record>& parent = context.parent) {
    row["Pallas_Code_Original"] = parent->code;
    row["Diff"] = unified_diff(parent->code, record.code);
    if (parent->failed() && record.earned_pass()) {
      row["Original_Source"] = parent->code;
      row["Fixed_Source"] = record.code;
    }
  }
  add_labels(row, record);
  add_profile(row, record);
  return row;
}

Json repair_row(const Record& failure, const Record& fix, const InjectedFault* fault) {
  const Json& verdict = failure.verdict;
  const std::string text = settled_text(failure.task);
  const std::string gpu = failure.accelerator();
  std::string chip = fault != nullptr ? fault->chip : text_at(failure.environment, "chip");
  std::transform(chip.begin(), chip.end(), chip.begin(), [](unsigned char c) { return std::toupper(c); });
  const std::string symptom = fault != nullptr ? fault->symptom : text_at(verdict, "diagnosis.0.kind");
  // The judge guesses at the cause of wrong values; an injected one is known.
  const std::string seen = is_wrong_output(symptom) ? "" : text_at(diagnosis_in(verdict, symptom), "cause") + " ";
  const std::string analysis =
      fault == nullptr ? advice_in(verdict)
                       : fmt::format("{}{} The fix:\n{}", seen, fault->account, unified_diff(failure.code, fix.code));
  const std::string interpreted = chip.empty() ? "interpreted" : "compiled for the chip, and interpreted";
  return {
      {"record_uuid", first_digest(gpu + chip + text + failure.code)},
      {"target_hardware_platform", text_or_null(gpu.empty() ? chip : gpu)},
      {"problem_statement", fmt::format("Write {} kernels that compute {} as the reference does, and as accurately.",
                                        language_of(target_in(fix.code)), short_name_of(failure.task))},
      {"naive_cpu_code_reference", text},
      {"failed_triton_attempt", failure.code},
      {"compiler_exception_class", symptom.empty() ? failure.status : symptom},
      {"execution_error_log", feedback_in(verdict)},
      {"expert_root_cause_analysis", analysis.empty() ? Json() : Json("[Written by a rule] " + analysis)},
      {"fixed_triton_code", fix.code},
      {"pipeline_metadata",
       {{"dataset_tier", fault != nullptr ? "injected" : "observed"},
        {"internal_fidelity_rating", gpu.empty() ? interpreted : "run on the device"},
        {"logical_consistency_verified", fix.earned_pass()},
        {"generation_engine_type",
         fault != nullptr ? "rule: " + fault->kind : fmt::format("{}, mended by {}", failure.author, fix.author)},
        {"variant_id", fault != nullptr && fault->block > 0 ? fault->block : failure.number}}}};
}

Json corpus_row(const Origin& origin, const CorpusFile& file) {
  return {{"repo", origin.repository},
          {"file_path", file.path},
          {"extension", std::filesystem::path(file.path).extension().string()},
          {"content", file.content},
          {"num_lines", std::count(file.content.begin(), file.content.end(), '\n') + 1},
          {"size_bytes", file.content.size()}};
}

}  // namespace kw
