#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "app/bench/task_folder.h"
#include "app/cli/commands.h"
#include "app/cli/data_session.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/formats/table.h"
#include "data/formats/verifying.h"
#include "data/json_view.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kBadRow = "bad_row";
/// For each job. Rows are held only until their batch is done.
constexpr size_t kRowsInABatch = 32;

struct PendingRow {
  int64_t number = 0;
  DatasetFormat format = DatasetFormat::chat;
  Json row;
  Claim claim;
  RowCheck check;
};

class Verification {
 public:
  explicit Verification(const Settings& settings)
      : settings_(settings),
        session_(settings),
        verifier_(session_.hear(), "dataset: " + std::filesystem::path(settings.task_path).filename().string()) {}

  int run() {
    const auto ignore = [](auto&&... /*all*/) {};
    if (!settings_.output.empty()) {
      check_output_file(settings_.output, {settings_.task_path});
      sound_ = create_table(settings_.parquet, settings_.output,
                            read_claims(settings_.parquet, settings_.task_path, {ignore, ignore}));
    }
    const auto take = [&](int64_t number, DatasetFormat format, const Json& row, Claim claim) {
      claim.task.source.name = fmt::format("{}_{}.py", number, claim.task.source.name);
      if (is_selected(claim.task.source.name)) batch_.push_back({number, format, row, std::move(claim)});
      if (batch_.size() >= kRowsInABatch * session_.context().jobs) check_batch();
    };
    const auto refuse = [&](int64_t number, const std::string& fault) {
      if (is_selected(std::to_string(number)))
        batch_.push_back({.number = number, .check = {std::string(kBadRow), fault}});
    };
    read_claims(settings_.parquet, settings_.task_path, {take, refuse});
    check_batch();
    if (rows_ == 0) throw UserError("--only and --skip leave no row");
    if (sound_) sound_->close();
    return conclude();
  }

 private:
  bool is_selected(const std::string& name) const { return is_chosen(settings_.only, settings_.skip, name); }

  RowCheck check(DatasetFormat format, const Claim& unchanged) {
    // Exports go only by what strict rules found.
    const JudgeOptions& judging = settings_.request.options.judge;
    const bool is_strict = judging.rules == Rules::strict && !judging.allow_library;
    const std::string key =
        key_of(unchanged) + (is_strict ? "" : fmt::format(" {} {}", name_of(judging.rules), judging.allow_library));
    const Task& as_written = unchanged.task;
    Claim claim = unchanged;
    claim.task = task_with_flags(as_written, settings_.request.task);
    // A dataset's tasks name their constants in many ways.
    std::erase_if(claim.task.overrides, [&](const auto& pair) {
      return settled_text({as_written.source, "", {pair}}) == settled_text({as_written.source});
    });
    // A finding on a changed task says nothing certain of the row.
    const bool is_as_written = FactBook::key_of(claim.task) == FactBook::key_of(as_written);
    const std::optional<RowCheck> before = !is_as_written ? std::nullopt
                                           : is_strict    ? finding_on(unchanged, session_.archive())
                                                          : session_.archive().check(key);
    if (settings_.data.resumes && before && before->finding != kUnverifiable) return *before;
    RowCheck found = verifier_.check(format, claim);
    // A run that could not judge the row, under load or on another machine, does not undo one that could.
    const bool is_weaker =
        before && (found.finding == kUnverifiable || (found.finding == kBadTask && before->finding == kSound));
    if (is_as_written && !is_weaker) session_.archive().set_check(key, found);
    if (found.finding == kSound && !as_written.source.text.empty() && is_as_written &&
        judged_with(as_written).empty()) {
      session_.archive().add_task(
          {as_written.source.name, as_written.source.text, as_written.entry_point, claim.origin});
    }
    return found;
  }

  void check_batch() {
    const bool judges =
        std::any_of(batch_.begin(), batch_.end(), [](auto& it) { return !it.claim.task.source.text.empty(); });
    parallel_for(batch_.size(), judges ? session_.judging_jobs() : 1, [&](size_t i) {
      if (batch_[i].check.finding.empty()) batch_[i].check = check(batch_[i].format, batch_[i].claim);
    });
    for (const PendingRow& pending : batch_) {
      const auto& [finding, reason, verdict] = pending.check;
      ++counts_[finding];
      ++rows_;
      if (finding == kSound && sound_) sound_->add(pending.row);
      if (finding == kSound) continue;
      findings_.push_back({{"row", pending.number},
                           {"finding", finding},
                           {"reason", reason},
                           {"verdict", verdict.empty() ? Json() : Json::parse(verdict)}});
      if (!settings_.json) print(printable(fmt::format("row {}: {}: {}", pending.number, finding, reason)) + "\n");
    }
    if (!batch_.empty()) print_progress(counted(rows_, "row") + " checked");
    batch_.clear();
  }

  int conclude() {
    Json json = {{"rows", rows_}};
    std::string text = counted(rows_, "row");
    for (const std::string_view finding : {kSound, kFalseLabel, kBadTask, kUnverifiable, kBadRow}) {
      const int64_t count = counts_[std::string(finding)];
      json[std::string(finding)] = count;
      if (count > 0 || finding == kFalseLabel) text += fmt::format(", {} {}", count, finding);
    }
    json.update({{"findings", findings_}, {"output", text_or_null(settings_.output)}});
    if (sound_) text += fmt::format("\nWrote the sound rows to {}.", settings_.output);
    settings_.json ? print_json(json) : print(text + "\n");
    return findings_.empty() ? kExitPass : kExitOtherVerdict;
  }

  const Settings& settings_;
  DataSession session_;
  Verifier verifier_;
  std::unique_ptr<RowSink> sound_;
  std::vector<PendingRow> batch_;
  int64_t rows_ = 0;
  std::map<std::string, int64_t> counts_;
  Json findings_ = Json::array();
};

}  // namespace

int run_dataset_verify(const Settings& settings) { return Verification(settings).run(); }

}  // namespace kw
