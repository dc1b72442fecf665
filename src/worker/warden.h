#pragma once

#include <cstdint>

namespace kw {

/// Makes this process the parent of its descendants' orphans. Call it before forking the worker.
void adopt_orphans();

/// Watches the child `worker`, which leads a process group. When it ends, or its group takes too much memory or too
/// many processes, kills the group and writes why to `supervisor`. Returns once the supervisor has let go and every
/// descendant is gone.
void watch_worker(int worker, int supervisor, int64_t memory_bytes);

}  // namespace kw
