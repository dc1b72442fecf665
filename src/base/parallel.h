#pragma once

#include <cstddef>
#include <functional>

namespace kw {

/// The cores that this process may run on.
int core_count();

/// Calls `work` with 0 to `count` - 1, starting them in order on at most `threads` threads. After an exception no more
/// are started, and the first is thrown again here.
void parallel_for(size_t count, int threads, const std::function<void(size_t)>& work);

}  // namespace kw
