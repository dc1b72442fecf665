#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "search/optimizer.h"

namespace kw {

/// Writes to standard output, at once. Calls from different threads do not interleave.
void print(std::string_view text);
void print_json(const nlohmann::ordered_json& value);

/// Writes a line to standard error, after the time since the first such line.
void print_progress(std::string_view line);

/// Without the control characters by which others' text could steer a terminal.
std::string printable(std::string text);

/// Says why a command could not run: on standard error, and with `json` as an object on standard output too.
void print_failure(const std::string& message, bool json);

nlohmann::ordered_json verdict_json(const Verdict& verdict);
nlohmann::ordered_json machine_json(const Machine& machine);
/// The decisions, steps and library calls, and with `explain` the reasons.
nlohmann::ordered_json plan_json(const Compilation& compilation, bool explain);
/// The verdict's fields, then what was compiled, timed and rejected on the way to it.
nlohmann::ordered_json optimized_json(const Optimized& optimized, bool explain);

}  // namespace kw
