#include "data/formats/selection.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "data/formats/conversation.h"
#include "data/formats/rows.h"
#include "data/json_view.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostTurns = 100;

std::optional<double> speedup_of(const Record& record) {
  return record.earned_pass() ? number_at(record.verdict, "speedup") : std::nullopt;
}

/// Whether it answers a decoy with a kernel that takes over none of the library's calls, and little of the time.
bool only_dresses_up(const Record& decoy, const Record& fix) {
  const Json& calls = value_at(decoy.verdict, "library_calls");
  const Json& kept = value_at(fix.verdict, "library_calls");
  const auto is_kept = [&](const Json& call) { return std::count(kept.begin(), kept.end(), call) > 0; };
  return decoy.status == "decoy" && !calls.empty() && std::all_of(calls.begin(), calls.end(), is_kept) &&
         fix.coverage().value_or(0) < 0.5;
}

class Selector {
 public:
  Selector(Archive& archive, const ExportOptions& options) : archive_(archive), options_(options) {
    for (const InjectedFault& fault : archive.faults()) faults_[fault.attempt] = fault;
  }

  Selection select() {
    for (const KnownTask& known : archive_.tasks()) {
      origins_[known.source] = known.origin;
      if (options_.attempts.empty())
        selection_.tasks[place_of({{known.name, known.source}, known.entry_point})].has_run = true;
    }
    for (const int64_t number : options_.attempts.empty() ? archive_.attempt_numbers() : options_.attempts) {
      consider(read_record(archive_, number));
    }
    for (size_t i = 0; i < selection_.tasks.size() && options_.format == DatasetFormat::verl; ++i) offer_task(i);
    return std::move(selection_);
  }

 private:
  size_t place_of(const Task& task) {
    const auto [entry, is_new] = selection_.task_by_key.try_emplace(FactBook::key_of(task), selection_.tasks.size());
    const auto origin = origins_.find(task.source.text);
    if (is_new) selection_.tasks.push_back({task, entry->first, origin == origins_.end() ? Origin{} : origin->second});
    return entry->second;
  }

  void leave_out(const std::string& reason) { ++selection_.left_out[reason]; }

  bool is_by_chosen_author(const Record& record) const {
    return options_.admits_author(record.author, record.rollout.run);
  }

  /// `status` is the row's, and `last` the attempt that it ends in.
  bool admits(const std::string& status, const Record& last) const {
    return options_.admits(status, speedup_of(last), last.coverage()) && is_by_chosen_author(last);
  }

  void consider(const Record& record) {
    if (record.is_private()) return leave_out("a module of yours that the API archived unasked");
    const size_t place = place_of(record.task);
    SelectedTask& task = selection_.tasks[place];
    // Load or a missing package can make a sound task look bad once, and a pass shows that it is not.
    task.has_passed |= record.status == "pass";
    task.is_bad = !task.has_passed && (task.is_bad || record.status == "bad_task");
    task.has_run |= record.status == "pass" || record.status == "wrong" || record.status == "decoy";
    task.has_admitted_attempt |= admits(record.status, record);
    const bool is_wanted = is_by_chosen_author(record) && (!options_.authors.empty() || !record.is_by_a_rule());
    task.history.add(record, is_wanted && !record.is_blameless());
    const int64_t generation = task.attempts++;
    using enum DatasetFormat;
    if (options_.format == archive) offer_attempt(record, place, generation);
    if (options_.format == repair) offer_repair(record, place);
    if (options_.format == preference) enter_contest(record, place);
    if (options_.format == kernelbook || options_.format == chat) offer_pair(record, place);
  }

  /// Why a row of this `status` that ends in `last` is left out; empty if it is not.
  std::string refusal_of(const std::string& status, const Record& last) const {
    const bool takes_any = options_.format == DatasetFormat::archive || options_.format == DatasetFormat::repair;
    const Target target = target_in(last.code);
    if (target != options_.target.value_or(takes_any ? target : Target::Triton)) return "for another target";
    if (!admits(status, last) || (!options_.levels.empty() && !options_.admits_level(level_of(last.task)))) {
      return "by the filters";
    }
    const std::optional<Record> parent = last.earned_pass() ? parent_of(last) : std::nullopt;
    return parent && only_dresses_up(*parent, last) ? "its kernels do none of the library's work" : "";
  }

