#include "base/written_files.h"

#include <fmt/core.h>

#include <filesystem>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

std::string entry_for(const std::string& name, std::string_view contents) { return digest(name) + digest(contents); }

}  // namespace

bool WrittenFiles::is_unlisted() const {
  std::error_code missing;
  return !fs::exists(list_path(), missing);
}

void WrittenFiles::adopt(const std::string& name) {
  append_line(list_path(), entry_for(name, read_file(path_of(name))));
}

bool WrittenFiles::may_write(const std::string& name) {
  std::error_code missing;
  if (!fs::exists(path_of(name), missing)) return true;
  if (!fs::is_regular_file(path_of(name), missing)) return false;
  const std::string entry = entry_for(name, read_file(path_of(name)));
  const std::scoped_lock lock(mutex_);
  // Another process may be adding to the list.
  for (std::string& line : read_new_lines(list_path(), bytes_read_)) listed_.insert(std::move(line));
  return listed_.contains(entry);
}

bool WrittenFiles::holds(const std::string& name, std::string_view contents) const {
  std::error_code missing;
  return fs::is_regular_file(path_of(name), missing) && read_file(path_of(name)) == contents;
}

void WrittenFiles::check(const std::string& name) {
  if (may_write(name)) return;
  throw UserError(fmt::format(
      "{} would be replaced, and is not as Kernelwright wrote it; move it, or give -o another name", path_of(name)));
}

void WrittenFiles::check(const std::string& name, std::string_view contents) {
  if (!holds(name, contents)) check(name);
}

void WrittenFiles::write(const std::string& name, std::string_view contents) {
  if (holds(name, contents)) return;
  check(name);
  // Listed first, so that a kill leaves no file of ours unlisted.
  append_line(list_path(), entry_for(name, contents));
  write_file(path_of(name), contents);
}

}  // namespace kw
