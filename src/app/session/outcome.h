#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "judge/verdict.h"

namespace kw {

/// The answer to a Request. It may have come from another machine, so the verdict is in the form that it is printed in.
struct Outcome {
  nlohmann::ordered_json report;  ///< what `--json` prints: the verdict's fields, `machine`, and the action's own
  std::string description;        ///< the verdict for a terminal
  std::string source;             ///< what the verdict is about; empty if the task could not be captured
  std::vector<std::string> rejected_sources;  ///< one for each of the report's `rejected`
  std::string feedback;                       ///< the verdict for a language model's next turn

  bool is(Status status) const { return report.at("status") == name_of(status); }
  /// Neither status says anything about the candidate.
  bool is_blameless() const { return is(Status::bad_task) || is(Status::unsupported); }
  /// Whether `source` may be handed to the user: it passed, or it is the compiler's and could not be checked here.
  bool usable() const {
    return is(Status::pass) || (is(Status::unsupported) && !report.value("plan", nlohmann::ordered_json()).is_null());
  }

  template <typename T>
  std::optional<T> find(const char* name) const {
    const auto found = report.find(name);
    return found == report.end() || found->is_null() ? std::nullopt : std::optional<T>(found->get<T>());
  }
};

Outcome outcome_of(const Verdict& verdict, const std::string& source = "");

/// For the way between machines.
std::string to_text(const Outcome& outcome);
Outcome outcome_from(const std::string& text);

}  // namespace kw
