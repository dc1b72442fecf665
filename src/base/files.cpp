#include "base/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "base/error.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

/// An open file whose failures are UserErrors that name the path the user gave.
class File {
 public:
  File(const std::string& path, int flags, std::string purpose)
      : purpose_(std::move(purpose)), descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail();
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  std::string read_all() const {
    std::string contents;
    std::array<char, 1 << 16> buffer{};
    while (const ssize_t count = read(descriptor_, buffer.data(), buffer.size())) {
      if (count < 0 && errno != EINTR) fail();
      if (count > 0) contents.append(buffer.data(), count);
    }
    return contents;
  }

  void write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) fail();
      if (count > 0) bytes.remove_prefix(count);
    }
  }

  /// Whether the last line lacks its newline, as after a crash or an edit by hand.
  bool ends_mid_line() const {
    const off_t size = lseek(descriptor_, 0, SEEK_END);
    char last = '\n';
    return size > 0 && pread(descriptor_, &last, 1, size - 1) == 1 && last != '\n';
  }

  [[noreturn]] void fail() const {
    throw UserError(fmt::format("cannot {}: {}", purpose_, std::generic_category().message(errno)));
  }

 private:
  std::string purpose_;
  int descriptor_;
};

}  // namespace

void make_parent_folder(const std::string& path) {
  std::error_code reported_by_open;
  fs::create_directories(fs::path(path).parent_path(), reported_by_open);
}

std::string read_file(const std::string& path) { return File(path, O_RDONLY, "read " + path).read_all(); }

void write_file(const std::string& path, std::string_view contents) {
  std::error_code missing;
  // A rename would replace a device or a pipe, such as /dev/stdout, with a plain file.
  if (fs::is_other(path, missing)) return File(path, O_WRONLY, "write " + path).write_all(contents);

  const std::string target = fs::is_symlink(path, missing) ? fs::weakly_canonical(path).string() : path;
  make_parent_folder(target);
  const std::string partial = fmt::format("{}.{}.partial", target, gettid());
  const File file(partial, O_WRONLY | O_CREAT | O_TRUNC, "write " + path);
  try {
    file.write_all(contents);
    if (rename(partial.c_str(), target.c_str()) != 0) file.fail();
  } catch (const UserError&) {
    unlink(partial.c_str());
    throw;
  }
}

void append_line(const std::string& path, std::string_view line) {
  make_parent_folder(path);
  const File file(path, O_RDWR | O_CREAT | O_APPEND, "write " + path);
  file.write_all(fmt::format("{}{}\n", file.ends_mid_line() ? "\n" : "", line));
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
