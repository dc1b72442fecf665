#include "data/selection.h"

#include <fmt/core.h>

#include "base/digest.h"
#include "data/json_view.h"
#include "data/rows.h"
#include "data/task_text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostTurns = 16;

class Selector {
 public:
  Selector(Archive& archive, const ExportOptions& options) : archive_(archive), options_(options) {
    for (const InjectedFault& fault : archive.faults()) faults_[fault.attempt] = fault;
  }

  Selection select() {
    for (const KnownTask& known : archive_.tasks()) {
      origins_[known.source] = known.origin;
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
    if (is_new) selection_.tasks.push_back({task, origin == origins_.end() ? Origin{} : origin->second});
    return entry->second;
  }

  void leave_out(const std::string& reason) { ++selection_.left_out[reason]; }

  void consider(const Record& record) {
    const size_t place = place_of(record.task);
    SelectedTask& task = selection_.tasks[place];
    // Load or a missing package can make a sound task look bad once, and a pass shows that it is not.
    task.has_passed |= record.status == "pass";
    task.is_bad = !task.has_passed && (task.is_bad || record.status == "bad_task");
    task.has_run |= record.status == "pass" || record.status == "wrong" || record.status == "decoy";
    task.has_admitted_attempt |= options_.admits(record.status, speedup_of(record));
    const int64_t generation = task.attempts++;
    if (options_.format == DatasetFormat::archive) offer_attempt(record, place, generation);
    if (options_.format == DatasetFormat::repair) offer_repair(record, place);
    if (options_.format == DatasetFormat::kernelbook || options_.format == DatasetFormat::chat)
      offer_pair(record, place);
  }

  static std::optional<double> speedup_of(const Record& record) {
    return record.earned_pass() ? number_at(record.verdict, "speedup") : std::nullopt;
  }

  /// `status` is the row's, and `last` the attempt that it ends in.
  void offer(PossibleRow row, const std::string& status, const Record& last) {
    const bool is_pair = options_.format == DatasetFormat::kernelbook || options_.format == DatasetFormat::chat;
    const Target target = target_in(last.code);
    if (target != options_.target.value_or(is_pair ? Target::Triton : target)) return leave_out("for another target");
    if (!options_.admits(status, speedup_of(last)) || !options_.admits_level(level_of(last.task))) {
      return leave_out("by the filters");
    }
    const bool is_strict = text_at(last.verdict, "rules") == "strict";
    // A timed pass outranks an untimed one, and then one with fewer library calls and diagnoses, under stricter rules.
    row.merit = speedup_of(last).value_or(0) + (last.is_blameless() ? -1 : 0) + (is_strict ? 1e-9 : 0) -
                1e-6 * static_cast<double>(value_at(last.verdict, "library_calls").size() +
                                           value_at(last.verdict, "diagnosis").size());
    row.author = last.author;
    row.judge = fmt::format("{}, {} rules", text_at(last.verdict, "device"), text_at(last.verdict, "rules"));
    selection_.rows.push_back(std::move(row));
  }

  std::optional<Record> parent_of(const Record& record) const {
    if (!record.parent) return std::nullopt;
    Record parent = read_record(archive_, *record.parent);
    return FactBook::key_of(parent.task) == FactBook::key_of(record.task) ? std::optional(parent) : std::nullopt;
  }

  /// The attempts that lead to a pass, the pass last; none if this is no pass and no fault that showed.
  std::vector<Record> turns_to(const Record& record) const {
    std::vector<Record> turns{record};
    if (record.is_injected()) {
      const std::optional<Record> fix = parent_of(record);
      if (!fix || !faults_.contains(record.number)) return {};
      turns.push_back(*fix);
      return turns;
    }
    if (!record.earned_pass()) return {};
    while (turns.size() < kMostTurns) {
      std::optional<Record> parent = parent_of(turns.front());
      if (!parent || parent->is_blameless()) break;
      turns.insert(turns.begin(), std::move(*parent));
    }
    return turns;
  }

  void offer_pair(const Record& record, size_t place) {
    std::vector<Record> turns = turns_to(record);
    const bool is_whole = options_.conversations && options_.format == DatasetFormat::chat;
    if (turns.empty() || (record.is_injected() && !is_whole)) return leave_out("not a pass by kernels of its own");
    if (!is_whole) turns = {record};
    std::vector<int64_t> numbers;
    numbers.reserve(turns.size());
    for (const Record& turn : turns) numbers.push_back(turn.number);
    const auto make = [&archive = archive_, format = options_.format, numbers,
                       origin = selection_.tasks[place].origin](const TaskFacts& /*facts*/) {
      std::vector<Record> again;
      again.reserve(numbers.size());
      for (const int64_t number : numbers) again.push_back(read_record(archive, number));
      return format == DatasetFormat::chat ? chat_row(again) : kernelbook_row(again.back(), origin);
    };
    offer({place, turns.size() > 1 ? digest(turns[0].code) : "", digest(turns.back().code), .0, "", "", make}, "pass",
          turns.back());
  }

  void offer_repair(const Record& record, size_t place) {
    const std::vector<Record> turns = turns_to(record);
    if (turns.size() < 2) return;
    const Record& failure = turns[turns.size() - 2];
    if (!failure.failed() && !record.is_injected()) return;
    const auto fault = record.is_injected() ? std::optional(faults_.at(record.number)) : std::nullopt;
    const auto make = [&archive = archive_, failed = failure.number, fixed = turns.back().number,
                       fault](const TaskFacts& /*facts*/) {
      return repair_row(read_record(archive, failed), read_record(archive, fixed), fault ? &*fault : nullptr);
    };
    offer({place, digest(failure.code) + (fault ? fault->chip : ""), digest(turns.back().code + failure.code), .0, "",
           "", make},
          failure.status, turns.back());
  }

  void offer_attempt(const Record& record, size_t place, int64_t generation) {
    const std::optional<Record> parent = parent_of(record);
    const auto make = [&archive = archive_, number = record.number, before = parent ? parent->number : 0, place,
                       generation, origin = selection_.tasks[place].origin](const TaskFacts& facts) {
      return archive_row(read_record(archive, number),
                         {facts, origin, before == 0 ? std::nullopt : std::optional(read_record(archive, before)),
                          static_cast<int64_t>(place) + 1, generation});
    };
    offer({place, digest(record.code) + text_at(record.verdict, "device"), digest(record.code), .0, "", "", make},
          record.status, record);
  }

  void offer_task(size_t place) {
    const SelectedTask& found = selection_.tasks[place];
    if (found.is_bad || !found.has_run) return leave_out("a bad task, or one that has not run");
    if (is_jax(found.task)) return leave_out("for another target");
    if ((options_.asks_for_a_verdict() && !found.has_admitted_attempt) ||
        !options_.admits_level(level_of(found.task))) {
      return leave_out("by the filters");
    }
    const auto make = [found, for_ascend = options_.target == Target::Ascend](const TaskFacts& /*facts*/) {
      return verl_row(found.task, found.origin, for_ascend);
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

}  // namespace kw
