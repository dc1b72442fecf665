#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "data/record.h"

// Rows of messages.
namespace kw {

nlohmann::ordered_json message(std::string_view role, const std::string& content);

/// A rule's prompt for the task, and the attempt's code as the answer. `with_plan` puts the compiler's reasons before
/// it, where the attempt has them.
nlohmann::ordered_json pair_row(const Record& record, bool with_plan);

/// What the model saw and said in `turns`, each of which follows from the one before. Where the archive does not have
/// that, a rule writes the prompt, and the feedback from the verdict.
nlohmann::ordered_json conversation_row(const std::vector<Record>& turns);

/// Two replies to one prompt, as TRL takes them.
nlohmann::ordered_json preference_row(const Record& chosen, const Record& rejected);

}  // namespace kw