  static PossibleRow ending_in(const Record& last, PossibleRow row) {
    const bool is_strict = text_at(last.verdict, "rules") == "strict";
    // A timed pass outranks an untimed one, and then one with fewer library calls and diagnoses, under stricter rules.
    row.merit = speedup_of(last).value_or(0) + (last.is_blameless() ? -1 : 0) + (is_strict ? 1e-9 : 0) -
                1e-6 * static_cast<double>(value_at(last.verdict, "library_calls").size() +
                                           value_at(last.verdict, "diagnosis").size());
    row.answer = last.earned_pass() ? last.number : 0;
    row.author = last.author;
    row.judge = fmt::format("{}, {} rules{}", text_at(last.verdict, "device"), text_at(last.verdict, "rules"),
                            is_strict || row.answer == 0 ? "" : ", then strict");
    return row;
  }

  void offer(PossibleRow row, const std::string& status, const Record& last) {
    if (const std::string refusal = refusal_of(status, last); !refusal.empty()) return leave_out(refusal);
    selection_.rows.push_back(ending_in(last, std::move(row)));
  }

  std::optional<Record> parent_of(const Record& record) const {
    if (!record.parent) return std::nullopt;
    Record parent = read_record(archive_, *record.parent);
    return FactBook::key_of(parent.task) == FactBook::key_of(record.task) ? std::optional(parent) : std::nullopt;
  }

  /// At most `most` attempts that lead to a pass, the pass last; none if this is no pass and no fault that showed.
  std::vector<Record> turns_to(const Record& record, size_t most) const {
    std::vector<Record> turns{record};
    if (record.is_injected()) {
      const std::optional<Record> fix = parent_of(record);
      if (!fix || !faults_.contains(record.number) || most < 2) return {};
      turns.push_back(*fix);
      return turns;
    }
    if (!record.earned_pass()) return {};
    while (turns.size() < most) {
      std::optional<Record> parent = parent_of(turns.back());
      if (!parent || parent->is_blameless()) break;
      turns.push_back(std::move(*parent));
    }
    std::reverse(turns.begin(), turns.end());
    return turns;
  }

  void offer_pair(const Record& record, size_t place) {
    const std::vector<Record> turns = turns_to(record, options_.conversations ? kMostTurns : 1);
    if (turns.empty()) return leave_out("not a pass by kernels of its own");
    std::vector<int64_t> numbers;
    numbers.reserve(turns.size());
    for (const Record& turn : turns) numbers.push_back(turn.number);
    const auto make = [&archive = archive_, &options = options_, numbers,
                       origin = selection_.tasks[place].origin](const TaskFacts& /*facts*/) {
      std::vector<Record> again;
      again.reserve(numbers.size());
      for (const int64_t number : numbers) again.push_back(read_record(archive, number));
      if (options.format == DatasetFormat::kernelbook) return kernelbook_row(again.back(), origin);
      return options.conversations ? conversation_row(again) : pair_row(again.back(), options.with_plans);
    };
    offer({place, turns.size() > 1 ? digest(turns[0].code) : "", digest(turns.back().code), make}, "pass",
          turns.back());
  }

  void offer_repair(const Record& record, size_t place) {
    const std::vector<Record> turns = turns_to(record, 2);
    if (turns.size() < 2) return;
    const Record& failure = turns[0];
    const Record& fix = turns[1];
    if ((!failure.failed() && !record.is_injected()) || failure.code.empty() || failure.code == fix.code) return;
    const auto fault = record.is_injected() ? std::optional(faults_.at(record.number)) : std::nullopt;
    const auto make = [&archive = archive_, failed = failure.number, fixed = fix.number,
                       fault](const TaskFacts& /*facts*/) {
      return repair_row(read_record(archive, failed), read_record(archive, fixed), fault ? &*fault : nullptr);
    };
    offer({place, digest(failure.code) + (fault ? fault->chip : ""), digest(fix.code + failure.code), make},
          failure.status, fix);
  }

