#include "base/open_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace kw {

OpenFile::OpenFile(const std::string& path, int flags, std::string purpose)
    : purpose_(std::move(purpose)), descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail();
}

OpenFile::OpenFile(int descriptor, std::string purpose) : purpose_(std::move(purpose)), descriptor_(descriptor) {
  if (descriptor_ < 0) fail();
}

OpenFile::~OpenFile() { close(descriptor_); }

std::string OpenFile::read_rest() const {
  std::string contents;
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = read(descriptor_, buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) fail();
    if (count > 0) contents.append(buffer.data(), count);
  }
  return contents;
}

void OpenFile::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail();
    if (count > 0) bytes.remove_prefix(count);
  }
}

bool OpenFile::lock(bool waits, int64_t byte) const {
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  while (fcntl(descriptor_, waits ? F_OFD_SETLKW : F_OFD_SETLK, &range) != 0) {
    if (errno != EINTR) return errno != EAGAIN && errno != EACCES;
  }
  return true;
}

void OpenFile::unlock(int64_t byte) const {
  struct flock range = {.l_type = F_UNLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  fcntl(descriptor_, F_OFD_SETLK, &range);
}

void OpenFile::fail() const {
  const int cause = errno;
  throw UserError(fmt::format("cannot {}: {}", purpose_, std::generic_category().message(cause)));
}

}  // namespace kw
