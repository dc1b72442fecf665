#include "base/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/open_file.h"
#include "base/staged_file.h"

namespace kw {

namespace fs = std::filesystem;

void make_parent_folder(const std::string& path) {
  std::error_code reported_by_open;
  fs::create_directories(fs::path(path).parent_path(), reported_by_open);
}

std::string read_file(const std::string& path) { return OpenFile(path, O_RDONLY, "read " + path).read_rest(); }

bool is_stream(const std::string& path) {
  std::error_code missing;
  return fs::is_other(path, missing) ||
         ((path.starts_with("/dev/") || path.starts_with("/proc/")) && fs::is_symlink(path, missing));
}

void write_file(const std::string& path, std::string_view contents) {
  if (is_stream(path)) return OpenFile(path, O_WRONLY | O_APPEND, "write " + path).write_all(contents);
  StagedFile staged(path);
  staged.file().write_all(contents);
  staged.commit();
}

void append_line(const std::string& path, std::string_view line) {
  make_parent_folder(path);
  const OpenFile file(path, O_RDWR | O_CREAT | O_APPEND, "write " + path);
  file.lock(/*waits=*/true);  // on NFS, appending is not atomic
  // The last line lacks its newline after a crash, or an edit by hand.
  const off_t size = lseek(file.descriptor(), 0, SEEK_END);
  char last = '\n';
  const bool ends_mid_line = size > 0 && pread(file.descriptor(), &last, 1, size - 1) == 1 && last != '\n';
  file.write_all(fmt::format("{}{}\n", ends_mid_line ? "\n" : "", line));
}

std::vector<std::string> read_new_lines(const std::string& path, size_t& bytes_read) {
  if (access(path.c_str(), F_OK) != 0) return {};
  const OpenFile file(path, O_RDONLY, "read " + path);
  lseek(file.descriptor(), static_cast<off_t>(bytes_read), SEEK_SET);
  const std::string text = file.read_rest();
  std::vector<std::string> lines;
  size_t start = 0;
  for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    lines.push_back(text.substr(start, end - start));
  }
  bytes_read += start;
  return lines;
}

std::string environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

std::string state_folder() {
  if (const std::string home = environment_variable("KERNELWRIGHT_HOME"); !home.empty()) return fs::absolute(home);
  if (const std::string state = environment_variable("XDG_STATE_HOME"); !state.empty()) return state + "/kernelwright";
  if (const std::string home = environment_variable("HOME"); !home.empty()) return home + "/.local/state/kernelwright";
  throw UserError("there is no folder for caches: set KERNELWRIGHT_HOME");
}

}  // namespace kw
