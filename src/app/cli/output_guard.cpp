#include "app/cli/output_guard.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "base/files.h"
#include "base/staged_file.h"
#include "store/archive.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& output, std::string_view what) {
  throw UserError(fmt::format("{} {}; give -o another name", output, what));
}

bool is_within(const fs::path& place, const fs::path& folder) {
  const fs::path relative = place.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

/// The state folder may also be where its user works, so there a new name is refused only if it is one of ours.
void check_not_state(const std::string& output, const fs::path& place) {
  const fs::path state = resolved_path(state_folder());
  std::error_code missing;
  for (const char* name : {"imports", "kernels", "tuning.jsonl", "archive.sqlite", "corpus.sqlite"}) {
    if (is_within(place, resolved_path(state / name))) refuse(output, "is in the state folder");
  }
  const bool names_database = place.filename().string().find(".sqlite") != std::string::npos;
  const bool is_workplace = is_within(fs::current_path(missing), state);
  if (is_within(place, state) && (names_database || (!is_workplace && fs::is_regular_file(place, missing)))) {
    refuse(output, "is in the state folder");
  }
}

void check_writable(const std::string& output, fs::path place) {
  while (access(place.c_str(), W_OK) != 0) {
    const int cause = errno;
    if (cause != ENOENT || !place.has_relative_path()) {
      throw UserError(fmt::format("cannot write {}: {}", output, std::generic_category().message(cause)));
    }
    place = place.parent_path();
  }
}

}  // namespace

void check_output_file(const std::string& output, const std::vector<std::string>& inputs) {
  if (output.empty() || is_stream(output)) return;
  std::error_code missing;
  if (fs::is_directory(output, missing) || output.ends_with('/')) {
    throw UserError(fmt::format("{} is a folder; give -o a file's name", output));
  }
  const fs::path place = resolved_path(output);
  const auto is_output = [&](const std::string& other) {
    return !other.empty() && (fs::equivalent(other, place, missing) || resolved_path(other) == place);
  };
  if (std::any_of(inputs.begin(), inputs.end(), is_output)) refuse(output, "is an input of this command");
  check_not_state(output, place);
  check_writable(output, place);
  if (!fs::exists(place, missing)) return;
  if (is_database(place)) refuse(output, "is a database");
  const std::string archive = state_folder() + "/archive.sqlite";
  if (!fs::exists(archive, missing)) return;
  for (const ImportedFile& file : Archive(archive).imports()) {
    if (is_output(file.path)) refuse(output, "is an imported dataset");
  }
}

void check_output_folder(const std::string& output) {
  if (output.empty()) return;
  std::error_code missing;
  if (fs::exists(output, missing) && !fs::is_directory(output, missing)) {
    throw UserError(fmt::format("-o {} is not a folder", output));
  }
  const fs::path place = resolved_path(output);
  if (fs::equivalent(place, state_folder(), missing)) refuse(output, "is the state folder");
  check_not_state(output, place);
  check_writable(output, place);
}

}  // namespace kw
