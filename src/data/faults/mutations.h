#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "hardware/target.h"

namespace kw {

/// A candidate with one small mistake, of a kind that people and models make.
struct Mutant {
  std::string_view kind;
  std::string code;
};

/// One for each kind of fault that has a place in the code. The places and the order look random, and follow from the
/// code alone. Whether a mistake shows is for the judge to find.
std::vector<Mutant> mutants_of(const std::string& code, Target language);

}  // namespace kw
