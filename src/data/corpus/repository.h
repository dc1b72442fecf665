#pragma once

#include <string>
#include <vector>

#include "store/origin.h"

namespace kw {

/// The SPDX names of the licences whose wording is in `text`.
std::vector<std::string> licences_in(const std::string& text);

/// Of the Git repository or the installed Python package that holds `folder`, or else of the folder alone.
Origin origin_of_folder(const std::string& folder);

}  // namespace kw
