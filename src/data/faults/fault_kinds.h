#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace kw {

struct FaultKind {
  std::string_view name;
  std::string_view symptom;  ///< the diagnosis that it should cause; empty for a wrong output or a stray access
  std::string_view account;
};

/// Throws a UserError that lists the known names.
const FaultKind& fault_kind_named(std::string_view name);

/// The kind of the diagnosis by which the verdict shows the fault; empty if it does not.
std::string symptom_in(const nlohmann::ordered_json& verdict, const FaultKind& kind);

}  // namespace kw