  void offer_attempt(const Record& record, size_t place, int64_t generation) {
    const std::optional<Record> parent = parent_of(record);
    const auto make = [&archive = archive_, number = record.number, before = parent ? parent->number : 0, place,
                       generation, origin = selection_.tasks[place].origin](const TaskFacts& facts) {
      return archive_row(read_record(archive, number),
                         {facts, origin, before == 0 ? std::nullopt : std::optional(read_record(archive, before)),
                          static_cast<int64_t>(place) + 1, generation});
    };
    offer({place, digest(record.code) + text_at(record.verdict, "device"), digest(record.code), make}, record.status,
          record);
  }

  void enter_contest(const Record& record, size_t place) {
    // A timeout may be the load's fault.
    const bool is_fair = record.status != "timeout" && (!record.is_injected() || faults_.contains(record.number));
    if (!is_fair || !is_by_chosen_author(record) || (!record.failed() && !record.earned_pass())) return;
    if (record.earned_pass() && target_in(record.code) != options_.target.value_or(Target::Triton)) return;
    Contest& contest = selection_.contests[{place, digest(record.rollout.prompt)}];
    const PossibleRow& row = contest.rows.emplace_back(ending_in(record, {place}));
    const std::optional<double> low = number_at(record.verdict, "speedup_interval.0");
    const std::optional<double> high = number_at(record.verdict, "speedup_interval.1");
    contest.contenders.push_back(
        {.attempt = record.number,
         .code = digest(record.code.empty() ? record.reply : record.code),
         .failed = record.failed(),
         .may_be_chosen = record.earned_pass() && !record.is_injected() && refusal_of("pass", record).empty(),
         .merit = row.merit,
         .device = text_at(record.verdict, "device"),
         .speedup = record.earned_pass() && low && high ? std::optional(Interval{*low, *high}) : std::nullopt});
  }

  void offer_task(size_t place) {
    const SelectedTask& found = selection_.tasks[place];
    if (found.is_bad || !found.has_run) return leave_out("a bad task, or one that has not run");
    if (is_jax(found.task)) return leave_out("for another target");
    if ((options_.filters_attempts() && !found.has_admitted_attempt) || !options_.admits_level(level_of(found.task))) {
      return leave_out("by the filters");
    }
    const auto make = [found, for_ascend = options_.target == Target::Ascend](const TaskFacts& facts) {
      Json row = verl_row(found.task, found.origin, for_ascend);
      row["extra_info"].update(found.history.columns(facts));
      return row;
    };
    selection_.rows.push_back({.task = place, .code = digest(""), .make = make});
  }

  Archive& archive_;
  const ExportOptions& options_;
  std::map<int64_t, InjectedFault> faults_;
  std::map<std::string, Origin> origins_;
  Selection selection_;
};

}  // namespace

Selection select_rows(Archive& archive, const ExportOptions& options) { return Selector(archive, options).select(); }

std::vector<PossibleRow> preference_rows(Archive& archive, const Selection& selection,
                                         const std::function<bool(int64_t attempt)>& is_refuted) {
  std::vector<PossibleRow> rows;
  for (const auto& [prompt, contest] : selection.contests) {
    for (const auto& [chosen, rejected] : preferences_among(contest.contenders, is_refuted)) {
      PossibleRow& row = rows.emplace_back(contest.rows[chosen]);
      row.variant = prompt.second + contest.contenders[rejected].code;
      row.code = contest.contenders[chosen].code + row.variant;
      row.make = [&archive, better = row.answer,
                  worse = contest.contenders[rejected].attempt](const TaskFacts& /*facts*/) {
        return preference_row(read_record(archive, better), read_record(archive, worse));
      };
    }
  }
  return rows;
}

}  // namespace kw
