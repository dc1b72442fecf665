#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "app/cli/commands.h"
#include "app/cli/data_session.h"
#include "app/cli/dataset_output.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "base/error.h"
#include "base/plural.h"
#include "base/written_files.h"
#include "data/faults/archive_faults.h"
#include "data/faults/fault_kinds.h"
#include "data/faults/injection.h"
#include "data/formats/exporting.h"
#include "data/formats/importing.h"
#include "data/formats/rows.h"
#include "data/formats/table.h"
#include "data/synth/synthesis.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostListed = 1000;

DatasetOutput output_of(const Settings& settings) { return dataset_output(settings, settings.output); }

}  // namespace

int run_dataset_import(const Settings& settings) {
  DataSession session(settings);
  Json skipped = Json::array();
  int64_t skips = 0;
  const auto skip = [&](int64_t number, const std::string& fault) {
    print_progress(fmt::format("{}: row {} is skipped: {}", settings.task_path, number, fault));
    if (++skips <= static_cast<int64_t>(kMostListed)) skipped.push_back({{"row", number}, {"reason", fault}});
  };
  const ImportedFile file = import_dataset(session.archive(), settings.parquet, settings.task_path, skip);
  settings.json ? print_json({{"format", file.format}, {"rows", file.rows}, {"skipped", skips}, {"bad_rows", skipped}})
                : print(fmt::format("Imported {} in the {} format, and skipped {}. No label has been checked: "
                                    "`kernelwright dataset verify` does that.\n",
                                    counted(file.rows, "row"), file.format, skips));
  return kExitPass;
}

int run_dataset_export(const Settings& settings) {
  DataSession session(settings);
  const DatasetSummary summary = export_dataset(session.context(), session.answers(), settings.parquet,
                                                settings.data.exporting, excluded_tasks(settings), output_of(settings));
  settings.json ? print_json(summary_json(summary)) : print(describe(summary));
  return summary.rows > 0 ? kExitPass : kExitOtherVerdict;
}

int run_dataset_synth(const Settings& settings) {
  DataSession session(settings);
  std::optional<DatasetFiles> table;
  if (names_a_table(settings.output)) {
    table.emplace(settings.parquet, output_of(settings), DatasetFormat::verl,
                  columns_of(DatasetFormat::verl, /*for_ascend=*/true));
  }
  WrittenFiles folder(settings.output);
  if (!table) {
    check_output_folder(settings.output);
    check_output_file(settings.output + "/tasks.jsonl", {});
    folder.check("tasks.jsonl");
  }
  Json listed = Json::array();
  std::string index;
  std::set<std::string> operators;
  for (const auto& [task, difficulty, small_sizes, estimated_ms, estimated_room] :
       synthesise(session.context(), settings.data.synthesis)) {
    Json entry = {{"task", short_name_of(task)}, {"ops", difficulty.operators}};
    entry.update(difficulty_json(difficulty));
    entry.update({{"small_sizes", small_sizes}, {"estimated_ms", estimated_ms}, {"estimated_room", estimated_room}});
    listed.push_back(entry);
    index += json_line(entry) + "\n";
    operators.insert(difficulty.operators.begin(), difficulty.operators.end());
    if (table) {
      table->add("train", verl_row(task, {.is_synthetic = true}, /*for_ascend=*/false));
      ++table->summary.sources["synthesised by a rule"];
    } else {
      folder.write(task.source.name, task.source.text);
    }
  }
  table ? table->close() : folder.write("tasks.jsonl", index);
  settings.json
      ? print_json(
            {{"output", settings.output}, {"count", listed.size()}, {"operators", operators.size()}, {"tasks", listed}})
      : print(fmt::format("Wrote {}, with {}, to {}.\n", counted(listed.size(), "task"),
                          counted(operators.size(), "operator"), settings.output));
  return kExitPass;
}

int run_dataset_faults(const Settings& settings) {
  DataSession session(settings);
  // Refuses a bad output before the long work.
  DatasetFiles(settings.parquet, output_of(settings), DatasetFormat::repair, {}).close();
  InjectionOptions options = settings.data.injection;
  if (!settings.request.options.chip.empty()) options.chips = {settings.request.options.chip};
  if (!chip_named(options.chips[0]).is_gpu()) throw UserError("faults are injected into kernels for GPUs");
  for (const std::string& kind : options.kinds) fault_kind_named(kind);
  ExportOptions exporting{.format = DatasetFormat::repair, .from = {"own"}};
  std::map<std::string, int> kinds;
  std::map<std::string, int> symptoms;
  Json dropped = Json::array();
  std::string text;
  const std::vector<Injection> faults =
      options.from_archive ? inject_into_archive(session.context(), session.hear(), options, session.judging_jobs())
                           : inject_faults(session.context(), session.hear(), options, session.local_chip());
  for (const Injection& fault : faults) {
    if (fault.symptom.empty()) {
      dropped.push_back({{"operation", fault.subject},
                         {"kind", fault.kind},
                         {"chip", fault.chip},
                         {"block", fault.block},
                         {"reason", fault.reason}});
      const std::string variant = fault.block == 0 ? "" : fmt::format(" ({}, block {})", fault.chip, fault.block);
      text += printable(fmt::format("dropped {} in {}{}: {}\n", fault.kind, fault.subject, variant, fault.reason));
      continue;
    }
    exporting.attempts.push_back(fault.attempt);
    ++kinds[fault.kind];
    ++symptoms[fault.symptom];
  }
  const DatasetSummary summary =
      exporting.attempts.empty()
          ? DatasetSummary{}
          : export_dataset(session.context(), session.answers(), settings.parquet, exporting, {}, output_of(settings));
  Json json = summary_json(summary);
  json.update({{"kinds", kinds}, {"diagnoses", symptoms}, {"dropped", dropped}});
  text += fmt::format("{} of fault showed, as {} of diagnosis.\n", counted(kinds.size(), "kind"),
                      counted(symptoms.size(), "kind"));
  settings.json ? print_json(json) : print(text + describe(summary));
  return summary.rows > 0 ? kExitPass : kExitOtherVerdict;
}

}  // namespace kw
