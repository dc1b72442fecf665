#pragma once

#include <map>

#include "compiler/tiler/launches.h"

namespace kw {

/// By a step's argument: a number of its elements.
using Starts = std::map<size_t, Extent>;

/// Where its programs begin to read each argument, if not at the first element. Steps that differ only in this, as
/// those of a loop over time do, can be one step that is given its arguments from there on.
Starts starts_of(Launches all);

/// The same work, for arguments that are given from `starts` on.
Launches counted_from(Launches all, const Starts& starts);

/// Keeps, of the starts of the calls of one step, those that differ among them, and gives each call all of these.
void keep_differences(const std::vector<Starts*>& calls);

}  // namespace kw
