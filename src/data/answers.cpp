#include "data/answers.h"

#include <fmt/core.h>

#include <atomic>

#include "base/digest.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "data/formats/verifying.h"
#include "data/json_view.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kReportEvery = 50;

std::string key_of(const Record& record) {
  return digest(json_line({"strict", kJudgeEdition, FactBook::key_of(record.task), record.code}));
}

}  // namespace

Standing standing_of(const Record& record) {
  const std::optional<bool> is_strict =
      text_at(record.verdict, "rules") == "strict" ? true : flag_at(record.verdict, "strict_passed");
  if (!record.earned_pass() || is_strict == false) return Standing::bad;
  // The first judge passed a copy of the library's answer, and read replies in another way.
  const bool may_have_fooled = record.judge_edition < kJudgeEdition && record.author != "compiler" &&
                               (!value_at(record.verdict, "library_calls").empty() || record.reply != record.code);
  return is_strict && !may_have_fooled ? Standing::good : Standing::in_doubt;
}

Standing AnswerBook::of(int64_t attempt) const {
  const auto found = standings_.find(attempt);
  return found == standings_.end() ? Standing::in_doubt : found->second;
}

void AnswerBook::settle(const std::set<int64_t>& attempts) {
  std::map<std::string, std::vector<int64_t>> alike;
  for (const int64_t number : attempts) {
    if (standings_.contains(number)) continue;
    const Record record = read_record(context_.archive, number);
    Standing& standing = standings_[number] = standing_of(record);
    if (standing != Standing::in_doubt) continue;
    if (const std::optional<RowCheck> check = context_.archive.check(key_of(record))) {
      standing = check->finding == kSound ? Standing::good : Standing::bad;
    } else {
      alike[key_of(record)].push_back(number);
    }
  }
  if (alike.empty()) return;
  const std::vector<std::pair<std::string, std::vector<int64_t>>> doubts(alike.begin(), alike.end());
  context_.progress(fmt::format("judging {} again, under strict rules", counted(doubts.size(), "answer")));
  std::atomic<size_t> done = 0;
  parallel_for(doubts.size(), jobs_(), [&](size_t i) {
    const auto& [key, numbers] = doubts[i];
    Record record = read_record(context_.archive, numbers[0]);
    record.verdict =
        hear_({.task = record.task, .candidate = record.code, .chip = text_at(record.environment, "chip")});
    record.status = text_at(record.verdict, "status");
    // Running out of time may be this machine's fault.
    const bool is_settled = !record.is_blameless() && record.status != "timeout";
    if (is_settled) {
      context_.archive.set_check(key, {std::string(record.earned_pass() ? kSound : kFalseLabel),
                                       text_at(record.verdict, "message"), json_line({{"status", record.status}})});
    }
    for (const int64_t number : numbers) {
      standings_.at(number) = !is_settled            ? Standing::cannot_tell
                              : record.earned_pass() ? Standing::good
                                                     : Standing::bad;
    }
    if (const size_t count = ++done; count % kReportEvery == 0) context_.progress(fmt::format("{} judged", count));
  });
}

}  // namespace kw
