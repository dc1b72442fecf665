#include "data/text_diff.h"

#include <fmt/core.h>
#include <git2.h>

#include <stdexcept>

#include "data/libgit.h"

namespace kw {

namespace {

int add_hunk(const git_diff_delta* /*file*/, const git_diff_hunk* hunk, void* text) {
  *static_cast<std::string*>(text) +=
      fmt::format("@@ -{},{} +{},{} @@\n", hunk->old_start, hunk->old_lines, hunk->new_start, hunk->new_lines);
  return 0;
}

int add_line(const git_diff_delta* /*file*/, const git_diff_hunk* /*hunk*/, const git_diff_line* line, void* text) {
  // Any other origin marks "\ No newline at end of file", which has no sign.
  const bool has_sign = std::string_view(" +-").find(line->origin) != std::string_view::npos;
  static_cast<std::string*>(text)->append(has_sign ? 1 : 0, line->origin).append(line->content, line->content_len);
  return 0;
}

}  // namespace

std::string unified_diff(std::string_view before, std::string_view after) {
  start_libgit();
  git_diff_options options = GIT_DIFF_OPTIONS_INIT;
  options.flags = GIT_DIFF_FORCE_TEXT;
  std::string text;
  if (git_diff_buffers(before.data(), before.size(), nullptr, after.data(), after.size(), nullptr, &options, nullptr,
                       nullptr, add_hunk, add_line, &text) != 0) {
    throw std::runtime_error("libgit2 could not compare two texts");
  }
  return text.empty() ? "" : "--- before.py\n+++ after.py\n" + text;
}

}  // namespace kw
