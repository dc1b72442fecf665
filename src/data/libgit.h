#pragma once

namespace kw {

/// Call before any function of libgit2, which reads repositories and makes diffs. Thread-safe.
void start_libgit();

}  // namespace kw
