#include "data/formats/exporting.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "data/formats/column_types.h"
#include "data/formats/importing.h"
#include "data/formats/rows.h"
#include "data/formats/selection.h"
#include "data/formats/verifying.h"
#include "data/json_view.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

std::string file_name_of(const ImportedFile& file) { return std::filesystem::path(file.path).filename(); }

bool takes_from(const ExportOptions& options, const std::string& source) {
  return options.from.empty() || std::count(options.from.begin(), options.from.end(), source) > 0;
}

std::vector<ImportedFile> imports_for(Archive& archive, const ExportOptions& options) {
  std::vector<ImportedFile> files = archive.imports();
  const auto is_named = [](const ImportedFile& file, const std::string& name) {
    return name == file_name_of(file) || std::filesystem::weakly_canonical(name) == file.path;
  };
  std::erase_if(files, [&](const ImportedFile& file) { return file.format != name_of(options.format); });
  for (const std::string& name : options.from) {
    if (name == "own" || name == "imports") continue;
    if (std::any_of(files.begin(), files.end(), [&](auto& file) { return is_named(file, name); })) continue;
    throw UserError(
        fmt::format("--from {}: no such file in the format {} has been imported", name, name_of(options.format)));
  }
  std::erase_if(files, [&](const ImportedFile& file) {
    return !takes_from(options, "imports") &&
           std::none_of(options.from.begin(), options.from.end(), [&](auto& name) { return is_named(file, name); });
  });
  std::set<std::string> copies;  // files with the same bytes give their rows once
  std::erase_if(files, [&](const ImportedFile& file) { return !copies.insert(file.digest).second; });
  return files;
}

std::string source_of(const Origin& origin) {
  if (origin.repository.empty()) return origin.is_synthetic ? "synthesised by a rule" : "not recorded";
  return fmt::format("{} ({})", origin.repository,
                     origin.licences.empty() ? "licence not known" : join(origin.licences, ", "));
}

/// The rows so far. Only those of one variant can be duplicates.
class Taken {
 public:
  explicit Taken(bool by_kin) : by_kin_(by_kin) {}

  /// False for a duplicate.
  bool add(const TaskFacts& facts, const std::string& variant) {
    if (!by_kin_) return graphs_.insert(facts.graph + variant).second;
    Kin& kin = kin_[variant];
    if (kin.includes(facts)) return false;
    kin.add(facts);
    return true;
  }

 private:
  bool by_kin_;
  std::set<std::string> graphs_;
  std::map<std::string, Kin> kin_;
};

class Exporter {
 public:
  Exporter(const DataContext& context, AnswerBook& answers, const Parquet& parquet, const ExportOptions& options,
           const std::vector<Task>& excluded, const DatasetOutput& output)
      : context_(context),
        answers_(answers),
        parquet_(parquet),
        options_(options),
        excluded_(excluded),
        imports_(imports_for(context.archive, options)),
        selection_(is_corpus() ? Selection{} : select_rows(context.archive, options)),
        facts_(context),
        files_(parquet, output, options.format, types()) {}

  DatasetSummary run() {
    if (takes_from(options_, "own")) files_.summary.left_out = selection_.left_out;
    learn_graphs();
    for (const ImportedFile& file : imports_) {
      read(file, [&](const Json& row, const Claim& claim) { copy_row(file, row, claim); });
    }
    if (takes_from(options_, "own")) is_corpus() ? add_source_files() : add_own_rows();
    files_.close();
    return files_.summary;
  }

 private:
  bool is_corpus() const { return options_.format == DatasetFormat::corpus; }
  bool is_verl() const { return options_.format == DatasetFormat::verl; }
  bool traces_imports() const {
    return !is_corpus() && (options_.dedupes || options_.test_share > 0 || !excluded_.empty());
  }
  void leave_out(const std::string& reason) { ++files_.summary.left_out[reason]; }

  /// Imported rows alone keep exactly their columns.
  Json types() const {
    const bool has_own =
        takes_from(options_, "own") && (is_corpus() || !selection_.rows.empty() || !selection_.contests.empty());
    ColumnType types;
    if (has_own || imports_.empty() || (is_verl() && options_.target)) {
      types.widen_by_type(columns_of(options_.format, options_.target == Target::Ascend));
    }
    if (has_own && is_verl()) {
      types.widen_by_type(columns_of(options_.format, /*for_ascend=*/true));
      types.widen_by_type({{"extra_info", TaskHistory::column_types()}});
    }
    for (const ImportedFile& file : imports_) types.widen_by_type(parquet_.parse(file.types));
    return types.written();
  }

  void read(const ImportedFile& file, const std::function<void(const Json&, const Claim&)>& take) const {
    read_claims(
        parquet_, copy_of(file),
        {[&](int64_t /*number*/, DatasetFormat /*format*/, const Json& row, const Claim& claim) { take(row, claim); },
         [](int64_t /*number*/, const std::string& /*reported_by_import*/) {}});
  }

