#include "data/libgit.h"

#include <git2.h>

#include <array>
#include <mutex>
#include <stdexcept>

namespace kw {

void start_libgit() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (git_libgit2_init() < 0) throw std::runtime_error("libgit2 did not start");
    // Nothing that a repository configures is run, so another user's is as safe to read as one's own.
    git_libgit2_opts(GIT_OPT_SET_OWNER_VALIDATION, 0);
    // Sparse and partial clones have these, and neither changes what HEAD names.
    std::array extensions{"worktreeconfig", "partialclone"};
    git_libgit2_opts(GIT_OPT_SET_EXTENSIONS, extensions.data(), extensions.size());
  });
}

}  // namespace kw
