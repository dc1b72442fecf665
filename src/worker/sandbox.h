#pragma once

#include <string>
#include <vector>

namespace kw {

/// Confines the calling thread and all that it starts, for good: Landlock for files, seccomp for the network and for
/// other processes, resource limits, no capabilities. Paths that do not exist are skipped.
/// Returns a sentence for each protection that this kernel cannot give.
std::vector<std::string> enter_sandbox(const std::vector<std::string>& readable,
                                       const std::vector<std::string>& writable);

}  // namespace kw