  void learn_graphs() {
    std::vector<Task> tasks = excluded_;
    std::set<size_t> own;
    for (const PossibleRow& row : possible_rows()) {
      if (takes_from(options_, "own") && own.insert(row.task).second) tasks.push_back(selection_.tasks[row.task].task);
    }
    for (const ImportedFile& file : traces_imports() ? imports_ : std::vector<ImportedFile>{}) {
      read(file, [&](const Json& /*row*/, const Claim& claim) {
        if (!claim.task.source.text.empty() && refusal_of(claim).empty()) tasks.push_back(claim.task);
      });
    }
    facts_.learn(tasks);
    for (const Task& task : excluded_) unwanted_.add(facts_.of(task));
  }

  /// An outline's side never changes, so neither may the digests that decide it.
  std::string split_for(const std::string& outline, const std::function<int()>& level) const {
    constexpr uint64_t kPrime = 10007;
    const bool is_test =
        static_cast<double>(number_of_digest(first_digest(outline)) % kPrime) < options_.test_share * kPrime;
    if (options_.format != DatasetFormat::archive || !files_.is_folder()) return is_test ? "test" : "train";
    return fmt::format("level_{}{}", level(), is_test ? "_test" : "");
  }

  static std::string code_of(const Claim& claim) { return claim.right + claim.wrong + claim.unlabelled; }

  std::optional<RowCheck> check_of(const Claim& claim) const { return finding_on(claim, context_.archive); }

  /// The attempt by which `verify` found the row sound.
  std::optional<Record> attempt_in(const RowCheck& check) const {
    const std::optional<double> number = number_at(Json::parse(check.verdict), "attempt");
    return number ? std::optional(read_record(context_.archive, static_cast<int64_t>(*number))) : std::nullopt;
  }

  bool is_verified(const Claim& claim, const std::optional<RowCheck>& check) const {
    if (!check || check->finding != kSound) return false;
    // The first release kept findings under any rules.
    const std::optional<Record> answer = claim.right.empty() ? std::nullopt : attempt_in(*check);
    return !answer || standing_of(*answer) == Standing::good;
  }

  /// Why an imported row is left out; empty if it is not.
  std::string refusal_of(const Claim& claim) const {
    const std::optional<RowCheck> check = check_of(claim);
    const auto place = selection_.task_by_key.find(FactBook::key_of(claim.task));
    const SelectedTask* known = place == selection_.task_by_key.end() ? nullptr : &selection_.tasks[place->second];
    const bool is_bad = check && check->finding == kBadTask && (known == nullptr || !known->has_passed);
    if (is_bad || (check && check->finding == kFalseLabel)) return "found false by verify";
    if (options_.only_verified && !is_verified(claim, check)) return "not verified";
    if (!options_.levels.empty() && !options_.admits_level(level_of(claim.task, claim.level))) return "by the filters";
    if (is_corpus()) return "";
    if (options_.target && !is_verl() && target_in(code_of(claim)) != options_.target) return "for another target";
    if (!options_.admits_pass_rate(known != nullptr ? known->history.pass_rate() : std::nullopt))
      return "by --pass-rate";
    if (!options_.filters_attempts()) return "";
    if (is_verl()) return known != nullptr && known->has_admitted_attempt ? "" : "by the filters";
    if (!check || !is_verified(claim, check)) return "not verified";
    const Json verdict = Json::parse(check->verdict);
    const Record attempt = attempt_in(*check).value_or(Record{});
    const bool is_admitted =
        options_.admits(text_at(verdict, "status"), number_at(verdict, "speedup"), attempt.coverage()) &&
        options_.admits_author(attempt.author, attempt.rollout.run);
    return is_admitted ? "" : "by the filters";
  }

  void copy_row(const ImportedFile& file, Json row, const Claim& claim) {
    if (const std::string refusal = refusal_of(claim); !refusal.empty()) return leave_out(refusal);
    const bool is_traced = traces_imports() && !claim.task.source.text.empty();
    const std::string text_key =
        is_corpus() ? digest(text_at(row, "content")) : FactBook::key_of(claim.task) + digest(code_of(claim));
    const std::string outline = is_corpus() ? first_digest(text_at(row, "content"))
                                            : first_digest(identity_of(claim.task)) + first_digest(code_of(claim));
    const TaskFacts facts = is_traced ? facts_.of(claim.task) : TaskFacts{text_key, outline};
    if (unwanted_.includes(facts)) return leave_out("by --exclude");
    const bool is_pair = options_.format == DatasetFormat::kernelbook || options_.format == DatasetFormat::chat;
    const std::string variant = is_pair || is_verl() || !is_traced ? "" : digest(code_of(claim));
    if (!taken_.add(facts, variant) && options_.dedupes) return leave_out("a duplicate");
    texts_.insert(text_key);
    const bool for_ascend = options_.target == Target::Ascend;
    if (is_verl() && options_.target && imports(claim.task.source.text, "torch_npu") != for_ascend) {
      change_edition(row, claim.task, for_ascend);
    }
    const bool is_sound = is_verified(claim, check_of(claim));
    ++files_.summary.imported[fmt::format("{}, {}", file_name_of(file), is_sound ? "verified" : "not verified")];
    files_.add(split_for(facts.outline, [&] { return level_of(claim.task, claim.level); }), row);
  }

