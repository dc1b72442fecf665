#include "data/formats/verifying.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "data/json_view.h"
#include "data/record.h"
#include "data/tasks/task_facts.h"
#include "data/tasks/task_text.h"
#include "hardware/chip.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// A claimed speedup may be this many times the one measured on the same chip: hosts and clocks differ.
constexpr double kSpeedupSlack = 1.5;
constexpr size_t kMostRemembered = 1000;

/// Empty if the words name no GPU that we know.
std::string chip_in(const std::string& words) {
  const Chip* chip = gpu_named_in(words);
  return chip == nullptr ? "" : std::string(chip->name);
}

RowCheck found(std::string_view finding, const std::string& reason, const Json& verdict = {}) {
  Json kept = Json::object();
  for (const char* field : {"status", "device", "speedup", "attempt"}) kept[field] = value_at(verdict, field);
  return {std::string(finding), reason, json_line(kept)};
}

std::string ruling_in(const Json& verdict) {
  return fmt::format("{}: {}", text_at(verdict, "status"), text_at(verdict, "message"));
}

bool says_nothing(const Json& verdict) {
  return verdict.at("status") == "bad_task" || verdict.at("status") == "unsupported";
}

/// `failure_class` is a kind of our diagnoses, a status, or another's name for an exception.
bool shows(const std::string& failure_class, const Json& verdict) {
  if (!diagnosis_in(verdict, failure_class).is_null()) return true;
  const std::string status = text_at(verdict, "status");
  if (status == "pass") return false;
  const std::string exception = failure_class.substr(failure_class.rfind('.') + 1);
  return (is_wrong_output(failure_class) &&
          (status == "wrong" || is_wrong_output(text_at(verdict, "diagnosis.0.kind")))) ||
         feedback_in(verdict).find(exception) != std::string::npos;
}

std::string key_by(std::string (*digest_of)(std::string_view), const Claim& claim) {
  return digest_of(json_line({digest_of(identity_of(claim.task)), claim.right, claim.wrong, claim.unlabelled,
                              claim.failure_class, claim.hardware, claim.speedup.value_or(0), claim.miscount}));
}

}  // namespace

std::string key_of(const Claim& claim) { return key_by(digest, claim); }

std::optional<RowCheck> finding_on(const Claim& claim, Archive& archive) {
  const std::optional<RowCheck> found = archive.check(key_of(claim));
  return found ? found : archive.check(key_by(first_digest, claim));
}

Json Verifier::verdict_on(const Hearing& hearing) {
  const std::string key =
      json_line({FactBook::key_of(hearing.task), digest(hearing.candidate), hearing.chip, hearing.needs_counters});
  std::unique_lock lock(mutex_);
  if (verdicts_.size() > kMostRemembered) verdicts_.clear();
  const std::shared_future<Json> verdict =
      verdicts_.try_emplace(key, std::async(std::launch::deferred, hear_, hearing)).first->second;
  lock.unlock();
  return verdict.get();
}

RowCheck Verifier::screen(const Claim& claim) {
  const std::string& text = claim.task.source.text;
  const std::string stand_in =
      fmt::format("{0}\n\n{1} = {2}\n", is_jax(claim.task) ? text : settled_text(claim.task),
                  is_jax(claim.task) && entry_point_in(claim.task) != "Model" ? "pallas_kernel"
                                                                              : entry_point_in(claim.task) + "New",
                  entry_point_in(claim.task));
  const Json verdict = verdict_on({claim.task, stand_in});
  if (verdict.at("status") == "pass") return found(kSound, "the task runs, and can tell right from wrong", verdict);
  const bool lacks_package = !diagnosis_in(verdict, "missing_package").is_null();
  if (verdict.at("status") == "unsupported" || lacks_package) return found(kUnverifiable, ruling_in(verdict), verdict);
  if (verdict.at("status") == "bad_task") return found(kBadTask, text_at(verdict, "message"), verdict);
  return found(kBadTask, "the reference does not pass against itself: " + ruling_in(verdict), verdict);
}

RowCheck Verifier::check_failure(const Claim& claim, const std::string& chip) {
  const bool counted = needs_counters(claim.failure_class);
  const Json verdict = verdict_on({claim.task, claim.wrong, author_, chip, counted});
  if (says_nothing(verdict)) return found(kUnverifiable, ruling_in(verdict), verdict);
  if (shows(claim.failure_class, verdict)) return found(kSound, "it fails again: " + ruling_in(verdict), verdict);
  if (verdict.at("status") != "pass") {
    return found(kFalseLabel,
                 fmt::format("said to fail with {}, but it is {}", claim.failure_class, ruling_in(verdict)), verdict);
  }
  const Json& kernels = value_at(verdict, "kernels");
  const auto has_counters = [](const Json& kernel) { return !value_at(kernel, "counters").empty(); };
  if (counted && std::none_of(kernels.begin(), kernels.end(), has_counters)) {
    return found(kUnverifiable, claim.failure_class + " shows only in Nsight Compute, on that GPU", verdict);
  }
  return found(kFalseLabel, "said to fail, but it passes", verdict);
}

RowCheck Verifier::check_success(const Claim& claim, const std::string& chip) {
  const Json verdict = verdict_on({claim.task, claim.right, author_, chip, needs_counters(claim.failure_class)});
  if (says_nothing(verdict)) return found(kUnverifiable, ruling_in(verdict), verdict);
  if (verdict.at("status") != "pass")
    return found(kFalseLabel, "said to pass, but it is " + ruling_in(verdict), verdict);
  if (!diagnosis_in(verdict, claim.failure_class).is_null()) {
    return found(kFalseLabel, "the fix still has " + claim.failure_class, verdict);
  }
  if (!claim.speedup) return found(kSound, "it passes", verdict);
  const std::optional<double> speedup = number_at(verdict, "speedup");
  const std::string claimed_chip = chip_in(claim.hardware);
  if (!speedup || claimed_chip.empty() || claimed_chip != chip_in(text_at(verdict, "device"))) {
    return found(kSound, "it passes; its speed cannot be checked on this machine", verdict);
  }
  return found(*claim.speedup > kSpeedupSlack * *speedup ? kFalseLabel : kSound,
               fmt::format("it passes, at {:.2f}x; the row says {:.2f}x", *speedup, *claim.speedup), verdict);
}

RowCheck Verifier::check(DatasetFormat format, const Claim& claim) {
  if (!claim.miscount.empty()) return found(kFalseLabel, claim.miscount);
  if (format == DatasetFormat::corpus) return found(kSound, "its counts are right");
  if (claim.task.source.text.empty()) return found(kUnverifiable, "it has no task that could run");
  if (claim.right.empty() && claim.wrong.empty()) return screen(claim);
  // A repair row's failure may be one chip's alone. Other rows' code is judged on whatever is here.
  const std::string chip = format == DatasetFormat::repair ? chip_in(claim.hardware) : "";
  if (claim.wrong.empty()) return check_success(claim, chip);
  RowCheck failure = check_failure(claim, chip);
  if (claim.right.empty() || failure.finding == kFalseLabel) return failure;
  RowCheck fix = check_success(claim, chip);
  if (fix.finding != kSound) return fix;
  if (failure.finding == kSound) failure.verdict = fix.verdict;
  return failure;
}

}  // namespace kw
