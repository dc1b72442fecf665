#pragma once

#include <future>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>

#include "data/formats/claim.h"
#include "data/hearing.h"
#include "store/archive.h"

namespace kw {

// What a row is found to be.
inline constexpr std::string_view kSound = "sound";
inline constexpr std::string_view kFalseLabel = "false";
inline constexpr std::string_view kBadTask = "bad_task";  ///< it offers only a task, which fails the screening
inline constexpr std::string_view kUnverifiable = "unverifiable";

/// Equal for rows that claim the same.
std::string key_of(const Claim& claim);

/// What is kept under that key, or else under the one that the first release gave the claim.
std::optional<RowCheck> finding_on(const Claim& claim, Archive& archive);

/// Puts rows' claims before the judge. Thread-safe.
class Verifier {
 public:
  Verifier(Hear hear, std::string author) : hear_(std::move(hear)), author_(std::move(author)) {}

  RowCheck check(DatasetFormat format, const Claim& claim);

 private:
  /// Many rows of a repair set share one fix, which is judged once.
  nlohmann::ordered_json verdict_on(const Hearing& hearing);
  RowCheck screen(const Claim& claim);
  RowCheck check_failure(const Claim& claim, const std::string& chip);
  RowCheck check_success(const Claim& claim, const std::string& chip);

  Hear hear_;
  std::string author_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<nlohmann::ordered_json>> verdicts_;
};

}  // namespace kw