  std::vector<PossibleRow> possible_rows() const {
    if (options_.format != DatasetFormat::preference) return selection_.rows;
    return preference_rows(context_.archive, selection_,
                           [&](int64_t attempt) { return !doubt_about(attempt).empty(); });
  }

  std::string doubt_about(int64_t answer) const {
    const Standing standing = answers_.of(answer);
    if (standing == Standing::cannot_tell) return "strict rules cannot be checked on this machine";
    return standing == Standing::bad ? "it does not pass strict rules" : "";
  }

  /// Why each row is left out, in their order; empty for those that stay.
  std::vector<std::string> refusals_of(const std::vector<PossibleRow>& rows) const {
    std::vector<size_t> order(rows.size());
    std::iota(order.rbegin(), order.rend(), 0);  // of equals, the latest stays
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return rows[a].merit > rows[b].merit; });
    Taken taken = taken_;
    const auto refusal = [&](const PossibleRow& row) -> std::string {
      const SelectedTask& found = selection_.tasks[row.task];
      const TaskFacts& facts = facts_.of(found.key);
      if (!options_.admits_pass_rate(found.history.pass_rate())) return "by --pass-rate";
      if (unwanted_.includes(facts)) return "by --exclude";
      if (std::string doubt = doubt_about(row.answer); !doubt.empty()) return doubt;
      return texts_.contains(found.key + row.code) || !taken.add(facts, row.variant) ? "a duplicate" : "";
    };
    std::vector<std::string> refusals(rows.size());
    for (const size_t i : order) refusals[i] = refusal(rows[i]);
    return refusals;
  }

  void add_own_rows() {
    std::vector<PossibleRow> rows;
    std::vector<std::string> refusals;
    // Only answers that would be written are judged again. One that fails makes room for the next best.
    for (std::set<int64_t> unsettled{0}; !unsettled.empty(); answers_.settle(unsettled)) {
      rows = possible_rows();
      refusals = refusals_of(rows);
      unsettled.clear();
      for (size_t i = 0; i < rows.size(); ++i) {
        const int64_t answer = refusals[i].empty() ? rows[i].answer : 0;
        if (answer != 0 && answers_.of(answer) == Standing::in_doubt) unsettled.insert(answer);
      }
    }
    for (size_t i = 0; i < rows.size(); ++i) refusals[i].empty() ? add_own_row(rows[i]) : leave_out(refusals[i]);
  }

  void add_own_row(const PossibleRow& row) {
    const SelectedTask& found = selection_.tasks[row.task];
    const TaskFacts& facts = facts_.of(found.key);
    files_.add(split_for(facts.outline, [&] { return level_of(found.task); }), row.make(facts));
    ++files_.summary.sources[source_of(found.origin)];
    if (row.judge.empty()) return;
    ++files_.summary.authors[row.author];
    ++files_.summary.judges[row.judge];
  }

  void add_source_files() {
    const std::string language(options_.target ? name_of(*options_.target) : "");
    Corpus(corpus_path()).for_each_file(language, [&](const Origin& origin, const CorpusFile& file) {
      if (!texts_.insert(digest(file.content)).second) return leave_out("a duplicate");
      files_.add(split_for(first_digest(file.content), {}), corpus_row(origin, file));
      ++files_.summary.sources[source_of(origin)];
    });
  }

  const DataContext& context_;
  AnswerBook& answers_;
  const Parquet& parquet_;
  const ExportOptions& options_;
  const std::vector<Task>& excluded_;
  std::vector<ImportedFile> imports_;
  Selection selection_;
  FactBook facts_;
  DatasetFiles files_;
  Kin unwanted_;
  Taken taken_{options_.dedupes};
  std::set<std::string> texts_;
};

}  // namespace

DatasetSummary export_dataset(const DataContext& context, AnswerBook& answers, const Parquet& parquet,
                              const ExportOptions& options, const std::vector<Task>& excluded,
                              const DatasetOutput& output) {
  if (options.format == DatasetFormat::corpus &&
      (options.filters_attempts() || options.pass_rates || !options.levels.empty() || !excluded.empty())) {
    throw UserError("source files have no attempt, level or graph to filter by");
  }
  if (options.format == DatasetFormat::verl && options.target && options.target != Target::Triton &&
      options.target != Target::Ascend) {
    throw UserError("verl has the editions --target triton and --target ascend");
  }
  if (options.conversations && options.format != DatasetFormat::chat) throw UserError("--conversations is for chat");
  if (options.with_plans && (options.format != DatasetFormat::chat || options.conversations)) {
    throw UserError("--plans is for chat, without --conversations");
  }
  return Exporter(context, answers, parquet, options, excluded, output).run();
}

}  // namespace kw
